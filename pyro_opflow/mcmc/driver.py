"""The one driver: it tempers, tunes and samples until `decide` lets it stop.

A `Run` is immutable, and `advance` makes the next one. So wherever a run is interrupted, the last
one is whole, and resuming is calling `advance` again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from pyro_opflow.mcmc import tempering
from pyro_opflow.mcmc.diagnostics import Diagnostics, diagnose
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import Info, Kernel, State
from pyro_opflow.mcmc.stopping import Ending, Extend, Restart, Stop, decide

WINDOWS, REFITS = 2, 3
WINDOWS_FROM_A_POINT = 16  # They stand in for tempering, and all but the last few drop stragglers.
LENGTH, MIN_LENGTH = 12, 4


class Target(Protocol):
    """A `Potential` that also says how it is best sampled."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def budget(self) -> float:
        """How many evaluations it can afford once warm-up is over."""

    def __call__(self, position: Tensor, **flags: bool) -> tuple[Tensor, Tensor | None, Tensor]: ...

    def near(self, state: State) -> tuple[Target, State]:
        """The same density, with gradients that are estimated best near these walkers."""

    def refit(self, state: State) -> tuple[Target, Tensor] | None:
        """Coordinates that suit these walkers better, if any, and their positions in those."""

    def take(self, problems: Tensor) -> Target:
        """For the problems of a mask."""


class Progress(NamedTuple):
    """How far a run has got.

    :ivar windows: Of tuning, still to come.
    :ivar length: The draws to make before the next diagnostics, one in every `spacing` moves.
    :ivar spent: Evaluations since warm-up first ended, of which the present draws took `cost`.
    """

    windows: int = 1
    refits: int = REFITS
    thorough: bool = False
    length: int = LENGTH
    spacing: int = 1
    moves: int = 0
    spent: int = 0
    cost: int = 0


class Run(NamedTuple):
    """:ivar discarded: The draws before the last restart, in case the next are cut short."""

    target: Target
    state: State
    tuning: Any
    progress: Progress
    draws: tuple[tuple[Tensor, Info], ...] = ()
    discarded: tuple[tuple[Tensor, Info], ...] = ()

    @classmethod
    def of(cls, target: Target, state: State, sampler: Sampler) -> Run:
        progress = Progress(WINDOWS, length=_first_length(state, sampler), spacing=sampler.thin)
        return cls(target, state, target.kernel.init(target, state), progress)

    @property
    def is_warming_up(self) -> bool:
        return bool(self.progress.windows or self.progress.refits)

    def paths(self) -> tuple[Tensor, Info]:
        """The draws' values, ``(problem, walker, draw, value)``, and what their moves did."""
        return tree_map(lambda *draws: torch.stack(draws, 2), *self.draws)

    def take(self, problems: Tensor) -> Run:
        """For the problems of a mask, but with the same target."""
        return tree_map_only(Tensor, lambda field: field[problems], self)

    def update(self, **progress: Any) -> Run:
        return self._replace(progress=self.progress._replace(**progress))


class Outcome(NamedTuple):
    """The end of a run for some `problems`. With too few draws it has no `diagnostics`."""

    problems: Tensor
    run: Run
    ending: Ending
    diagnostics: Diagnostics | None
    converged: Tensor


class OutOfTime(BaseException):
    """A target raises it to end the run. It is no `Exception`, so that no model catches it."""


def drive(
    run: Run, sampler: Sampler, watch: Callable[[Run, Diagnostics | None], object] = lambda *_: None
) -> Iterator[Outcome]:
    """Sample, and yield each problem as it converges or is given up."""
    active, figures = torch.arange(len(run.state.beta), device=run.state.beta.device), None
    try:
        while True:
            while run.is_warming_up or len(run.draws) < run.progress.length:
                watch(run := advance(run, sampler), figures)
            figures, passed = _diagnose(run, sampler)
            if passed.all() or sampler.steps:
                break
            if passed.any():
                yield _outcome(active[passed], run.take(passed), sampler, _take(figures, passed))
                active, figures, run = active[~passed], _take(figures, ~passed), run.take(~passed)
                run = run._replace(target=run.target.take(~passed))
            shortfalls, now = figures.shortfalls(sampler.ess, sampler.chains), run.progress
            grown = now.length * now.spacing / (_first_length(run.state, sampler) * sampler.thin)
            affordable = (run.target.budget - now.spent) / max(now.cost, 1)
            action = decide(shortfalls, now.thorough, grown, affordable)
            if isinstance(action, Stop):
                yield _outcome(active, run, sampler, figures, action.ending)
                return
            run = _carry_on(run, action, figures, sampler)
    except (OutOfTime, KeyboardInterrupt) as reason:
        ending = Ending.TIME if isinstance(reason, OutOfTime) else Ending.INTERRUPT
        run = run._replace(draws=max(run.draws, run.discarded, key=len))
        figures = _diagnose(run, sampler)[0] if len(run.draws) >= MIN_LENGTH else None
        yield _outcome(active, run, sampler, figures, ending)
    else:
        yield _outcome(active, run, sampler, figures, Ending.STEPS if sampler.steps else None)


