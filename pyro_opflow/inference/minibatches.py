"""Stochastic gradients for models with a subsampled plate."""

import math
from collections.abc import Callable, Iterator
from functools import partial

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

SUBSET, GROWTH = 2048, 2
READINGS_PER_CALL = 100_000
MOVES_PER_STAGE, FINAL_STAGES = 3, 2
# Draws to discard after warm-up. What its subset got wrong fades slowly in a few directions, and
# too gently for the diagnostics to see.
FORGETTING = 30
MAX_ANGLE, NOISE_ALLOWANCE, MAX_SPACING = 0.6, 0.6, 200


class StochasticEnsemble(Ensemble):
    """Runs preconditioned SGLD on fresh minibatches, with control variates.

    Each walker keeps an anchor, where it knows the likelihood's exact gradient, and a minibatch
    estimates only the change since. That noise does not grow with the number of readings. Anchors
    are the sites' values, not the coordinates, so that a flow's curvature adds no noise either.

    Warm-up needs Metropolis to find a step size, so it uses one fixed subset of the readings: at
    first alone, and then corrected by anchors on a share that doubles along with beta.
    """

    strides = False
    target: Target
    anchors: Walkers
    free_angle: Tensor  # The step without Metropolis,
    free_steps: int  # and how many of them keep one momentum.

    def __init__(self, target: Target, populations: int, size: int) -> None:
        super().__init__(target, populations, size)
        self.plates = target.survey.subsampled
        self.tilt: Tensor | None = None
        with seeded(0):
            self.orders = {
                name: torch.randperm(total).to(target.device)
                for name, (total, _) in self.plates.items()
            }

    @property
    def ceiling(self) -> float:
        return min(1.0, SUBSET / max(total for total, _ in self.plates.values()))

    @property
    def steps(self) -> int:
        return super().steps if self.adjusts else self.free_steps

    @property
    def moves_per_draw(self) -> int:
        return min(math.ceil(1.5 / (self.free_steps * self.free_angle.item()) ** 2), MAX_SPACING)

    def evaluate(self, position: Tensor, gradient: bool = True) -> Walkers:
        return self._read(partial(self.target, gradient=gradient, tilt=self.tilt), position, 0.0)

    def warm_up(self) -> None:
        self.adjusts = True
        if (self.beta <= self.ceiling).all():
            super().warm_up()
        self.weighs_modes = False
        while (self.beta < 1).all():
            self.beta = (GROWTH * self.beta).clamp(max=1)
            self._anchor(cull=False)
            self.tune(MOVES_PER_STAGE * self.stamina)
        for stage in range(FINAL_STAGES * self.stamina):
            self._anchor(cull=stage > 0)
            self.tune(MOVES_PER_STAGE)
            self.tune(MOVES_PER_STAGE)
        self.adjusts = False
        self._choose_free_angle()
        for _ in range(FORGETTING * self.moves_per_draw):
            self.move()

    def move(self, angle: float | None = None) -> Outcome:
        if self.adjusts:
            return super().move()
        angles = self.free_angle if angle is None else torch.full_like(self.angle, angle)
        steps = self.free_steps if angle is None else 1
        return self._advance(self._estimate, angles[:, None, None], steps)

    def _read(
        self, function: Callable[[Tensor, Batch], Walkers], points: Tensor, share: float
    ) -> Walkers:
        """`function` on a fixed share of the readings, the subset at least, scaled up to all."""
        chosen = {
            name: order[: max(SUBSET, math.ceil(share * len(order)))]
            for name, order in self.orders.items()
        }
        total = read_chosen(self.target, function, chosen, points.flatten(1, 2))
        return Walkers(*(field.unflatten(1, points.shape[1:3]) for field in total))

    def _estimate(self, position: Tensor) -> Walkers:
        batches = {}
        for name, (total, size) in self.plates.items():
            index = torch.randint(total, (self.shape[1], size), device=position.device)
            batches[name] = index, torch.ones_like(index, dtype=position.dtype)
        values, exact, exact_slope, _ = (field[0] for field in self.anchors)
        _, noisy, noisy_slope, _ = self.target.likelihood(values, batches)
        tilt = exact_slope - noisy_slope
        _, excess, gradient, record = self.target(position[0], batches, tilt=tilt)
        offset = exact - noisy - (tilt * values).nansum(-1, dtype=torch.float64)
        excess = (excess + offset / self.target.temperature).nan_to_num(*[-torch.inf] * 3)
        return Walkers(position, excess[None], gradient[None], record[None])

    def _anchor(self, cull: bool) -> None:
        self.anchors = self._read(self.target.likelihood, self.walkers.record, self.beta.item())
        position, excess, *_ = self._estimate(self.walkers.position)
        # A walker far less likely than its fellows is in a mode that the data have ruled out.
        density = self.beta * excess - position.square().sum(-1) / 2
        margin = 20 + 7 * position.shape[-1] ** 0.5 if cull else torch.inf
        good = density > density.amax(2, keepdim=True).clamp(min=-1e300) - margin
        if not good.any(2).all():
            raise ModelError("the log density is not finite on all the readings: look for NaN")
        own = torch.arange(self.shape[2], device=good.device)
        chosen = torch.where(good, own, resample(good.double().log(), self.shape[2]))
        self.anchors = self.anchors.select(chosen)
        on_subset = self._read(self.target.likelihood, self.anchors.position, 0.0)
        self.tilt = (self.anchors.gradient - on_subset.gradient).flatten(1, 2)
        self.walkers = self.evaluate(self.walkers.select(chosen).position)

    def _choose_free_angle(self) -> None:
        """Well inside what Metropolis accepted, and short enough to hide the minibatches' noise.

        A gradient noise of variance v widens the posterior's variance by about ``v angle² / 4``.
        """
        estimates = [self._estimate(self.walkers.position) for _ in range(8)]
        slopes = torch.stack([walkers.gradient for walkers in estimates], 1).nan_to_num(0)
        noise = self.preconditioner.pull_gradient(slopes - slopes.mean(1, keepdim=True))
        variance = (
            torch.linalg.matrix_norm(noise.flatten(1, -2), 2) ** 2 / noise.shape[1:-1].numel()
        )
        quiet = (NOISE_ALLOWANCE / variance).sqrt()
        self.free_angle = (self.angle / 2).minimum(quiet).clamp(max=MAX_ANGLE)
        # Momentum saves steps but gathers their noise, so it is kept only as far as that allows.
        steps = (quiet / self.free_angle).square().minimum(1 / self.free_angle)
        self.free_steps, self.walkers = max(int(steps), 1), estimates[0]


def read_chosen(
    target: Target,
    function: Callable[[Tensor, Batch], Walkers],
    chosen: dict[str, Tensor],
    points: Tensor,
) -> Walkers:
    """`function` on the `chosen` readings of each subsampled plate, scaled up to all."""
    excess, slope = points.new_zeros(2, 1, dtype=torch.float64)
    for part, batches in partition(chosen, target.survey.subsampled, target.dtype):
        walkers = function(points, batches)
        excess, slope = excess + part * walkers.excess, slope + part * walkers.gradient.double()
    return Walkers(points, excess, slope.to(points), walkers.record)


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
