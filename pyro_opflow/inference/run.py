"""A run of the sampler: it goes on until the diagnostics pass, or its patience or budget ends."""

import math
import time
import warnings
from enum import StrEnum
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.inference import guiding
from pyro_opflow.inference.advice import ConvergenceWarning, caveat, complaint
from pyro_opflow.inference.convergence import FROZEN, MAX_DRIFT, Diagnostics, diagnose
from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.history import History
from pyro_opflow.inference.langevin import Outcome
from pyro_opflow.inference.minibatches import StochasticEnsemble, read_chosen
from pyro_opflow.inference.mode import find_mode
from pyro_opflow.inference.plain import PlainEnsemble
from pyro_opflow.inference.plates import Entangled, Plate, PlateEnsemble
from pyro_opflow.inference.settings import Sampler
from pyro_opflow.inference.sizing import gradient_cost, walkers_per_chain
from pyro_opflow.inference.target import Target

PATH_LENGTH, CHEAP_GRADIENTS = 12, 48
BUDGET = 10_000  # Gradients from the first diagnostics on. A costly one counts as several.
PATIENCE = 800  # Gradients before rough draws will do. A cheap one counts as a fraction.
ROUGH_ESS = 200
MAX_STAMINA, MAX_WIDENING = 8, 16
GUIDE_ROUNDS = 4


class Ending(StrEnum):
    CONVERGENCE = "converging"
    ROUGH = "settling for rough draws"
    STEPS = "its step budget"
    TIME = "its time budget"
    INTERRUPT = "an interrupt"


class _Exhausted(BaseException):
    """Carries an `Ending`. Not an `Exception`, as those count as failures of the model."""


