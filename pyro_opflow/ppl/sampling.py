"""Sampling one model: from its start or a saved state, to an outcome and its warnings."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.mcmc import tempering
from pyro_opflow.mcmc.diagnostics import Diagnostics
from pyro_opflow.mcmc.driver import WINDOWS_FROM_A_POINT, Outcome, OutOfTime, Run, drive
from pyro_opflow.mcmc.gibbs import Entangled
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import State
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl import advice, transports
from pyro_opflow.ppl.mode import find_mode
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.program import Program
from pyro_opflow.ppl.structure import ModelError
from pyro_opflow.ppl.target import ModelTarget, walkers_per_chain


class Sampling:
    """A model with its settings. Their time budget runs from here."""

    def __init__(self, model: Callable[[], Any], sampler: Sampler) -> None:
        self.sampler, self.deadline = sampler, time.monotonic() + (sampler.seconds or math.inf)
        self.may_stop = sampler.resume is None  # A resumed run must get at least one step further.
        self.program = Program(model)
        self.structure = self.program.structure
        self.potential = ModelPotential(self.program, sampler.temperature)

    def start(self, values: dict[str, Tensor] | None = None, by_element: bool = True) -> Run:
        """From the prior, or with all walkers at the mode or at unconstrained `values`."""
        potential, sampler = self.potential, self.sampler
        advice.check_readings(potential)
        walkers = sampler.chains * walkers_per_chain(potential, sampler)
        is_placed = values is not None or sampler.start == "map"
        if sampler.precondition and not is_placed:
            with suppress(OutOfTime), self._on_the_clock():
                potential = transports.from_the_start(potential, walkers)
            walkers = min(walkers, sampler.chains * walkers_per_chain(potential, sampler))
        target = ModelTarget.of(potential, sampler, walkers, by_element)
        like = self.structure.white(1, walkers)
        ones = like.new_ones(1, 1, dtype=torch.float64)
        if is_placed:
            position = find_mode(potential)[0] if values is None else potential.locate(values)
            state = State.at(target, position.expand_as(like).clone(), ones, gradient=False)
            if not state.log_likelihood.isfinite().all():
                raise ModelError("the model has no finite log density at initial_params")
        else:
            try:
                state = tempering.start(target, like, sampler.chains, target.pool)
            except tempering.NoStart:
                raise ModelError(advice.no_start(potential)) from None
        if not sampler.precondition:
            return Run.of(target, state._replace(beta=ones), sampler).update(windows=0, refits=0)
        run = Run.of(*target.near(state), sampler)
        return run.update(windows=WINDOWS_FROM_A_POINT) if is_placed else run

    def finish(self, run: Run, progress: bool = False) -> Outcome:
        """Sample, and warn of what falls short. An interrupt keeps the draws made so far."""
        layout = "{desc}{n_fmt} steps [{elapsed}{postfix}]"
        with tqdm(disable=not progress, bar_format=layout) as bar:

            def watch(run: Run, figures: Diagnostics | None) -> None:
                bar.set_description("sampling" if run.draws else "warm-up", refresh=False)
                if figures and progress:
                    worst = f"R-hat {figures.rhat.max():.3f}, ESS {figures.ess.min():.0f}"
                    bar.set_postfix_str(worst, refresh=False)
                bar.update()
                self.may_stop = True

            if self.program.loop_reason and progress:
                bar.write(f"One walker at a time, as vmap raised {self.program.loop_reason}")
            try:
                outcome = self._drive(run, watch)
            except Entangled:
                outcome = self._drive(self.start(by_element=False), watch)
        if outcome.ending is Ending.INTERRUPT and not outcome.run.draws:
            raise KeyboardInterrupt
        advice.warn_of_shortfall(outcome, self.sampler)
        if outcome.run.draws and outcome.ending is not Ending.INTERRUPT:
            target: Any = outcome.run.target
            with suppress(OutOfTime, KeyboardInterrupt), self._on_the_clock():
                advice.warn_of_edge(target.potential, outcome.run.state.position[0])
        return outcome

    def finish_or_raise(self, run: Run) -> Outcome:
        """For callers that cannot hand a partial result to the user."""
        outcome = self.finish(run)
        if outcome.ending is Ending.INTERRUPT:
            raise KeyboardInterrupt
        if outcome.diagnostics is None:
            raise TimeoutError("the time budget ended during warm-up: raise Sampler(seconds=...)")
        return outcome

    def _drive(self, run: Run, watch: Callable) -> Outcome:
        with self._on_the_clock():
            return next(drive(run, self.sampler, watch))

    @contextmanager
    def _on_the_clock(self) -> Iterator[None]:
        def poll() -> None:
            if self.may_stop and time.monotonic() > self.deadline:
                raise OutOfTime

        self.program.poll = poll
        try:
            yield
        finally:
            self.program.poll = lambda: None
