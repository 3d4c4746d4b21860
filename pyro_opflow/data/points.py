"""Users' points and lengths, as numbers along a grid's axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats, tensors_in
from pyro_opflow.data.labelled import brief, is_named
from pyro_opflow.data.matching import by_name, rows_for
from pyro_opflow.data.stations import by_label
from pyro_opflow.domains.coordinates import (
    DURATION,
    NUMBER,
    as_coordinates,
    as_numbers,
    is_text,
    kind_of,
    seconds_of,
)
from pyro_opflow.domains.domain import Domain, globe_among
from pyro_opflow.domains.points import Points


@dataclass(frozen=True)
class Times:
    """Numbers that stand for times or durations. They may be latent, and keep their gradients.

    :param values: How many of `unit` each one counts.
    :param unit: A duration, such as ``"h"`` or ``"15min"``.
    :param origin: The time that zero stands for. An axis of datetimes needs one, and on an axis
        of times of day it is midnight by default. A length scale has none.

    >>> Times(torch.tensor([1.5]), "h").seconds
    tensor([5400.], dtype=torch.float64)
    """

    values: Any
    unit: Any
    origin: Any = None

    @property
    def seconds(self) -> Tensor:
        return as_floats(self.values, "Times").double() * seconds_of(self.unit, "the unit of Times")


def locate(grid: Domain, x: Any) -> list[Tensor]:
    """Users' points, as an ``(m,)`` tensor along each of `grid.axes`."""
    columns = [_column(column, grid, axis) for axis, column in enumerate(_columns(grid, x))]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim > 1:
        shapes = [tuple(column.shape) for column in columns]
        raise ValueError(f"x needs coordinates of one shape (m,) along each axis, not {shapes}")
    return columns


def row_labels(x: Any) -> pd.Index | None:
    """The labels of the rows of a table or a list of points, if it has any."""
    if isinstance(x, Mapping) and not isinstance(x, xr.Dataset):
        x = next(iter(x.values()), None)
    if isinstance(x, xr.DataArray | xr.Dataset):
        return x.indexes.get(next(iter(x.dims), None))
    return x.index if isinstance(x, pd.Series | pd.DataFrame) else None


def lengths(grid: Domain, lengthscale: Any) -> Any:
    """A length scale with its durations in seconds. One for each axis comes as a list."""
    if isinstance(lengthscale, xr.DataArray) and lengthscale.indexes:
        lengthscale = lengthscale.to_series()
    if isinstance(lengthscale, Mapping) or is_named(lengthscale):
        lengthscale = by_name(lengthscale, grid.names, "lengthscale", "axes")
    listed = isinstance(lengthscale, list | tuple)
    if listed and len(lengthscale) == grid.ndim:
        return [_length(own, grid, axis) for axis, own in enumerate(lengthscale)]
    # One for all the axes must suit each of them.
    shared = lengthscale[0] if listed and len(lengthscale) == 1 else lengthscale
    return [_length(shared, grid, axis) for axis in range(grid.ndim)].pop()


def with_units(grid: Domain, numbers: list[float]) -> list[Any]:
    """The inverse of `lengths`."""
    pairs = zip(numbers, grid.kinds, strict=True)
    return [number if kind == NUMBER else Times(number, "s") for number, kind in pairs]