class Run:
    ending: Ending

    def __init__(self, target: Target, sampler: Sampler) -> None:
        self.target, self.sampler = target, sampler
        self.deadline = time.monotonic() + (sampler.seconds or math.inf) - target.setup_seconds
        self.first_size = walkers_per_chain(target, sampler)
        self.plate = Plate.of(target) if sampler.precondition else None
        self.ensemble = self._new_ensemble(self.first_size)
        self.history = History()
        self.superseded = History()  # Kept in case its successor is cut short.
        self.moves, self.spent, self.waited, self.budget = 0, 0.0, 0.0, math.inf
        self.diagnostics: Diagnostics | None = None
        self.may_settle = (
            sampler.seconds is None and sampler.resume is None and sampler.ess == Sampler.ess
        )

    @property
    def best_history(self) -> History:
        return max(self.history, self.superseded, key=len)

    @property
    def ess(self) -> float:
        return max(self.sampler.ess, self._mixing_ess)

    @property
    def _mixing_ess(self) -> int:
        """Walkers that sit still add up to an ESS too, which counts if tempering placed them."""
        placed = self.ensemble.weighs_modes and not self.ensemble.strode
        return 0 if placed else 2 * math.prod(self.ensemble.shape)

    @property
    def converged(self) -> bool:
        figures = self.diagnostics
        return figures is not None and bool(figures.shortfall(self.ess).max() <= 1)

    @property
    def fingerprint(self) -> Tensor:
        """The density at a fixed point, which tells one model and data from another."""
        target, point = self.target, self.target.probed
        if target.survey.subsampled:
            point = read_chosen(target, target, target.survey.all_readings, point.position)
        return point.excess.flatten()

    def has_time_to_replay(self, draws: int) -> bool:
        """Whether running the model once more for each draw would respect the user's wishes."""
        seconds = 0 if self.target.maps_walkers else draws * self.target.seconds_per_gradient
        return self.ending is not Ending.INTERRUPT and time.monotonic() + seconds < self.deadline

    def complete(self, progress: bool = False) -> None:
        """Sample, and warn if the draws fall short. An interrupt keeps those made so far."""
        layout = "{desc}{n_fmt} moves [{elapsed}{postfix}]"
        self.target.before_each_call = self._check_budgets
        with tqdm(disable=not progress, bar_format=layout) as self.bar:
            try:
                try:
                    self._converge()
                except Entangled:
                    self.untangle()
                    self._converge()
                self.ending = Ending.CONVERGENCE
            except _Exhausted as exhausted:
                self.ending = exhausted.args[0]
            except KeyboardInterrupt:
                if not self.best_history:
                    raise
                self.ending = Ending.INTERRUPT
            finally:
                self.target.before_each_call = self.ensemble.on_move = lambda: None
        if self.ending not in (Ending.CONVERGENCE, Ending.ROUGH):
            history = self.best_history
            self.diagnostics = diagnose(history.records()) if len(history) >= 4 else None
        if self.ending is Ending.ROUGH and self.diagnostics:
            message = caveat(self.diagnostics, self.target.survey, self.ess)
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        elif not self.converged:
            message = complaint(
                self.ending,
                self.diagnostics,
                self.target.survey,
                self.ess,
                self.sampler.precondition,
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        if self.target.failures:
            warnings.warn(
                f"the model raised at {self.target.failures} points, which were given zero "
                f"density; last: {self.target.last_failure!r}",
                stacklevel=4,
            )

    def untangle(self) -> None:
        """Start again, with one Metropolis test for the whole plate."""
        self.plate, self.history, self.superseded = None, History(), History()
        self.target.survey.guides.clear()
        self.target.survey.settled.clear()
        self.ensemble = self._new_ensemble(self.first_size)
        self.budget, self.diagnostics = math.inf, None

    def complete_or_raise(self) -> Diagnostics:
        """For callers that cannot hand a partial result to the user."""
        self.complete()
        if self.ending is Ending.INTERRUPT:
            raise KeyboardInterrupt
        if self.diagnostics is None:
            raise TimeoutError("the time budget ended during warm-up: raise Sampler(seconds=...)")
        return self.diagnostics

    def advance(self, ensemble: Ensemble, moves: int) -> tuple[Tensor, Outcome]:
        for _ in range(moves):
            outcome = ensemble.move(self.sampler.angle(self.moves))
            self.moves += 1
        return ensemble.walkers.record, outcome

    def _converge(self) -> None:
        if self.target.loop_reason and not self.bar.disable:
            self.bar.write(f"One walker at a time, as vmap raised {self.target.loop_reason}")
        sampler = self.sampler
        if not self.ensemble.started and sampler.start == "map":
            self.ensemble.start_at(find_mode(self.target).position.flatten())
        if sampler.precondition:
            self._warm_up_with_guides()
        else:
            self._warm_up(self.ensemble)
        if self.moves < sampler.burn_in:
            self.advance(self.ensemble, sampler.burn_in - self.moves)
        if sampler.steps:
            spacing = sampler.thin * self.ensemble.moves_per_draw
            length = max((sampler.steps - sampler.burn_in) // spacing, 4)
            self._collect(self.ensemble, self.history, length)
            raise _Exhausted(Ending.STEPS)
        self._collect(self.ensemble, self.history, self._first_length())
        if sampler.seconds is None:
            self.budget = self.spent + BUDGET
        while True:
            self.diagnostics = figures = diagnose(self.history.records())
            self.superseded = History()
            self.bar.set_postfix_str(f"R-hat {figures.rhat.max():.3f}, ESS {figures.ess.min():.0f}")
            if figures.frozen.max() > FROZEN and self.ensemble.strode:
                # There are modes after all, so start again and weigh them.
                self.ensemble = self._new_ensemble(self.ensemble.shape[2])
                self.ensemble.strides = False
                self._start_over()
            elif self.converged:
                return
            else:
                self._try_harder(figures, self._shortfall_worth_closing(figures))

    def _shortfall_worth_closing(self, figures: Diagnostics) -> Tensor:
        """Where the next stint would be long, that to rough draws, which end the run."""
        shortfall, ensemble = figures.shortfall(self.ess), self.ensemble
        moves = (_growth(float(shortfall.max())) - 1) * len(self.history) * self.history.spacing
        stint = moves * ensemble.gradients_per_move * min(self._cost(ensemble), 1)
        if not self.may_settle or stint < max(PATIENCE - self.waited, self.waited / 3):
            return shortfall
        shortfall = figures.shortfall(max(ROUGH_ESS, self._mixing_ess), rough=True)
        if shortfall.max() <= 1:
            raise _Exhausted(Ending.ROUGH)
        return shortfall

    def _warm_up_with_guides(self) -> None:
        target, ensemble = self.target, self.ensemble
        if not ensemble.started:
            guiding.start(target)
        self._warm_up(ensemble)
        for _ in range(0 if self.history else GUIDE_ROUNDS):
            position = guiding.improve(target, ensemble.walkers.position, bool(self.plate))
            if position is None:
                break
            ensemble.move_to(position)
            self._warm_up(ensemble)

    def _try_harder(self, figures: Diagnostics, shortfalls: Tensor) -> None:
        ensemble, history = self.ensemble, self.history
        shortfall, worst = shortfalls.max(0)
        drifting, can_stride = figures.drift.max() > MAX_DRIFT, ensemble.stamina < MAX_STAMINA
        guided = bool(self.target.survey.guides)
        can_widen = ensemble.weighs_modes and ensemble.shape[2] < MAX_WIDENING * self.first_size
        # Under a guide, walkers do change modes, given a little time.
        can_widen &= not guided or len(history) * history.spacing >= 8 * PATH_LENGTH
        far = figures.shortfall(self.ess).max() > 4
        if figures.frozen[worst] > FROZEN and can_widen and not drifting:
            # Walkers seldom leave their modes, so it takes more of them to weigh those.
            size = ensemble.shape[2]
            lacking = math.ceil(size * min(1.3 * float(shortfall) - 1, 1))
            fresh = self._new_ensemble(max(lacking, min(self.first_size, size)))
            paths, fresh.stamina = History(spacing=history.spacing), ensemble.stamina
            fresh.strides = False
            self._warm_up(fresh)
            self._collect(fresh, paths, len(history))
            self.history = history.beside(paths)
            ensemble.absorb(fresh)
        elif drifting or (far and ensemble.stamina == 1 and not guided):
            # The warm-up was not enough, and its draws would bias the rest.
            ensemble.settled, ensemble.stamina = 0, ensemble.stamina * (1 + can_stride)
            self._start_over()
        else:
            length = _growth(float(shortfall)) * len(history)
            repetitive = 4 * figures.ess.min() < len(history) * math.prod(ensemble.shape)
            if repetitive and length > 4 * self._first_length():
                self.history, length = history.thinned(), length / 2
            self._collect(ensemble, self.history, math.ceil(length))

    def _start_over(self) -> None:
        self.superseded, self.history = self.history, History()
        self._warm_up(self.ensemble)
        self._collect(self.ensemble, self.history, self._first_length())

    def _warm_up(self, ensemble: Ensemble) -> None:
        self.bar.set_description("warm-up")
        ensemble.on_move = partial(self._count_move, ensemble)
        ensemble.warm_up()

    def _collect(self, ensemble: Ensemble, history: History, length: int) -> None:
        self.bar.set_description("sampling")
        if not history:
            history.spacing = max(history.spacing, self.sampler.thin * ensemble.moves_per_draw)
        while len(history) < length:
            history.draws.append(self.advance(ensemble, history.spacing))

    def _first_length(self) -> int:
        """Enough draws to judge a walker's path by, and up to twice that where moves are cheap."""
        cost = self.ensemble.gradients_per_move * self.ensemble.moves_per_draw
        needed = math.ceil(2 * self.sampler.ess / math.prod(self.ensemble.shape))
        return max(PATH_LENGTH, min(CHEAP_GRADIENTS // cost, 2 * PATH_LENGTH), needed)

    def _new_ensemble(self, size: int) -> Ensemble:
        if self.plate:
            return PlateEnsemble(self.target, self.sampler.chains, size, self.plate)
        if not self.sampler.precondition:
            return PlainEnsemble(self.target, self.sampler.chains, size)
        kind = StochasticEnsemble if self.target.survey.subsampled else Ensemble
        return kind(self.target, self.sampler.chains, size)

    def _cost(self, ensemble: Ensemble) -> float:
        return gradient_cost(self.target, math.prod(ensemble.shape))

    def _count_move(self, ensemble: Ensemble) -> None:
        cost = self._cost(ensemble)
        self.spent += ensemble.gradients_per_move * max(cost, 1)
        self.waited += ensemble.gradients_per_move * min(cost, 1)
        self.bar.update()

    def _check_budgets(self) -> None:
        if time.monotonic() > self.deadline:
            raise _Exhausted(Ending.TIME)
        if self.spent > self.budget:
            raise _Exhausted(Ending.STEPS)

    def state(self) -> dict[str, Tensor]:
        """With the draws, all that `restore` needs."""
        current = len(self.history) if self.best_history is self.history else 0
        progress = torch.tensor([self.moves, self.history.spacing, current, bool(self.plate)])
        return (
            self.ensemble.state()
            | guiding.state(self.target)
            | {
                "progress": progress,
                "fingerprint": self.fingerprint,
            }
        )

    def restore(self, state: dict[str, Tensor], draws: list[Tensor]) -> None:
        """`draws` are the records and then the outcomes, each ``(chain, draw, ...)``."""
        self.moves, spacing, length, separable = state["progress"].tolist()
        if self.plate and not separable:
            self.untangle()
        guiding.restore(self.target, state)
        self.ensemble.restore(state)
        if length:
            records, *outcomes = (part.unflatten(1, (-1, length)) for part in draws)
            self.history = History.of(records, Outcome(*outcomes), spacing)


def _growth(shortfall: float) -> float:
    """How many times as long to make the paths before the next diagnostics."""
    return min(max(1.2 * shortfall, 1.4), 3.0)
