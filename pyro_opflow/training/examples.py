"""Users' example functions, checked and brought to one form."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats, first_index
from pyro_opflow.distributions.prior import check_size
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.labels import Channels, from_pandas, in_order, is_text, on_grid
from pyro_opflow.domain.ordering import coarse_to_fine

MIN_EXAMPLES = 10
HELD_OUT_SHARE, MAX_HELD_OUT = 0.15, 3000


@dataclass(frozen=True)
class Examples:
    values: Tensor  # (function, channels * points)
    grid: Grid
    channels: Channels

    @property
    def channel_count(self) -> int:
        return len(self.channels or [0])

    @property
    def sites(self) -> Tensor:
        """The channel and the position in the unit cube of each value."""
        points = self.grid.unit_points.repeat(self.channel_count, 1)
        channel = torch.arange(self.channel_count, device="cpu").repeat_interleave(self.grid.size)
        return torch.column_stack([channel, points]).to(self.values.device)

    @property
    def order(self) -> Tensor:
        """The values from coarse to fine, with each point's channels together."""
        points = coarse_to_fine(self.grid.unit_points)
        order = points[:, None] + torch.arange(self.channel_count, device="cpu") * self.grid.size
        return order.flatten().to(self.values.device)


def read_examples(data: Any, grid: Grid | None) -> Examples:
    if grid is not None and not isinstance(grid, Grid):
        raise TypeError(f"grid must be a Grid, such as Grid((96,)), not {type(grid).__name__}")
    channels = None
    if isinstance(data, pd.DataFrame):
        data = from_pandas(data)
    if isinstance(data, xr.Dataset):
        data = data.to_dataarray("channel").transpose(next(iter(data.values())).dims[0], ...)
    if isinstance(data, xr.DataArray) and data.ndim > 1:
        data, grid, channels = _from_labelled(data, grid)
    values = as_floats(data, "data").detach()
    grid = grid or _implied_grid(values.shape)
    if values.shape[-grid.ndim :] != grid.shape or values.ndim - grid.ndim not in (1, 2):
        raise ValueError(
            f"data on this grid must have shape (n, {str(grid.shape)[1:-1].rstrip(',')}), with "
            f"any channels after n, not {tuple(values.shape)}"
        )
    if values.ndim - grid.ndim == 2:
        channels = channels or tuple(range(values.shape[1]))
    check_size(values.shape[1:].numel())
    return Examples(_complete(values).flatten(1), grid, channels)


def hold_out(values: Tensor) -> Tensor:
    """A random mask over the examples. Copies stay together, so that validation does not leak."""
    kinds, kind = values.unique(dim=0, return_inverse=True)
    if len(kinds) < MIN_EXAMPLES:
        raise ValueError(f"fit needs at least {MIN_EXAMPLES} different examples, not {len(kinds)}")
    count = min(round(HELD_OUT_SHARE * len(kinds)), MAX_HELD_OUT)
    return (torch.randperm(len(kinds), device=values.device) < count)[kind]


def _from_labelled(data: xr.DataArray, grid: Grid | None) -> tuple[np.ndarray, Grid, Channels]:
    """The first dimension counts functions. One with text labels, or "channel", is channels."""
    first, *dims = data.dims
    if grid is not None:
        axes = list(grid.names) if set(grid.names) <= set(dims) else dims[-grid.ndim :]
    else:
        axes = [dim for dim in dims if dim != "channel" and not is_text(data[dim].values)]
    others = [dim for dim in dims if dim not in axes]
    unlabelled = len(axes) > 1 and not all(dim in data.coords for dim in axes) and not others
    if not axes or len(others) > 1 or (grid is None and unlabelled):
        raise ValueError(
            f"cannot tell the axes from {dims}: an axis needs numbers or times as labels. "
            "Label them so, or pass grid="
        )
    data = in_order(data.transpose(first, *others, *axes), axes)
    if grid is None:
        coords = [data.indexes.get(dim, np.linspace(0, 1, data.sizes[dim])) for dim in axes]
        grid = Grid.from_coords(*coords, names=list(map(str, axes)))
    labels = data[others[0]].values.tolist() if others else []
    channels = tuple(label if isinstance(label, int) else str(label) for label in labels)
    if len(set(channels)) < len(channels):
        raise ValueError(f"the channels need different labels, not {channels}")
    return on_grid(data, grid).values, grid, channels or None


def _implied_grid(shape: torch.Size) -> Grid:
    if len(shape) < 2:
        raise ValueError(f"data must be (n, *function shape), not {tuple(shape)}")
    if len(shape) > 2:
        raise ValueError(
            f"cannot tell channels from axes in data of shape {tuple(shape)}: pass "
            f"grid=Grid({tuple(shape[1:])}) for one channel, or grid=Grid({tuple(shape[2:])}) "
            f"for {shape[1]}"
        )
    return Grid(shape[1])


def _complete(values: Tensor) -> Tensor:
    if values.isinf().any():
        raise ValueError(f"data hold an infinite value, first at {first_index(values.isinf())}")
    missing = values.isnan()
    empty = missing.flatten(1).all(1)
    missing[empty] = False
    if missing.any():
        raise ValueError(
            f"data have gaps (NaN), first at {first_index(missing)}, and fit needs complete "
            f"functions: fill or drop the {int(missing.flatten(1).any(1).sum())} that have them"
        )
    if empty.any():
        warnings.warn(f"left out {int(empty.sum())} examples that hold no value", stacklevel=4)
        return values[~empty]
    return values
