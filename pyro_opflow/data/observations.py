"""The one form that every container of readings is brought to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.arrays import first_index
from pyro_opflow.data.matching import Channels
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.sizes import check_size

NEAR = 1e-3  # Of a cell: a table's point this near to a grid point is taken to be that point.


class Readings(NamedTuple):
    """A list of readings; or a row of them for each function, with spare places at its end."""

    stencil: Stencil
    values: Tensor
    missed: Tensor | float = 0.0  # The variance of what the stencil leaves out.

    @property
    def present(self) -> Tensor:
        return self.stencil.weights.any(0)

    @property
    def at_points(self) -> Tensor:
        """Which readings lie so near a grid point that they count as readings of it."""
        return self.stencil.weights.amax(0) > 1 - NEAR

    def variances(self, noise: Tensor) -> Tensor:
        """The errors' variances, given that of the `noise` at each value; 1 in spare places."""
        return (noise[self.stencil.corners[0]] + self.missed).where(self.present, 1)

    def take(self, index: Tensor) -> Readings:
        missed = self.missed[index] if isinstance(self.missed, Tensor) else self.missed
        return Readings(self.stencil.take(index), self.values[index], missed)


@dataclass(frozen=True)
class Observations:
    """What was read of some functions.

    :ivar labels: Of the functions.
    :ivar values: ``(function, channels * points)``: readings at grid points, with NaN for gaps.
    :ivar others: A list of any other readings, such as repeats and those between grid points.
    :ivar owners: The function of each of those. It never falls.
    """

    grid: Domain
    channels: Channels
    labels: pd.Index
    values: Tensor
    others: Readings
    owners: Tensor

    @classmethod
    def gridded(
        cls, values: Tensor, grid: Domain, channels: Channels, labels: pd.Index | None, strict: bool
    ) -> Observations:
        """From an array. If it is `strict`, a value in a masked cell is refused."""
        check_size(grid.size * len(channels or [0]))
        labels = pd.RangeIndex(len(values)) if labels is None else labels
        if strict and grid.mask is not None:
            absent = ~torch.tensor(grid.mask, device=values.device)
            if (wrong := ~values.isnan() & absent).any():
                index = first_index(wrong)
                raise ValueError(
                    f"function {labels[index[0]]} has a reading in a masked cell, at position "
                    f"{index[-grid.ndim :]}: no function exists there, so make those values NaN"
                )
        none = values.new_zeros(0, dtype=torch.float64)
        others = Readings(Stencil.at(none.long(), none, grid.ndim), none)
        return cls(grid, channels, labels, grid.flatten(values).flatten(1), others, none.long())

    @classmethod
    def listing(
        cls, owners: Tensor, readings: Readings, grid: Domain, channels: Channels, labels: pd.Index
    ) -> Observations:
        """From a list of readings, which all stay among the `others`."""
        check_size(size := grid.size * len(channels or [0]))
        values = readings.values.new_full((len(labels), size), torch.nan)
        return cls(grid, channels, labels, values, readings, owners)

    def tidied(self) -> Observations:
        """A `listing` in any order, with a reading of each grid point moved into `values`."""
        stencil, values = self.others.stencil, self.others.values
        cells, on_grid = self.owners * self.size + stencil.nearest, self.others.at_points
        # One number tells apart the points that are nearest to one grid point.
        marks = torch.arange(len(stencil.weights)).to(stencil.weights).sin()
        offsets = (marks @ (stencil.weights * (1 + stencil.corners).sqrt())).where(~on_grid, 0)
        order = values.argsort()
        for key in offsets, cells:
            order = order[key[order].argsort(stable=True)]
        first = (cells[order] != cells[order].roll(1)) | (offsets[order] != offsets[order].roll(1))
        first[:1] = True
        # Rows that an export repeated say nothing new.
        varied = (values[order] != values[order].roll(1)) & ~first
        point = first.cumsum(0)
        kept = first | (point.bincount(varied.double()) > 0)[point]
        own, rest = order[first & on_grid[order]], order[kept & ~(first & on_grid[order])]
        dense = self.values.flatten().index_put((cells[own],), values[own]).view_as(self.values)
        return replace(self, values=dense, others=self.others.take(rest), owners=self.owners[rest])

    def averaged(self) -> Observations:
        """With the mean in place of repeated readings of a grid point."""
        repeats = self.others.at_points
        if not repeats.any():
            return self
        return replace(self.keeping(~repeats), values=self.keeping(repeats).nearest)

    @property
    def size(self) -> int:
        return self.values.shape[1]

    @property
    def channel_count(self) -> int:
        return self.size // self.grid.size

    @property
    def is_complete(self) -> bool:
        """Whether every function has one reading at each grid point, and no other."""
        return not len(self.owners) and not self.values.isnan().any()

    @cached_property
    def other_counts(self) -> Tensor:
        return self.owners.bincount(minlength=len(self.values))

    @cached_property
    def counts(self) -> Tensor:
        """How many readings each function has."""
        return self.size - self.values.isnan().sum(1) + self.other_counts

    @cached_property
    def nearest(self) -> Tensor:
        """Like `values`, the mean of all the readings that are nearest to each grid point."""
        if not len(self.owners):
            return self.values
        cells, own = (self.owners * self.size + self.others.stencil.nearest).unique(
            return_inverse=True
        )
        values = self.values.flatten().double()
        totals = values[cells].nan_to_num(0).index_add(0, own, self.others.values)
        means = totals / (own.bincount() + ~values[cells].isnan())
        return values.index_put((cells,), means).view_as(self.values)

    def readings(self, rows: Tensor) -> Readings:
        """A row for each of these functions."""
        others, values = self.other_counts[rows, None], self.values[rows]
        dense = self.counts[rows, None] - others
        place = torch.arange(max(int(self.counts[rows].max()), 1), device=rows.device)
        corners = values.isnan().byte().argsort(stable=True)[:, place.clamp(max=self.size - 1)]
        values = values.gather(1, corners).double().where(place < dense, 0)
        stencil = Stencil.at(corners, (place < dense).double(), self.grid.ndim)
        if others.any():
            listed = (place >= dense) & (place < dense + others)
            first = (self.other_counts.cumsum(0) - self.other_counts)[rows, None]
            other = self.others.take((first + place - dense) * listed)
            pairs = zip(other.stencil, _widened(stencil, len(other.stencil.corners)), strict=True)
            stencil = Stencil(*(theirs.where(listed, ours) for theirs, ours in pairs))
            values = other.values.where(listed, values)
        return Readings(stencil, values)

    def listed(self) -> Observations:
        """With all the readings among the `others`."""
        owners, corners = (~self.values.isnan()).nonzero().unbind(1)
        values = self.values[owners, corners].double()
        stencil = Stencil.at(corners, torch.ones_like(values), self.grid.ndim)
        if len(self.owners):
            pairs = zip(
                _widened(stencil, len(self.others.stencil.corners)),
                self.others.stencil,
                strict=True,
            )
            stencil = Stencil(*(torch.cat(pair, 1) for pair in pairs))
            owners = torch.cat([owners, self.owners])
            values = torch.cat([values, self.others.values])
        order = owners.argsort(stable=True)
        readings = Readings(stencil, values).take(order)
        return self.listing(owners[order], readings, self.grid, self.channels, self.labels)

    def select(self, rows: Tensor) -> Observations:
        """The functions at these different positions."""
        turns = rows.new_full((len(self.values),), -1)
        turns[rows] = torch.arange(len(rows), device=rows.device)
        owners = turns[self.owners]
        kept = owners.argsort(stable=True)[int((owners < 0).sum()) :]
        labels, others = self.labels[rows.numpy(force=True)], self.others.take(kept)
        return Observations(
            self.grid, self.channels, labels, self.values[rows], others, owners[kept]
        )

    def keeping(self, kept: Tensor) -> Observations:
        """A copy with only those of the `others` that the mask `kept` picks."""
        return replace(self, others=self.others.take(kept), owners=self.owners[kept])

    def within(self, points: Tensor) -> Observations:
        """On some of the grid's `points`. Readings that lean on any other are left out."""
        stencil, size = self.others.stencil, self.grid.size
        turns = points.new_full((size,), -1)
        turns[points] = torch.arange(len(points), device=points.device)
        own = turns[stencil.corners % size]
        kept = ((own >= 0) | (stencil.weights < NEAR)).all(0)
        corners = stencil.corners // size * len(points) + own.clamp(min=0)
        stencil = Stencil(corners, stencil.weights * (own >= 0), stencil.places)
        values = self.values.unflatten(1, (-1, size))[..., points].flatten(1)
        others = self.others._replace(stencil=stencil)
        grid = self.grid.part(points)
        return replace(self, grid=grid, values=values, others=others).keeping(kept)

    def rescaled(self, loc: Tensor, scale: Tensor) -> Observations:
        """`loc` and `scale` are the same for all values of a channel."""
        own = self.others.stencil.corners[0]
        others = self.others._replace(values=(self.others.values - loc[own]) / scale[own])
        return replace(self, values=(self.values - loc) / scale, others=others)

    def to(self, device: torch.device) -> Observations:
        others = Readings(self.others.stencil.to(device), self.others.values.to(device))
        return replace(
            self, values=self.values.to(device), others=others, owners=self.owners.to(device)
        )

    def of_channel(self, channel: int) -> tuple[Tensor, Tensor]:
        """A channel's part of `values`, and a mask of its readings among the `others`."""
        own = self.others.stencil.corners[0] // self.grid.size == channel
        return self.values.split(self.grid.size, 1)[channel], own

    def describe(self, position: int) -> str:
        """Where a value of a flattened function lies, in the user's words."""
        channel, point = divmod(position, self.grid.size)
        parts = [f"channel {self.channels[channel]!r}"] if self.channels else []
        return ", ".join([*parts, self.grid.describe(point)])


def _widened(stencil: Stencil, corners: int) -> Stencil:
    """A stencil of one corner, with spare ones."""
    weights = pad(stencil.weights.movedim(0, -1), (0, corners - 1)).movedim(-1, 0)
    return Stencil(stencil.corners.expand(weights.shape), weights, stencil.places)
