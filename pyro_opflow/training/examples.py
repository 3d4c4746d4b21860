"""What every architecture learns from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.covariates.encoder import COMPONENTS, Encoder
from pyro_opflow.covariates.response import NUMBERS_AT_ONCE, encoded
from pyro_opflow.data.matching import Channels
from pyro_opflow.domains.domain import Domain
from pyro_opflow.flows.layers import Layer
from pyro_opflow.training.atoms import Atoms


class Covariates(NamedTuple):
    """A row of numbers for each function, and what makes features of them."""

    encoders: list[Encoder]
    rows: Tensor

    def encoded(self) -> tuple[Tensor, ...]:
        most = 1 + NUMBERS_AT_ONCE // (COMPONENTS * self.rows.shape[1])
        parts = [encoded(self.encoders, own) for own in self.rows.split(most)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))


class Fresh(NamedTuple):
    """More examples from a stream, with their rows of any covariates."""

    values: Tensor
    seen: Tensor
    rows: Tensor | None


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
    :ivar more: For data that do not fit in memory, draws others to learn from: as many as are
        asked for, or as fit.
    :ivar rows: The position in the data of each example, which its copies share.
    :ivar recalled: In a series, the shift and the code that the earlier functions give each.
    """

    grid: Domain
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
    copies: int
    counts: tuple[int, int, int]
    dtype: torch.dtype
    more: Callable[[int | None], Fresh] | None
    covariates: Covariates | None
    rows: Tensor
    recalled: tuple[Tensor, Tensor] | None = None

    def select(self, examples: Tensor) -> Examples:
        """The examples that a mask picks, each with all its copies."""
        kept = examples.repeat(self.copies)
        names = ("readings", "values", "seen", "kinds", "held_out")
        parts = {name: getattr(self, name)[kept] for name in names}
        covariates = self.covariates and self.covariates._replace(rows=self.covariates.rows[kept])
        return replace(self, covariates=covariates, rows=self.rows[examples], **parts)

    @property
    def size(self) -> int:
        return self.values.shape[1]

    @property
    def channel_count(self) -> int:
        return self.size // self.grid.size

    @property
    def sites(self) -> Tensor:
        return sites_of(self.grid, self.channel_count).to(self.values.device)


def sites_of(grid: Domain, channels: int) -> Tensor:
    """The channel and the position in the unit cube of each value."""
    channel = torch.arange(channels, device="cpu").repeat_interleave(grid.size)
    return torch.column_stack([channel, grid.unit_points.repeat(channels, 1)])


def freed(values: Tensor, output: Sequence[Layer]) -> Tensor:
    """The examples' `values` before the `output` layers, in float64 if there are any."""
    for layer in reversed(output):
        values = torch.cat([layer.free(rows.double()) for rows in values.split(256)])
    return values