def _columns(grid: Domain, x: Any) -> list[Any]:
    if isinstance(x, xr.DataArray) and x.ndim == 2:
        x = x.to_pandas()
    if isinstance(x, dict):
        rows = row_labels(x)
        x = {
            n: own.iloc[rows_for(own.index, rows, n, "x")] if isinstance(own, pd.Series) else own
            for n, own in x.items()
        }
    if isinstance(grid, Points) and (found := _stations(grid, x)) is not None:
        return [axis[found] for axis in grid.axes]
    if isinstance(x, pd.DataFrame | Mapping):
        if grid.sphere and grid.ndim == 2 and (globe := globe_among(list(x))):
            return [x[list(x)[globe[i]]] for i in grid.globe]
        aliases = grid.names if isinstance(grid, Points) else grid.alias_names
        for names in grid.names, aliases:
            if all(name in x for name in names):
                return [x[name] for name in names]
        has_names = grid.is_named or list(aliases) != list(grid.names)
        at_odds = grid.ndim > 1 and has_names and all(isinstance(name, str) for name in x)
        if len(list(x)) != grid.ndim or at_odds:
            raise ValueError(f"the points' columns are {list(x)}, but the axes are {names}")
        return [column for _, column in x.items()]
    if isinstance(x, pd.MultiIndex):
        return _columns(grid, x.to_frame(index=False))
    if grid.ndim == 1 and isinstance(x, Times | pd.Series | pd.Index):
        return [x]
    bare = isinstance(x, Tensor) or set(grid.kinds) == {NUMBER}
    x = as_floats(x, "x") if bare else np.asarray(x, object if isinstance(x, list) else None)
    if grid.ndim == 1 and x.ndim <= 1:
        x = x.reshape(-1, 1)
    if x.ndim != 2 or x.shape[1] != grid.ndim:
        wanted = "(m,)" if grid.ndim == 1 else f"(m, {grid.ndim})"
        raise ValueError(f"x must have shape {wanted} on this grid, not {tuple(x.shape)}")
    return [x[:, axis] for axis in range(grid.ndim)]


def _stations(points: Points, x: Any) -> np.ndarray | None:
    """The positions of the points that `x` names by their labels, if it holds no coordinates."""
    has_name = False
    if isinstance(x, pd.DataFrame | Mapping):
        names = [name for name in x if name in points.alias_names or len(list(x)) == 1]
        has_places = set(points.names) <= set(x) or (points.sphere and globe_among(list(x)))
        has_name = bool(names) and names[0] in points.alias_names
        x = x[names[0]] if names and not has_places else None
    if x is None or isinstance(x, Tensor | pd.MultiIndex) or tensors_in(x) or np.ndim(x) != 1:
        return None
    is_real = np.asarray(x).dtype.kind == "f" != points.labels.dtype.kind
    if not has_name and (is_real or (points.ndim == 1 and not is_text(x))):
        return None
    if (found := by_label(x, points)) is None:
        raise ValueError(
            f"x must have shape (m, {points.ndim}), or hold labels among {brief(points.labels)}; "
            f"got {brief(pd.Index(np.asarray(x)))}"
        )
    return found


def _column(column: Any, grid: Domain, axis: int) -> Tensor:
    kind, name = grid.kinds[axis], grid.names[axis]
    if isinstance(column, Times) and kind != NUMBER:
        if column.origin is None and kind != DURATION:
            raise ValueError(f"axis {name!r} holds {kind}, so Times needs an origin")
        origin = pd.Timedelta(0) if column.origin is None else column.origin
        return torch.atleast_1d(column.seconds) + float(_column([origin], grid, axis))
    if isinstance(column, Tensor) and kind == NUMBER:
        return torch.atleast_1d(as_floats(column, "x"))
    got = "Times" if isinstance(column, Times) else "a tensor"
    if not isinstance(column, Times | Tensor):
        own = as_coordinates(column if np.ndim(column) else [column])
        if own.isna().all():
            return torch.from_numpy(np.full(len(own), np.nan))
        if kind_of(own) == kind:
            return torch.from_numpy(as_numbers(own, grid.index(axis)[0]))
        got = brief(own)
    hint = ". Numbers need a unit, as in opflow.Times(x, 'h')" * (kind != NUMBER)
    raise ValueError(f"x must hold {kind}, as axis {name!r} does; got {got}{hint}")


def _length(length: Any, grid: Domain, axis: int) -> Any:
    timed = isinstance(length, Times | str | timedelta | np.timedelta64)
    if timed != (grid.kinds[axis] != NUMBER):
        wanted = "a number" if timed else "a duration, such as '3h' or opflow.Times(scale, 'h')"
        raise ValueError(
            f"axis {grid.names[axis]!r} holds {grid.kinds[axis]}, so its lengthscale must be "
            f"{wanted}; got {length}"
        )
    if isinstance(length, Times):
        return length.seconds if isinstance(length.values, Tensor) else length.seconds.tolist()
    return seconds_of(length, "lengthscale") if timed else length
