"""One coupling for each level of the coarse-to-fine order.

Given the Gaussian, the log density is a sum over levels that share no weights. So each level is
trained alone and stops in its own time, and one that learns nothing is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyro_opflow.flows.bijections import Spline, parameter_count
from pyro_opflow.flows.conditioners import (
    SOURCE_FEATURES,
    TARGET_FEATURES,
    LevelConditioner,
    Unconditional,
)
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.operator import NeuralOperator
from pyro_opflow.flows.sparse import DENSE_HEAD
from pyro_opflow.training.loop import TOLERANCE, Batch, Objective, Trainer

WIDTH, FINE_WIDTH, MODES = 20, 12, 12
SPLINE_VALUES, BINS = 16, 6
MAX_STEPS, LEARNING_RATE, WEIGHT_DECAY = 1200, 5e-3, 0.2
FEW_EXAMPLES = 1500  # Weight decay is a prior, so with more it counts for less.
VALUES_PER_BATCH, VALUES_PER_CHECK, MAX_CHECKED = 4096, 100_000, 400_000


@dataclass(frozen=True)
class Levels:
    """What the levels learn from. All columns are in coarse-to-fine order.

    Gaps hold draws from a Gaussian, so they serve as inputs but are not learned from.

    :ivar seen: A mask of the values that were read.
    """

    values: Tensor
    seen: Tensor
    noise: Tensor
    sites: Tensor
    factor: Factor

    def learn(
        self, level: slice, held_out: Levels, trainer: Trainer
    ) -> tuple[Coupling, int] | None:
        """The level's coupling and its count of steps, if it beats the Gaussian on `held_out`."""
        # A small held-out set is seen several times over, each time with other noise.
        size, factor = level.stop - level.start, self.factor.leading(level.stop)
        count = min(
            max(min(200, MAX_CHECKED // size), VALUES_PER_CHECK // size), len(held_out.values)
        )
        rows = torch.arange(count, device=self.values.device)
        repeats = max(1, min(4, 600 // count, MAX_CHECKED // (count * size)))
        unseen = held_out._batch(level, factor, rows.expand(repeats, -1))

        @torch.no_grad()
        def gains(coupling: Coupling) -> Tensor:
            return _gains(coupling, unseen).mean(0)

        coupling = self._coupling(level)
        objective = self._objective(
            level, MAX_STEPS, lambda coupling: -gains(coupling).mean().item()
        )
        steps, gain = trainer.minimise(coupling, objective), gains(coupling)
        pays = trainer.group.agree(bool(gain.mean() > max(gain.std() / count**0.5, TOLERANCE)))
        return (coupling, steps) if pays else None

    def relearn(self, level: slice, steps: int, trainer: Trainer) -> Coupling:
        coupling = self._coupling(level)
        trainer.minimise(coupling, self._objective(level, steps, None))
        return coupling

    def _objective(self, level: slice, steps: int, validate: Callable | None) -> Objective:
        functions, factor = len(self.values), self.factor.leading(level.stop)
        size = VALUES_PER_BATCH // (level.stop - level.start)
        size = min(max(size, 16), 512, max(64, functions // 8))

        def batches(count: int) -> Iterable[Batch]:
            rows = torch.randint(functions, (count, size), device=self.values.device)
            return zip(*self._batch(level, factor, rows), strict=True)

        name = f"level {level.start}" + " again" * (not validate)
        decay = WEIGHT_DECAY * min(1, FEW_EXAMPLES / functions)
        return Objective(name, _loss, batches, validate, steps, LEARNING_RATE, decay)

    def _batch(self, level: slice, factor: Factor, rows: Tensor) -> Batch:
        """Innovations, and which of the level's own were read."""
        values = self.values[:, : level.stop][rows]
        noisy = values + self.noise[: level.stop] * torch.randn_like(values)
        return factor.whiten(noisy), self.seen[:, level][rows]

    def _coupling(self, level: slice) -> Coupling:
        bins, coarser = BINS if level.stop <= SPLINE_VALUES else 0, slice(level.start)
        conditioner: nn.Module = Unconditional(bins)
        if level.start:
            several_channels = bool(self.sites[:, 0].any())
            neighbours = 2 * self.sites.shape[1] * (1 + several_channels)
            features = SOURCE_FEATURES, TARGET_FEATURES, parameter_count(bins)
            source, target = self.sites[coarser], self.sites[level]
            width = WIDTH if level.start < DENSE_HEAD else FINE_WIDTH
            operator = NeuralOperator(source, target, features, width, MODES, neighbours)
            low, high = self.values[:, : level.stop].aminmax(dim=0)
            margin = 3 * self.noise[: level.stop]
            span = torch.stack([low - margin, high + margin])
            conditioner = LevelConditioner(self.factor.leading(level.stop), span, operator)
        positions = torch.arange(level.stop)
        return Coupling(positions[coarser], positions[level], conditioner).to(self.values)


def _gains(coupling: Coupling, batch: Batch) -> Tensor:
    """Over the Gaussian, in nats per value, for each function."""
    innovations, seen = batch
    coarser, own = innovations.tensor_split([-seen.shape[-1]], -1)
    white, log_slopes = Spline(coupling.conditioner(coarser)).inverse(own)
    return ((log_slopes + (own**2 - white**2) / 2) * seen).mean(-1)


def _loss(coupling: Coupling, batch: Batch) -> Tensor:
    return -_gains(coupling, batch).mean()