def advance(run: Run, sampler: Sampler) -> Run:
    """One window of warm-up, or one draw."""
    target, state, tuning, progress, *_ = run
    if not run.is_warming_up:
        count = progress.spacing + max(sampler.burn_in - progress.moves, 0)
        counted = _Counted(target)
        for move in range(progress.moves, progress.moves + count):
            state, info = target.kernel.step(counted, state, tuning, move)
        run = run._replace(state=state, draws=(*run.draws, (state.values, info)))
        spent, cost = progress.spent + counted.calls, progress.cost + counted.calls
        return run.update(moves=progress.moves + count, spent=spent, cost=cost)
    if progress.windows:
        if progress.windows > 2 * WINDOWS:
            state = tempering.drop_stragglers(state, sampler.chains)
        target, state = target.near(state)
        state, tuning = target.kernel.adapt(target, state, tuning, progress.thorough)
        run = run._replace(target=target, state=state, tuning=tuning)
        return run.update(windows=progress.windows - 1)
    if (state.beta < 1).any():
        state = tempering.temper(state, sampler.chains)
        windows = 1 if (state.beta < 1).any() else WINDOWS
        return run._replace(state=state).update(windows=windows)
    if not (refitted := target.refit(state)):
        return run.update(refits=0)
    target, state = refitted[0], State.at(*refitted, state.beta)
    run = run._replace(target=target, state=state, tuning=target.kernel.init(target, state))
    return run.update(windows=WINDOWS * (1 + progress.thorough), refits=progress.refits - 1)


def _first_length(state: State, sampler: Sampler) -> int:
    if sampler.steps:
        return (sampler.steps - sampler.burn_in) // sampler.thin
    return max(LENGTH, math.ceil(2 * sampler.ess / state.position.shape[1]))


def _diagnose(run: Run, sampler: Sampler) -> tuple[Diagnostics, Tensor]:
    values, info = run.paths()
    figures = diagnose(values, info.diverging, sampler.chains)
    return figures, _passes(figures, sampler)


def _passes(figures: Diagnostics, sampler: Sampler) -> Tensor:
    return (figures.shortfalls(sampler.ess, sampler.chains).worst <= 1).all(1)


def _carry_on(run: Run, action: Restart | Extend, figures: Diagnostics, sampler: Sampler) -> Run:
    draws, progress = run.draws, run.progress
    if isinstance(action, Restart):
        run = run._replace(draws=(), discarded=draws)
        run = run.update(windows=2 * WINDOWS, refits=1, thorough=True, cost=0)
        if progress.thorough:
            return run.update(spacing=2 * progress.spacing)
        return run.update(length=_first_length(run.state, sampler), spacing=sampler.thin)
    length, spacing = math.ceil(action.growth * len(draws)), progress.spacing
    repetitive = 4 * figures.ess.amin(1).median() < len(draws) * run.state.position.shape[1]
    kept = draws[action.burn * min((length - len(draws)) // 4, len(draws)) :]
    cost = progress.cost * len(kept) // len(draws)
    if repetitive and length > 3 * LENGTH:
        kept, length, spacing = kept[::-2][::-1], math.ceil(length / 2), 2 * spacing
    return run._replace(draws=kept, discarded=()).update(length=length, spacing=spacing, cost=cost)


def _outcome(
    problems: Tensor,
    run: Run,
    sampler: Sampler,
    figures: Diagnostics | None,
    ending: Ending | None = None,
) -> Outcome:
    if figures is None:
        return Outcome(problems, run, ending or Ending.STEPS, None, problems < 0)
    converged = _passes(figures, sampler) & ~figures.undefined.any(1)
    ending = ending or (Ending.CONVERGENCE if converged.all() else Ending.FLAW)
    # Walkers that do not mix are sorted into the chains, so that anyone's R-hat shows it.
    stuck = (figures.shortfalls(sampler.ess, sampler.chains).mixing > 1).any(1, keepdim=True)
    if stuck.any():
        order = torch.where(stuck, figures.order, figures.order.sort().values)
        rows = torch.arange(len(order), device=order.device)[:, None]
        draws = tree_map(lambda field: field[rows, order], run.draws)
        run = run._replace(state=run.state.select(order), draws=draws)
    return Outcome(problems, run, ending, figures, converged)


def _take(figures: Diagnostics, problems: Tensor) -> Diagnostics:
    return Diagnostics(*(figure[problems] for figure in figures))


@dataclass
class _Counted:
    target: Target
    calls: int = 0

    def __call__(self, position: Tensor, **flags: bool) -> tuple[Tensor, Tensor | None, Tensor]:
        self.calls += 1
        return self.target(position, **flags)
