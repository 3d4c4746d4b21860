"""Functions that were each read at their own points: lists of pairs, and long tables."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.arrays import as_floats, from_text
from pyro_opflow.data.labels import Channels, by_channel, is_text
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.interpolation import stencil
from pyro_opflow.domains.sizes import MAX_DENSE

# The data's own coordinates make the grid if each point is read about FILLING times, or if they
# are at most MOST_POINTS along an axis of a curve, a field or a volume. Else it has EVEN_POINTS.
FILLING, MOST_POINTS, EVEN_POINTS = 5, (128, 32, 12), (64, 24, 10)
ROUNDING = 1e-6


class Table(NamedTuple):
    """One row for each point of each function."""

    function: np.ndarray  # Its position in `labels`.
    x: pd.DataFrame
    y: Tensor  # (row, channel)
    labels: pd.Index
    channels: Channels


class Scattered(NamedTuple):
    """Readings as weighted sums of a flattened function's values, in the order of functions."""

    function: Tensor
    corners: Tensor  # (reading, corner)
    weights: Tensor
    values: Tensor

    @classmethod
    def of(cls, table: Table, grid: Grid) -> "Scattered":
        row, channel = (~table.y.isnan()).nonzero().unbind(1)
        corners, weights = stencil(grid, table.x.iloc[row.cpu().numpy()], row.device)
        function = torch.tensor(table.function, device=row.device)[row]
        parts = function, (corners + channel * grid.size).T, weights.T, table.y[row, channel]
        order = function.argsort(stable=True)
        return cls(*(part[order] for part in parts))

    def where(self, kept: Tensor) -> "Scattered":
        return Scattered(*(part[kept] for part in self))

    def nearest(self, functions: int, size: int) -> tuple[Tensor, bool]:
        """The mean of the readings nearest to each value, and whether that loses nothing."""
        weight, corner = self.weights.max(1)
        places = self.function * size + self.corners.gather(1, corner[:, None])[:, 0]
        blank = self.values.new_full((functions * size,), torch.nan)
        values, highest = (
            blank.scatter_reduce(0, places, self.values, kind, include_self=False)
            for kind in ("mean", "amax")
        )
        # Rows that an export repeated say nothing new.
        whole = (weight > 1 - 1e-3).all() and (highest[places] == self.values).all()
        return values.view(functions, size), bool(whole)


def as_table(data: Any, channels: Channels) -> Table | None:
    """`data` as a table, if they are pairs or a long table."""
    if isinstance(data, list | tuple) and len(data) and all(map(_is_pair, data)):
        rectangular = all(isinstance(pair, list) for pair in data) and _one_shape(data)
        return None if rectangular else _from_pairs(data, channels)
    if not isinstance(data, pd.Series | pd.DataFrame) or data.index.nlevels < 2:
        return None
    table = data.to_frame() if isinstance(data, pd.Series) else data
    named = np.mean([is_text(from_text([label])) for label in table.columns]) > 0.5
    if table.shape[1] > 1 and not named:
        return None  # A wide table whose rows have several labels.
    function, labels = pd.factorize(table.index.get_level_values(0), sort=True)
    if (function < 0).any():
        raise ValueError(f"row {function.argmin()} of the table does not name its function")
    if table.shape[1] > 1:
        if channels and is_text(channels):
            if set(channels) != set(table.columns):
                raise ValueError(f"the prior's channels are {list(channels)}, not {list(table)}")
            table = table[list(channels)]
        channels = tuple(table.columns)
    y = [as_floats(table.iloc[:, i], f"column {n!r}").double() for i, n in enumerate(table.columns)]
    x = table.index.droplevel(0).to_frame(index=False)
    x = pd.DataFrame({name: from_text(column) for name, column in x.items()})
    return Table(function, x, torch.stack(y, 1), labels, channels if len(y) > 1 else None)


def implied_grid(table: Table) -> Grid:
    x = table.x[(~table.y.isnan()).any(1).cpu().numpy()]
    if x.shape[1] > 3:
        raise ValueError(f"the points have {x.shape[1]} coordinates, and a grid has at most three")
    if any(is_text(column) for _, column in x.items()):
        raise ValueError("the points' coordinates must be numbers or times, not text")
    axes = []
    for _, column in x.items():
        axis = pd.Index(column.dropna().unique()).sort_values()
        if len(axis) > 1:  # Coordinates that differ by rounding alone are one.
            axis = axis[np.r_[True, axis[1:] - axis[:-1] > (axis[-1] - axis[0]) * ROUNDING]]
        axes.append(axis)
    size = math.prod(map(len, axes))
    if size * table.y.shape[1] > MAX_DENSE or len(x) < FILLING * size:
        most, shares = MOST_POINTS[len(axes) - 1], np.linspace(0, 1, EVEN_POINTS[len(axes) - 1])
        axes = [
            a
            if len(a) <= most
            else pd.Index([*(a[0] + (a[-1] - a[0]) * s for s in shares[:-1]), a[-1]])
            for a in axes
        ]
    return Grid.from_coords(*axes, names=list(x.columns) if is_text(x.columns) else None)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(map(_is_sequence, item))


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _one_shape(pairs: Any) -> bool:
    return len({(len(part), *np.shape(part[:1])) for pair in pairs for part in pair}) == 1


def _from_pairs(pairs: Any, channels: Channels) -> Table:
    xs, ys, counts = [], [], []
    for number, (x, y) in enumerate(pairs):
        x = x.numpy(force=True) if isinstance(x, Tensor) else x
        x = (
            x
            if isinstance(x, pd.DataFrame)
            else pd.DataFrame(pd.Series(x).array if np.ndim(x) == 1 else x)
        )
        y = as_floats(by_channel(y, channels), f"y of function {number}").detach().double()
        counts.append(len(x))
        if y.ndim > 2 or y.shape[-1] != len(x):
            raise ValueError(
                f"function {number} has {len(x)} points, so its y must have shape ({len(x)},) or "
                f"(channels, {len(x)}), not {tuple(y.shape)}"
            )
        if len(x):
            xs.append(x)
            ys.append(y)
    if len({(frozenset(x.columns), y.shape[:-1]) for x, y in zip(xs, ys, strict=True)}) != 1:
        raise ValueError("the (x, y) pairs must hold readings, with the same axes and channels")
    y = torch.cat(ys, -1)
    if y.ndim == 2 and (channels is None or len(channels) != len(y)):
        channels = tuple(range(len(y)))
    function, labels = np.repeat(range(len(pairs)), counts), pd.RangeIndex(len(pairs))
    x = pd.concat(xs, ignore_index=True)
    return Table(function, x, torch.atleast_2d(y).T, labels, channels if y.ndim == 2 else None)
