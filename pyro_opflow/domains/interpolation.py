"""Multilinear interpolation between grid points."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.arrays import DomainError
from pyro_opflow.devices import send
from pyro_opflow.domains.grid import Grid


def stencil(grid: Grid, x: Any, device: torch.device, check: bool = True) -> tuple[Tensor, Tensor]:
    """The flat indices of the grid points around each of `x`, and their weights.

    Both are ``(corner, m)``. A point outside the domain is an error. Without `check`, and under
    `torch.vmap`, where one member of a batch cannot raise, its weights are NaN.
    """
    corners = torch.zeros(1, 1, dtype=torch.long, device=device)
    weights = torch.ones(1, 1, dtype=torch.float64, device=device)
    for number, (axis, column) in enumerate(zip(grid.axes, grid.locate(x), strict=True)):
        low, high = axis.min().item(), axis.max().item()
        # An end of the domain may have been rounded to float32 on its way here.
        size = max(abs(low), abs(high))
        rounding = min(size * 2**-23, 1e-3 * (high - low))
        slack = max(rounding, size * torch.finfo(column.dtype).eps)
        column = send(column, device).double()
        inside = (column >= low - slack) & (column <= high + slack)
        if check and not is_mapped(inside) and not inside.all():
            labels, first = pd.Index(grid.coords[number]), int((~inside).nonzero()[0])
            value = f" ({column[first]:g})" if labels.dtype.kind == "f" else ""
            raise DomainError(
                f"point {first} of x{value} is outside the domain: axis {grid.names[number]!r} "
                f"runs from {labels.min()} to {labels.max()}"
            )
        sign = 1 if axis[0] < axis[-1] else -1
        axis, column = sign * send(axis, device), sign * column
        left = (torch.searchsorted(axis, column.detach(), right=True) - 1).clamp(0, len(axis) - 2)
        share = (column - axis[left]) / (axis[left + 1] - axis[left])
        share = share + (share.clamp(0, 1) - share).detach()
        share = torch.where(inside, share, torch.nan)
        corners = torch.cat([corners * len(axis) + left, corners * len(axis) + left + 1])
        weights = torch.cat([weights * (1 - share), weights * share])
    return corners, weights


class Resampling:
    """Interpolates each channel of a flattened function from the `old` grid to the `new`."""

    def __init__(self, old: Grid, new: Grid) -> None:
        self.old, self.new = old, new
        points = old.points.amin(0) + (new.points - new.points.amin(0)) / new.extent * old.extent
        self.corners, self.weights = stencil(old, points, torch.device("cpu"))

    def __call__(self, values: Tensor) -> Tensor:
        return (values.view(-1, self.old.size)[:, self.corners] * self.weights).sum(1).flatten()


def is_mapped(tensor: Tensor) -> bool:
    """Whether `tensor` is inside a `torch.func` transform, where its values cannot be read."""
    return torch.func.debug_unwrap(tensor) is not tensor
