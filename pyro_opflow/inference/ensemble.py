"""Populations of walkers, and how they get from the prior to the posterior."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from pyro_opflow.inference.langevin import Outcome, Walkers, langevin
from pyro_opflow.inference.preconditioner import Preconditioner
from pyro_opflow.inference.refresh import refresh
from pyro_opflow.inference.sites import ModelError
from pyro_opflow.inference.tempering import next_increment, resample

ACCEPTANCE = 0.7
JITTER = 4.0
LENGTH, LONG_LENGTH = 1.5, 4.0
POOL = 32  # Prior draws for each walker to start from. They need no gradient, so they are cheap.
GUIDED_POOL = 8
MIN_GROWTH, EASY_GROWTH, EASY_ANGLE = 1.1, 1.6, 0.5
MOVES_PER_ROUND = 3
MEMORY = 1024
REFRESH_ACCEPTANCE = 0.3


class Density(Protocol):
    """What walkers move on. Positions are ``(problem, walker, coordinate)``."""

    device: torch.device
    maps_walkers: bool

    @property
    def blocks(self) -> list[Tensor]: ...

    @property
    def places(self) -> Tensor | None: ...

    def white(self, *shape: int) -> Tensor: ...

    def __call__(self, position: Tensor, *, gradient: bool = True) -> Walkers: ...


class Ensemble:
    """Walkers, ``(problem, population, walker, coordinate)``, and what is tuned to them.

    Populations share the tuning but never a walker, so they are independent once it is frozen.
    Each method leaves a state that can be saved and resumed, wherever it is interrupted.
    """

    adjusts = strides = True
    least_refreshes, most_steps, moves_per_stage = 3, 12, 2
    settling_rounds, hasty_rounds, hasty_growth = 2, 10, 1.25
    walkers: Walkers
    preconditioner: Preconditioner

    def __init__(self, target: Density, populations: int, size: int, problems: int = 1) -> None:
        self.target, self.shape = target, (problems, populations, size)
        self.beta = torch.zeros(problems, dtype=torch.float64, device=target.device)
        self.angle = torch.ones_like(self.beta)
        self.window = torch.ones_like(self.beta)  # The share of a function that is redrawn.
        self.refreshed = self.beta.new_tensor(REFRESH_ACCEPTANCE)  # The last move's rate.
        self.typical_angle = self.typical_window = 1.0  # Held here, as a GPU is slow to ask.
        self.memory = target.white(2, problems, 0)  # Recent positions and gradients.
        self.started, self.moves = False, 0
        self.settled = 0  # Rounds of tuning since the last rise of beta.
        self.stamina = 1  # Doubled for posteriors that prove hard.
        self.weighs_modes = True  # Whether tempering was slow enough to weigh separate modes.
        self.strode = False  # Whether it left modes unweighed, on the guess that there is one.
        self.on_move: Callable[[], object] = lambda: None

    @property
    def ceiling(self) -> float:
        return 1.0

    @property
    def steps(self) -> int:
        """Gradients in one move."""
        length = LENGTH if self.stamina == 1 else LONG_LENGTH
        return min(math.ceil(length / self.typical_angle), self.stamina * self.most_steps)

    @property
    def refreshes(self) -> int:
        return max(self.least_refreshes, self.steps)

    @property
    def gradients_per_move(self) -> int:
        """The mean cost of a move."""
        return self.steps if self.target.places is None else 1 + self.refreshes

    @property
    def moves_per_draw(self) -> int:
        return 1

    def evaluate(self, position: Tensor, gradient: bool = True) -> Walkers:
        flat = self.target(position.flatten(1, 2), gradient=gradient)
        return Walkers(*(field.unflatten(1, position.shape[1:3]) for field in flat))

    def warm_up(self) -> None:
        if not self.started:
            self._start()
        while (self.beta < self.ceiling).any():
            self._temper()
        rounds = self.settling_rounds if self.weighs_modes else self.hasty_rounds
        while self.settled < rounds * self.stamina:
            self.tune(MOVES_PER_ROUND)
            self.settled += 1

    def move(self, angle: float | None = None) -> Outcome:
        """One transition of every walker, by the adapted step or by `angle`.

        Under a guide most moves are refreshes, and the more so the wider their windows are.
        """
        self.moves += 1
        if self.target.places is not None and self.moves % (2 + int(self.typical_window)):
            outcome = self._refresh()
            self.on_move()
            return outcome
        return self._full_move(angle)

    def _full_move(self, angle: float | None = None) -> Outcome:
        if self.target.places is not None:
            self._refresh()
            slopes = self.evaluate(self.walkers.position).gradient
            self.walkers = self.walkers._replace(gradient=slopes)
        # Some walkers always try a short step, which the neck of a funnel needs.
        jitter = JITTER ** (torch.rand_like(self.walkers.excess) - 0.75)
        angles = self.angle[:, None, None] * jitter if angle is None else jitter * 0 + angle
        return self._advance(self.evaluate, angles, self.steps)

    def _refresh(self) -> Outcome:
        places, evaluate = self.target.places, partial(self.evaluate, gradient=False)
        assert places is not None
        rates = []
        for _ in range(self.refreshes):
            self.walkers, outcome, rate = refresh(
                self.walkers, evaluate, self.beta, places, self.window
            )
            rates.append(rate)
        self.refreshed = torch.stack(rates).mean(0)
        return outcome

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
        self._feel_around()
        self.memory = self.memory[:, :, :0]
        self.remember()

    def _feel_around(self) -> None:
        """Spread walkers that are all at one point, to have something to tune to."""
        white = self.target.white(1, 64)
        self.preconditioner = Preconditioner.fit(white, -white, [])
        for _ in range(20):
            self.adapt()

    def move_to(self, position: Tensor) -> None:
        """Carry on in new coordinates, in which the walkers are at `position`."""
        self.walkers = self.walkers._replace(position=position)  # In case time runs out here.
        self.memory, self.settled = self.memory[:, :, :0], 0
        self.walkers, self.angle = self.evaluate(position), self.angle.clamp(min=0.5)
        self.remember()

    def keep(self, problems: Tensor, target: Density) -> None:
        """Carry on with the `problems` of a mask, which are those of `target`, and retune."""
        self.target, self.shape = target, (int(problems.sum()), *self.shape[1:])
        self.walkers = self.evaluate(self.walkers.position[problems], gradient=False)
        self.beta, self.angle, self.window = (
            tuning[problems] for tuning in (self.beta, self.angle, self.window)
        )
        self.memory = self.memory[:, problems]
        self.tune(1)

    def absorb(self, other: "Ensemble") -> None:
        """Add to each population the walkers of its counterpart."""
        self.walkers = Walkers.join([self.walkers, other.walkers], 2)
        self.weighs_modes &= other.weighs_modes
        self.shape = *self.shape[:2], self.shape[2] + other.shape[2]

    def refit(self) -> None:
        position, gradient = self.memory
        slope = self.beta[:, None, None].to(gradient) * gradient - position
        self.preconditioner = Preconditioner.fit(position, slope, self.target.blocks)
        self._note_tuning()

    def _note_tuning(self) -> None:
        medians = torch.stack([self.angle, self.window]).median(1).values
        self.typical_angle, self.typical_window = medians.tolist()

    def remember(self) -> None:
        newest = torch.stack([self.walkers.position, self.walkers.gradient]).flatten(2, 3)
        newest = newest.nan_to_num(0, 0, 0)  # A refresh may land where there is no gradient.
        count, size = newest.shape[2:]
        # Several samples for each coordinate, from a few moves, in bounded memory.
        size = min(max(8 * size, 2 * count, 128), MEMORY, 8 * count, max(MEMORY**2 // size, 256))
        self.memory = torch.cat([self.memory, newest], 2)[:, :, -size:]

    def _start(self) -> None:
        pool = POOL if self.target.places is None else GUIDED_POOL
        pool = pool if self.target.maps_walkers else 2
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
        self.tune(self.moves_per_stage * self.stamina)
        excess, room = self.walkers.excess, self.ceiling - self.beta
        careful = next_increment(excess, room, (self.shape[2] + 1) / 2)
        # With thousands of readings, careful steps are too many. The moves then do the work.
        growth = MIN_GROWTH if self.weighs_modes else self.hasty_growth
        rise = careful.maximum(room.minimum((growth - 1) * self.beta))
        gentle = rise <= 2 * careful
        # A hasty step's own weights would leave one walker, too few to tune to.
        weights = torch.where(gentle, rise, careful)[:, None, None] * excess
        stride = room.minimum((EASY_GROWTH - 1) * self.beta)
        easy = self.strides and self.target.places is None and (self.angle > EASY_ANGLE).all()
        if easy and (stride > 2 * careful).all():
            # Walkers that take long steps are most likely in one mode, and need no weights.
            rise, weights, self.strode = stride, careful[:, None, None] * excess, True
        else:
            self.weighs_modes &= bool(gentle.all())
        self.walkers = self.walkers.select(resample(weights, self.shape[2]))
        self.beta = torch.where(rise < room, self.beta + rise, self.ceiling)

    def tune(self, moves: int) -> None:
        self.refit()
        for _ in range(moves):
            self.adapt()

    def adapt(self) -> Outcome:
        """A move that tunes the step and the window, and is remembered."""
        outcome = self._full_move()
        self.remember()
        rate = outcome.acceptance_rate.mean((1, 2))
        self.angle = (self.angle * torch.exp(2 * (rate - ACCEPTANCE))).clamp(1e-6, 2.0)
        surplus = self.refreshed - REFRESH_ACCEPTANCE
        self.window = (self.window * torch.exp(3 * surplus)).clamp(0.02, 4.0)
        self._note_tuning()
        return outcome

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor(
            [self.started, self.settled, self.stamina, self.weighs_modes, self.strides, self.strode]
        )
        position = self.walkers.position if self.started else self.target.white(*self.shape)
        tuning = {
            "beta": self.beta,
            "angle": self.angle,
            "window": self.window,
            "memory": self.memory,
        }
        return {"position": position, "counts": counts, **tuning}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.beta, self.angle, self.memory = state["beta"], state["angle"], state["memory"]
        self.window = state["window"]
        started, self.settled, self.stamina, *flags = state["counts"].tolist()
        self.started, self.weighs_modes, self.strides, self.strode = map(bool, (started, *flags))
        problems, populations, size, _ = state["position"].shape
        self.shape = problems, populations, size
        if self.started:
            self.walkers = self.evaluate(state["position"])
            if not self.memory.numel():
                self.remember()
            self.refit()
