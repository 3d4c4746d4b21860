"""What functions do between grid points."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.kernels import Kernel, matern

NUGGET_REACH = 0.5  # Cells.


@dataclass(frozen=True)
class Detail:
    """For each channel a kernel, its local `scale`, ``(..., channel, point)``, and its `sd`."""

    grid: Grid
    kernels: list[Kernel]
    scale: Tensor
    sd: Tensor

    @classmethod
    def of(cls, draws: Tensor, grid: Grid) -> Detail:
        """Scaled so that, at each point, the kernel's functions bend as much as `draws` do."""
        channels = draws.double().reshape(len(draws), -1, grid.size).cpu().unbind(1)
        kernels = [Kernel.fit(values, grid.unit_points) for values in channels]
        scale = torch.stack([values.std(0) for values in channels])
        detail = cls(grid, kernels, scale, scale.square().mean(1).sqrt())
        if bends := _bends(grid):
            for channel, values in enumerate(channels):
                seen = sum((values[:, i] * w).sum(1).square().mean(0) for i, w in bends)
                parts = [
                    detail._combined(channel, grid.unit_points[i, None], w[..., None])[:, 0, 0]
                    for i, w in bends
                ]
                detail.scale[channel] = (seen / torch.stack(parts).sum(0).clamp(min=1e-15)).sqrt()
        return detail

    def correlation(self, channel: int, points: Tensor, others: Tensor | None = None) -> Tensor:
        """The kernel, with its nugget smoothed so that close points stay correlated."""
        kernel = self.kernels[channel]
        correlation = matern(points, kernel.lengthscale, kernel.nu, others)
        if not kernel.nugget:
            return correlation
        reach = NUGGET_REACH / (torch.tensor(self.grid.shape).double() - 1)
        nugget = kernel.nugget.to(points)
        return (correlation + nugget * matern(points, reach, 2.5, others)) / (1 + nugget)

    def missed(self, channel: int, stencil: Stencil) -> Tensor:
        """The covariance, ``(..., m, m)``, of what a ``(corner, ..., m)`` stencil misses."""
        corners, weights = stencil
        around = self.grid.unit_points.to(weights)[corners]
        between = (weights[..., None] * around).sum(0, keepdim=True)
        signs = torch.cat([torch.ones_like(weights[:1]), -weights]) * stencil.off_grid
        scales = self.scale.to(weights)[..., channel, :][..., corners.movedim(0, -1)]
        scale = (scales * weights.movedim(0, -1)).sum(-1)
        unit = self._combined(channel, torch.cat([between, around]), signs)
        return scale[..., None] * unit * scale[..., None, :]

    def _combined(self, channel: int, points: Tensor, weights: Tensor) -> Tensor:
        """The covariance of sums, over the first dimension, of the weighted values at `points`."""
        return sum(  # type: ignore[return-value]
            v[..., None] * self.correlation(channel, a, b) * w[..., None, :]
            for (a, v), (b, w) in product(zip(points, weights, strict=True), repeat=2)
        )


def _bends(grid: Grid) -> list[tuple[Tensor, Tensor]]:
    """Along each axis, each value less the line through its neighbours: indices and weights."""
    bends, flat = [], torch.arange(grid.size, device="cpu").view(grid.shape)
    for axis, size in enumerate(grid.shape):
        if size > 2:
            middle = torch.arange(size, device="cpu").clamp(1, size - 2)
            index = torch.stack([flat.index_select(axis, middle + s).flatten() for s in (-1, 0, 1)])
            left, own, right = grid.points[index, axis]
            share = (own - left) / (right - left)
            bends.append((index, torch.stack([share - 1, torch.ones_like(share), -share])))
    return bends
