"""What functions do between grid points."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pyro_opflow.domains.averaging import Averaging
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import Stencil, nearest, scattered
from pyro_opflow.domains.kernels import Kernel, matern

NUGGET_REACH = 0.5  # Cells.
KRIGED_PER_AXIS = 6


@dataclass(frozen=True)
class Detail:
    """For each channel a kernel, its local `scale`, ``(..., channel, point)``, and its `sd`."""

    grid: Domain
    kernels: list[Kernel]
    scale: Tensor
    sd: Tensor

    @classmethod
    def of(cls, draws: Tensor, grid: Domain) -> Detail:
        """Fitted to `draws`, and scaled at each point to match their second differences."""
        channels = draws.double().reshape(len(draws), -1, grid.size).cpu().unbind(1)
        kernels = [Kernel.fit(values, grid.unit_points) for values in channels]
        scale = torch.stack([values.std(0) for values in channels])
        detail = cls(grid, kernels, scale, scale.square().mean(1).sqrt())
        differences, points = second_differences(grid), grid.unit_points
        for channel, values in enumerate(channels):
            seen = sum(
                differenced(values, *difference).square().mean(0) for difference in differences
            )
            parts = [
                detail._combined(channel, points[i, None], w[..., None])[:, 0, 0]
                for i, w in differences
            ]
            detail.scale[channel] = (seen / torch.stack(parts).sum(0).clamp(min=1e-15)).sqrt()
        return detail

    def correlation(self, channel: int, points: Tensor, others: Tensor | None = None) -> Tensor:
        """The kernel, with its nugget smoothed so that close points stay correlated."""
        kernel = self.kernels[channel]
        correlation = matern(points, kernel.lengthscale, kernel.nu, others)
        if not kernel.nugget:
            return correlation
        reach = NUGGET_REACH * self.grid.spacing
        nugget = kernel.nugget.to(points)
        return (correlation + nugget * matern(points, reach, 2.5, others)) / (1 + nugget)

    def kriged(self, channel: int, stencil: Stencil) -> Stencil:
        """A stencil for the same places with ordinary kriging's weights, which may be negative.

        What they miss is all but independent of the values at the points, as samplers assume.
        """
        grid, places = self.grid, self.grid.unit(stencil.places.T)
        points, spacing = grid.unit_points.to(places), grid.spacing.to(places)
        count = min(KRIGED_PER_AXIS * grid.ndim, grid.size)
        near = nearest(points / spacing, places / spacing, count)
        matrix = self.correlation(channel, points[near]) + 1e-9 * torch.eye(count).to(places)
        own = self.correlation(channel, points[near], places[:, None])
        solved = torch.linalg.solve(matrix, torch.cat([own, 0 * own + 1], -1))
        plain, level = solved.permute(2, 1, 0)
        weights = plain + level * (1 - plain.sum(0)) / level.sum(0)
        on_point = (stencil.nearest == near.T).to(weights)
        return Stencil(near.T, weights.where(stencil.off_grid, on_point), stencil.places)

    def missed(self, channel: int, stencil: Stencil | Averaging) -> Tensor:
        """The covariance, ``(..., m, m)``, of what a ``(corner, ..., m)`` stencil misses."""
        gains: Tensor | int = 1
        if isinstance(stencil, Averaging):
            stencil, gains = self._stand_in(channel, stencil)
        corners, weights, _ = stencil
        scales = self.scale.to(weights)[..., channel, :][..., corners.movedim(0, -1)]
        shares = weights.abs() / weights.abs().sum(0).clamp(min=1)
        scale = gains * (scales * shares.movedim(0, -1)).sum(-1)
        return scale[..., None] * self._unit_missed(channel, stencil) * scale[..., None, :]

    def _unit_missed(self, channel: int, stencil: Stencil) -> Tensor:
        corners, weights, places = stencil
        around = self.grid.unit_points.to(weights)[corners]
        between = self.grid.unit(places.movedim(0, -1))[None]
        signs = torch.cat([torch.ones_like(weights[:1]), -weights]) * stencil.off_grid
        return self._combined(channel, torch.cat([between, around]), signs)

    def _stand_in(self, channel: int, averaging: Averaging) -> tuple[Stencil, Tensor]:
        """One site for each average, and the factor that gives its miss the average's variance."""
        _, patch, shares = averaging
        site = patch.weights.amax(0).argmin(-1, keepdim=True)
        own = Stencil(*(part.take_along_dim(site[None], -1) for part in patch))
        # The readings come first, so that a batch of length scales lines up with none of them.
        batch = [1] * (self.kernels[channel].lengthscale.ndim - 1)
        whole, single = (
            self._unit_missed(
                channel, Stencil(*(p.reshape(len(p), -1, *batch, p.shape[-1]) for p in parts))
            )
            for parts in (patch, own)
        )
        weights = shares.reshape(len(whole), *batch, 1, -1)
        ratio = (weights @ whole @ weights.mT / single.clamp(min=1e-14))[..., 0, 0]
        gains = ratio.clamp(1e-14, 1).sqrt().movedim(0, -1).unflatten(-1, shares.shape[:-1])
        return Stencil(*(part[..., 0] for part in own)), gains

    def _combined(self, channel: int, points: Tensor, weights: Tensor) -> Tensor:
        """The covariance of sums, over the first dimension, of the weighted values at `points`."""
        return sum(  # type: ignore[return-value]
            v[..., None] * self.correlation(channel, a, b) * w[..., None, :]
            for (a, v), (b, w) in product(zip(points, weights, strict=True), repeat=2)
        )


def differenced(values: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Applies one set of `second_differences` to ``(function, point)`` values."""
    pairs = zip(index.to(values.device), weights.to(values), strict=True)
    return sum(values[:, own] * weight for own, weight in pairs)  # type: ignore[return-value]


def second_differences(grid: Domain) -> list[tuple[Tensor, Tensor]]:
    """Each value less its interpolation from its neighbours, as indices and weights.

    A box has one set for each axis.
    """
    if not grid.is_box or max(grid.shape) < 3:
        points, own = grid.unit_points, torch.arange(grid.size, device="cpu")[None]
        corners, weights = scattered(points, points, grid.ndim, skip=1)
        return [(torch.cat([own, corners]), torch.cat([torch.ones_like(weights[:1]), -weights]))]
    differences, flat = [], torch.arange(grid.size, device="cpu").view(grid.shape)
    for axis, size in enumerate(grid.shape):
        if size > 2:
            middle = torch.arange(size, device="cpu").clamp(1, size - 2)
            index = torch.stack([flat.index_select(axis, middle + s).flatten() for s in (-1, 0, 1)])
            left, own, right = grid.points[index, axis]
            share = (own - left) / (right - left)
            differences.append((index, torch.stack([share - 1, torch.ones_like(share), -share])))
    return differences
