"""Stochastic gradients for models with a subsampled plate."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.handlers import Batch
from pyro_opflow.inference.langevin import Outcome, Walkers
from pyro_opflow.inference.sites import ModelError
from pyro_opflow.inference.target import Target
from pyro_opflow.inference.tempering import resample
from pyro_opflow.seeding import seeded

EXACT_READINGS, GROWTH = 2048, 4
READINGS_PER_CALL = 100_000
MAX_ANGLE, NOISE_ALLOWANCE = 0.7, 0.3
ROUNDS_PER_STAGE, DRAWS_PER_ROUND = 2, 4


class StochasticEnsemble(Ensemble):
    """Runs preconditioned SGLD on fresh minibatches, with control variates.

    Warm-up tempers exactly on a small share of the readings, and then raises the share and beta
    together. Each walker keeps an anchor where it knows the exact gradient, and a minibatch
    estimates only the change since: that noise does not grow with the number of readings.
    """

    anchors: Walkers

    def __init__(self, target: Target, populations: int, size: int) -> None:
        super().__init__(target, populations, size)
        self.plates = target.survey.subsampled
        with seeded(0):
            self.orders = {
                name: torch.randperm(total).to(target.device)
                for name, (total, _) in self.plates.items()
            }

    @property
    def ceiling(self) -> float:
        return min(1.0, EXACT_READINGS / max(total for total, _ in self.plates.values()))

    @property
    def steps(self) -> int:
        return super().steps if self.adjusts else 1

    @property
    def moves_per_draw(self) -> int:
        return min(math.ceil(2 / self.angle.item() ** 2), 200)

    def evaluate(self, position: Tensor, gradient: bool = True) -> Walkers:
        """Exactly, on the share of the readings that beta has reached."""
        share = max(self.beta.item(), self.ceiling)
        chosen = {
            name: order[: max(EXACT_READINGS, math.ceil(share * len(order)))]
            for name, order in self.orders.items()
        }
        flat, excess, slope = position.flatten(1, 2), 0.0, 0.0
        for part, batches in partition(chosen, self.plates, self.target.dtype):
            walkers = self.target(flat, batches, gradient)
            excess, slope = excess + part * walkers.excess, slope + part * walkers.gradient.double()
        total = Walkers(flat, excess, slope.to(flat), walkers.record)
        return Walkers(*(field.unflatten(1, position.shape[1:3]) for field in total))

    def warm_up(self) -> None:
        if self.adjusts and (self.beta <= self.ceiling).all():
            super().warm_up()
        self.adjusts = self.weighs_modes = False
        while (self.beta < 1).all():
            self._equilibrate((GROWTH * self.beta).clamp(max=1))
        for _ in range(self.stamina):
            self._equilibrate(self.beta, cull=True)

    def move(self, angle: float | None = None) -> Outcome:
        if self.adjusts:
            return super().move()
        angles = (
            self.angle.expand(1, 1, 1) if angle is None else self.angle.new_full((1, 1, 1), angle)
        )
        return self._advance(self._estimate, angles)

    def _estimate(self, position: Tensor) -> Walkers:
        _, populations, size = self.shape
        batches = {
            name: (
                index := torch.randint(total, (populations, count), device=position.device),
                torch.ones_like(index, dtype=position.dtype),
            )
            for name, (total, count) in self.plates.items()
        }
        both = self.target(torch.cat([position[0], self.anchors.position[0]], 1), batches)
        here, there = (
            Walkers(*(f[None, :, s] for f in both)) for s in (slice(size), slice(size, None))
        )
        excess = (self.anchors.excess + here.excess - there.excess).nan_to_num(*[-torch.inf] * 3)
        return Walkers(
            position, excess, self.anchors.gradient + here.gradient - there.gradient, here.record
        )

    def _equilibrate(self, beta: Tensor, cull: bool = False) -> None:
        self.beta = beta
        walkers = self.evaluate(self.walkers.position)
        # A walker far less likely than its fellows is in a mode that the data have ruled out.
        density = beta * walkers.excess - walkers.position.square().sum(-1) / 2
        margin = 20 + 7 * walkers.position.shape[-1] ** 0.5 if cull else torch.inf
        good = density > density.amax(2, keepdim=True).clamp(min=-1e300) - margin
        if not good.any(2).all():
            raise ModelError("the log density is not finite on all the readings: look for NaN")
        stand_ins = walkers.select(resample(good.double().log(), self.shape[2]))
        self.walkers = self.anchors = walkers.where(good, stand_ins)
        self.refit()
        for _ in range(ROUNDS_PER_STAGE):
            self._fit_angle()
            recent = []
            for _ in range(DRAWS_PER_ROUND):
                for _ in range(self.moves_per_draw):
                    self.move()
                    recent.append(self.walkers)
            for self.walkers in recent[len(recent) // 2 :][:: max(1, len(recent) // 16)]:
                self.remember()
            self.refit()
        self._fit_angle()

    def _fit_angle(self) -> None:
        """A step of angle² adds about ``angle² / 4`` times the force's variance to the spread."""
        position, gradient = self.memory
        force = self.preconditioner.pull_gradient(self.beta.to(gradient) * gradient - position)
        force = force + self.preconditioner.to_standard(position)
        largest = torch.svd_lowrank(force, min(4, force.shape[-1]))[1][:, 0].double()
        self.angle = (NOISE_ALLOWANCE * force.shape[1] / largest**2).sqrt().clamp(max=MAX_ANGLE)


def partition(
    chosen: dict[str, Tensor], plates: dict[str, tuple[int, int]], dtype: torch.dtype
) -> Iterator[tuple[float, Batch]]:
    """Stacks of minibatches, with their shares, whose mean reads each `chosen` index once.

    Pyro insists on the subsample size, so spare places are filled, with weight zero.
    """
    count = max(math.ceil(len(chosen[name]) / size) for name, (_, size) in plates.items())
    stacks = {}
    for name, (_, size) in plates.items():
        index, places = chosen[name], count * size
        weights = torch.full_like(index, places / len(index), dtype=dtype)
        spare = (0, places - len(index))
        stacks[name] = pad(index, spare).view(count, size), pad(weights, spare).view(count, size)
    stride = max(1, READINGS_PER_CALL // sum(size for _, size in plates.values()))
    for start in range(0, count, stride):
        rows = slice(start, start + stride)
        yield (
            min(stride, count - start) / count,
            {n: (i[rows], w[rows]) for n, (i, w) in stacks.items()},
        )
