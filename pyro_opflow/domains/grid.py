"""The points on which functions are held."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.domains.coordinates import (
    DATE,
    DURATION,
    NUMBER,
    TEXT,
    ZONED,
    as_coordinates,
    as_numbers,
    kind_of,
)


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
    aliases: tuple[pd.Index | None, ...]  # What the examples of a `fit` called an axis's points.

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
        default = own if named else _placeholders(len(axes))
        self.names = tuple([names] if isinstance(names, str) else map(str, names or default))
        if len(self.names) != len(axes) or len(set(self.names)) != len(axes):
            raise ValueError(f"{len(axes)} axes need {len(axes)} different names; got {names}")
        axes = list(map(_axis, axes, self.names))
        self.zoned, self.aliases = tuple(kind_of(a) == ZONED for a in axes), (None,) * len(axes)
        self.coords = tuple(
            np.array(a.tz_localize(None) if kind_of(a) == ZONED else a) for a in axes
        )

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
    def alias_names(self) -> list[Any]:
        """What the examples called each axis, or else its name."""
        pairs = zip(self.aliases, self.names, strict=True)
        return [getattr(alias, "name", None) or name for alias, name in pairs]

    @property
    def axes(self) -> list[Tensor]:
        """Each axis as float64 numbers. A time axis counts seconds from its first point."""
        second = np.timedelta64(1, "s")
        axes = (c.copy() if c.dtype.kind == "f" else (c - c[0]) / second for c in self.coords)
        return list(map(torch.from_numpy, axes))

    @property
    def kinds(self) -> list[str]:
        """What each axis holds."""
        kinds = {"f": NUMBER, "m": DURATION, "M": DATE}
        pairs = zip(self.coords, self.zoned, strict=True)
        return [ZONED if zoned else kinds[axis.dtype.kind] for axis, zoned in pairs]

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

    def index(self, axis: int) -> pd.Index:
        """An axis's coordinates, with its name and any time zone."""
        index = pd.Index(self.coords[axis], name=self.names[axis])
        return index.tz_localize("UTC") if self.zoned[axis] else index

    def label(self, axis: int, number: float) -> str:
        """A number along one of the `axes`, in the user's terms."""
        if self.kinds[axis] == NUMBER or not math.isfinite(number):
            return f"{number:g}"
        return str(self.index(axis)[0] + pd.Timedelta(seconds=number))

    def aliased(self, aliases: Sequence[pd.Index | None]) -> Grid:
        grid = copy.copy(self)
        grid.aliases = tuple(aliases)
        return grid

    @property
    def notes(self) -> dict[str, Any]:
        """What `coords` and `names` leave out, in a form that JSON holds."""
        aliases = [
            a if a is None else [a.name and str(a.name), [*map(str, a)]] for a in self.aliases
        ]
        return {"zoned": list(self.zoned), "aliases": aliases}

    def noted(self, zoned: Sequence[bool], aliases: Sequence[Any]) -> Grid:
        """A copy with those `notes`."""
        grid = self.aliased([own and as_coordinates(own[1]).rename(own[0]) for own in aliases])
        grid.zoned = tuple(zoned)
        return grid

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


def _axis(values: Any, name: str) -> pd.Index:
    if np.ndim(values) != 1 or len(values) < 2:
        raise ValueError(f"axis {name!r} must be a sequence of at least 2 coordinates")
    axis = as_coordinates(values)
    if kind_of(axis) == TEXT:
        raise ValueError(f"axis {name!r} needs real numbers or times, not {axis[0]!r} and so on")
    steps = np.diff(as_numbers(axis, axis[0]))
    if not np.isfinite(steps).all() or not ((steps > 0).all() or (steps < 0).all()):
        raise ValueError(f"the coordinates of axis {name!r} must be finite, distinct and in order")
    return axis
