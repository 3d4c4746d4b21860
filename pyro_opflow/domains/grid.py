"""The points on which functions are held."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.arrays import as_floats, from_text


class Grid:
    """A grid with one to three axes.

    :param shape: The number of points along each axis.
    :param bounds: A ``(low, high)`` per axis, by default ``(0, 1)``. Both ends are grid points.
    :param names: The axes' names in results and plots.

    >>> Grid((5,), bounds=[(0, 24)]).coords[0]
    array([ 0.,  6., 12., 18., 24.])
    """

    coords: tuple[np.ndarray, ...]
    names: tuple[str, ...]
    zoned: tuple[bool, ...]  # Whether an axis's datetimes came with a zone, and so are in UTC.

    def __init__(
        self, shape: int | Sequence[int], bounds: Any = None, names: Sequence[str] | None = None
    ) -> None:
        sizes = np.atleast_1d(shape).tolist()
        if not all(isinstance(n, Integral) and int(n) >= 2 for n in sizes):
            raise ValueError(f"each axis needs a whole number of points, at least 2; got {shape}")
        ends = as_floats([(0, 1)] * len(sizes) if bounds is None else bounds, "bounds")
        ends = torch.atleast_2d(ends)
        if ends.shape != (len(sizes), 2) or not (ends[:, 0] < ends[:, 1]).all():
            raise ValueError(
                f"bounds need a (low, high), low < high, for each of {len(sizes)} axes; "
                f"got {bounds}"
            )
        axes = [np.linspace(a, b, n) for (a, b), n in zip(ends.tolist(), sizes, strict=True)]
        self._set_axes(axes, names)

    @classmethod
    def from_coords(cls, *axes: Any, names: Sequence[str] | None = None) -> Grid:
        """A grid from each axis's coordinates: numbers, datetimes or durations, evenly or not.

        Labelled coordinates bring their names.
        """
        grid = cls.__new__(cls)
        grid._set_axes(axes, names)
        return grid

    def _set_axes(self, axes: Sequence[Any], names: Sequence[str] | None) -> None:
        if not 1 <= len(axes) <= 3:
            raise ValueError(f"a grid has one to three axes, not {len(axes)}")
        own = [getattr(axis, "name", None) for axis in axes]
        named = all(isinstance(name, str) for name in own) and len(set(own)) == len(own)
        default, axes = own if named else _placeholders(len(axes)), list(map(from_text, axes))
        self.names = tuple([names] if isinstance(names, str) else map(str, names or default))
        if len(self.names) != len(axes) or len(set(self.names)) != len(axes):
            raise ValueError(f"{len(axes)} axes need {len(axes)} different names; got {names}")
        self.coords = tuple(map(_axis, axes, self.names))
        self.zoned = tuple(map(_has_zone, axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords))

    @property
    def ndim(self) -> int:
        return len(self.coords)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_named(self) -> bool:
        return self.names != _placeholders(self.ndim)

    @property
    def axes(self) -> list[Tensor]:
        """Each axis as float64 numbers. A time axis counts seconds from its first point."""
        return [_numbers(axis, axis, "coordinates") for axis in self.coords]

    @property
    def extent(self) -> Tensor:
        """The length of each axis."""
        return torch.stack([axis.max() - axis.min() for axis in self.axes])

    @property
    def points(self) -> Tensor:
        """All points as ``(point, axis)``, in the order of a flattened function."""
        return torch.cartesian_prod(*self.axes).reshape(self.size, self.ndim)

    @property
    def unit_points(self) -> Tensor:
        """`points`, in the unit cube, rounded so that the choice of units breaks no tie."""
        return ((self.points - self.points.amin(0)) / self.extent * 2**24).round() / 2**24

    def check_even(self) -> None:
        for name, steps in zip(self.names, (axis.diff() for axis in self.axes), strict=True):
            if (steps / steps.mean() - 1).abs().max() > 0.01:
                raise ValueError(
                    f"the paper's partitions need evenly spaced points, and axis {name!r} has "
                    "others: use the default partition"
                )

    def locate(self, x: Any) -> list[Tensor]:
        """Users' points, ``(m,)`` on a line or ``(m, axes)``, as an ``(m,)`` tensor per axis."""
        if isinstance(x, pd.DataFrame) and set(self.names) <= set(x.columns):
            columns = [x[name] for name in self.names]
        elif isinstance(x, pd.DataFrame) and x.shape[1] == self.ndim:
            if self.ndim > 1 and self.is_named and all(isinstance(name, str) for name in x.columns):
                raise ValueError(
                    f"the points' columns are {list(x)}, but the axes are {list(self.names)}"
                )
            columns = [column for _, column in x.items()]
        else:
            timed = any(axis.dtype.kind in "mM" for axis in self.coords)
            x = np.asarray(x) if timed and not isinstance(x, Tensor) else as_floats(x, "x")
            if self.ndim == 1 and x.ndim <= 1:
                x = x.reshape(-1, 1)
            if x.ndim != 2 or x.shape[1] != self.ndim:
                wanted = "(m,)" if self.ndim == 1 else f"(m, {self.ndim})"
                raise ValueError(f"x must have shape {wanted} on this grid, not {tuple(x.shape)}")
            columns = [x[:, i] for i in range(self.ndim)]
        columns = list(map(from_text, columns))
        for column, axis, zoned in zip(columns, self.coords, self.zoned, strict=True):
            dated = axis.dtype.kind == "M" and _times(column) is not None
            if dated and _has_zone(column) != zoned:
                raise ValueError(f"x must {'' if zoned else 'not '}have a time zone, like the grid")
        return [_numbers(c, axis, "x") for c, axis in zip(columns, self.coords, strict=True)]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Grid)
            and (self.names, self.zoned) == (other.names, other.zoned)
            and all(map(np.array_equal, self.coords, other.coords))
        )

    def __hash__(self) -> int:
        return hash((self.names, self.shape))

    def __repr__(self) -> str:
        axes = zip(self.names, map(pd.Index, self.coords), strict=True)
        return f"Grid({', '.join(f'{n}: {len(c)} from {c[0]} to {c[-1]}' for n, c in axes)})"


