"""Users' example functions, checked and brought to one form."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats, first_index
from pyro_opflow.data.labels import (
    Channels,
    by_channel,
    from_dataset,
    from_pandas,
    in_order,
    is_text,
    on_grid,
)
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.sizes import check_size
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.scattered import Scattered, as_table, implied_grid


def read_examples(data: Any, grid: Grid | None, names: Channels = None) -> Examples:
    """`names`, if given, are the channels in the order wanted."""
    if grid is not None and not isinstance(grid, Grid):
        raise TypeError(f"grid must be a Grid, such as Grid((96,)), not {type(grid).__name__}")
    if table := as_table(data, names):
        if table.y.isinf().any():
            label = table.labels[table.function[first_index(table.y.isinf())[0]]]
            raise ValueError(f"data hold an infinite value, first in function {label!r}")
        grid = grid or implied_grid(table)
        check_size(size := grid.size * table.y.shape[1])
        scattered = Scattered.of(table, grid)
        values, whole = scattered.nearest(len(table.labels), size)
        return Examples(values, grid, table.channels, table.labels, None if whole else scattered)
    channels = labels = None
    if isinstance(data, pd.DataFrame):
        data, labels = from_pandas(data), data.index
    if isinstance(data, xr.Dataset):
        data = from_dataset(data).transpose(next(iter(data.values())).dims[0], ...)
    if isinstance(data, xr.DataArray) and data.ndim > 1:
        first = data.dims[0]
        if data.ndim > 2 and (
            first == "channel"
            or (names and set(data[first].values) == set(names) and is_text(names))
        ):
            data = data.transpose(data.dims[1], ...)
        labels = data.indexes.get(data.dims[0], labels)
        data, grid, channels = _from_labelled(data, grid, names)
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
    if values.isinf().any():
        raise ValueError(f"data hold an infinite value, first at {first_index(values.isinf())}")
    labels = pd.RangeIndex(len(values)) if labels is None else labels
    return Examples(values.flatten(1), grid, channels, labels)


def channel_noise(noise: Any, examples: Examples, positive: bool = False) -> Tensor | None:
    """Users' `noise` as one sd for each channel."""
    if noise is None:
        return None
    if isinstance(noise, dict):
        if set(noise) != set(examples.channels or ()):
            raise ValueError(f"noise names {list(noise)}, but the channels are {examples.channels}")
        noise = [noise[channel] for channel in examples.channels or ()]
    sd = as_floats(by_channel(noise, examples.channels), "noise").detach().double().flatten()
    if len(sd) not in (1, examples.channel_count):
        raise ValueError(f"noise must be one number or one per channel, not {len(sd)} numbers")
    if not (sd.isfinite() & (sd >= 0)).all():
        raise ValueError(f"noise must be finite and not negative; got {sd.tolist()}")
    if positive and not sd.all():
        raise ValueError("noise must be positive: for exact readings, give a small one")
    return sd.expand(examples.channel_count).to(examples.values.device)


def _from_labelled(
    data: xr.DataArray, grid: Grid | None, names: Channels
) -> tuple[np.ndarray, Grid, Channels]:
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
            f"cannot tell the axes from {dims}, labelled {data[dims[-1]].values[:3]} and so on: "
            "an axis needs numbers or times, like 08:30, as labels. Label them so, or pass grid=. "
            "For a long table, set_index([function, axis]) first, such as the date and the time"
        )
    data = in_order(data.transpose(first, *others, *axes), axes)
    if grid is None:
        coords = [data.indexes.get(dim, np.linspace(0, 1, data.sizes[dim])) for dim in axes]
        grid = Grid.from_coords(*coords, names=list(map(str, axes)))
    if others and names and set(data[others[0]].values) == set(names):
        data = data.sel({others[0]: list(names)}) if others[0] in data.coords else data
    data = by_channel(data, names, 1)
    labels = data[others[0]].values.tolist() if others else []
    channels = tuple(label if isinstance(label, int) else str(label) for label in labels)
    if len(set(channels)) < len(channels):
        raise ValueError(f"the channels need different labels, not {channels}")
    data = on_grid(data, grid)
    for dim, axis in zip(data.dims[-grid.ndim :], grid.coords, strict=True):
        partial = dim in data.indexes and data.sizes[dim] < len(axis)
        if partial and data.indexes[dim].isin(axis).all():
            data = data.reindex({dim: axis})  # Points that the data lack are gaps.
    return data.values, grid, channels or None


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
