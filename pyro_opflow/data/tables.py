"""Functions that were each read at their own points: long tables, and lists of pairs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.labelled import CONTAINERS, Labelled, brief, is_sequence, named_among, padding
from pyro_opflow.data.matching import Channels, channels_from, in_channels
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.points import locate
from pyro_opflow.data.readings import listed, read_values, stencil_for
from pyro_opflow.data.stations import by_label
from pyro_opflow.domains.coordinates import as_coordinates, as_numbers, is_text, numbered
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.points import Points
from pyro_opflow.domains.sizes import MAX_DENSE

# The data's own coordinates make the grid if each point is read about FILLING times, or if they
# are at most MOST_POINTS along an axis of a curve, a field or a volume. Else it has EVEN_POINTS.
FILLING, MOST_POINTS, EVEN_POINTS = 5, (128, 32, 12), (64, 24, 10)
RARE = 10  # A point is rare if the typical reading's point is read this many times as often.
STRAY_SHARE = 0.02
FAR = 10  # A stray point may not stretch an axis this many times.


class Table(NamedTuple):
    """One row for each point of each function."""

    function: np.ndarray  # Its position in `labels`, or -1 if the row names none.
    x: pd.DataFrame
    y: Tensor  # (channel, row)
    labels: pd.Index
    channels: Channels

    def observations(self, grid: Domain | None, strict: bool = True) -> Observations:
        read = (~self.y.isnan()).any(0).numpy(force=True)
        x = self.x[read]
        if not isinstance(grid, Points):  # Its labels are no coordinates.
            x = pd.DataFrame({name: as_coordinates(own) for name, own in x.items()})
        if (lacking := (self.function[read] < 0) | x.isna().any(axis=1).to_numpy()).any():
            row = np.flatnonzero(read)[lacking.argmax()]
            raise ValueError(f"row {row} of the table does not name its function or its point")
        grid = grid or _implied_grid(x, len(self.y))
        y = self.y[:, torch.from_numpy(read).to(self.y.device)]
        columns = locate(grid, x)
        y = y if strict else y.where(grid.covers(columns).to(y.device), torch.nan)
        readings, _, row = listed(grid, stencil_for(grid, columns, y), y)
        owners = torch.tensor(self.function[read], device=row.device)[row]
        return Observations.listing(owners, readings, grid, self.channels, self.labels).tidied()


def is_long(data: Any, grid: Domain | None = None) -> bool:
    """A wide table's rows may have several labels too, but its columns are points."""
    if not isinstance(data, pd.Series | pd.DataFrame) or data.index.nlevels < 2:
        return False
    if isinstance(data, pd.Series) or data.shape[1] == 1:
        return True
    if isinstance(grid, Points) and by_label(data.columns, grid) is not None:
        return False
    alias = grid and grid.aliases[0]
    known = alias is not None and data.columns.isin(alias).any()
    if grid and grid.shape == data.shape[1:] and data.index.names[-1] != grid.names[0]:
        known = known or not is_text(numbered(as_coordinates(data.columns)))
    return not known and named_among(data.columns).mean() > 0.5


def is_pairs(data: Any) -> bool:
    if not isinstance(data, list | tuple) or not len(data) or not all(map(_is_pair, data)):
        return False
    # Nested lists of one shape are an array with two channels.
    plain = all(
        isinstance(own, list) and not isinstance(own[1], (*CONTAINERS, Mapping)) for own in data
    )
    return not plain or len({(len(part), *np.shape(part[:1])) for own in data for part in own}) > 1


def from_long(data: pd.Series | pd.DataFrame, channels: Channels) -> Table:
    table = data.to_frame() if isinstance(data, pd.Series) else data.loc[:, ~padding(data)]
    function, labels = pd.factorize(table.index.get_level_values(0), sort=True)
    remedy = "select the readings' columns alone, and pass this one as covariates= if it matters"
    y = Labelled.of(table, "data", remedy).values.double().T
    if channels and (len(y) > 1 or len(channels) > 1):
        y = in_channels(y, 0, table.columns, channels)
    elif len(y) > 1:
        channels = channels_from(table.columns, len(y))
    x = table.index.droplevel(0).to_frame(index=False)
    return Table(function, x, y, labels.rename(table.index.names[0]), channels)


