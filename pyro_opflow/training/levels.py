"""One coupling for each level of the coarse-to-fine order.

Given the Gaussian, the log density is a sum over levels that share no weights. So each level is
trained alone and stops in its own time, and one that learns nothing is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pyro_opflow.covariates.response import Context
from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.bijections import Spline, parameter_count
from pyro_opflow.flows.conditioners import (
    CONTEXT_FEATURES,
    HINTS,
    SOURCE_FEATURES,
    TARGET_FEATURES,
    LevelConditioner,
    Summary,
    Unconditional,
)
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.gate import Gate, Gated, improved
from pyro_opflow.flows.operator import NeuralOperator
from pyro_opflow.flows.sparse import DENSE_HEAD
from pyro_opflow.training.loop import Batch, Objective, Trainer
from pyro_opflow.training.validation import is_clear_gain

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
    :ivar context: Of each function, if there are covariates.
    :ivar gates: By the starts of the levels that have one.
    """

    values: Tensor
    seen: Tensor
    noise: Tensor
    sites: Tensor
    factor: Factor
    context: Context | None = None
    gates: Mapping[int, Gate] = field(default_factory=dict)

    def innovations(self, rows: Tensor, count: int) -> Tensor:
        """The first `count` of some functions, with fresh training noise."""
        values = self.values[:, :count][rows]
        values = values + self.noise[:count] * torch.randn_like(values)
        if self.context:
            loc, scale = (own[:, :count][rows] for own in (self.context.loc, self.context.scale))
            values = (values - loc) / scale
        return self.factor.leading(count).whiten(values)

    def in_order(self, couplings: Mapping[int, Coupling]) -> list[Coupling]:
        """`couplings`, by their levels' starts; and each other level's gate, with no network."""
        return [
            couplings.get(level.start) or _coupling(level, self.gates[level.start]).to(self.values)
            for level in levels(len(self.noise))
            if level.start in couplings or level.start in self.gates
        ]

    def learn(
        self, level: slice, held_out: Levels, trainer: Trainer
    ) -> tuple[Coupling, int] | None:
        """The level's coupling and its count of steps, if its network gains on `held_out`."""
        # A small held-out set is seen several times over, each time with other noise.
        size = level.stop - level.start
        count = min(
            max(min(200, MAX_CHECKED // size), VALUES_PER_CHECK // size), len(held_out.values)
        )
        rows = torch.arange(count, device=self.values.device)
        repeats = max(1, min(4, 600 // count, MAX_CHECKED // (count * size)))
        unseen = held_out._batch(level, rows.expand(repeats, -1))

        @torch.no_grad()
        def gains(network: nn.Module | None) -> Tensor:
            return _gains(network, unseen).mean(0)

        # A new network has slightly heavy tails, so it is measured against none at all.
        network, before = self._network(level), gains(None)
        objective = self._objective(level, MAX_STEPS, lambda own: -gains(own).mean().item())
        steps, gain = trainer.minimise(network, objective), gains(network) - before
        pays = trainer.group.agree(is_clear_gain(gain))
        return (self._joined(level, network), steps) if pays else None

    def relearn(self, level: slice, steps: int, trainer: Trainer) -> Coupling:
        network = self._network(level)
        trainer.minimise(network, self._objective(level, steps, None))
        return self._joined(level, network)

    def _objective(self, level: slice, steps: int, validate: Callable | None) -> Objective:
        functions, size = len(self.values), VALUES_PER_BATCH // (level.stop - level.start)
        size = min(max(size, 16), 512, max(64, functions // 8))

        def batches(count: int) -> Iterable[Batch]:
            rows = torch.randint(functions, (count, size), device=self.values.device)
            return zip(*self._batch(level, rows), strict=True)

        name = f"level {level.start}" + " again" * (not validate)
        decay = WEIGHT_DECAY * min(1, FEW_EXAMPLES / functions)
        return Objective(name, _loss, batches, validate, steps, LEARNING_RATE, decay)

    def _batch(self, level: slice, rows: Tensor) -> Batch:
        """Innovations, which of the level's own were read, and any gate's output and context."""
        innovations, gate = self.innovations(rows, level.stop), self.gates.get(level.start)
        base = (
            torch.stack([*map(gate, innovations[..., : level.start])])
            if gate
            else innovations[..., :0]
        )
        context = []
        if self.context:
            loc, scale, code = self.context.parts
            context = [loc[:, : level.stop][rows], scale[:, : level.stop][rows], code[rows]]
        return innovations, self.seen[:, level][rows], base, *context

    def _network(self, level: slice) -> nn.Module:
        bins = bins_of(level)
        summary = Summary(self.context.code.shape[1]) if self.context else None
        if not level.start:
            return Unconditional(bins, summary).to(self.values)
        several_channels = bool(self.sites[:, 0].any())
        neighbours = 2 * self.sites.shape[1] * (1 + several_channels)
        own = (
            TARGET_FEATURES + HINTS * (level.start in self.gates) + CONTEXT_FEATURES * bool(summary)
        )
        features = SOURCE_FEATURES, own, parameter_count(bins)
        source, target = self.sites[: level.start], self.sites[level]
        width = WIDTH if level.start < DENSE_HEAD else FINE_WIDTH
        operator = NeuralOperator(source, target, features, width, MODES, neighbours)
        low, high = self.values[:, : level.stop].aminmax(dim=0)
        margin = 3 * self.noise[: level.stop]
        span, factor = torch.stack([low - margin, high + margin]), self.factor.leading(level.stop)
        return LevelConditioner(factor, span, operator, summary).to(self.values)

    def _joined(self, level: slice, network: nn.Module) -> Coupling:
        gate = self.gates.get(level.start)
        return _coupling(level, Gated(gate, network) if gate else network).to(self.values)


def bins_of(level: slice) -> int:
    return BINS if level.stop <= SPLINE_VALUES else 0


def _coupling(level: slice, conditioner: nn.Module) -> Coupling:
    positions = torch.arange(level.stop)
    return Coupling(positions[: level.start], positions[level], conditioner)


def _gains(network: nn.Module | None, batch: Batch) -> Tensor:
    """Over the Gaussian, in nats per value, for each function."""
    innovations, seen, base, *parts = batch
    coarser, own = innovations.tensor_split([-seen.shape[-1]], -1)
    given = coarser, Context(*parts) if parts else None
    parameters = base if base.numel() else own.new_zeros(2)
    if network:
        parameters = improved(base, network, *given) if base.numel() else network(*given)
    white, log_slopes = Spline(parameters).inverse(own)
    return ((log_slopes + (own**2 - white**2) / 2) * seen).mean(-1)


def _loss(network: nn.Module, batch: Batch) -> Tensor:
    return -_gains(network, batch).mean()
