"""What grids and sets of points have in common."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.arrays import DomainError
from pyro_opflow.domains.coordinates import DATE, DURATION, NUMBER, ZONED
from pyro_opflow.domains.interpolation import Stencil, is_mapped, nearest

TURN = 360.0
LATITUDES, LONGITUDES = ("lat", "latitude"), ("lon", "lng", "long", "longitude")


class Frame(NamedTuple):
    """The corner of the embedded points, each axis's extent, and the longitude that faces x."""

    corner: np.ndarray
    extent: np.ndarray
    meridian: float


class Domain:
    """The places where functions have values.

    A place has a coordinate along each *axis*. Users hold a function as an array with the
    dimensions `dims`, and everything else works on the flat list of its `size` values.

    :ivar names: Of the axes, as `coords` are their coordinates.
    :ivar periods: One for each axis, or None.
    :ivar sphere: Whether distances between latitudes and longitudes are taken on the sphere.
    :ivar aliases: What the examples of a `fit` called the entries of each dimension.
    :ivar clock: The time zone of the `Log` that a `fit` cut into periods, if it had one.
    """

    names: tuple[str, ...]
    coords: tuple[np.ndarray, ...]
    zoned: tuple[bool, ...]  # Whether an axis's datetimes came with a zone, and so are in UTC.
    periods: tuple[float | None, ...]
    sphere: bool
    aliases: tuple[pd.Index | None, ...]
    mask: np.ndarray | None = None
    clock: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one channel of a function, as users hold it."""
        raise NotImplementedError

    @property
    def dims(self) -> dict[str, np.ndarray]:
        """The name and the labels of each dimension of `shape`."""
        raise NotImplementedError

    @property
    def points(self) -> Tensor:
        """All places as ``(point, axis)``, in the order of a flat function."""
        raise NotImplementedError

    @property
    def steps(self) -> Tensor:
        """The usual distance between neighbours along each axis."""
        raise NotImplementedError

    def stencil(self, columns: list[Tensor], device: torch.device, check: bool = True) -> Stencil:
        """Interpolates at the places with these coordinates along each of the `axes`.

        A place outside the domain is an error. Without `check`, and under `torch.vmap`, where one
        member of a batch cannot raise, its weights are NaN.
        """
        raise NotImplementedError

    def part(self, points: Tensor) -> Domain:
        """The domain of some of the `points`, which are listed in order."""
        raise NotImplementedError

    def describe(self, point: int) -> str:
        """Where one of the `points` lies, in the user's words."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The count of axes."""
        return len(self.names)

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.mask is None else int(self.mask.sum())

    @property
    def is_box(self) -> bool:
        """Whether it is a whole grid, with plain distances."""
        return False

    @property
    def is_named(self) -> bool:
        return self.names != placeholders(self.ndim)

    @property
    def alias_names(self) -> list[Any]:
        """What the examples called each dimension, or else its name."""
        pairs = zip(self.aliases, self.dims, strict=True)
        return [getattr(alias, "name", None) or name for alias, name in pairs]

    def aliased(self, aliases: Sequence[pd.Index | None]) -> Self:
        domain = copy.copy(self)
        domain.aliases = tuple(aliases)
        return domain

    def clocked(self, clock: str | None) -> Self:
        domain = copy.copy(self)
        domain.clock = clock
        return domain

    # Coordinates.

    @property
    def axes(self) -> list[Tensor]:
        """The `coords` as float64 numbers. A time axis counts seconds from its first point."""
        second = np.timedelta64(1, "s")
        axes = (c.copy() if c.dtype.kind == "f" else (c - c[0]) / second for c in self.coords)
        return list(map(torch.from_numpy, axes))

    @property
    def kinds(self) -> list[str]:
        """What each axis holds."""
        kinds = {"f": NUMBER, "m": DURATION, "M": DATE}
        pairs = zip(self.coords, self.zoned, strict=True)
        return [ZONED if zoned else kinds[axis.dtype.kind] for axis, zoned in pairs]

    def index(self, axis: int) -> pd.Index:
        """An axis's coordinates, with its name and any time zone."""
        index = pd.Index(self.coords[axis], name=self.names[axis])
        return index.tz_localize("UTC") if self.zoned[axis] else index

    def label(self, axis: int, number: float) -> str:
        """A number along one of the `axes`, in the user's terms."""
        if self.kinds[axis] == NUMBER or not math.isfinite(number):
            return f"{number:g}"
        return str(self.index(axis)[0] + pd.Timedelta(seconds=number))

    def refuse(self, wrong: Tensor, columns: Sequence[Tensor], cause: str) -> None:
        """Raise for the first place that is `wrong`. Under `torch.vmap` it cannot, and passes."""
        if not is_mapped(wrong) and wrong.any():
            first = int(wrong.nonzero()[0])
            place = ", ".join(self.label(i, own[first].item()) for i, own in enumerate(columns))
            raise DomainError(f"point {first} of x ({place}) {cause}")

    def _refuse_outside(self, wrong: Tensor, columns: Sequence[Tensor], extent: str) -> None:
        """`refuse`, with a hint for a longitude that is counted the other way round the globe."""
        if is_mapped(wrong) or not wrong.any():
            return
        cause = f"is outside the domain: {extent}"
        for name, own, column in zip(self.names, self.coords, columns, strict=True):
            if name.lower() in LONGITUDES and own.dtype.kind == "f":
                given, low, high = column[wrong][0].item(), own.min(), own.max()
                if not low <= given <= high and (same := (given - low) % TURN + low) <= high:
                    cause += f". Write the longitude {given:g} as {same:g}"
        self.refuse(wrong, columns, cause)

    # Arrays and flat functions.

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """`shape`, with no room for masked cells."""
        return self.shape if self.mask is None else (self.size,)

    def covers(self, columns: list[Tensor]) -> Tensor:
        """False for the places in masked cells."""
        return torch.ones_like(columns[0], dtype=torch.bool)

    def flatten(self, values: Tensor) -> Tensor:
        """``(..., *shape)`` to ``(..., size)``."""
        values = values.flatten(-len(self.shape))
        if self.mask is None:
            return values
        return values[..., torch.from_numpy(np.flatnonzero(self.mask)).to(values.device)]

    def unflatten(self, values: Tensor) -> Tensor:
        """The way back, with NaN in masked cells."""
        if self.mask is not None:
            turns = torch.from_numpy(self.mask.cumsum() - 1).to(values.device)
            absent = torch.from_numpy(~self.mask.ravel()).to(values.device)
            values = values[..., turns].masked_fill(absent, torch.nan)
        return values.unflatten(-1, self.shape)

    # Distances.

    @property
    def globe(self) -> tuple[int, ...]:
        """The axes of latitude and longitude, on a sphere."""
        if not self.sphere:
            return ()
        first, second = (name.lower() for name in self.names[:2])
        is_reversed = first in (*LONGITUDES, "x") or second in LATITUDES
        return globe_among(self.names) or ((1, 0) if is_reversed else (0, 1))

    @property
    def turns(self) -> list[float | None]:
        """Each axis's period, or None. On a sphere, longitude always has one of 360."""
        return [TURN if i in self.globe[1:] else own for i, own in enumerate(self.periods)]

    @property
    def axis_of(self) -> list[int]:
        """For each coordinate that `embed` gives, the axis whose units it has."""
        return [axis for axis, turn in enumerate(self.turns) for _ in range(1 + bool(turn))]

    def embed(self, places: Tensor) -> Tensor:
        """``(..., axis)`` to coordinates in which distances are Euclidean.

        A periodic axis becomes a circle, and latitude and longitude a sphere. Distances are then
        chords, and short ones are in the axes' own units.
        """
        return self._embedded(places, self._frame.meridian) if any(self.turns) else places

    @property
    def extent(self) -> Tensor:
        """How far the embedded points reach, for each axis. Axes with one metric share it."""
        return torch.from_numpy(self._frame.extent.copy())

    def unit(self, places: Tensor) -> Tensor:
        """Embedded, and scaled so that the `points` lie in the unit cube."""
        frame = self._frame
        corner, extent = map(places.new_tensor, (frame.corner, frame.extent[self.axis_of]))
        return (self.embed(places) - corner) / extent

    @property
    def unit_points(self) -> Tensor:
        return rounded(self.unit(self.points))

    @property
    def spacing(self) -> Tensor:
        """The usual distance between neighbours, along each coordinate of `unit_points`."""
        return torch.full((len(self.axis_of),), self._spacing, dtype=torch.float64, device="cpu")

    @cached_property
    def _spacing(self) -> float:
        points = self.unit_points
        distances = (points[nearest(points, points, 2)[:, 1]] - points).norm(dim=1)
        return float(distances[distances > 0].median())

    @cached_property
    def _frame(self) -> Frame:
        points, meridian = self.points, 0.0
        if self.sphere:  # A region's east is then a coordinate, with a length scale of its own.
            meridian = float((1j * points[:, self.globe[1]].deg2rad()).exp().sum().angle())
        embedded = self._embedded(points, meridian).numpy()
        spans, extent = np.ptp(embedded, 0), np.zeros(self.ndim)
        np.maximum.at(extent, self.axis_of, spans)
        alike = list(self._isotropic)
        extent[alike] = extent[alike].max(initial=0)
        return Frame(embedded.min(0), extent, meridian)

    @property
    def _isotropic(self) -> Sequence[int]:
        return self.globe

    def _embedded(self, places: Tensor, meridian: float) -> Tensor:
        parts = []
        for axis, (own, turn) in enumerate(zip(places.unbind(-1), self.turns, strict=True)):
            if turn:
                radius: Any = turn / math.tau
                angle = own / radius
                if axis in self.globe:
                    angle = angle - meridian
                    radius = radius * places[..., self.globe[0]].deg2rad().cos()
                parts += [radius * angle.cos(), radius * angle.sin()]
            else:
                parts.append(own.deg2rad().sin().rad2deg() if axis in self.globe else own)
        return torch.stack(parts, -1)

    def _check_globe(self) -> None:
        if self.sphere and (self.ndim < 2 or {self.kinds[i] for i in self.globe} != {NUMBER}):
            raise ValueError("a sphere needs an axis of latitudes and one of longitudes")
        for latitudes in (self.coords[axis] for axis in self.globe[:1]):
            if abs(worst := latitudes[abs(latitudes).argmax()]) > TURN / 4:
                raise ValueError(
                    f"a latitude of {worst:g} is past the pole: on a sphere, give latitudes and "
                    "then longitudes, in degrees"
                )

    def _on_globe(self, columns: list[Tensor], check: bool) -> Tensor | bool:
        """Whether each place's latitude lies between the poles."""
        if not self.sphere:
            return True
        past = columns[self.globe[0]].abs() > TURN / 4
        if check:
            self.refuse(past, columns, "has a latitude past the pole")
        return ~past

    def _key(self) -> tuple:
        """What equal domains share."""
        cells = None if self.mask is None else self.mask.tobytes()
        coords = tuple((own.dtype.kind, *own.tolist()) for own in self.coords)
        return type(self), self.names, self.zoned, self.periods, self.sphere, coords, cells

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Domain) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.names, self.shape))


