"""Covariates in any container, as one row of numbers for each function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.data.covariate import Covariate
from pyro_opflow.data.labelled import is_default, joined
from pyro_opflow.data.log import Log
from pyro_opflow.data.matching import rows_for
from pyro_opflow.data.options import by_function
from pyro_opflow.data.points import row_labels
from pyro_opflow.data.tables import is_long
from pyro_opflow.domains.domain import Domain


def describe(table: Any, grid: Domain, data: Any, labels: pd.Index) -> list[Covariate]:
    """The covariates of the examples in `data`, which have these `labels`."""
    columns = _columns(table)
    sensors = columns.get("sensor") if isinstance(data, Log) and "date" in columns else None
    if isinstance(sensors, pd.Series) and sensors.nunique(dropna=False) == 1:
        del columns["sensor"]  # The calendar names a lone sensor too, which tells a prior nothing.
    if not columns:
        raise ValueError("covariates is empty: leave it out for a prior with none")
    counter = labels.name
    if isinstance(table, xr.Dataset) and counter not in table.dims:
        counter = next(iter(next(iter(columns.values())).dims), None)
    found = []
    for name, values in columns.items():
        if isinstance(values, xr.DataArray) and counter in values.dims:
            values = values.transpose(counter, ...)
        found.append(Covariate.of(name, _among(values, data, labels), grid))
    return found


def read_rows(
    table: Any, covariates: Sequence[Covariate], named: Mapping[str, Any] | None = None
) -> tuple[Tensor, pd.Index | None]:
    """``(..., number)``, with the `covariates` end to end; and the rows' labels, if any.

    A single value serves for all the rows. Columns that are no covariates are passed over.

    :param named: Columns in place of the table's.
    """
    names, named = [own.name for own in covariates], named or {}
    if strange := [name for name in named if name not in names]:
        raise ValueError(f"the prior has no covariates named {strange}, only {names}")
    columns = ({} if table is None else _columns(table, names)) | _columns(named, names)
    if lacking := [own.name for own in covariates if own.name not in columns]:
        raise ValueError(
            f"the covariates lack {lacking}; they have {list(columns)}. Give None or NaN for a "
            "value that is not known"
        )
    parts: dict[str, Tensor] = {}
    labels, first = None, ""
    for own in covariates:
        values, rows = own.read(columns[own.name])
        if values.ndim == 2 and rows is not None:
            if labels is None:
                labels, first = rows, own.name
            values = values[rows_for(rows, labels, f"covariate {own.name!r}", repr(first))]
        parts[own.name] = values
    shapes = {name: tuple(values.shape[:-1]) for name, values in parts.items()}
    if len(set(shapes.values()) - {()}) > 1 and not any(map(torch.is_tensor, columns.values())):
        raise ValueError(f"the covariates have different counts of rows: {shapes}")
    try:
        batch = torch.broadcast_tensors(*(values[..., 0] for values in _together(parts)))[0].shape
    except RuntimeError:
        raise ValueError(f"the covariates have different counts of rows: {shapes}") from None
    return torch.cat([values.expand(*batch, -1) for values in _together(parts)], -1), labels


def matched_rows(
    table: Any, covariates: Sequence[Covariate], data: Any, labels: pd.Index
) -> Tensor:
    """A row for each of the functions in `data`, which have these `labels`."""
    columns = _columns(table, [own.name for own in covariates])
    values, own = read_rows({n: _among(v, data, labels) for n, v in columns.items()}, covariates)
    if values.ndim > 2:
        raise ValueError(f"covariates needs one row for each function, not {values.shape[:-1]}")
    if values.ndim == 1:
        return values.detach().expand(len(labels), -1)
    values, rows = values.detach(), pd.Series(range(len(values)))
    if is_long(data):  # Its covariates may be repeated for each reading.
        kinds = values.nan_to_num(torch.inf).unique(dim=0, return_inverse=True)[1]
        rows = rows.groupby(kinds.numpy(force=True)).transform("first")
    rows = by_function(rows, own, data, labels, "covariates", "has more than one row of covariates")
    return values[rows.to_numpy(copy=True)]


def _columns(table: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """A table's columns by name. `names` are also looked for in its index or coordinates."""
    if isinstance(table, pd.DataFrame):
        if table.columns.has_duplicates:
            raise ValueError(f"covariates has two columns of one name: {list(table.columns)}")
        levels = [name for name in table.index.names if name in names]
        columns = {n: pd.Series(table.index.get_level_values(n), table.index) for n in levels}
        return columns | {str(name): _stacked(column) for name, column in table.items()}
    if isinstance(table, xr.Dataset):
        found = [*table.data_vars, *(name for name in table.coords if name in names)]
        return {str(name): table[name] for name in found}
    if isinstance(table, pd.Series | xr.DataArray) and table.name is not None:
        is_row = (
            isinstance(table, pd.Series)
            and str(table.name) not in names
            and table.index.isin(names).any()
        )
        table = table if is_row else {table.name: table}
    if not isinstance(table, Mapping | pd.Series):
        raise TypeError(
            "covariates must be a DataFrame, a Dataset or a dict of arrays by name, not "
            f"{type(table).__name__}"
        )
    columns = {str(name): _stacked(joined(own)) for name, own in table.items()}
    if not names and isinstance(table, pd.Series) and row_labels(table) is not None:
        raise TypeError("a Series of covariates needs a name")
    return columns


def _stacked(values: Any) -> Any:
    """A column or a list with an array or nothing in each cell, as one array."""
    is_column = isinstance(values, pd.Series) and values.dtype == object
    cells = list(values) if is_column or isinstance(values, list | tuple) else []
    shapes = {np.shape(cell) for cell in cells if isinstance(cell, list | tuple | np.ndarray)}
    shapes.discard(())
    if len(shapes) != 1:
        return values
    blank = np.full(shapes.pop(), np.nan)
    cells = [blank if np.ndim(cell) == 0 and pd.isna(cell) else cell for cell in cells]
    if not is_column:
        return cells
    array = xr.DataArray(as_floats(cells, f"covariate {values.name!r}").numpy())
    return (
        array if is_default(values.index) else array.assign_coords(dim_0=values.index.rename(None))
    )


def _together(parts: dict[str, Tensor]) -> Iterator[Tensor]:
    """The `parts` on one device, which is an accelerator if any of them is on one."""
    device = max((own.device for own in parts.values()), key=lambda own: own.type != "cpu")
    return (own.to(device) for own in parts.values())


def _among(values: Any, data: Any, labels: pd.Index) -> Any:
    """A covariate's `values`, without any labelled rows that belong to no example."""
    own = row_labels(values)
    if own is None or own.nlevels > 1 or not own.is_unique or len(own) <= len(labels):
        return values
    if is_default(labels) or (is_long(data) and len(own) == len(data)):  # These go by position.
        return values
    try:
        rows = rows_for(own, labels, "covariates", "the examples").numpy()
    except ValueError:  # `by_function` names the fault.
        return values
    return values[rows] if isinstance(values, xr.DataArray) else values.iloc[rows]
