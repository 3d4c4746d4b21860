"""Readings that are averages over a part of the domain."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.arrays import DomainError
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import Stencil

SITES_PER_STEP, PATCH = 3, 36
MAX_NUMBERS = 2**24


class Averaging(NamedTuple):
    """A `stencil` of averages, and a patch of the sites that each one averages over.

    :ivar patch: ``(corner, reading, site)``. What interpolation misses there stands for the rest.
    :ivar shares: ``(reading, site)``: the squares of their sums are the patch's part of the whole.
    """

    stencil: Stencil
    patch: Stencil
    shares: Tensor

    @classmethod
    def of_boxes(cls, grid: Domain, low: Tensor, high: Tensor, device: torch.device) -> Averaging:
        """By the midpoint rule, between ``(reading, axis)`` corners. Masked cells do not count."""
        widths = high - low
        for axis, turn in enumerate(grid.turns):
            if turn:
                widths[:, axis] = (own := widths[:, axis]).where(own >= 0, own % turn)
        if (wrong := ~((widths >= 0) & widths.isfinite()).all(1)).any():
            raise ValueError(
                f"average {int(wrong.nonzero()[0])} needs finite ends, with low <= high"
            )
        box, sites = _sites(low, widths, grid.steps)
        kept = grid.covers(list(sites.T.contiguous()))
        box, sites, counts = box[kept], sites[kept], box[kept].bincount(minlength=len(low))
        stencil = grid.stencil(list(sites.T.contiguous()), sites.device, check=False)
        for wrong, cause in (
            (counts == 0, "lies wholly in masked cells, such as land"),
            (box.bincount(stencil.weights[0].isnan().double()) > 0, "reaches outside the domain"),
        ):
            if wrong.any():
                raise DomainError(f"average {int(wrong.nonzero()[0])} {cause} of {grid}")
        areas = areas_at(grid, sites)
        areas = areas / box.bincount(areas)[box]
        index = torch.stack([box.expand_as(stencil.corners), stencil.corners]).flatten(1)
        whole = _listed(index, (stencil.weights * areas).flatten(), low + widths / 2, grid.size)

        starts = counts.cumsum(0) - counts
        order = ((sites - (low + widths / 2)[box]) / grid.steps).norm(dim=1).argsort(stable=True)
        order = order[box[order].argsort(stable=True)]
        turns = torch.arange(min(PATCH, int(counts.max())), device="cpu")
        chosen = order[starts[:, None] + turns.minimum(counts[:, None] - 1)]
        norms = (counts * counts.clamp(max=PATCH)).double().sqrt()
        shares = (turns < counts[:, None]) / norms[:, None]
        return cls(whole.to(device), stencil.take(chosen).to(device), shares.to(device))

    @classmethod
    def of_weights(cls, grid: Domain, weights: Tensor, device: torch.device) -> Averaging:
        """Weighted averages of the grid values, one for each row. Interpolation misses nothing."""
        if (wrong := ~((weights >= 0) & weights.isfinite()).all(1) | ~weights.any(1)).any():
            raise ValueError(
                f"average {int(wrong.nonzero()[0])} needs weights that are finite, not negative, "
                "and not all zero where the function exists"
            )
        weights = weights / weights.sum(1, keepdim=True)
        index, places = weights.nonzero().T, grid.points[weights.argmax(1)]
        whole = _listed(index, weights[*index], places, grid.size).to(device)
        patch = Stencil.at(whole.nearest[:, None], whole.weights[0, :, None] * 0 + 1, grid.ndim)
        return cls(whole, patch, 0 * patch.weights[0])

    def take(self, readings: Tensor) -> Averaging:
        own = self.stencil.take(readings), self.patch.take(readings), self.shares[readings]
        return Averaging(*own)


def areas_at(grid: Domain, places: Tensor) -> Tensor:
    """The relative areas that equal steps along the axes cover at `places`."""
    if grid.sphere:
        return places[:, grid.globe[0]].deg2rad().cos()
    return torch.ones_like(places[:, 0])


def _sites(low: Tensor, widths: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Midpoints that fill some boxes: the box that each belongs to, and its place."""
    sides = (SITES_PER_STEP * (widths / steps).clamp(min=1) - 1e-6).ceil().where(widths > 0, 1)
    _check_count(float(sides.prod(1).sum()) * 2 ** len(steps))
    sides = sides.long()
    counts = sides.prod(1)
    box = torch.repeat_interleave(counts)
    turn = torch.arange(len(box), device="cpu") - (counts.cumsum(0) - counts)[box]
    cells = turn[:, None] // (sides.cumprod(1) // sides)[box] % sides[box]
    return box, low[box] + (cells + 0.5).double() * (widths / sides)[box]


def _listed(index: Tensor, weights: Tensor, places: Tensor, size: int) -> Stencil:
    """A stencil from weights at ``(reading, value)`` indices. Repeated ones are summed."""
    keys, own = (index[0] * size + index[1]).unique(return_inverse=True)
    reading, counts = keys // size, (keys // size).bincount()
    _check_count(len(counts) * int(counts.max()))
    slot = torch.arange(len(keys), device="cpu") - (counts.cumsum(0) - counts)[reading], reading
    blank = weights.new_zeros(int(counts.max()), len(counts))
    parts = blank.long().index_put(slot, keys % size), blank.index_put(slot, own.bincount(weights))
    return Stencil(*parts, places.T)


def _check_count(count: float) -> None:
    if count > MAX_NUMBERS:
        raise ValueError("the averages cover too many points: give fewer, or use a coarser grid")
