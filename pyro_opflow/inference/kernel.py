"""The sampler behind Pyro's kernel interface."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_opflow.inference.handlers import Locate
from pyro_opflow.inference.langevin import Outcome
from pyro_opflow.inference.plates import Entangled
from pyro_opflow.inference.run import Run
from pyro_opflow.inference.settings import Sampler
from pyro_opflow.inference.target import Target, replaying

MAX_SPACING = 8


class PSGLD(MCMCKernel):
    """Preconditioned (stochastic gradient) Langevin dynamics, for `pyro.infer.MCMC`.

    Each chain of `MCMC` runs the engine behind `sample` until its diagnostics pass, and then
    hands out its walkers' draws in turn, moving them on between rounds. So `warmup_steps` costs
    and changes nothing. Draws are the latent sites' own values, and `transforms` is empty.

    `initial_params`, unconstrained as everywhere in Pyro, start all walkers at one point. That
    replaces tempering, so modes far from it are not found.
    """

    _start: dict[str, Tensor] | None

    def __init__(self, model: Callable[..., Any], sampler: Sampler | None = None) -> None:
        self.model, self.sampler = model, sampler or Sampler()
        if self.sampler.resume is not None:
            raise ValueError("only `sample` and `regress` can resume a run")
        self.transforms: dict[str, Any] = {}
        self._save_params: list[str] | None = None
        self._process = os.getpid()
        self.cleanup()

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        if os.getpid() != self._process:
            torch.set_num_threads(1)  # A forked copy of OpenMP's thread pool would hang.
        start = self._start
        self.cleanup()
        self._start, self._warmup_steps = start, warmup_steps
        self._bound_model: Callable[[], Any] | None = partial(self.model, *args, **kwargs)

    def cleanup(self) -> None:
        self._bound_model = None
        self._start = None
        self._first: dict[str, Tensor] = {}
        self._draws: Iterator[dict[str, Tensor]] = iter(())
        self._calls = 0
        self._figures: dict[str, Any] = {}
        self._divergences: list[int] = []

    @property
    def initial_params(self) -> dict[str, Tensor]:
        if not self._first:
            self._begin()
        return self._first

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._start, self._first = params, {}

    @property
    def save_params(self) -> list[str]:
        return self._save_params or sorted(self.initial_params)

    @save_params.setter
    def save_params(self, names: list[str]) -> None:
        self._save_params = sorted(names)  # Pyro packs in this order but unpacks in sorted order.

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        first = self.initial_params
        self._calls += 1
        return first if self._calls <= self._warmup_steps else next(self._draws)

    def logging(self) -> dict[str, str]:
        return {k: f"{v:.4g}" for k, v in self._figures.items() if isinstance(v, float)}

    def diagnostics(self) -> dict[str, Any]:
        return {"divergences": self._divergences, **self._figures}

    def _begin(self) -> None:
        if self._bound_model is None:
            raise RuntimeError("call setup() first, as pyro.infer.MCMC does")
        target = Target(self._bound_model, self.sampler.temperature)
        for name in set(self._save_params or ()) - target.survey.latents.keys():
            raise ValueError(f"save_params names {name!r}, which is not a latent site")
        run = Run(target, self.sampler)
        if self._start is not None:
            with (
                replaying(),
                Locate(target.survey, self._start, target.white()) as found,
            ):
                target.model()
            run.ensemble.start_at(found.position)
        run.may_settle = False  # It could not be resumed.
        figures = run.complete_or_raise()
        ess = figures.ess.min().item()
        self._figures = {
            "converged": run.converged,
            "worst r_hat": figures.rhat.max().item(),
            "least ess": ess,
        }
        history = run.best_history
        correlation_time = len(history) * math.prod(run.ensemble.shape) / ess
        stride = min(max(math.ceil(correlation_time), 1), MAX_SPACING)
        self._first = self._latents(run, run.ensemble.walkers.record[0, 0, 0])
        self._draws = self._hand_out(run, history.draws[::-stride], stride * history.spacing)

    def _hand_out(
        self, run: Run, made: list[tuple[Tensor, Outcome]], spacing: int
    ) -> Iterator[dict[str, Tensor]]:
        """The draws that are `made` already, and then one round in every `spacing` moves."""
        while True:
            try:
                records, outcome = made.pop() if made else run.advance(run.ensemble, spacing)
            except Entangled:
                run.untangle()
                run.complete_or_raise()
                continue
            records, diverging = records.flatten(0, 2), outcome.diverging.flatten().tolist()
            for walker in torch.randperm(len(records)).tolist():
                if diverging[walker]:
                    self._divergences.append(self._calls - self._warmup_steps - 1)
                yield self._latents(run, records[walker])

    @staticmethod
    def _latents(run: Run, record: Tensor) -> dict[str, Tensor]:
        values = run.target.survey.unpack(record)
        return {name: values[name] for name in run.target.survey.latents}
