"""What every architecture learns from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_opflow.data.matching import Channels
from pyro_opflow.domains.grid import Grid
from pyro_opflow.flows.layers import Layer
from pyro_opflow.training.atoms import Atoms


@dataclass(frozen=True)
class Examples:
    """Complete functions. A gappy one may appear several times, each filled in by another draw.

    :ivar readings: ``(function, channels * points)``, in the data's units.
    :ivar values: The same before the `output` layers, which restore a skew, floors and ceilings.
    :ivar seen: A mask of the values that were read.
    :ivar scale: Of the `values`, with their training `noise`, as `scale_and_noise` gives them.
    :ivar error: The sd of each channel's measurement error.
    :ivar kinds: A number for each function, which dependent ones share.
    :ivar counts: Of examples to learn from, of those held out, and of values never seen.
    :ivar more: For data that do not fit in memory, draws other `values` and `seen` to learn from:
        as many as are asked for, or as fit.
    """

    grid: Grid
    channels: Channels
    readings: Tensor
    values: Tensor
    output: list[Layer]
    seen: Tensor
    atoms: Atoms
    scale: Tensor
    noise: Tensor
    error: Tensor
    kinds: Tensor
    held_out: Tensor
    counts: tuple[int, int, int]
    dtype: torch.dtype
    more: Callable[[int | None], tuple[Tensor, Tensor]] | None

    @property
    def size(self) -> int:
        return self.values.shape[1]

    @property
    def channel_count(self) -> int:
        return self.size // self.grid.size

    @property
    def sites(self) -> Tensor:
        """The channel and the position in the unit cube of each value."""
        points = self.grid.unit_points.repeat(self.channel_count, 1)
        channel = torch.arange(self.channel_count, device="cpu").repeat_interleave(self.grid.size)
        return torch.column_stack([channel, points]).to(self.values.device)
