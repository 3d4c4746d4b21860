"""An array with the names and labels that its container gave it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.domains.coordinates import is_text

CONTAINERS = pd.Series, pd.DataFrame, xr.DataArray, xr.Dataset


class Dim(NamedTuple):
    """:ivar places: Any other numeric coordinates along it, such as those of stations."""

    name: Hashable = None
    labels: pd.Index | None = None
    places: pd.DataFrame | None = None

    @classmethod
    def of(cls, index: pd.Index) -> Dim:
        return cls(index.name, None if is_default(index) else index)


class Labelled(NamedTuple):
    values: Tensor
    dims: list[Dim]

    @classmethod
    def of(cls, data: Any, what: str, remedy: str = "drop it") -> Labelled:
        """A `Dataset`'s variables lie along a first dimension, named "channel".

        :param remedy: What to do about a table's column of text.
        """
        if isinstance(data := joined(data), xr.Dataset):
            dims = {name: variable.dims for name, variable in data.data_vars.items()}
            if len(set(map(frozenset, dims.values()))) != 1:
                raise ValueError(
                    f"each variable is a channel, so all need the same dimensions; got {dims}. "
                    "Make any others coordinates, with set_coords"
                )
            data = data.to_dataarray("channel").transpose("channel", *next(iter(dims.values())))
        if isinstance(data, xr.DataArray):
            names = [None if re.fullmatch(r"dim_\d", str(dim)) else dim for dim in data.dims]
            labels, places = map(data.indexes.get, data.dims), [_places(data, d) for d in data.dims]
            return cls(as_floats(data.values, what), list(map(Dim, names, labels, places)))
        if isinstance(data, pd.DataFrame):
            columns = [_numbers(column, remedy) for _, column in data.items()]
            values = torch.stack(columns, 1) if columns else as_floats(data, what)
            return cls(values, [Dim.of(data.index), Dim.of(data.columns)])
        values = as_floats(data, what)
        return cls(
            values, [Dim.of(data.index)] if isinstance(data, pd.Series) else [Dim()] * values.ndim
        )

    def arranged(self, dims: Sequence[int]) -> Labelled:
        """With `dims` alone, in that order. Any others have one entry."""
        spare = [dim for dim in range(len(self.dims)) if dim not in dims]
        values = self.values.permute([*spare, *dims])[(0,) * len(spare)]
        return Labelled(values, [self.dims[dim] for dim in dims])


def joined(data: Any) -> Any:
    """A list of labelled functions as one container. Others pass as they are."""
    if isinstance(data, list | tuple) and data:
        if all(isinstance(item, xr.DataArray | xr.Dataset) and item.indexes for item in data):
            return xr.concat(data, "function", coords="minimal", compat="override", join="outer")
        if all(isinstance(item, pd.Series) for item in data) and any(map(is_named, data)):
            names = [item.name for item in data]
            table = pd.concat(data, axis=1, ignore_index=True).T
            return table if None in names else table.set_axis(pd.Index(names, tupleize_cols=False))
    return data


def is_default(index: pd.Index) -> bool:
    """Whether it is what pandas gives to data that have no labels."""
    counts = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
    return counts and index.name is None


def is_named(entries: Any) -> bool:
    """Whether it is a `Series` with labels of its own."""
    return isinstance(entries, pd.Series) and not is_default(entries.index)


def is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple | Mapping) or getattr(item, "ndim", 0) > 0


def placed(values: Tensor, dim: int, places: np.ndarray, size: int) -> Tensor:
    """`values`, with entry i of `dim` moved to ``places[i]`` of `size`, and NaN in the others."""
    if np.array_equal(places, range(size)):
        return values
    shape = list(values.shape)
    shape[dim] = size
    index = torch.tensor(places, device=values.device)
    return values.new_full(shape, torch.nan).index_copy(dim % values.ndim, index, values)


def wide(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that hold the readings, in a table with one function in each row."""
    notes, blanks = extras(table)
    if notes.any():
        names = table.columns[notes].tolist()
        warnings.warn(f"left out the columns {names}: they hold no numbers", stacklevel=2)
    labels, kept = _column_labels(table), ~notes & ~blanks
    if kept.all():
        return table.set_axis(labels, axis=1)
    return table.iloc[:, kept].set_axis(pd.Index(labels[kept].tolist(), name=labels.name), axis=1)


def extras(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the columns whose label is no coordinate, and that hold text or nothing."""
    labels = _column_labels(table)
    named = named_among(labels)
    notes = np.array([own and _is_note(table.iloc[:, i]) for i, own in enumerate(named)], bool)
    if len(notes) and notes.all():
        raise ValueError("no column of the table holds numbers")
    few = (named & ~notes).sum() < (~notes).sum() / 2
    blanks = (named & few & table.isna().all().to_numpy()) | padding(table)
    if few and (strays := named & ~notes & ~blanks).any():
        raise ValueError(
            f"column {labels[strays][0]!r} holds numbers, but its label is no coordinate like the "
            "others': drop it, or make it the index"
        )
    return notes, blanks


def padding(table: pd.DataFrame) -> np.ndarray:
    """A mask of the empty columns that `read_csv` makes of trailing commas."""
    unnamed = np.array([str(label).startswith("Unnamed: ") for label in table.columns], bool)
    return unnamed & table.isna().all().to_numpy()


def named_among(labels: pd.Index) -> np.ndarray:
    """Which labels are names, and not numbers or times."""
    if not is_text(labels):
        return np.zeros(len(labels), bool)
    # A date may be ambiguous alone, though not among the others.
    dated = [bool(re.match(r"\d+[-/.]\d+[-/.]\d", str(label))) for label in labels]
    return np.array([not own and is_text([x]) for x, own in zip(labels, dated, strict=True)])


def label_text(label: Any, fraction_format: str = "") -> str:
    """A whole number is the same label whether or not a gap has made floats of its column."""
    if isinstance(label, float | np.floating):
        return str(int(label)) if float(label).is_integer() else format(label, fraction_format)
    return str(label)


def brief(labels: pd.Index) -> str:
    shown = list(labels) if len(labels) <= 6 else [*labels[:4], "...", labels[-1]]
    return f"[{', '.join(f'{x:.8g}' if isinstance(x, float) else str(x) for x in shown)}]"


def _numbers(column: pd.Series, remedy: str) -> Tensor:
    what = f"column {column.name!r}"
    try:
        return as_floats(column, what)
    except ValueError:
        text = column[[isinstance(cell, str) for cell in column]].astype(object)
        if not len(text := text[pd.to_numeric(text, errors="coerce").isna()]):
            raise
    if len(text) < column.count():
        remedy = "if that marks a gap, use pd.to_numeric(column, errors='coerce')"
    raise ValueError(f"{what} holds text, such as {text.iloc[0]!r}, and not readings: {remedy}")


def _places(data: xr.DataArray, dim: Hashable) -> pd.DataFrame | None:
    own = {n: c.values for n, c in data.coords.items() if c.dims == (dim,) and n != dim}
    own = {name: values for name, values in own.items() if values.dtype.kind in "iuf"}
    return pd.DataFrame(own) if own else None


def _column_labels(table: pd.DataFrame) -> pd.Index:
    labels = table.columns
    # `pivot` adds a level for a list of one value.
    return labels.droplevel(0) if labels.nlevels == 2 and len(labels.unique(0)) == 1 else labels


def _is_note(column: pd.Series) -> bool:
    present = column.dropna()
    if column.dtype.kind in "mM":
        return True
    return len(present) > 0 and pd.to_numeric(present, errors="coerce").isna().all()
