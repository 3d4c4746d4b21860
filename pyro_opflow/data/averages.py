"""Readings that are averages, as users describe them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
import xarray as xr

from pyro_opflow.data.gridded import on_grid
from pyro_opflow.data.matching import rows_for
from pyro_opflow.data.points import locate, row_labels
from pyro_opflow.domains.averaging import Averaging
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import Stencil


@dataclass(frozen=True)
class Averages:
    """Readings that are averages over intervals or areas. They stand wherever points ``x`` do.

    Masked cells do not count in an average, and on a sphere it is by area. For a total, divide
    the reading and its noise by the length or the area.

    :param low: With `high`, the ends of each interval or the corners of each box, in any form
        that points have. Along an axis that wraps, `high` may be the lesser.
    :param weights: In their place, ``(m, *grid.shape)``: how much each value counts in each
        reading, for a footprint of any shape. Each row is divided by its sum.
    """

    low: Any = None
    high: Any = None
    weights: Any = None

    def __post_init__(self) -> None:
        if not (self.low is None) == (self.high is None) != (self.weights is None):
            raise ValueError("Averages needs either low and high, or weights")

    def over(self, grid: Domain, device: torch.device) -> Averaging:
        if self.weights is not None:
            weights = on_grid(self.weights, grid, None, "weights").detach().cpu().double()
            weights = weights.nan_to_num(0, torch.inf, -torch.inf)  # Points that a table lacks.
            if (
                weights.shape[-len(grid.shape) :] != grid.shape
                or weights.ndim > len(grid.shape) + 1
            ):
                raise ValueError(
                    f"weights must have shape (m, *{grid.shape}), not {tuple(weights.shape)}"
                )
            return Averaging.of_weights(grid, torch.atleast_2d(grid.flatten(weights)), device)
        low, high = (torch.stack(locate(grid, x), 1).cpu().double() for x in (self.low, self.high))
        high = high[rows_for(row_labels(self.high), row_labels(self.low), "high", "low")]
        if low.shape != high.shape or not len(low):
            raise ValueError(f"Averages has {len(low)} low ends and {len(high)} high ones")
        if low.requires_grad or high.requires_grad:
            raise ValueError("the ends of Averages cannot be latent")
        return Averaging.of_boxes(grid, low, high, device)


def reader(grid: Domain, x: Any, device: torch.device, check: bool = True) -> Stencil | Averaging:
    """What reads a function at users' points, or over their `Averages`."""
    if isinstance(x, Averages):
        return x.over(grid, device)
    return grid.stencil(locate(grid, x), device, check)


def stencil_of(own: Stencil | Averaging) -> Stencil:
    return own.stencil if isinstance(own, Averaging) else own


def points_of(x: Any, grid: Domain) -> Any:
    """The part of `x` that carries the labels of the readings' rows."""
    if not isinstance(x, Averages):
        return x
    if not isinstance(x.weights, pd.DataFrame | xr.DataArray) or x.weights.ndim == len(grid.shape):
        return x.low
    if isinstance(x.weights, xr.DataArray):
        return x.weights.transpose(..., *grid.alias_names, missing_dims="ignore")
    return x.weights
