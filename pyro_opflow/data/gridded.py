"""Functions that are held as arrays or wide tables, in the order of a grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.data.labelled import CONTAINERS, Dim, Labelled, brief, joined, placed, wide
from pyro_opflow.data.matching import (
    Channels,
    alias_for,
    along,
    by_name,
    channel_dim,
    channels_from,
    in_channels,
    own_axis,
)
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.stations import has_places, own_points
from pyro_opflow.domains.coordinates import as_coordinates, is_text, numbered
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.points import Points


def on_grid(
    data: Any, grid: Domain, channels: Channels, what: str, partial: bool = False
) -> Tensor:
    """Values as ``(..., channel, *grid.shape)``, with a channel dimension if there are `channels`.

    :param partial: Whether labelled data may lack dimensions, to broadcast along them.
    """
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        parts = [
            on_grid(own, grid, None, what, partial)
            for own in by_name(data, channels, what, "channels")
        ]
        parts = [
            part[(None,) * (len(grid.shape) - part.ndim)].to(parts[0].device) for part in parts
        ]
        return torch.stack(torch.broadcast_tensors(*parts), -len(grid.shape) - 1)
    if not isinstance(data := joined(data), CONTAINERS):
        return as_floats(data, what)
    own = Labelled.of(_unstacked(data, grid, channels), what)
    channel = channel_dim(own, channels)
    rest = [dim for dim in range(len(own.dims)) if dim != channel]
    axes = _named_axes(own, rest, grid)
    if not (partial and (not rest or any(dim is not None for dim in axes))):
        axes = list(_axes(own, rest, grid))
    event = [channel, *axes] if channels else axes
    spare = [dim for dim in rest if dim not in axes]
    if channels and channel is None and spare:
        event[0] = None if partial and own.values.shape[spare[-1]] != len(channels) else spare[-1]
    values, dims = own.values, own.dims
    for place, dim in enumerate(event):
        if dim is None:
            values, dims, event[place] = values[..., None], [*dims, Dim()], len(dims)
    batch = [dim for dim in range(len(dims)) if dim not in event]
    if not channels and channel is not None and values.shape[channel] == 1:
        batch.remove(channel)
    return _aligned(Labelled(values, dims).arranged([*batch, *event]), grid, channels)  # type: ignore[list-item]


def read_gridded(
    data: Any, grid: Domain | None, channels: Channels, learns: bool, strict: bool
) -> Observations:
    """Many functions. If it `learns`, their labels complete the grid, or make one."""
    is_table = isinstance(data := joined(data), pd.DataFrame)
    own = Labelled.of(wide(data) if is_table else data, "data")
    shape = tuple(own.values.shape)
    if len(shape) < 2:
        raise ValueError(f"data must be (n, *function shape), not {shape}")
    channel = channel_dim(own, channels) if len(shape) > 2 else None
    rest = [dim for dim in range(len(shape)) if dim != channel]
    if grid is None and (stations := _stations(own, rest)):
        axes, grid = stations
    elif grid is None:
        axes = _own_axes(own, rest, channel, is_table)
        grid = _own_grid([own.dims[dim] for dim in axes], [shape[dim] for dim in axes])
    elif len(rest) <= len(grid.shape):
        axes = []
    elif None in (axes := _named_axes(own, rest, grid)):  # type: ignore[assignment]
        axes = _axes(own, _telling(own, rest, len(grid.shape) + 1)[1:], grid)
    if learns and axes:
        grid = grid.aliased([alias_for(own.dims[dim], grid, i) for i, dim in enumerate(axes)])
    first, *others = [dim for dim in rest if dim not in axes]
    others = others if channel is None else [channel, *others]
    others = _telling(own, others, 1 if channel is not None or not learns else 0, 0)
    if axes and len(others) < 2:
        own = own.arranged([first, *others, *axes])
        if others and learns:
            channels = channels_from(own.dims[1].labels, own.values.shape[1])
        values = _aligned(own, grid, channels if others else None).detach()
        if values.shape[-len(grid.shape) :] == grid.shape:
            labels = data.index if is_table else own.dims[0].labels
            return Observations.gridded(values, grid, channels, labels, strict)
    raise ValueError(
        f"data on this grid must have shape (n, {str(grid.shape)[1:-1].rstrip(',')}), with "
        f"any channels after n, not {shape}"
    )


def _aligned(data: Labelled, grid: Domain, channels: Channels) -> Tensor:
    """The values in the order of `channels` and `grid`, whose dimensions must come last."""
    values = data.values
    for axis, dim in enumerate(data.dims[-len(grid.shape) :]):
        if (places := along(dim, grid, axis)) is not None:
            values = placed(values, axis - len(grid.shape), places, grid.shape[axis])
    if channels:
        values = in_channels(
            values, -len(grid.shape) - 1, data.dims[-len(grid.shape) - 1].labels, channels
        )
    return values


def _unstacked(data: Any, grid: Domain, channels: Channels) -> Any:
    """A table whose rows are points, with a dimension for each axis."""
    if isinstance(data, pd.Series | pd.DataFrame) and 1 < data.index.nlevels == len(grid.shape):
        return data.to_xarray()
    is_wide = isinstance(data, pd.DataFrame) and not data.columns.isin(channels or ()).any()
    return wide(data) if is_wide else data


def _named_axes(data: Labelled, dims: list[int], grid: Domain) -> list[int | None]:
    """For each axis, the dimension that has its name."""
    found = {data.dims[dim].name: dim for dim in dims if data.dims[dim].name is not None}
    pairs = zip(grid.dims, grid.alias_names, strict=True)
    sited = [dim for dim in dims if isinstance(grid, Points) and has_places(data.dims[dim], grid)]
    return [found.get(alias, found.get(name, sited[0] if sited else None)) for name, alias in pairs]


def _axes(data: Labelled, dims: list[int], grid: Domain) -> list[int]:
    """The dimension for each axis: by name, or else the last ones unless their names conflict."""
    if None not in (named := _named_axes(data, dims, grid)):
        return named  # type: ignore[return-value]
    wanted, names = grid.alias_names, [data.dims[dim].name for dim in dims[-len(grid.shape) :]]
    has_names = grid.is_named or wanted != list(grid.names)
    at_odds = any(name not in (None, own) for name, own in zip(names, wanted, strict=False))
    if len(dims) < len(grid.shape) or (len(grid.shape) > 1 and has_names and at_odds):
        raise ValueError(f"the data's dimensions are {names}, but the axes are {wanted}")
    return dims[-len(grid.shape) :]


def _telling(data: Labelled, dims: list[int], count: int, first: int = 1) -> list[int]:
    """`dims` without those that have one coordinate, as long as `count` of them remain."""
    dims = list(dims)
    for dim in dims[first:][::-1]:
        labels = data.dims[dim].labels
        if len(dims) > count and labels is not None and len(labels) == 1 and not is_text(labels):
            dims.remove(dim)
    return dims


def _stations(data: Labelled, rest: list[int]) -> tuple[list[int], Points] | None:
    """A dimension with its own places, if there is no other but for functions and channels."""
    dims = [dim for dim in rest[1:] if data.values.shape[dim] > 1]
    for dim in dims:
        others = [data.dims[other].labels for other in dims if other != dim]
        is_alone = all(labels is not None and is_text(labels) for labels in others)
        if is_alone and (points := own_points(data.dims[dim])):
            return [dim], points
    return None


def _own_axes(data: Labelled, rest: list[int], channel: int | None, is_table: bool) -> list[int]:
    """The first dimension counts functions, and one with text for labels is channels."""
    is_bare = [dim.name is None and dim.labels is None for dim in data.dims]
    dims = [dim for dim in rest[1:] if data.values.shape[dim] > 1 or is_bare[dim]]
    labels = {dim: data.dims[dim].labels for dim in dims}
    if len(dims) > 1 and all(is_bare):
        shape = tuple(data.values.shape)
        raise ValueError(
            f"cannot tell channels from axes in data of shape {shape}: pass "
            f"grid=Grid({shape[1:]}) for one channel, or grid=Grid({shape[2:]}) for {shape[1]}"
        )
    spell = numbered if is_table else as_coordinates
    text = [
        d for d, own in labels.items() if own is not None and is_text(spell(as_coordinates(own)))
    ]
    axes, others = [dim for dim in dims if dim not in text], len(text) + (channel is not None)
    unlabelled = len(axes) > 1 and any(labels[dim] is None for dim in axes)
    if not axes or others > 1 or (unlabelled and not others):
        found = [
            f"{name or 'columns'} {'' if own is None else brief(own)}"
            for name, own, _ in data.dims[1:]
        ]
        raise ValueError(
            f"cannot tell the axes from {', '.join(found)}: an axis needs numbers or times, like "
            "08:30, as labels. Label them so, or pass grid=. For a long table, "
            "set_index([function, axis]) first, such as the date and the time"
        )
    return axes


def _own_grid(dims: list[Dim], sizes: list[int]) -> Grid:
    axes = [
        np.linspace(0, 1, n) if d.labels is None else own_axis(d)
        for d, n in zip(dims, sizes, strict=True)
    ]
    names = [str(dim.name) for dim in dims]
    return Grid.from_coords(*axes, names=None if any(dim.name is None for dim in dims) else names)
