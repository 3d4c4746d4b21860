"""Populations of walkers, and how they get from the prior to the posterior."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_opflow.inference.langevin import Outcome, Walkers, langevin
from pyro_opflow.inference.preconditioner import Preconditioner
from pyro_opflow.inference.sites import ModelError
from pyro_opflow.inference.target import Target
from pyro_opflow.inference.tempering import next_increment, resample

ACCEPTANCE = 0.7
JITTER = 4.0
LENGTH, LONG_LENGTH, MAX_STEPS = 1.5, 4.0, 12
POOL = 32  # Prior draws for each walker to start from. They need no gradient, so they are cheap.
MIN_GROWTH, HASTY_GROWTH = 1.1, 1.25
MOVES_PER_STAGE = 2
SETTLING_ROUNDS, HASTY_SETTLING_ROUNDS, MOVES_PER_ROUND = 2, 10, 3
MEMORY = 1024


class Ensemble:
    """Walkers, ``(problem, population, walker, coordinate)``, and what is tuned to them.

    Populations share the tuning but never a walker, so they are independent once it is frozen.
    Each method leaves a state that can be saved and resumed, wherever it is interrupted.
    """

    adjusts = True
    walkers: Walkers
    preconditioner: Preconditioner

    def __init__(self, target: Target, populations: int, size: int) -> None:
        self.target, self.shape = target, (1, populations, size)
        self.beta = torch.zeros(1, dtype=torch.float64, device=target.device)
        self.angle = torch.ones_like(self.beta)
        self.memory = target.white(2, 1, 0)  # Recent positions and gradients.
        self.started = False
        self.settled = 0  # Rounds of tuning since the last rise of beta.
        self.stamina = 1  # Doubled for posteriors that prove hard.
        self.weighs_modes = True  # Whether tempering was slow enough to weigh separate modes.
        self.on_move: Callable[[], object] = lambda: None

    @property
    def ceiling(self) -> float:
        return 1.0

    @property
    def steps(self) -> int:
        """Gradients in one move."""
        length = LENGTH if self.stamina == 1 else LONG_LENGTH
        return min(math.ceil(length / self.angle.median().item()), self.stamina * MAX_STEPS)

    @property
    def moves_per_draw(self) -> int:
        return 1

    def evaluate(self, position: Tensor, gradient: bool = True) -> Walkers:
        flat = self.target(position.flatten(1, 2), {}, gradient)
        return Walkers(*(field.unflatten(1, position.shape[1:3]) for field in flat))

    def warm_up(self) -> None:
        if not self.started:
            self._start()
        while (self.beta < self.ceiling).any():
            self._temper()
        rounds = SETTLING_ROUNDS if self.weighs_modes else HASTY_SETTLING_ROUNDS
        while self.settled < rounds * self.stamina:
            self._tune(MOVES_PER_ROUND)
            self.settled += 1

    def move(self, angle: float | None = None) -> Outcome:
        """One transition of every walker, by the adapted step or by `angle`."""
        # Some walkers always try a short step, which the neck of a funnel needs.
        jitter = JITTER ** (torch.rand_like(self.walkers.excess) - 0.75)
        angles = self.angle[:, None, None] * jitter if angle is None else jitter * 0 + angle
        return self._advance(self.evaluate, angles, self.steps)

    def _advance(
        self, evaluate: Callable[[Tensor], Walkers], angles: Tensor, steps: int
    ) -> Outcome:
        self.walkers, outcome = langevin(
            self.walkers, evaluate, self.beta, self.preconditioner, angles, steps, self.adjusts
        )
        self.on_move()
        return outcome

    def start_at(self, position: Tensor) -> None:
        """Put every walker at `position`, in place of tempering."""
        self.beta, self.weighs_modes = self.beta * 0 + self.ceiling, False
        self.walkers = self.evaluate(position.expand(*self.shape, -1).clone())
        if not self.walkers.excess.isfinite().all():
            raise ModelError("the model has no finite log density at initial_params")
        self.started = True
        white = self.target.white(1, 64)
        self.preconditioner = Preconditioner.fit(white, -white, [])
        for _ in range(20):
            self._adapt_angle(self.move())
        self.remember()

    def absorb(self, other: "Ensemble") -> None:
        """Add to each population the walkers of its counterpart."""
        self.walkers = Walkers.join([self.walkers, other.walkers], 2)
        self.weighs_modes &= other.weighs_modes
        self.shape = *self.shape[:2], self.shape[2] + other.shape[2]

    def refit(self) -> None:
        position, gradient = self.memory
        slope = self.beta[:, None, None].to(gradient) * gradient - position
        self.preconditioner = Preconditioner.fit(position, slope, self.target.survey.blocks)

    def remember(self) -> None:
        newest = torch.stack([self.walkers.position, self.walkers.gradient]).flatten(2, 3)
        count, size = newest.shape[2:]
        # Several samples for each coordinate, from a few moves, in bounded memory.
        size = min(max(8 * size, 2 * count, 128), MEMORY, 8 * count, max(MEMORY**2 // size, 256))
        self.memory = torch.cat([self.memory, newest], 2)[:, :, -size:]

    def _start(self) -> None:
        pool = POOL if self.target.maps_walkers else 2
        positions, excesses = [], []
        for count in range(1, 10 * POOL + 1):
            drawn = self.evaluate(self.target.white(*self.shape), gradient=False)
            positions.append(drawn.position)
            excesses.append(drawn.excess)
            excess = torch.cat(excesses, 2)
            if count >= pool and excess.isfinite().any(2).all():
                break
        else:
            raise ModelError("the model's log density is finite at too few draws from its prior")
        size = self.shape[2]
        beta = next_increment(excess, self.beta + self.ceiling, size * count / pool)
        chosen = resample(beta[:, None, None] * excess, size)
        walkers = self.evaluate(torch.cat(positions, 2).take_along_dim(chosen[..., None], 2))
        if not walkers.excess.isfinite().any(2).all():
            raise ModelError("the model's gradient is finite at too few draws from its prior")
        self.walkers = walkers.select(resample(walkers.excess.isfinite().double().log(), size))
        self.beta, self.started = beta, True
        self.remember()

    def _temper(self) -> None:
        self._tune(MOVES_PER_STAGE * self.stamina)
        excess, room = self.walkers.excess, self.ceiling - self.beta
        careful = next_increment(excess, room, (self.shape[2] + 1) / 2)
        # With thousands of readings, careful steps are too many. The moves then do the work.
        growth = MIN_GROWTH if self.weighs_modes else HASTY_GROWTH
        rise = careful.maximum(room.minimum((growth - 1) * self.beta))
        self.weighs_modes &= bool((rise <= 2 * careful).all())
        # A hasty step's own weights would leave one walker, too few to tune to.
        weights = (rise if self.weighs_modes else careful)[:, None, None] * excess
        self.walkers = self.walkers.select(resample(weights, self.shape[2]))
        self.beta = torch.where(rise < room, self.beta + rise, self.ceiling)

    def _tune(self, moves: int) -> None:
        self.refit()
        for _ in range(moves):
            self._adapt_angle(self.move())
            self.remember()

    def _adapt_angle(self, outcome: Outcome) -> None:
        rate = outcome.acceptance_rate.mean((1, 2))
        self.angle = (self.angle * torch.exp(2 * (rate - ACCEPTANCE))).clamp(1e-6, 2.0)

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor([self.started, self.settled, self.stamina, self.weighs_modes])
        position = self.walkers.position if self.started else self.target.white(*self.shape)
        tuning = {"beta": self.beta, "angle": self.angle, "memory": self.memory}
        return {"position": position, "counts": counts, **tuning}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.beta, self.angle, self.memory = state["beta"], state["angle"], state["memory"]
        started, self.settled, self.stamina, weighs_modes = state["counts"].tolist()
        self.started, self.weighs_modes = bool(started), bool(weighs_modes)
        problems, populations, size, _ = state["position"].shape
        self.shape = problems, populations, size
        if self.started:
            self.walkers = self.evaluate(state["position"])
            self.refit()