def check_domain(grid: Any) -> None:
    if not isinstance(grid, Domain):
        raise TypeError(
            f"grid must be a Grid, such as Grid((96,)), or Points, not {type(grid).__name__}"
        )


def rounded(unit_points: Tensor) -> Tensor:
    """Rounded to 24 bits, so that ties in distance do not depend on the user's units."""
    return (unit_points * 2**24).round() / 2**24


def globe_among(names: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the names for latitude and longitude, if both are there."""
    found = [
        [i for i, name in enumerate(names) if str(name).lower() in spellings]
        for spellings in (LATITUDES, LONGITUDES)
    ]
    return (found[0][0], found[1][0]) if all(found) else ()


def names_for(own: Sequence[Any], names: Sequence[str] | None) -> tuple[str, ...]:
    """The axes' names: `names` if given, else their `own` if all have one, else placeholders."""
    if not 1 <= len(own) <= 3:
        raise ValueError(f"a domain has one to three axes, not {len(own)}")
    named = all(isinstance(name, str) for name in own) and len(set(own)) == len(own)
    default = own if named else placeholders(len(own))
    chosen = tuple([names] if isinstance(names, str) else map(str, names or default))
    if len(chosen) != len(own) or len(set(chosen)) != len(own):
        raise ValueError(f"{len(own)} axes need {len(own)} different names; got {names}")
    return chosen


def placeholders(count: int) -> tuple[str, ...]:
    return ("x",) if count == 1 else tuple(f"x{i}" for i in range(count))
