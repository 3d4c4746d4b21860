"""Time-stamped readings, cut into one curve for each period."""

from __future__ import annotations

import copy
import re
from datetime import timezone
from typing import Any
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from pyro_opflow.data.labelled import Labelled
from pyro_opflow.data.matching import Channels
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.tables import from_long
from pyro_opflow.domains.coordinates import (
    DATE,
    DURATION,
    ZONED,
    as_coordinates,
    kind_of,
    seconds_of,
)
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.sizes import check_size

MONDAY = pd.Timestamp("1970-01-05")  # Periods start here, so that weeks do on Mondays.
MAX_VALUES = 2**28  # Periods times steps.


class Log:
    """Readings with time stamps, which `fit`, `impute`, `fill`, `check` and `log_evidence` take as
    one curve for each sensor and period.

    Periods follow the local clock, and each reading counts for the nearest step of its period.

    :param table: A `Series` or a `DataFrame` whose index holds the times, with a column for each
        sensor. Or its index has two levels, the sensor and the time, and the columns are channels.
    :param period: A duration, such as ``"1D"`` or ``"7D"``.

    >>> stamps = pd.date_range("2024-03-01", periods=8, freq="6h")
    >>> Log(pd.Series(range(8), stamps)).calendar.index.strftime("%d %b").tolist()
    ['01 Mar', '02 Mar']
    """

    def __init__(self, table: pd.Series | pd.DataFrame, period: Any = "1D") -> None:
        if not isinstance(table, pd.Series | pd.DataFrame):
            raise TypeError(f"a Log takes a pandas Series or DataFrame, not {type(table).__name__}")
        self.period = pd.Timedelta(seconds_of(period, "period"), "s")
        levels = [_times(table.index.get_level_values(i)) for i in range(table.index.nlevels)]
        timed = [i for i, own in enumerate(levels) if own is not None]
        if len(timed) != 1 or len(levels) > 2 or len(table) < 1 or self.period.value <= 0:
            raise ValueError(
                "a Log needs a positive period, and rows whose index is their time stamps, or a "
                "sensor and a time stamp: use set_index first"
            )
        stamps: Any = levels[timed[0]]
        if (unnamed := table.index.to_frame().isna().any(axis=1).to_numpy()).any():
            raise ValueError(
                f"row {unnamed.argmax()} of the log lacks its time stamp or its sensor"
            )
        remedy = "drop it, or if it names the sensors, use set_index(name, append=True)"
        Labelled.of(table, "the log", remedy)  # It names any column that holds no numbers.
        self.table, self._level = table, timed[0]
        self._stamps, self._clock = stamps, stamps.tz_localize(None)
        self._sensors = table.index.get_level_values(1 - timed[0]) if len(levels) > 1 else None

    @property
    def calendar(self) -> pd.DataFrame:
        """Covariates: each curve's `date` and, if that has a name, its `sensor`."""
        starts = _floor(self._clock, self.period), self._rounded(self._points(None))[0]
        labels = self._labels(starts[0].append(starts[1]), 2)
        calendar = labels.to_frame()[labels.names[::-1]]
        name = self.table.name if self.table.ndim == 1 else self.table.columns.to_flat_index()[0]
        if labels.nlevels == 1 and name is not None:
            calendar["sensor"] = [name] * len(calendar)
        return calendar

    def observations(self, grid: Domain | None, channels: Channels, learns: bool) -> Observations:
        """Unless it `learns`, periods with no row are curves with no reading."""
        points = self._points(grid)
        if grid and grid.clock and not learns:
            self._check_clock(grid.clock)
        starts, offsets = self._rounded(points)
        labels, table = self._labels(starts), pd.DataFrame(self.table)
        if self._sensors is not None:
            curves = labels.get_indexer(pd.MultiIndex.from_arrays([self._sensors, starts]))
        else:
            curves = labels.unique("date").get_indexer(starts)
            if (count := table.shape[1]) > 1:
                curves = (curves + len(labels) // count * np.arange(count)[:, None]).ravel()
                offsets = np.tile(offsets, count)
                table = pd.concat([own for _, own in table.items()], ignore_index=True).to_frame()
        if len(labels) * len(points) > MAX_VALUES:
            raise ValueError(
                f"the log runs from {self._stamps.min()} to {self._stamps.max()}, which makes "
                f"{len(labels):,} curves: drop any stray time stamps, or pass it in parts"
            )
        read = from_long(table.set_axis(pd.MultiIndex.from_arrays([curves, offsets])), channels)
        grid = grid or Grid.from_coords(points)
        grid = grid.clocked(_zone_name(self._stamps) or grid.clock) if learns else grid
        own = read._replace(function=curves, labels=labels).observations(grid)
        return own.select(own.counts.nonzero()[:, 0]) if learns else own

    def completed(self, grid: Domain) -> Log:
        """In the order of time, with an empty row for each step that has none."""
        points, stamps, parts = self._points(grid), self._stamps, []
        starts, offsets = self._rounded(points)
        rounded = stamps + (starts + offsets - self._clock)
        sensors = pd.Index(np.zeros(len(stamps))) if self._sensors is None else self._sensors
        for sensor, rows in pd.Series(sensors).groupby(sensors, observed=True).indices.items():
            periods = pd.date_range(starts[rows].min(), starts[rows].max(), freq=self.period)
            steps = pd.DatetimeIndex((periods.values[:, None] + points.values).ravel())
            # The clock skips some times, and shows others twice.
            first, second = (
                steps.tz_localize(stamps.tz, np.full(len(steps), summer), "NaT").dropna()
                for summer in (True, False)
            )
            steps = first.union(second).difference(rounded[rows])
            steps = steps[(steps > rounded[rows].min()) & (steps < rounded[rows].max())]
            times = stamps[rows].append(steps.as_unit(stamps.unit))
            parts.append(
                pd.DataFrame(
                    {"sensor": sensor, "time": times, "row": np.r_[rows, [-1] * len(steps)]}
                )
            )
        whole = pd.concat(parts, ignore_index=True)
        whole = whole.astype({"sensor": sensors.dtype, "row": int})
        names = ["time"] if self._sensors is None else ["sensor", "time"][:: 2 * self._level - 1]
        whole = whole.sort_values(names, kind="stable").set_index(names)
        table = self.table.reset_index(drop=True).reindex(whole.row)
        return Log(table.set_axis(whole.index.set_names(self.table.index.names)), self.period)

    def holding(self, table: pd.Series | pd.DataFrame) -> Log:
        """With other values in the same rows."""
        new = copy.copy(self)
        new.table = table
        return new

    def _check_clock(self, zone: str) -> None:
        """Stamps with no zone are taken to be on that clock."""
        own = self._stamps.tz
        if own and (self._stamps.tz_convert(zone).tz_localize(None) != self._clock).any():
            raise ValueError(
                f"the log's time zone is {own}, but the prior learned from a log in {zone}: "
                f"convert the table with tz_convert({zone!r}). For a place that keeps another "
                "clock, drop its zone with tz_localize(None)"
            )

    def _points(self, grid: Domain | None) -> pd.TimedeltaIndex:
        """The steps of a period: the grid's, or else those that most time stamps keep to."""
        if grid:
            points = grid.index(0)
            if grid.kinds != [DURATION] or not np.allclose(
                np.diff(points.append(points[:1] + self.period)) / self.period, 1 / grid.size
            ):
                raise ValueError(
                    f"a log with a period of {self.period} needs a grid of even steps through that "
                    f"time, as `fit` makes of such a log, not {grid}"
                )
            return points
        sensors = np.zeros(len(self.table)) if self._sensors is None else self._sensors
        steps = pd.Series(self._stamps).sort_values().groupby(pd.Series(sensors)).diff()
        steps = steps[steps > pd.Timedelta(0)]
        count = round(self.period / steps.median()) if len(steps) else 0
        if count < 2:
            raise ValueError(f"a period of {self.period} must hold at least two steps of the log")
        check_size(count)
        # The stamps' usual place within a step, to a sixtieth of it: a mean on the circle.
        step = self.period / count
        mean = np.exp(2j * np.pi * np.asarray((self._clock - MONDAY) % step / step)).mean()
        phase = step * (round(30 * np.angle(mean) / np.pi) % 60 * int(abs(mean) > 0.5)) / 60
        return pd.timedelta_range(phase, periods=count, freq=step, name="time")

    def _rounded(self, points: pd.TimedeltaIndex) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
        """Each row's period, and its step in that."""
        shifted = self._clock - points[0] + self.period / len(points) / 2
        starts = _floor(shifted, self.period)
        steps = np.asarray((shifted - starts) / self.period * len(points)).astype(int)
        return starts, points[steps]

    def _labels(self, starts: pd.DatetimeIndex, copies: int = 1) -> pd.Index:
        """Of all the periods from each sensor's first to its last."""
        if self._sensors is None:
            dates = pd.date_range(starts.min(), starts.max(), freq=self.period, name="date")
            sensors = pd.DataFrame(self.table).columns.to_flat_index().rename("sensor")
            if sensors.has_duplicates:
                raise ValueError(f"the log's sensors need different names, not {list(sensors)}")
            return pd.MultiIndex.from_product([sensors, dates]) if len(sensors) > 1 else dates
        ends = pd.Series(starts).groupby(np.tile(self._sensors, copies)).agg(["min", "max"])
        dates = {
            own: pd.Series(0, pd.date_range(*row, freq=self.period)) for own, row in ends.iterrows()
        }
        return pd.concat(dates, names=["sensor", "date"]).index


def _times(level: pd.Index) -> pd.DatetimeIndex | None:
    own = level if isinstance(level, pd.DatetimeIndex) else as_coordinates(level)
    if kind_of(own) != ZONED:
        return own if kind_of(own) == DATE else None
    try:
        return pd.DatetimeIndex(level)  # With its own clock, and not in UTC.
    except (TypeError, ValueError):
        raise ValueError(
            "the log's stamps have several offsets, but no time zone that says when its clocks "
            "change: convert them, as in pd.to_datetime(stamps, utc=True).tz_convert('Europe/Rome')"
        ) from None


def _zone_name(stamps: pd.DatetimeIndex) -> str | None:
    """A name that pandas reads back, whichever library made the time zone."""
    if (zone := stamps.tz) is None:
        return None
    if (offset := zone.utcoffset(None)) is not None:
        return str(timezone(offset))
    # dateutil names a zone only by its file.
    name = re.sub(r"^tzfile\('(?:.*zoneinfo/)?(.*)'\)$", r"\1", str(zone))
    return name if hasattr(zone, "key") or name in available_timezones() else None


def _floor(times: pd.DatetimeIndex, period: pd.Timedelta) -> pd.DatetimeIndex:
    return (MONDAY + (times - MONDAY).floor(period)).as_unit("ns")
