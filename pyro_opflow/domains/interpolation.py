"""Multilinear interpolation between grid points."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.arrays import DomainError
from pyro_opflow.devices import send
from pyro_opflow.domains.grid import Grid

ON_GRID = 1e-4  # Of a cell: a point this near to a grid point lies on it.


class Stencil(NamedTuple):
    """Readings as weighted sums of a flattened function's values.

    Both parts are ``(corner, ..., reading)``. A spare place has no weight.
    """

    corners: Tensor
    weights: Tensor

    @classmethod
    def of(
        cls, grid: Grid, columns: list[Tensor], device: torch.device, check: bool = True
    ) -> Stencil:
        """For the points with these coordinates along each of `grid.axes`.

        A point outside the domain is an error. Without `check`, and under `torch.vmap`, where one
        member of a batch cannot raise, its weights are NaN.
        """
        corners = torch.zeros(1, 1, dtype=torch.long, device=device)
        weights = torch.ones(1, 1, dtype=torch.float64, device=device)
        for number, (axis, column) in enumerate(zip(grid.axes, columns, strict=True)):
            low, high = axis.min().item(), axis.max().item()
            # An end of the domain may have been rounded to float32 on its way here.
            size = max(abs(low), abs(high))
            rounding = min(size * 2**-23, 1e-3 * (high - low))
            slack = max(rounding, size * torch.finfo(column.dtype).eps)
            column = send(column, device).double()
            inside = (column >= low - slack) & (column <= high + slack)
            if check and not is_mapped(inside) and not inside.all():
                labels, first = grid.index(number), int((~inside).nonzero()[0])
                raise DomainError(
                    f"point {first} of x ({grid.label(number, float(column[first]))}) is outside "
                    f"the domain: axis {labels.name!r} runs from {labels.min()} to {labels.max()}"
                )
            sign = 1 if axis[0] < axis[-1] else -1
            axis, column = sign * send(axis, device), sign * column
            left = torch.searchsorted(axis, column.detach(), right=True) - 1
            left = left.clamp(0, len(axis) - 2)
            share = (column - axis[left]) / (axis[left + 1] - axis[left])
            share = share + (share.clamp(0, 1) - share).detach()
            share = torch.where(inside, share, torch.nan)
            corners = torch.cat([corners * len(axis) + left, corners * len(axis) + left + 1])
            weights = torch.cat([weights * (1 - share), weights * share])
        return cls(corners, weights)

    def __call__(self, functions: Tensor) -> Tensor:
        """What is read of `functions`, ``(..., value)``."""
        corners, weights = (part.movedim(0, -2) for part in self)
        around = functions.gather(-1, corners.flatten(-2).expand(*functions.shape[:-1], -1))
        return (around.unflatten(-1, corners.shape[-2:]) * weights.to(functions.dtype)).sum(-2)

    @property
    def nearest(self) -> Tensor:
        """The value that weighs most in each reading."""
        return self.corners.gather(0, self.weights.max(0, keepdim=True).indices)[0]

    @property
    def off_grid(self) -> Tensor:
        """Which readings lie between grid points."""
        return (self.weights.amax(0) < 1 - ON_GRID) & self.weights.any(0)

    def take(self, readings: Tensor) -> Stencil:
        return Stencil(self.corners[:, readings], self.weights[:, readings])

    def shifted(self, offsets: Tensor) -> Stencil:
        """To other channels, or other functions of a flattened batch."""
        return Stencil(self.corners + offsets, self.weights)

    def design(self, size: int) -> Tensor:
        """The same map as a matrix, ``(..., reading, value)``."""
        corners, weights = (part.movedim(0, -1) for part in self)
        return weights.new_zeros(*weights.shape[:-1], size).scatter_add(-1, corners, weights)


class Resampling:
    """Interpolates each channel of a flattened function from the `old` grid to the `new`."""

    def __init__(self, old: Grid, new: Grid) -> None:
        self.old, self.new = old, new
        points = old.points.amin(0) + (new.points - new.points.amin(0)) / new.extent * old.extent
        self.stencil = Stencil.of(old, list(points.T.contiguous()), torch.device("cpu"))

    def __call__(self, values: Tensor) -> Tensor:
        return self.stencil(values.unflatten(-1, (-1, self.old.size))).flatten(-2)


def is_mapped(tensor: Tensor) -> bool:
    """Whether `tensor` is inside a `torch.func` transform, where its values cannot be read."""
    return torch.func.debug_unwrap(tensor) is not tensor
