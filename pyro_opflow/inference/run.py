"""A run of the sampler: it goes on until the diagnostics pass or its budget ends."""

import math
import time
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.inference.convergence import MAX_DRIFT, MAX_RHAT, Diagnostics, diagnose
from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.langevin import Outcome
from pyro_opflow.inference.minibatches import StochasticEnsemble
from pyro_opflow.inference.settings import Sampler
from pyro_opflow.inference.target import Target

WORK_PER_GRADIENT = 12_000_000  # What a population may cost; about 30 ms on two cores.
MIN_WALKERS, MAX_WALKERS, STOCHASTIC_WALKERS = 8, 128, 32
MIN_DRAWS_PER_WALKER, CHEAP_GRADIENTS = 12, 48
BUDGET = 4000  # Gradients of a population of the usual cost, after the first warm-up.
MAX_STAMINA, MAX_WIDENING = 8, 8
FROZEN = 0.6


class ConvergenceWarning(UserWarning):
    """The draws cannot be trusted to be from the posterior."""


class OutOfTime(BaseException):
    """Not an `Exception`, as those count as failures of the model."""


@dataclass
class History:
    """Draws of the walkers, one in `spacing`, each with the outcome of its last move."""

    records: list[Tensor] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    spacing: int = 1

    def __len__(self) -> int:
        return len(self.outcomes)

    def stacked(self) -> Tensor:
        """``(chain, walker, step, value)``."""
        return torch.stack(self.records[: len(self)], 3)[0]

    def thinned(self) -> "History":
        kept = slice((len(self) + 1) % 2, None, 2)
        return History(self.records[kept], self.outcomes[kept], 2 * self.spacing)


