"""One coupling for each level of the coarse-to-fine order.

Given the Gaussian, the log density is a sum over levels that share no weights. So each level is
trained alone and stops in its own time, and one that learns nothing is left out.
"""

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

    :ivar seen: Masks of the values that were read, in `training` and in `held_out`.
    """

    training: Tensor
    held_out: Tensor
    seen: tuple[Tensor, Tensor]
    noise: Tensor
    sites: Tensor
    factor: DenseFactor

    def learn(self, level: slice) -> Coupling | None:
        """The level's coupling, if it beats the Gaussian on held-out functions."""
        count, factor = level.stop - level.start, self.factor.leading(level.stop)

        def innovations(values: Tensor) -> Tensor:
            values = values[..., : level.stop]
            return factor.whiten(values + self.noise[: level.stop] * torch.randn_like(values))

        def batches() -> Iterator[Batch]:
            size = min(max(VALUES_PER_BATCH // count, 16), 512, max(64, len(self.training) // 8))
            while True:
                rows = torch.randint(len(self.training), (16, size), device=self.training.device)
                values = innovations(self.training[:, : level.stop][rows])
                yield from zip(values, self.seen[0][:, level][rows], strict=True)

        def gains(coupling: nn.Module, batch: Batch) -> Tensor:
            (coarser, own), seen = batch[0].tensor_split([level.start], -1), batch[1]
            white, log_slopes = Bend(cast(Coupling, coupling).conditioner(coarser)).inverse(own)
            return ((log_slopes + (own**2 - white**2) / 2) * seen).mean(-1)

        # A small held-out set is seen several times over, each time with other noise.
        rows = slice(max(200, VALUES_PER_CHECK // count))
        repeats = max(1, min(4, 600 // len(self.held_out[rows])))
        unseen = innovations(self.held_out[rows].expand(repeats, -1, -1)), self.seen[1][rows, level]

        @torch.no_grad()
        def unseen_gains(coupling: nn.Module) -> Tensor:
            return gains(coupling, unseen).mean(0)

        coupling = self._coupling(level)
        descend(
            coupling,
            lambda module, batch: -gains(module, batch).mean(),
            batches(),
            lambda module: -unseen_gains(module).mean().item(),
            MAX_STEPS,
            TOLERANCE,
        )
        gain = unseen_gains(coupling)
        return coupling if gain.mean() > max(gain.std() / len(gain) ** 0.5, TOLERANCE) else None

    def _coupling(self, level: slice) -> Coupling:
        bins, coarser = BINS if level.stop <= SPLINE_VALUES else 0, slice(level.start)
        conditioner: nn.Module = Unconditional(bins)
        if level.start:
            several_channels = bool(self.sites[:, 0].any())
            neighbours = 2 * self.sites.shape[1] * (1 + several_channels)
            features = SOURCE_FEATURES, TARGET_FEATURES, knob_count(bins)
            source, target = self.sites[coarser], self.sites[level]
            operator = NeuralOperator(source, target, features, WIDTH, MODES, neighbours)
            low, high = self.training[:, : level.stop].aminmax(dim=0)
            margin = 3 * self.noise[: level.stop]
            span = torch.stack([low - margin, high + margin])
            conditioner = LevelConditioner(self.factor.leading(level.stop), span, operator)
        positions = torch.arange(level.stop)
        return Coupling(positions[coarser], positions[level], conditioner).to(self.training)
