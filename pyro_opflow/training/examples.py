"""Users' example functions, checked and brought to one form."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats, first_index
from pyro_opflow.distributions.prior import check_size
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.labels import Channels, by_channel, from_pandas, in_order, is_text, on_grid
from pyro_opflow.domain.ordering import coarse_to_fine
from pyro_opflow.training.scattered import Scattered, as_table, implied_grid


class Readings(NamedTuple):
    """Of some functions, as weighted sums of their values. Spare places have no weight."""

    corners: Tensor  # (function, reading, corner)
    weights: Tensor
    values: Tensor  # (function, reading)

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
        function, place = (~self.values.isnan()).nonzero().unbind(1)
        values = self.values[function, place].double()
        return self.scattered or Scattered(
            function, place[:, None], 1 + 0 * values[:, None], values
        )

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

    @property
    def order(self) -> Tensor:
        """The values from coarse to fine, with each point's channels together."""
        points = coarse_to_fine(self.grid.unit_points)
        order = points[:, None] + torch.arange(self.channel_count, device="cpu") * self.grid.size
        return order.flatten().to(self.values.device)


def read_examples(data: Any, grid: Grid | None, names: Channels = None) -> Examples:
    """`names`, if given, are the channels in the order wanted."""
    if grid is not None and not isinstance(grid, Grid):
        raise TypeError(f"grid must be a Grid, such as Grid((96,)), not {type(grid).__name__}")
    if table := as_table(data, names):
        if table.y.isinf().any():
            label = table.labels[table.function[first_index(table.y.isinf())[0]]]
            raise ValueError(f"data hold an infinite value, first in function {label!r}")
        grid = grid or implied_grid(table)
        check_size(size := grid.size * table.y.shape[1])
        scattered = Scattered.of(table, grid)
        values, whole = scattered.nearest(len(table.labels), size)
        return Examples(values, grid, table.channels, table.labels, None if whole else scattered)
    channels = labels = None
    if isinstance(data, pd.DataFrame):
        data, labels = from_pandas(data), data.index
    if isinstance(data, xr.Dataset):
        data = data.to_dataarray("channel").transpose(next(iter(data.values())).dims[0], ...)
    if isinstance(data, xr.DataArray) and data.ndim > 1:
        first = data.dims[0]
        if data.ndim > 2 and (
            first == "channel"
            or (names and set(data[first].values) == set(names) and is_text(names))
        ):
            data = data.transpose(data.dims[1], ...)
        labels = data.indexes.get(data.dims[0], labels)
        data, grid, channels = _from_labelled(data, grid, names)
    values = as_floats(data, "data").detach()
    grid = grid or _implied_grid(values.shape)
    if values.shape[-grid.ndim :] != grid.shape or values.ndim - grid.ndim not in (1, 2):
        raise ValueError(
            f"data on this grid must have shape (n, {str(grid.shape)[1:-1].rstrip(',')}), with "
            f"any channels after n, not {tuple(values.shape)}"
        )
    if values.ndim - grid.ndim == 2:
        channels = channels or tuple(range(values.shape[1]))
    check_size(values.shape[1:].numel())
    if values.isinf().any():
        raise ValueError(f"data hold an infinite value, first at {first_index(values.isinf())}")
    labels = pd.RangeIndex(len(values)) if labels is None else labels
    return Examples(values.flatten(1), grid, channels, labels)


def channel_noise(noise: Any, examples: Examples, positive: bool = False) -> Tensor | None:
    """Users' `noise` as one sd for each channel."""
    if noise is None:
        return None
    if isinstance(noise, dict):
        if set(noise) != set(examples.channels or ()):
            raise ValueError(f"noise names {list(noise)}, but the channels are {examples.channels}")
        noise = [noise[channel] for channel in examples.channels or ()]
    sd = as_floats(by_channel(noise, examples.channels), "noise").detach().double().flatten()
    if len(sd) not in (1, examples.channel_count):
        raise ValueError(f"noise must be one number or one per channel, not {len(sd)} numbers")
    if not (sd.isfinite() & (sd >= 0)).all():
        raise ValueError(f"noise must be finite and not negative; got {sd.tolist()}")
    if positive and not sd.all():
        raise ValueError("noise must be positive: for exact readings, give a small one")
    return sd.expand(examples.channel_count).to(examples.values.device)


def _from_labelled(
    data: xr.DataArray, grid: Grid | None, names: Channels
) -> tuple[np.ndarray, Grid, Channels]:
    """The first dimension counts functions. One with text labels, or "channel", is channels."""
    first, *dims = data.dims
    if grid is not None:
        axes = list(grid.names) if set(grid.names) <= set(dims) else dims[-grid.ndim :]
    else:
        axes = [dim for dim in dims if dim != "channel" and not is_text(data[dim].values)]
    others = [dim for dim in dims if dim not in axes]
    unlabelled = len(axes) > 1 and not all(dim in data.coords for dim in axes) and not others
    if not axes or len(others) > 1 or (grid is None and unlabelled):
        raise ValueError(
            f"cannot tell the axes from {dims}: an axis needs numbers or times as labels. "
            "Label them so, or pass grid=. For a long table, set_index([function, axis]) first"
        )
    data = in_order(data.transpose(first, *others, *axes), axes)
    if grid is None:
        coords = [data.indexes.get(dim, np.linspace(0, 1, data.sizes[dim])) for dim in axes]
        grid = Grid.from_coords(*coords, names=list(map(str, axes)))
    if others and names and set(data[others[0]].values) == set(names):
        data = data.sel({others[0]: list(names)}) if others[0] in data.coords else data
    data = by_channel(data, names, 1)
    labels = data[others[0]].values.tolist() if others else []
    channels = tuple(label if isinstance(label, int) else str(label) for label in labels)
    if len(set(channels)) < len(channels):
        raise ValueError(f"the channels need different labels, not {channels}")
    data = on_grid(data, grid)
    for dim, axis in zip(data.dims[-grid.ndim :], grid.coords, strict=True):
        if dim in data.indexes:
            _check_labels(data.indexes[dim], axis)
    return data.values, grid, channels or None


def _check_labels(labels: pd.Index, axis: np.ndarray) -> None:
    """Numbers must be the grid's own, unless either side merely counts its points."""
    if labels.dtype.kind not in "iuf" or axis.dtype.kind != "f" or len(labels) != len(axis):
        return
    counting = np.array_equal(labels, range(len(axis))) or (axis[0], axis[-1]) == (0, 1)
    if not counting and np.abs(labels - axis).max() > 0.01 * np.abs(np.diff(axis)).min():
        raise ValueError(
            f"the data's axis runs from {labels[0]:g} to {labels[-1]:g}, on other points than the "
            f"grid's, from {axis[0]:g} to {axis[-1]:g}"
        )


def _implied_grid(shape: torch.Size) -> Grid:
    if len(shape) < 2:
        raise ValueError(f"data must be (n, *function shape), not {tuple(shape)}")
    if len(shape) > 2:
        raise ValueError(
            f"cannot tell channels from axes in data of shape {tuple(shape)}: pass "
            f"grid=Grid({tuple(shape[1:])}) for one channel, or grid=Grid({tuple(shape[2:])}) "
            f"for {shape[1]}"
        )
    return Grid(shape[1])
