"""Example functions, complete or not, and their readings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.labels import Channels
from pyro_opflow.domains.grid import Grid
from pyro_opflow.training.scattered import Scattered


class Readings(NamedTuple):
    """Of some functions, as weighted sums of their values. Spare places have no weight."""

    corners: Tensor  # (function, reading, corner)
    weights: Tensor
    values: Tensor  # (function, reading)
    missed: Tensor | float = 0.0  # The variance of what the sums leave out.

    def variances(self, noise: Tensor) -> Tensor:
        """Of the errors, given the variance of the `noise` at each value; 1 in spare places."""
        return (noise[self.corners[..., 0]] + self.missed).where(self.present, 1)

    @property
    def present(self) -> Tensor:
        return self.weights.any(-1)

    def of(self, functions: Tensor) -> Tensor:
        """What would be read of `functions`, with no noise."""
        around = functions.gather(1, self.corners.flatten(1)).view(self.corners.shape)
        return (around * self.weights).sum(-1)

    def design(self, size: int) -> Tensor:
        zeros = self.weights.new_zeros(*self.values.shape, size)
        return zeros.scatter_add(2, self.corners, self.weights)


@dataclass(frozen=True)
class Examples:
    """
    :ivar values: ``(function, channels * points)``, with NaN for gaps.
    :ivar scattered: The readings, if `values` holds only the nearest ones' means.
    """

    values: Tensor
    grid: Grid
    channels: Channels
    labels: pd.Index
    scattered: Scattered | None = None

    @property
    def size(self) -> int:
        return self.values.shape[1]

    @cached_property
    def counts(self) -> Tensor:
        """How many readings each function has."""
        if self.scattered:
            return self.scattered.function.bincount(minlength=len(self.values))
        return self.size - self.values.isnan().sum(1)

    def readings(self, rows: Tensor) -> Readings:
        place = torch.arange(max(int(self.counts[rows].max()), 1), device=rows.device)
        present = place < self.counts[rows, None]
        if self.scattered:
            first = self.counts.cumsum(0) - self.counts
            index = (first[rows, None] + place) * present
            _, corners, weights, values = (part[index] for part in self.scattered)
        else:
            corners = self.values[rows].isnan().byte().argsort(stable=True)[:, : len(place), None]
            values = self.values[rows].gather(1, corners[..., 0]).double()
            weights = torch.ones_like(values)[..., None]
        return Readings(corners, weights * present[..., None], values.where(present, 0))

    def listed(self) -> Scattered:
        """All the readings, in one list."""
        if self.scattered:
            return self.scattered
        function, place = (~self.values.isnan()).nonzero().unbind(1)
        values = self.values[function, place].double()
        return Scattered(function, place[:, None], torch.ones_like(values)[:, None], values)

    def select(self, kept: Tensor) -> Examples:
        """The functions of a mask."""
        scattered = self.scattered
        if scattered:
            scattered = scattered.where(kept[scattered.function])
            scattered = scattered._replace(function=kept.cumsum(0)[scattered.function] - 1)
        labels = self.labels[kept.numpy(force=True)]
        return replace(self, values=self.values[kept], labels=labels, scattered=scattered)

    def rescaled(self, loc: Tensor, scale: Tensor) -> Examples:
        """`loc` and `scale` are the same for all values of a channel."""
        scattered = self.scattered
        if scattered:
            own = scattered.corners[:, 0]
            scattered = scattered._replace(values=(scattered.values - loc[own]) / scale[own])
        return replace(self, values=(self.values - loc) / scale, scattered=scattered)

    def to(self, device: torch.device) -> Examples:
        scattered = self.scattered and Scattered(*(part.to(device) for part in self.scattered))
        return replace(self, values=self.values.to(device), scattered=scattered)

    @property
    def channel_count(self) -> int:
        return len(self.channels or [0])

    @property
    def sites(self) -> Tensor:
        """The channel and the position in the unit cube of each value."""
        points = self.grid.unit_points.repeat(self.channel_count, 1)
        channel = torch.arange(self.channel_count, device="cpu").repeat_interleave(self.grid.size)
        return torch.column_stack([channel, points]).to(self.values.device)