class Run:
    def __init__(self, target: Target, sampler: Sampler) -> None:
        self.target, self.sampler = target, sampler
        self.deadline = time.monotonic() + (sampler.seconds or math.inf) - target.setup_seconds
        self.ensemble = self._new_ensemble(sampler.walkers or self._affordable_walkers())
        self.history = History()
        self.superseded = History()  # Kept in case its successor is cut short.
        self.moves = 0
        self.ended_by = ""
        self.diagnostics: Diagnostics | None = None

    @property
    def best_history(self) -> History:
        return max(self.history, self.superseded, key=len)

    def complete(self, progress: bool) -> None:
        """Sample, and warn if the draws fall short. An interrupt keeps those made so far."""
        self.target.before_each_call = self._check_clock
        layout = "{desc}: {n_fmt} moves [{elapsed}{postfix}]"
        with tqdm(desc="warm-up", disable=not progress, bar_format=layout) as self.bar:
            try:
                self.ended_by = self._converge()
            except OutOfTime:
                self.ended_by = "its time budget"
            except KeyboardInterrupt:
                if not self.best_history:
                    raise
                self.ended_by = "an interrupt"
            finally:
                self.target.before_each_call = self.ensemble.on_move = lambda: None
        if self.ended_by not in ("", "its step budget"):
            enough = len(self.best_history) >= 4
            self.diagnostics = diagnose(self.best_history.stacked()) if enough else None
        if not self.converged:
            warnings.warn(self._complaint(), ConvergenceWarning, stacklevel=4)
        if self.target.failures:
            warnings.warn(
                f"the model raised at {self.target.failures} points, which were given zero "
                f"density; last: {self.target.last_failure!r}",
                stacklevel=4,
            )

    @property
    def converged(self) -> bool:
        return self.diagnostics is not None and self.diagnostics.shortfall(self.sampler.ess).max().item() <= 1

    def draw(self, spacing: int) -> Outcome:
        for _ in range(spacing):
            outcome = self.ensemble.move(self.sampler.angle(self.moves))
            self.moves += 1
        return outcome

    def _converge(self) -> str:
        first_size, spent = self.ensemble.shape[2], 0.0
        self._warm_up()
        goal = max(self._least_draws(), len(self.history))
        while True:
            before = self.ensemble.evaluations
            self._collect(goal)
            self.diagnostics = figures = diagnose(self.history.stacked())
            self.superseded = History()
            self.bar.set_postfix_str(f"R-hat {figures.rhat.max():.3f}, ESS {figures.ess.min():.0f}")
            shortfall, worst = figures.shortfall(self.sampler.ess).max(0)
            if shortfall <= 1:
                return ""
            cost = (self.ensemble.evaluations - before) * self._cost(first_size)
            spent += cost
            if spent > BUDGET and self.sampler.seconds is None:
                return "its step budget"
            if figures.frozen[worst] > FROZEN and self._can_widen(first_size):
                self._widen(float(shortfall))
            elif figures.drift.max() > MAX_DRIFT or (shortfall > 4 and self._can_try_harder()):
                self.ensemble.settled = 0
                self.ensemble.stamina *= 1 + self._can_try_harder()
                self.superseded, self.history = self.history, History()
                self._warm_up()
            else:
                goal = self._extended(float(shortfall), float(figures.ess.min()))
                continue
            goal = self._least_draws()

    def _warm_up(self) -> None:
        self._warm(self.ensemble)
        self.history.spacing = max(self.history.spacing, self.sampler.thin * self.ensemble.moves_per_draw)

    def _warm(self, ensemble: Ensemble) -> None:
        def on_move() -> None:
            self.bar.set_description_str("warm-up" if warming else "sampling", refresh=False)
            self.bar.update()

        ensemble.on_move, warming = on_move, True
        ensemble.warm_up()
        warming = False

    def _collect(self, goal: int) -> None:
        while len(self.history) < goal:
            outcome = self.draw(self.history.spacing)
            self.history.records.append(self.ensemble.walkers.record)
            self.history.outcomes.append(outcome)

    def _extended(self, shortfall: float, ess: float) -> int:
        """The next length of the history, which is thinned once it is long and repetitive."""
        goal = min(max(1.2 * shortfall, 1.4), 3.0) * len(self.history)
        if goal > 4 * self._least_draws() and 4 * ess < len(self.history) * self._count:
            self.history, goal = self.history.thinned(), goal / 2
        return math.ceil(goal)

    def _widen(self, shortfall: float) -> None:
        """Walkers never leave their modes, so only more of them can weigh those better."""
        old = self.ensemble
        new = self._new_ensemble(old.shape[2] * (1 if shortfall < 1.5 else 3))
        self._warm(new)
        self.superseded, self.history = self.history, History()
        old.absorb(new)
        self._warm_up()

    def _can_widen(self, first_size: int) -> bool:
        roomy = self.ensemble.shape[2] < MAX_WIDENING * first_size
        return roomy and self.ensemble.weighed and self.ensemble.adjusts

    def _can_try_harder(self) -> bool:
        return self.ensemble.stamina < MAX_STAMINA

    @property
    def _count(self) -> int:
        return math.prod(self.ensemble.shape)

    def _least_draws(self) -> int:
        """Per walker: enough to judge its path by, and up to twice that where moves are cheap."""
        cheap = min(CHEAP_GRADIENTS // (self.ensemble.steps * self.history.spacing), 2 * MIN_DRAWS_PER_WALKER)
        return max(MIN_DRAWS_PER_WALKER, cheap, math.ceil(2 * self.sampler.ess / self._count))

    def _cost(self, first_size: int) -> float:
        """Of one gradient, in populations of the usual cost."""
        widening = self.ensemble.shape[2] / first_size
        if not self.target.maps_walkers:
            return widening
        return min(max(1, self._count * self.target.work / WORK_PER_GRADIENT), widening)

    def _new_ensemble(self, size: int) -> Ensemble:
        kind = StochasticEnsemble if self.target.survey.subsampled else Ensemble
        return kind(self.target, self.sampler.chains, size)

    def _affordable_walkers(self) -> int:
        target, sampler = self.target, self.sampler
        if not target.maps_walkers:
            if sampler.seconds is None:
                return MIN_WALKERS
            # Leave time for some 200 gradients of every walker.
            fitting = sampler.seconds / (200 * sampler.chains * target.seconds_per_gradient)
            return min(max(int(fitting), 2), MIN_WALKERS)
        fitting = WORK_PER_GRADIENT / (sampler.chains * target.work)
        most = STOCHASTIC_WALKERS if target.survey.subsampled else MAX_WALKERS
        return min(max(int(fitting) // 8 * 8, MIN_WALKERS), most)

    def _check_clock(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def _complaint(self) -> str:
        carry_on = "To carry on, pass sampler=Sampler(resume=result, seconds=...)."
        if (figures := self.diagnostics) is None:
            return f"sampling ended by {self.ended_by} with too few draws to check. {carry_on}"
        shortfalls = self.target.survey.split(figures.shortfall(self.sampler.ess))
        failed = [name for name, part in shortfalls.items() if (part > 1).any()]
        worst = int(figures.shortfall(self.sampler.ess).argmax())
        name, place = self.target.survey.locate(worst)
        if figures.drift[worst] > MAX_DRIFT:
            advice = "The walkers are still drifting, so the run needs more time."
        elif figures.frozen[worst] > FROZEN:
            advice = (
                "The walkers barely move: the posterior may have separate modes or be very "
                "narrow. More of them, as in Sampler(walkers=512), weigh modes better."
            )
        else:
            advice = "If more time does not help, tighten its prior or write it non-centred."
        return (
            f"sampling ended by {self.ended_by} before {', '.join(map(repr, failed))} converged: "
            f"{name}{list(place) or ''} has R-hat {figures.rhat[worst]:.3f} (wanted {MAX_RHAT}) "
            f"and bulk ESS {figures.ess[worst]:.0f} (wanted {self.sampler.ess:.0f}). {advice} {carry_on}"
        )

    def state(self) -> dict[str, Tensor]:
        """With the draws, all that `restore` needs."""
        current = self.best_history is self.history
        counts = [self.moves, self.history.spacing, len(self.history) if current else 0]
        return self.ensemble.state() | {"progress": torch.tensor(counts)}

    def restore(self, state: dict[str, Tensor], records: Tensor, outcomes: Outcome) -> None:
        """`records` and `outcomes` start with ``(chain, draw)``, as in a result."""
        self.moves, spacing, length = state["progress"].tolist()
        self.ensemble.restore(state)
        self.history = History(spacing=spacing)
        for step in range(length):
            self.history.records.append(records[None, :, step::length])
            self.history.outcomes.append(Outcome(*(f[None, :, step::length] for f in outcomes)))
