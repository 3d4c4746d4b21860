"""The sampler behind Pyro's kernel interface."""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_opflow.mcmc.driver import Outcome
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.seeding import seeded


class PSGLD(MCMCKernel):
    """Preconditioned (stochastic gradient) Langevin dynamics, for `pyro.infer.MCMC`.

    Each chain of `MCMC` runs the sampler behind `sample` until its diagnostics pass, and then
    hands out its walkers' draws, making more as needed. So `warmup_steps` costs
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
        with seeded(None):
            sampling = Sampling(self._bound_model, self.sampler)
            for name in set(self._save_params or ()) - sampling.structure.latents.keys():
                raise ValueError(f"save_params names {name!r}, which is not a latent site")
            outcome = sampling.finish_or_raise(sampling.start(self._start))
        self._first = self._latents(sampling, outcome.run.state.values[0, 0])
        self._figures = {"converged": True, "worst r_hat": 0.0, "least ess": 0.0}
        self._note(outcome)
        self._draws = self._hand_out(sampling, outcome)

    def _note(self, outcome: Outcome) -> None:
        """Add a round's diagnostics to those of the chain."""
        assert outcome.diagnostics
        figures, ess = self._figures, float(outcome.diagnostics.ess.min())
        figures["converged"] &= bool(outcome.converged)
        figures["worst r_hat"] = max(figures["worst r_hat"], float(outcome.diagnostics.rhat.max()))
        figures["least ess"] += ess

    def _hand_out(self, sampling: Sampling, outcome: Outcome) -> Iterator[dict[str, Tensor]]:
        """Each walker's path in one piece, so that Pyro's own ESS sees what correlation is left."""
        while True:
            assert outcome.diagnostics
            values, info = outcome.run.paths()
            correlation_time = values.shape[1:3].numel() / float(outcome.diagnostics.ess.min())
            # This much thinning loses little of the ESS, so few draws need be handed out.
            stride = max(round(correlation_time / 3), 1) if outcome.converged else 1
            diverging = info.diverging[0].tolist()
            for walker in torch.randperm(values.shape[1]).tolist():
                for draw in range(0, values.shape[2], stride):
                    if diverging[walker][draw]:
                        self._divergences.append(self._calls - self._warmup_steps - 1)
                    yield self._latents(sampling, values[0, walker, draw])
            with seeded(None):  # Each round has the whole budget.
                sampling.deadline = time.monotonic() + (self.sampler.seconds or math.inf)
                run = outcome.run._replace(draws=()).update(spent=0, cost=0)
                outcome = sampling.finish_or_raise(run)
            self._note(outcome)

    @staticmethod
    def _latents(sampling: Sampling, packed: Tensor) -> dict[str, Tensor]:
        values = sampling.structure.unpack(packed)
        return {name: values[name] for name in sampling.structure.latents}
