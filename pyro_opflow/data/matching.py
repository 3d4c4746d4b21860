"""Matching labels to the points of an axis, to channels and to rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.labelled import Dim, Labelled, brief, is_default, placed
from pyro_opflow.data.stations import alias_of, among
from pyro_opflow.domains.coordinates import (
    DURATION,
    NUMBER,
    TEXT,
    as_coordinates,
    as_numbers,
    check_calendar,
    is_text,
    kind_of,
    numbered,
)
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.points import Points

Channels = tuple[str | int, ...] | None

TOLERANCE = 0.01  # Of the distance to the next point.


def along(dim: Dim, grid: Domain, number: int) -> np.ndarray | None:
    """The position of each entry in a dimension of `grid`. None if they are taken in turn."""
    if isinstance(grid, Points):
        return among(dim, grid)
    return None if dim.labels is None else _on_axis(dim.labels, grid, number)


def _on_axis(labels: pd.Index, grid: Domain, axis: int) -> np.ndarray:
    """The position of each label: among those that `fit` saw, or else among the coordinates."""
    own, points, alias = as_coordinates(labels), grid.index(axis), grid.aliases[axis]
    check_distinct(own, labels)
    # A prior that knows its columns' names takes no others for their numbers.
    order = own if alias is not None and is_text(alias) else numbered(own)
    for wanted, known in (own, alias), (order, points):
        if known is not None and (places := _find(wanted, known)) is not None:
            return places
    if (turn := grid.turns[axis]) and kind_of(own) == kind_of(points) == NUMBER:
        start = points.min() - TOLERANCE * float(grid.steps[axis])
        if (places := _find((own - start) % turn + start, points)) is not None:
            return places
    in_turn = kind_of(order) != TEXT and order.is_monotonic_increasing
    if alias is None and _is_unit(points) and in_turn and len(own) == len(points):
        return np.arange(len(own))  # The grid says no more than how many points there are.
    raise ValueError(
        f"the data's labels {brief(labels)} are on other points than the grid's, "
        f"{brief(points if alias is None else alias)}. To go by position, pass bare values"
    )


def own_axis(dim: Dim) -> pd.Index:
    """Its labels in order, unless that would join the wrong ends of a day or of the globe."""
    labels: Any = dim.labels
    axis = numbered(as_coordinates(labels))
    check_distinct(axis, labels)
    if axis.is_monotonic_decreasing and (dim.name or set(axis) != set(range(len(axis)))):
        return axis
    if (falls := axis[1:] < axis[:-1]).sum() == 1:
        spelled = kind_of(axis) == DURATION and labels.dtype.kind != "m"
        if spelled and axis[-1] <= axis[0]:
            raise ValueError(
                f"the columns run from {labels[0]} to {labels[-1]}. If they pass midnight, go on "
                "with 24:00 and 25:00; if not, put them in order"
            )
        longitudes = str(dim.name).lower().startswith("lon") and kind_of(axis) == NUMBER
        if longitudes and np.diff(axis)[falls] < -180:
            raise ValueError(f"{dim.name!r} wraps around: add 360 to the longitudes after the jump")
    return axis.sort_values()


def alias_for(dim: Dim, grid: Domain, axis: int) -> pd.Index | None:
    """What examples call the points of an axis, where its coordinates do not say."""
    if isinstance(grid, Points):
        return alias_of(dim, grid)
    points, alias = grid.index(axis), grid.aliases[axis]
    if dim.labels is not None and len(dim.labels) == len(points):
        own = as_coordinates(dim.labels)
        order = numbered(own)
        if alias is not None and _find(own, alias) is not None:
            return alias
        if kind_of(order) == TEXT:
            check_calendar(own)
            return own
        if kind_of(own) != kind_of(points) or (_is_unit(points) and _find(own, points) is None):
            turns = order.get_indexer(own_axis(dim).sort_values())
            return own[turns[:: 1 if points.is_monotonic_increasing else -1]]
    remembers_name = dim.name and grid.ndim > 1 and not grid.is_named and alias is None
    return points.rename(dim.name) if remembers_name else alias


def check_distinct(own: pd.Index, labels: pd.Index) -> None:
    if own.has_duplicates:
        raise ValueError(
            f"the label {labels[own.duplicated()][0]!r} stands twice along one axis. A long table "
            "may hold repeated readings"
        )


def channel_dim(data: Labelled, channels: Channels) -> int | None:
    """The dimension that is named "channel", or whose labels name a channel."""
    names = [name for name in channels or () if isinstance(name, str)]
    for number, (name, labels, _) in enumerate(data.dims):
        if name == "channel" or (names and labels is not None and labels.isin(names).any()):
            return number
    return None


def in_channels(values: Tensor, dim: int, labels: pd.Index | None, channels: Channels) -> Tensor:
    """`values`, with `dim` in the order of `channels`. Those that it lacks are NaN."""
    if labels is None or channels is None:
        return values
    check_distinct(labels, labels)
    places = pd.Index(list(map(str, channels))).get_indexer(list(map(str, labels)))
    if (places >= 0).all():
        return placed(values, dim, places, len(channels))
    if any(list(own) == list(range(len(own))) for own in (labels, channels)):
        return values  # One side merely counts its channels.
    raise ValueError(f"the prior's channels are {list(channels)}, not {list(labels)}")


def channels_from(labels: pd.Index | None, count: int) -> Channels:
    own = range(count) if labels is None else labels.tolist()
    channels = tuple(label if isinstance(label, int) else str(label) for label in own)
    if len(set(channels)) < len(channels):
        raise ValueError(f"the channels need different labels, not {channels}")
    return channels


def by_name(entries: Mapping | pd.Series, names: Any, what: str, whose: str) -> list[Any]:
    """An entry for each of `names`, in their order."""
    entries = {str(name): entry for name, entry in entries.items()}
    if set(entries) != set(map(str, names or ())):
        raise ValueError(f"{what} names {list(entries)}, but the {whose} are {list(names or ())}")
    return [entries[str(name)] for name in names]


def rows_for(own: pd.Index | None, wanted: pd.Index | None, what: str, whose: str) -> Any:
    """An index that puts rows labelled `own` in the order of `wanted`."""
    if own is None or wanted is None or own.equals(wanted) or is_default(own) & is_default(wanted):
        return slice(None)
    for spell in pd.Index.to_flat_index, as_coordinates:
        ours, theirs = spell(own), spell(wanted)
        if ours.is_unique and ((rows := ours.get_indexer(theirs)) >= 0).all():
            return torch.from_numpy(rows)
    # Rows that were sorted keep their default labels, and so are never taken by position.
    overlap = own.dtype.kind in "iu" and wanted.dtype.kind in "iu" and own.isin(wanted).any()
    unordered = overlap and not (own.is_monotonic_increasing and wanted.is_monotonic_increasing)
    if len(own) == len(wanted) and (is_default(own) or is_default(wanted)) and not unordered:
        return slice(None)
    missing = wanted[~wanted.isin(own)]
    fault = f"lacks {brief(missing)}" if len(missing) else f"repeats {brief(own[own.duplicated()])}"
    raise ValueError(
        f"{what} is matched to {whose} by their labels, but {fault}. To go by position, pass "
        "bare values"
    )


def _find(own: pd.Index, known: pd.Index) -> np.ndarray | None:
    """The position of each of `own` among `known`, or None unless all match different ones."""
    if kind_of(own) != kind_of(known) or own.hasnans:
        return None
    if is_text(known):
        if known.str.lower().is_unique and own.str.lower().is_unique:
            known, own = known.str.lower(), own.str.lower()
        places = known.get_indexer(own)
        return places if (places >= 0).all() else None
    ours, theirs = as_numbers(own, known[0]), as_numbers(known, known[0])
    places, steps = pd.Index(theirs).get_indexer(ours, "nearest"), np.abs(np.diff(theirs))
    spacing = np.minimum(np.r_[steps[0], steps], np.r_[steps, steps[-1]])
    near = np.abs(ours - theirs[places]) <= TOLERANCE * spacing[places]
    return places if near.all() and len(set(places)) == len(places) else None


def _is_unit(points: pd.Index) -> bool:
    return kind_of(points) == NUMBER and np.array_equal(points, np.linspace(0, 1, len(points)))
