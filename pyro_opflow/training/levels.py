"""One coupling for each level of the coarse-to-fine order.

Given the Gaussian, the log density is a sum over levels that share no weights. So each level is
trained alone and stops in its own time, and one that learns nothing is left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from pyro_opflow.flow.bijections import Bend, knob_count
from pyro_opflow.flow.conditioners import (
    SOURCE_FEATURES,
    TARGET_FEATURES,
    LevelConditioner,
    Unconditional,
)
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.operator import NeuralOperator
from pyro_opflow.training.loop import descend

WIDTH, MODES = 20, 12
SPLINE_VALUES, BINS = 16, 6
MAX_STEPS = 1200
VALUES_PER_BATCH, VALUES_PER_CHECK = 4096, 100_000
TOLERANCE = 1e-4  # nats per value

Batch = tuple[Tensor, Tensor]  # Innovations, and which of the level's own were read.


@dataclass(frozen=True)
class Course:
    """What the levels learn from. All columns are in coarse-to-fine order.

    Gaps hold draws from a Gaussian, so they serve as inputs but are not learned from.

    :ivar seen: A mask of the values that were read.
    """

    values: Tensor
    seen: Tensor
    noise: Tensor
    sites: Tensor
    factor: DenseFactor

    def learn(self, level: slice, held_out: Course) -> tuple[Coupling, int] | None:
        """The level's coupling and its count of steps, if it beats the Gaussian on `held_out`."""
        # A small held-out set is seen several times over, each time with other noise.
        count = min(max(200, VALUES_PER_CHECK // (level.stop - level.start)), len(held_out.values))
        rows = torch.arange(count, device=self.values.device)
        unseen = held_out._batch(level, rows.expand(max(1, min(4, 600 // count)), -1))

        @torch.no_grad()
        def gains(coupling: nn.Module) -> Tensor:
            return _gains(coupling, unseen).mean(0)

        coupling = self._coupling(level)
        batches = self._batches(level)
        steps = descend(
            coupling, _loss, batches, lambda c: -gains(c).mean().item(), MAX_STEPS, TOLERANCE
        )
        gain = gains(coupling)
        return (coupling, steps) if gain.mean() > max(gain.std() / count**0.5, TOLERANCE) else None

    def relearn(self, level: slice, steps: int) -> Coupling:
        coupling = self._coupling(level)
        descend(coupling, _loss, self._batches(level), None, steps, TOLERANCE)
        return coupling

    def _batches(self, level: slice) -> Iterator[Batch]:
        count, functions = level.stop - level.start, len(self.values)
        size = min(max(VALUES_PER_BATCH // count, 16), 512, max(64, functions // 8))
        while True:
            rows = torch.randint(functions, (16, size), device=self.values.device)
            yield from zip(*self._batch(level, rows), strict=True)

    def _batch(self, level: slice, rows: Tensor) -> Batch:
        values = self.values[:, : level.stop][rows]
        noisy = values + self.noise[: level.stop] * torch.randn_like(values)
        return self.factor.leading(level.stop).whiten(noisy), self.seen[:, level][rows]

    def _coupling(self, level: slice) -> Coupling:
        bins, coarser = BINS if level.stop <= SPLINE_VALUES else 0, slice(level.start)
        conditioner: nn.Module = Unconditional(bins)
        if level.start:
            several_channels = bool(self.sites[:, 0].any())
            neighbours = 2 * self.sites.shape[1] * (1 + several_channels)
            features = SOURCE_FEATURES, TARGET_FEATURES, knob_count(bins)
            source, target = self.sites[coarser], self.sites[level]
            operator = NeuralOperator(source, target, features, WIDTH, MODES, neighbours)
            low, high = self.values[:, : level.stop].aminmax(dim=0)
            margin = 3 * self.noise[: level.stop]
            span = torch.stack([low - margin, high + margin])
            conditioner = LevelConditioner(self.factor.leading(level.stop), span, operator)
        positions = torch.arange(level.stop)
        return Coupling(positions[coarser], positions[level], conditioner).to(self.values)


def _gains(coupling: nn.Module, batch: Batch) -> Tensor:
    """Over the Gaussian, in nats per value, for each function."""
    innovations, seen = batch
    coarser, own = innovations.tensor_split([-seen.shape[-1]], -1)
    white, log_slopes = Bend(cast(Coupling, coupling).conditioner(coarser)).inverse(own)
    return ((log_slopes + (own**2 - white**2) / 2) * seen).mean(-1)


def _loss(coupling: nn.Module, batch: Batch) -> Tensor:
    return -_gains(coupling, batch).mean()
