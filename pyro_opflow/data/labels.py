"""Matching pandas and xarray labels to a grid and its channels."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pyro_opflow.arrays import as_floats, from_text
from pyro_opflow.domains.grid import Grid

Channels = tuple[str | int, ...] | None


def from_pandas(table: pd.DataFrame | pd.Series) -> xr.DataArray:
    """A row of values, or a table of them. Text labels are read as numbers or times if all are."""
    if isinstance(table, pd.Series):
        return from_pandas(table.to_frame().T)[0]
    if table.columns.nlevels == 2 and len(table.columns.unique(0)) == 1:
        table = table.droplevel(0, axis=1)  # As `pivot` gives for a list of one value.
    table = _without_notes(table)
    columns = [as_floats(table.iloc[:, i], f"column {n!r}") for i, n in enumerate(table.columns)]
    values = np.stack([column.numpy() for column in columns], 1)
    name, labels = table.columns.name or "x", table.columns
    counting = isinstance(labels, pd.RangeIndex) and (labels.start, labels.step) == (0, 1)
    if counting and labels.name is None:
        return xr.DataArray(values, dims=("function", name))  # Positions, not labels.
    axis = from_text(labels)
    wraps = axis.dtype.kind == "m" and axis is not labels and (axis[1:] < axis[:-1]).sum() == 1
    if wraps and axis[-1] <= axis[0]:
        raise ValueError(
            f"the columns run from {labels[0]} to {labels[-1]}. If they pass midnight, go on with "
            "24:00 and 25:00; if not, put them in order"
        )
    return xr.DataArray(values, {name: (name, axis)}, ("function", name))


def _without_notes(table: pd.DataFrame) -> pd.DataFrame:
    """Less the columns that hold no number and whose label is no coordinate, such as comments."""
    labels = table.columns
    if pd.api.types.infer_dtype(from_text(labels)) not in ("string", "mixed", "mixed-integer"):
        return table
    named = np.array([is_text(from_text([label])) for label in labels])
    notes = np.array([own and _is_note(table.iloc[:, i]) for i, own in enumerate(named)])
    empty = named & table.isna().all().to_numpy() & (named.mean() < 0.5)
    if (strays := named & ~notes & ~empty).any() and strays.mean() < 0.5 * (~notes).mean():
        raise ValueError(
            f"column {labels[strays][0]!r} holds numbers, but its label is no coordinate like the "
            "others': drop it, or make it the index"
        )
    if notes.all():
        raise ValueError("no column of the table holds numbers")
    if notes.any():
        warnings.warn(
            f"left out the columns {labels[notes].tolist()}: they hold no numbers", stacklevel=2
        )
    kept = ~notes & ~empty
    return table.iloc[:, kept].set_axis(pd.Index(labels[kept].tolist(), name=labels.name), axis=1)


def _is_note(column: pd.Series) -> bool:
    present = column.dropna()
    numbers = (
        column.dtype.kind not in "mM" and pd.to_numeric(present, errors="coerce").notna().any()
    )
    return len(present) > 0 and not numbers


def from_dataset(data: Any) -> Any:
    """An xarray `Dataset`, with a channel for each variable. Others pass as they are."""
    if not isinstance(data, xr.Dataset):
        return data
    dims = {name: variable.dims for name, variable in data.data_vars.items()}
    if len(set(map(frozenset, dims.values()))) != 1:
        raise ValueError(f"each variable is a channel, so all need the same dimensions; got {dims}")
    return data.to_dataarray("channel")


def is_text(labels: Any) -> bool:
    return pd.api.types.infer_dtype(labels) == "string"


def in_order(data: xr.DataArray, dims: Sequence[Hashable]) -> xr.DataArray:
    """`data`, sorted along those of `dims` whose labels neither rise nor fall throughout."""
    for dim in dims:
        labels = data.indexes.get(dim)
        if labels is not None and not is_text(labels) and not labels.is_monotonic_decreasing:
            longitudes = str(dim).lower().startswith("lon") and labels.dtype.kind in "iuf"
            if longitudes and (np.diff(labels) < 0).sum() == 1 and np.diff(labels).min() < -180:
                raise ValueError(f"{dim!r} wraps around: add 360 to the longitudes after the jump")
            data = data if labels.is_monotonic_increasing else data.sortby(dim)
    return data


def on_grid(values: Any, grid: Grid, channels: Channels = None) -> Any:
    """Labelled functions, in the order of the grid's axes and points. Others pass as they are."""
    values = from_dataset(values)
    if isinstance(values, pd.Series) or (isinstance(values, pd.DataFrame) and grid.ndim == 1):
        values = from_pandas(by_channel(values, channels) if values.ndim == 2 else values)
    if not isinstance(values, xr.DataArray) or values.ndim < grid.ndim:
        return values
    if set(grid.names) <= set(values.dims):
        values = values.transpose(..., *grid.names)
    dims = values.dims[-grid.ndim :]
    values = in_order(values, dims)
    for dim, axis in zip(dims, grid.coords, strict=True):
        labels = values.indexes.get(dim)
        directed = labels is not None and len(labels) > 1 and not is_text(labels)
        if directed and labels.is_monotonic_increasing != (axis[0] < axis[-1]):
            values = values.isel({dim: slice(None, None, -1)})
        if directed:
            _check_labels(values.indexes[dim], axis)
    return by_channel(values, channels, -grid.ndim - 1)


def _check_labels(labels: pd.Index, axis: np.ndarray) -> None:
    """Labels of the grid's kind must be its own, unless either side merely counts its points."""
    kind = "f" if labels.dtype.kind in "iu" else labels.dtype.kind
    if kind != axis.dtype.kind or len(labels) != len(axis):
        return
    if kind == "f" and (np.array_equal(labels, range(len(axis))) or (axis[0], axis[-1]) == (0, 1)):
        return
    own = Grid.from_coords(labels).coords[0]
    if np.abs(own - axis).max() > 0.01 * np.abs(np.diff(axis)).min():
        wanted = pd.Index(axis)
        raise ValueError(
            f"the data's axis runs from {labels[0]} to {labels[-1]}, on other points than the "
            f"grid's, from {wanted[0]} to {wanted[-1]}. To go by position, pass bare values"
        )


def by_channel(values: Any, channels: Channels, position: int = 0) -> Any:
    """`values`, with the dimension that the channels' names label put in order at `position`.

    Channels that it lacks are NaN.
    """
    values = from_dataset(pd.Series(values) if isinstance(values, dict) else values)
    if channels is None or not is_text(channels):
        return values
    if isinstance(values, pd.Series) and (
        values.name in channels or set(values.index) <= set(channels)
    ):
        values = values.to_frame()
    if isinstance(values, pd.DataFrame):
        values = values.T if set(values.columns) & set(channels) else values
        named = values.index if is_text(values.index) else None
        arranged = values.reindex(list(channels)) if named is not None else values
    elif isinstance(values, xr.DataArray):
        dim = next(
            (
                d
                for d, i in values.indexes.items()
                if is_text(i) and (d == "channel" or set(i) & set(channels))
            ),
            None,
        )
        if dim is None:
            return values
        dims = [d for d in values.dims if d != dim]
        dims.insert(position % values.ndim, dim)
        named, arranged = (
            values.indexes[dim],
            values.reindex({dim: list(channels)}).transpose(*dims),
        )
    else:
        return values
    if named is not None and not set(named) <= set(channels):
        raise ValueError(f"the prior's channels are {list(channels)}, not {list(named)}")
    return arranged
