"""Labels as numbers, durations or dates, however they are spelled."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

NUMBER, DURATION, DATE, ZONED, TEXT = (
    "numbers",
    "durations or times of day, like '08:30'",
    "datetimes with no time zone",
    "datetimes with a time zone",
    "text",
)
CLOCK = r"(\d+)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?)?\s*(?:([AP])\.?M\.?)?"
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
WEEKDAYS = "mon tue wed thu fri sat sun"


def as_coordinates(labels: Any) -> pd.Index:
    """Floats, durations or datetimes (zoned ones in UTC) if all the labels are. Else text."""
    labels = labels.numpy(force=True) if isinstance(labels, Tensor) else labels
    index = pd.Index(labels, tupleize_cols=False).to_flat_index()
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.IntervalIndex):
        index = index.mid
    if index.dtype.kind in "biuf":
        return pd.Index(index.to_numpy(float, na_value=np.nan), name=index.name)
    if index.dtype.kind == "m":
        return pd.to_timedelta(index.to_numpy("m8[ns]")).rename(index.name)
    if isinstance(index, pd.DatetimeIndex):
        return (index.tz_convert("UTC") if index.tz else index).as_unit("ns")
    codes, distinct = pd.factorize(index)
    parsed = _parsed(pd.Index(list(distinct), tupleize_cols=False))
    return parsed.take(codes, fill_value=np.nan).rename(index.name)


def kind_of(coordinates: pd.Index) -> str:
    if isinstance(coordinates, pd.DatetimeIndex):
        return ZONED if coordinates.tz else DATE
    return {"f": NUMBER, "m": DURATION}.get(coordinates.dtype.kind, TEXT)


def is_text(labels: Any) -> bool:
    """Whether they are names, and no coordinates."""
    return kind_of(as_coordinates(labels)) == TEXT


def numbered(coordinates: pd.Index) -> pd.Index:
    """Names that differ by one number alone, such as week1 and week2, as those numbers."""
    if kind_of(coordinates) != TEXT:
        return coordinates
    parts = coordinates.str.lower().str.extract(r"^(\D*?)[ _]*(\d+(?:\.\d+)?)(\D*)$")
    alike = not parts.isna().any(axis=None) and len(parts[[0, 2]].drop_duplicates()) == 1
    # A dash may be a minus sign, so it leaves the order open.
    if not alike or parts[0].iloc[0].endswith("-"):
        return coordinates
    return pd.Index(parts[1].astype(float), name=coordinates.name)


def check_calendar(names: pd.Index) -> None:
    """Months and weekdays may start anywhere, but a pivot leaves them in alphabetical order."""
    for cycle in MONTHS.split(), WEEKDAYS.split():
        turns = pd.Index(cycle).get_indexer(names.str[:3].str.lower())
        if (turns >= 0).all() and (np.diff(turns, append=turns[0]) < 0).sum() > 1:
            raise ValueError(f"the labels {list(names)} are not in the calendar's order")


def as_numbers(coordinates: pd.Index, origin: Any) -> np.ndarray:
    """Times become seconds from `origin`."""
    if kind_of(coordinates) == NUMBER:
        return np.array(coordinates)
    try:
        return np.array((coordinates - origin) / pd.Timedelta(1, "s"))
    except OverflowError:
        raise ValueError("times may span 292 years at most: give the years as numbers") from None


def seconds_of(duration: Any, what: str) -> float:
    duration = f"1{duration}" if isinstance(duration, str) and duration.isalpha() else duration
    # Pandas would take a bare number for nanoseconds.
    spelled = isinstance(duration, str) and np.isnan(pd.to_numeric(duration, errors="coerce"))
    if not spelled and not isinstance(duration, timedelta | np.timedelta64):
        raise ValueError(f"{what} must be a duration, such as '3h'; got {duration!r}")
    clock = as_coordinates([duration])
    return pd.Timedelta(clock[0] if kind_of(clock) == DURATION else duration) / pd.Timedelta(1, "s")


def _parsed(distinct: pd.Index) -> pd.Index:
    if not pd.api.types.is_string_dtype(distinct.dtype):
        return as_coordinates(distinct)
    if distinct.empty:
        return distinct.astype(float)
    if pd.api.types.infer_dtype(distinct) in ("date", "datetime"):
        zoned = {getattr(label, "tzinfo", None) is not None for label in distinct}
        if len(zoned) == 1:
            return as_coordinates(pd.to_datetime(distinct, utc=zoned.pop()))
    text = pd.Index([str(label).strip() for label in distinct], dtype=object)
    for parse in _durations, _numbers, _dates:
        if (found := parse(text.str.upper())) is not None:
            return as_coordinates(found)
    return text


def _durations(text: pd.Index) -> pd.Index | None:
    if (
        text.str.fullmatch(r"([01]\d|2[0-4])[0-5]\d").all()
        and text.max() >= "01"
        and text.min() < "1"
    ):
        text = text.str[:2] + ":" + text.str[2:]  # As in 0830.
    if text.str.fullmatch(r"-?\d+ DAYS?,?( \+?[\d:.]+)?").all():  # As pandas writes them.
        return pd.to_timedelta(text.str.lower())
    if not (text.str.fullmatch(CLOCK) & text.str.contains("[:M]")).all():
        return None
    parts = text.str.extract(CLOCK)
    hours, minutes, seconds = (parts[i].astype(float).fillna(0) for i in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * (parts[3] == "P"))
    return pd.Index(pd.to_timedelta(3600 * hours + 60 * minutes + seconds, "s"))


def _numbers(text: pd.Index) -> pd.Index | None:
    numbers = pd.to_numeric(text, errors="coerce")
    return None if numbers.hasnans else numbers


def _dates(text: pd.Index) -> pd.Index | None:
    """A year needs its four digits, or any of the numbers might be the year."""
    fields = text.str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]\d{4}").astype(float)
    worded = text.str.contains(MONTHS.upper().replace(" ", "|")) & text.str.contains(r"\d{4}")
    if not (fields[0].notna().to_numpy() | worded | text.str.match(r"\d{4}[-/.]\d\d?\b")).all():
        return None
    day_first, month_first = (fields > 12).any()
    if day_first == month_first and (unsure := (fields[0] - fields[1]).abs() > 0).any():
        raise ValueError(
            f"dates such as {text[unsure][0]!r} may have the day or the month first: convert them "
            "with pd.to_datetime"
        )
    zoned = bool(text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[+-][\d:]+)$").all())
    for layout in "ISO8601", "mixed":
        with suppress(ValueError):
            return pd.to_datetime(text, format=layout, dayfirst=day_first, utc=zoned)
    return None