def _placeholders(count: int) -> tuple[str, ...]:
    return ("x",) if count == 1 else tuple(f"x{i}" for i in range(count))


def _times(values: Any) -> np.ndarray | None:
    """`values` as numpy datetimes (zoned ones in UTC) or durations, if that is what they are."""
    kind = None if isinstance(values, Tensor) else pd.api.types.infer_dtype(np.asarray(values))
    if kind in ("datetime", "datetime64", "date"):
        return pd.to_datetime(np.asarray(values), utc=True).tz_localize(None).to_numpy("M8[ns]")
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(np.asarray(values)).to_numpy("m8[ns]")
    return None


def _has_zone(values: Any) -> bool:
    return not isinstance(values, Tensor) and any(
        getattr(value, "tzinfo", None) for value in np.ravel(np.asarray(values))[:1]
    )


def _axis(values: Any, name: str) -> np.ndarray:
    if np.ndim(values) != 1 or len(values) < 2:
        raise ValueError(f"axis {name!r} must be a sequence of at least 2 coordinates")
    axis = _times(values)
    if axis is None:
        axis = as_floats(values, f"the coordinates of axis {name!r}").double().numpy(force=True)
    steps = _numbers(axis, axis, name).diff()
    if not steps.isfinite().all() or not ((steps > 0).all() or (steps < 0).all()):
        raise ValueError(f"the coordinates of axis {name!r} must be finite, distinct and in order")
    return axis.copy()


def _numbers(values: Any, axis: np.ndarray, what: str) -> Tensor:
    if axis.dtype.kind == "f":
        return as_floats(values, what)
    if isinstance(values, Tensor):
        return as_floats(values, what)  # Tensors cannot hold times, so these are seconds.
    times = _times(values)
    if times is None or times.dtype != axis.dtype:
        kind = "datetimes" if axis.dtype.kind == "M" else "durations or times of day, like '08:30'"
        raise ValueError(
            f"{what} must hold {kind}, as the grid's axis does; got {list(values)[:12]}"
        )
    return torch.from_numpy((times - axis[0]) / np.timedelta64(1, "s"))
