"""A domain with a point at each crossing of its axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.devices import send
from pyro_opflow.domains.coordinates import (
    NUMBER,
    TEXT,
    ZONED,
    as_coordinates,
    as_numbers,
    kind_of,
    seconds_of,
)
from pyro_opflow.domains.domain import TURN, Domain, globe_among, names_for
from pyro_opflow.domains.interpolation import Stencil, is_mapped

SEAM = 1.5  # Longitudes go round the globe if they leave a gap of at most this many steps.


class Grid(Domain):
    """A grid with one to three axes.

    :param shape: The number of points along each axis.
    :param bounds: A ``(low, high)`` per axis, by default ``(0, 1)``. Both ends are grid points.
    :param names: The axes' names in results and plots.
    :param periods: One for each axis, as a list or by name, with None for an axis that has none.
        A time axis takes a duration, such as ``"24h"``. Points outside the period wrap.
    :param mask: An array of the grid's shape that is true where the function exists. In the other
        cells draws hold NaN, `log_prob` ignores them, and a reading is refused.
    :param sphere: Whether two axes are latitude and longitude in degrees, with distances on the
        sphere. They are those named so, or else the first two. Longitudes then wrap.

    >>> Grid((5,), bounds=[(0, 24)]).coords[0]
    array([ 0.,  6., 12., 18., 24.])
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        bounds: Any = None,
        names: Sequence[str] | None = None,
        *,
        periods: Any = None,
        mask: Any = None,
        sphere: bool = False,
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
        self._set(axes, names, periods, mask, sphere)

    @classmethod
    def from_coords(
        cls,
        *axes: Any,
        names: Sequence[str] | None = None,
        periods: Any = None,
        mask: Any = None,
        sphere: bool = False,
    ) -> Grid:
        """A grid from each axis's coordinates: numbers, datetimes or durations, evenly or not.

        Labelled coordinates bring their names.
        """
        grid = cls.__new__(cls)
        grid._set(axes, names, periods, mask, sphere)
        return grid

    def _set(self, axes: Sequence[Any], names: Any, periods: Any, mask: Any, sphere: bool) -> None:
        self.names = names_for([getattr(axis, "name", None) for axis in axes], names)
        axes = list(map(_axis, axes, self.names))
        self.zoned, self.aliases = tuple(kind_of(a) == ZONED for a in axes), (None,) * len(axes)
        self.coords = tuple(
            np.array(a.tz_localize(None) if kind_of(a) == ZONED else a) for a in axes
        )
        self.sphere = bool(sphere)
        self._check_globe()
        self.periods = self._periods(periods)
        self.mask = None if mask is None else self._mask(mask)

    def replace(self, **changes: Any) -> Grid:
        """With other `names`, `periods`, `mask` or `sphere`."""
        own = {"names": self.names, "mask": self.mask, "sphere": self.sphere}
        changes = own | {"periods": self.stated(self.periods)} | changes
        grid = Grid.from_coords(*map(self.index, range(self.ndim)), **changes)
        return grid.aliased(self.aliases).clocked(self.clock)

    def stated(self, periods: Sequence[float | None]) -> list[Any]:
        """`periods` as users state them, with durations in place of a time axis's seconds."""
        pairs = zip(periods, self.kinds, strict=True)
        return [own if not own or kind == NUMBER else pd.Timedelta(own, "s") for own, kind in pairs]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords))

    @property
    def dims(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, self.coords, strict=True))

    @property
    def is_box(self) -> bool:
        return self.size == np.prod(self.shape) and not any(self.turns)

    @property
    def points(self) -> Tensor:
        return self.flatten(torch.stack(torch.meshgrid(self.axes, indexing="ij"))).T.contiguous()

    @property
    def steps(self) -> Tensor:
        return torch.stack([axis.diff().abs().median() for axis in self.axes])

    @property
    def spacing(self) -> Tensor:
        cells = torch.tensor(self.shape, dtype=torch.float64, device="cpu") - 1
        return 1 / cells if self.is_box else (self.steps / self.extent)[self.axis_of]

    def stencil(self, columns: list[Tensor], device: torch.device, check: bool = True) -> Stencil:
        """Multilinear. Beside a masked cell, the other corners share its weight."""
        stencil = self._multilinear(columns, device, check)
        if self.mask is None:
            return stencil
        (corners, weights, places), cells = stencil, self.mask.ravel()
        exists, turns = (send(torch.tensor(a), device) for a in (cells, cells.cumsum() - 1))
        absent = ~exists[stencil.nearest]
        if check:
            self.refuse(absent, columns, "lies in a masked cell, such as land, with no function")
        weights = weights * exists[corners]
        weights = (weights / weights.sum(0)).masked_fill(absent, torch.nan)
        return Stencil(turns[corners].clamp(min=0), weights, places)

    def covers(self, columns: list[Tensor]) -> Tensor:
        if self.mask is None:
            return super().covers(columns)
        stencil = self._multilinear(columns, columns[0].device, False)
        exists = torch.tensor(self.mask.ravel(), device=columns[0].device)
        return exists[stencil.nearest] | stencil.weights[0].isnan()

    def part(self, points: Tensor) -> Grid:
        kept = torch.zeros(self.size, device="cpu").index_fill(0, points.cpu(), 1)
        return self.replace(mask=self.unflatten(kept) == 1)

    def describe(self, point: int) -> str:
        cell, parts = point if self.mask is None else np.flatnonzero(self.mask)[point], []
        for axis, step in enumerate(np.unravel_index(cell, self.shape)):
            labels = self.index(axis) if (alias := self.aliases[axis]) is None else alias
            label = f"{labels[step]:g}" if labels.dtype.kind == "f" else labels[step]
            parts.append(f"{self.alias_names[axis]} = {label}")
        return ", ".join(parts)

    def _multilinear(self, columns: list[Tensor], device: torch.device, check: bool) -> Stencil:
        corners = torch.zeros(1, 1, dtype=torch.long, device=device)
        weights = torch.ones(1, 1, dtype=torch.float64, device=device)
        places = [send(column, device).double() for column in columns]
        on_globe = self._on_globe(places, check)
        for number, (axis, turn) in enumerate(zip(self.axes, self.turns, strict=True)):
            count, sign = len(axis), 1 if axis[0] < axis[-1] else -1
            axis, column = sign * axis, sign * places[number]
            if period := self.periods[number]:
                axis = torch.cat([axis, axis[:1] + period])
            low, high = axis[0].item(), axis[-1].item()
            # An end of the domain may have been rounded to float32 on its way here.
            size = max(abs(low), abs(high))
            rounding = min(size * 2**-23, 1e-3 * (high - low))
            slack = max(rounding, size * torch.finfo(columns[number].dtype).eps)
            if turn:
                column = (column - (low - slack)) % turn + (low - slack)
            if number in self.globe[:1] and self.periods[self.globe[1]]:
                step = self.steps[number].item()  # The last row stands in for a pole beside it.
                low, high = (
                    pole if abs(pole - end) <= step else end
                    for pole, end in ((-TURN / 4, low), (TURN / 4, high))
                )
            inside = (column >= low - slack) & (column <= high + slack) & on_globe
            if check and not is_mapped(inside) and not inside.all():
                ends = self.index(number)
                cause = f"axis {ends.name!r} runs from {ends.min()} to {ends.max()}"
                self._refuse_outside(~inside, places, cause)
            axis = send(axis, device)
            left = torch.searchsorted(axis, column.detach(), right=True) - 1
            left = left.clamp(0, len(axis) - 2)
            share = (column - axis[left]) / (axis[left + 1] - axis[left])
            share = share + (share.clamp(0, 1) - share).detach()
            share = torch.where(inside, share, torch.nan)
            corners = torch.cat([corners * count + left, corners * count + (left + 1) % count])
            weights = torch.cat([weights * (1 - share), weights * share])
        return Stencil(corners, weights, torch.stack(places))

    def _periods(self, periods: Any) -> tuple[float | None, ...]:
        if isinstance(periods, pd.Series) and not isinstance(periods.index, pd.RangeIndex):
            periods = periods.dropna().to_dict()
        if isinstance(periods, Mapping) and set(periods) <= set(self.names):
            periods = list(map(periods.get, self.names))
        if periods is None or (self.ndim == 1 and not np.ndim(periods)):
            periods = [periods] * self.ndim
        if np.ndim(periods) != 1 or len(periods) != self.ndim:
            raise ValueError(
                f"periods needs a period or None for each of the axes {list(self.names)}; got "
                f"{periods}"
            )
        return tuple(self._period(axis, own) for axis, own in enumerate(periods))

    def _period(self, axis: int, period: Any) -> float | None:
        name, steps = self.names[axis], self.axes[axis].diff().abs()
        if axis in self.globe and period not in (None, TURN * (axis == self.globe[1]) or None):
            raise ValueError(f"on a sphere, axis {name!r} cannot have a period of {period}")
        is_longitude = axis in self.globe[1:]
        if period is None and not (is_longitude and TURN - steps.sum() <= SEAM * steps.max()):
            return None
        number = TURN if is_longitude else period
        if self.kinds[axis] != NUMBER:
            number = seconds_of(period, f"the period of axis {name!r}")
        if not isinstance(number, Real) or not np.isfinite(float(number)):
            raise ValueError(f"the period of axis {name!r} must be a finite number; got {period!r}")
        if (room := (float(number) - steps.sum()) / steps.min()) < 1e-3:
            ends = self.index(axis)
            cause = "is shorter than the axis" if room < -1e-3 else "makes its two ends one point"
            raise ValueError(
                f"axis {name!r} runs from {ends[0]} to {ends[-1]}, so a period of "
                f"{period or number} {cause}: the axis must stop a step before its period ends"
            )
        return float(number)

    def _mask(self, mask: Any) -> np.ndarray:
        if isinstance(mask, pd.DataFrame):
            counts = [own.equals(pd.RangeIndex(len(own))) for own in mask.axes]
            mask = mask.to_numpy() if all(counts) else xr.DataArray(mask)
        if isinstance(mask, xr.DataArray) and mask.ndim == self.ndim:
            if set(mask.dims) == set(self.names):
                mask = mask.transpose(*self.names)
            elif globe_among(mask.dims) == globe_among(self.names)[::-1] and self.ndim == 2:
                mask = mask.T if globe_among(mask.dims) else mask
            for axis, dim in enumerate(mask.dims):
                if dim in mask.indexes:
                    mask = mask.isel({dim: self._among(mask.indexes[dim], axis)})
        cells = as_floats(mask, "mask").numpy(force=True)
        if cells.shape != self.shape:
            raise ValueError(f"mask must have the grid's shape, {self.shape}, not {cells.shape}")
        if not np.isin(cells, (0, 1)).all() or cells.sum() < 2:
            raise ValueError(
                "mask must be true where the function exists, in at least 2 cells, and false "
                "elsewhere"
            )
        return cells.astype(bool)

    def _among(self, labels: pd.Index, axis: int) -> np.ndarray:
        """The position of each of an axis's points among a mask's labels."""
        own, theirs = self.axes[axis].numpy(), as_coordinates(labels)
        if kind_of(theirs) == self.kinds[axis]:
            theirs, slack = as_numbers(theirs, self.index(axis)[0]), 0.01 * abs(np.diff(own)).min()
            if turn := self.turns[axis]:
                theirs = (theirs - own.min() + slack) % turn + own.min() - slack
            order = theirs.argsort()
            found = order[np.searchsorted(theirs[order], own - slack).clip(max=len(order) - 1)]
            if (abs(theirs[found] - own) <= slack).all():
                return found
        raise ValueError(
            f"the mask's labels lack points of axis {self.names[axis]!r}. To go by position, pass "
            "bare values"
        )

    def __repr__(self) -> str:
        axes = zip(self.names, map(pd.Index, self.coords), self.periods, strict=True)
        parts = [
            f"{name}: {len(own)} from {own[0]} to {own[-1]}"
            + f" with period {period}" * bool(period)
            for name, own, period in axes
        ]
        parts += [f"{self.size} cells unmasked"] * (self.mask is not None)
        return f"Grid({', '.join(parts + ['on the sphere'] * self.sphere)})"


def spans_the_globe(grid: Grid) -> bool:
    """Whether its axes are named for latitude and longitude, and the longitudes close a circle."""
    if not (globe := globe_among(grid.names)) or {grid.kinds[i] for i in globe} != {NUMBER}:
        return False
    latitudes, steps = grid.axes[globe[0]], grid.axes[globe[1]].diff().abs()
    closes = 1e-3 * steps.min() < TURN - steps.sum() <= SEAM * steps.max()
    return bool(closes and latitudes.abs().max() <= TURN / 4)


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