def from_pairs(pairs: Any, channels: Channels) -> Table:
    xs, ys = [], []
    for number, (x, y) in enumerate(pairs):
        own, names = read_values(x, y, channels, f"y of function {number}")
        x = x.numpy(force=True) if isinstance(x, Tensor) else x
        x = pd.DataFrame(pd.Series(x).array if np.ndim(x) == 1 else x)
        if own.ndim > 2 or own.shape[-1:] != (len(x),):
            raise ValueError(
                f"function {number} has {len(x)} points, so its y must have shape ({len(x)},) or "
                f"(channels, {len(x)}), not {tuple(own.shape)}"
            )
        if own.ndim == 2 and len(x) and (channels is None or len(channels) != len(own)):
            channels = channels_from(names, len(own))
        xs.append(x)
        ys.append(torch.atleast_2d(own).double())
    function = np.repeat(range(len(pairs)), list(map(len, xs)))
    xs, ys = [x for x in xs if len(x)], [y for y in ys if y.numel()]
    if len({(frozenset(x.columns), len(y)) for x, y in zip(xs, ys, strict=True)}) != 1:
        raise ValueError("the (x, y) pairs must hold readings, with the same axes and channels")
    x, y = pd.concat(xs, ignore_index=True), torch.cat(ys, 1)
    return Table(function, x, y, pd.RangeIndex(len(pairs)), channels)


def _implied_grid(x: pd.DataFrame, channels: int) -> Grid:
    if x.shape[1] > 3:
        raise ValueError(f"the points have {x.shape[1]} coordinates, and a grid has at most three")
    axes = [_implied_axis(pd.Index(column)) for _, column in x.items()]
    size = math.prod(map(len, axes))
    if size * channels > MAX_DENSE or len(x) < FILLING * size:
        most, shares = MOST_POINTS[len(axes) - 1], np.linspace(0, 1, EVEN_POINTS[len(axes) - 1])
        for number, axis in enumerate(axes):
            if len(axis) > most:
                inner = (axis[0] + (axis[-1] - axis[0]) * share for share in shares[:-1])
                axes[number] = pd.Index([*inner, axis[-1]])
    named = all(isinstance(name, str) for name in x.columns)
    return Grid.from_coords(*axes, names=list(x.columns) if named else None)


def _implied_axis(column: pd.Index) -> pd.Index:
    """The points that were read, less those that rounding or a stray time stamp made."""
    if is_text(column):
        raise ValueError(
            f"the points' coordinates must be numbers or times, not text: {brief(column.unique())}"
        )
    tally = column.value_counts().sort_index()
    if len(tally) < 2:
        return tally.index
    numbers = as_numbers(tally.index, tally.index[0])
    extent = numbers[-1] - numbers[0]
    rounding = np.minimum(2**-22 * np.abs(numbers[1:]) + 1e-15 * extent, 1e-3 * extent / len(tally))
    starts = np.flatnonzero(np.r_[True, np.diff(numbers) > rounding])
    numbers, counts = numbers[starts], np.add.reduceat(tally.to_numpy(), starts)
    for end, rest in (0, numbers[1:]), (-1, numbers[:-1]):
        far = len(rest) > 2 and numbers[-1] - numbers[0] > FAR * np.ptp(rest)
        if far and counts[end] < STRAY_SHARE * counts.sum():
            raise ValueError(
                f"a few readings lie at {tally.index[end]}, far from all the other points: drop "
                "those rows, or pass grid="
            )
    kept = RARE * counts > np.median(np.repeat(counts, counts))
    if kept.sum() > 1:
        steps = (numbers - numbers[kept][0]) / np.median(np.diff(numbers[kept]))
        kept |= np.abs(steps - steps.round()) < 1e-3
    kept[[0, -1]] = True
    # Rare points are strays only while they hold few of the readings.
    return tally.index[starts[kept] if counts[~kept].sum() < STRAY_SHARE * counts.sum() else starts]


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(map(is_sequence, item))
