"""What is known of each of many functions, in the form that their samplers take."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.sizes import MAX_DENSE
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.sparse import DENSE_HEAD

MAX_DESIGN = 2**25  # Readings, or gaps, times values: for one function.
MAX_GAPS, MANY = 2048, 256
# In sd: the error of an exact reading that cannot be held fixed, and of one between grid points.
STAND_IN, LEAST_NOISE = 1e-2, 1e-3


class Problems(NamedTuple):
    """Function i has the log likelihood ``constant[i] - |values[i] - design[i] @ u|² / 2``.

    :ivar known: ``(problem, value)``: the values that are held fixed, and NaN for all others.
    :ivar design: For one large function, a `Stencil` in place of the matrix.
    :ivar sides: For a reading on a floor or a ceiling, the sign of the errors that cost nothing.
    """

    known: Tensor
    design: Any
    values: Tensor
    sides: Tensor
    constant: Tensor

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.design, Stencil)

    def misfit(self, u: Tensor) -> Tensor:
        """The sum of squares, for ``(walker, problem, value)`` functions."""
        if self.is_sparse:
            errors = self.design(u) - self.values.to(u)
        else:
            errors = torch.einsum("wpn,prn->wpr", u, self.design.to(u)) - self.values.to(u)
        return errors.masked_fill(errors * self.sides > 0, 0).square().sum(-1).double()

    def take(self, problems: Tensor) -> Problems:
        return self if self.is_sparse else Problems(*(part[problems] for part in self))


class Knowledge:
    """Some functions' readings, as values that are `known` and as the `rest`, which have errors.

    :param noise: Each channel's sd, or zero where its readings are exact.
    :ivar exact: ``(function, value)``: the exact readings, of which most are `known`.
    :ivar is_large: Which functions have so many gaps and readings that sparse matrices serve.
    :ivar first_gaps: The turn, in the flow's order, of each function's first unknown value.
    """

    def __init__(
        self, prior: Any, observations: Observations, noise: Tensor, is_series: bool = False
    ) -> None:
        self.detail, flow, points = prior.detail, prior.flow, prior.grid.size
        noise, sd = (own.to(noise).repeat_interleave(points) for own in (noise, self.detail.sd))
        stencil, is_exact = observations.others.stencil, noise == 0
        repeats = observations.others.at_points & is_exact[stencil.corners[0]]
        self.exact = observations.keeping(repeats).nearest.where(is_exact, torch.nan)
        floor = depth = torch.full_like(sd, torch.nan).expand_as(self.exact)
        if isinstance(flow, Flow):
            floor, depth = flow.floors(self.exact.double())
        is_held, size = floor.isnan() & isinstance(flow, Flow), observations.size
        gaps = (self.exact.isnan() | ~is_held).sum(1)
        self.is_large = (gaps.minimum(observations.counts) > MANY) & (size > DENSE_HEAD)
        may_be_sparse = isinstance(flow, Flow) and not is_series
        self.is_large &= may_be_sparse
        is_held &= ((gaps <= most_gaps(size)) | self.is_large)[:, None]
        self.known = self.exact.where(is_held, torch.nan)
        values = floor.where(~floor.isnan(), self.exact).where(self.known.isnan(), torch.nan)
        self.rest = replace(
            observations.keeping(~repeats), values=values.where(is_exact, observations.values)
        )
        least = (LEAST_NOISE * sd).where(self.exact.isnan(), STAND_IN * sd)
        self.sd = noise.where(~is_exact, depth.abs().where(~floor.isnan(), least))
        # A reading on a floor has a chance, and not a density.
        self.constant = (depth.abs().log() + math.log(2 * math.pi) / 2).nansum(1)
        self.sides = depth.nan_to_num(0).sign().float()
        order = flow.order if isinstance(flow, Flow) else slice(None)
        self.first_gaps = self.known.isnan()[:, order].byte().argmax(1)
        most = min(MAX_DENSE, MAX_DESIGN // size)
        if may_be_sparse:
            self.is_large |= self.rest.counts > most
        elif (largest := int(self.rest.counts.max())) > most:
            raise ValueError(
                "in a series or with the paper's architectures, a function on this grid may have "
                f"{most:,} readings, not {largest:,}, unless they are exact and leave at most "
                f"{most_gaps(size):,} gaps"
            )

    @cached_property
    def gaps(self) -> Tensor:
        """How many values of each function are not known."""
        return self.known.isnan().sum(1)

    def problems(self, rows: Tensor) -> Problems:
        """With standard normal errors, which allow for what interpolation misses."""
        readings = self.rest.readings(rows)
        stencil, is_large = readings.stencil, bool(self.is_large[rows].any())
        design = stencil.weights.movedim(0, -1) if is_large else stencil.design(self.rest.size)
        both = torch.cat([design, readings.values[..., None]], -1)
        sd = self.sd[rows].gather(1, stencil.corners[0])
        if is_large and stencil.off_grid.any():
            sd = (sd.square() + missed_by_each(self.detail, stencil)).sqrt()
        if stencil.off_grid.any() and not is_large:
            tril = torch.linalg.cholesky(sd.square().diag_embed() + missed(self.detail, stencil))
            both = torch.linalg.solve_triangular(tril, both, upper=False)
            sd = tril.diagonal(0, 1, 2)
        else:
            both = both / sd[..., None]
        constant = self.constant[rows] - (
            (sd.log() + math.log(2 * math.pi) / 2) * readings.present
        ).sum(1)
        sides = self.sides[rows].gather(1, stencil.corners[0]) * ~stencil.off_grid
        own = stencil._replace(weights=both[0, :, :-1].T[:, None]) if is_large else both[..., :-1]
        return Problems(self.known[rows], own, both[..., -1], sides, constant)


def most_gaps(size: int) -> int:
    """The most gaps that a function of `size` values may have, if the rest are to be held fixed."""
    return min(MAX_GAPS, MAX_DESIGN // size)


def missed(detail: Detail, stencil: Stencil) -> Tensor:
    """The covariance of what a stencil over all the channels misses."""
    (corners, weights, places), size = stencil, detail.grid.size
    parts = (
        detail.missed(
            number, Stencil(corners % size, weights * (corners[0] // size == number), places)
        )
        for number in range(len(detail.kernels))
    )
    return reduce(torch.add, parts)


def missed_by_each(detail: Detail, stencil: Stencil) -> Tensor:
    """The diagonal of `missed`: each reading's variance alone."""
    if not stencil.off_grid.any():
        return torch.zeros_like(stencil.weights[0])
    return missed(detail, Stencil(*(part[..., None] for part in stencil)))[..., 0, 0].clamp(min=0)
