"""Many functions, each with Gaussian readings of its own, as the problems of one run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.devices import capacity
from pyro_opflow.flows.flow import Flow
from pyro_opflow.mcmc import tempering
from pyro_opflow.mcmc.cycle import Cycle
from pyro_opflow.mcmc.driver import Outcome, Run, drive
from pyro_opflow.mcmc.importance import Weighted, weigh
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import Kernel, State
from pyro_opflow.transport.fitting import fit
from pyro_opflow.transport.flow import MAX_HEAD, FlowTransport

SAMPLER = Sampler(walkers=16)
POOL = 4
BUDGET = 60_000  # Evaluations times values. Below 48 values, an evaluation costs no less.
VALUES_AT_ONCE, MATRIX_NUMBERS = 2**18, 2**23


@dataclass(frozen=True)
class Regressions:
    """A `Target`. Function i has the log likelihood ``-|values[i] - design[i] @ u|² / 2``."""

    prior: Any
    design: Tensor
    values: Tensor
    transport: FlowTransport | None
    kernel: Kernel
    budget: float

    def __call__(self, position: Tensor, gradient: bool = True, **_: bool) -> Any:
        with torch.set_grad_enabled(gradient):
            leaf = position.detach().requires_grad_(gradient)
            noise = leaf.transpose(0, 1).unflatten(-1, self.prior.white_shape)
            if self.transport:
                u, weight = self.transport(noise, noise.new_ones(len(noise), 1))
            else:
                u, weight = self.prior.from_white(noise), noise.new_zeros(())
            u = u.flatten(2).transpose(0, 1)
            misfit = (u @ self.design.mT - self.values[:, None]).square().sum(-1).T
            fit = (weight - misfit.double() / 2).T
            slope = torch.autograd.grad(fit.sum(), leaf)[0] if gradient else None
        return fit.detach(), slope, u.detach()

    def near(self, state: State) -> tuple[Regressions, State]:
        return self, state

    def refit(self, state: State) -> None:
        return None

    def take(self, problems: Tensor) -> Regressions:
        transport = self.transport
        if transport:
            flow, design, values, scales = transport.parts
            parts = design[:, problems], values[:, :, problems], scales[problems]
            transport = FlowTransport(flow.take(problems), *parts)
        prior, design, values = (
            self.prior.take(problems),
            self.design[problems],
            self.values[problems],
        )
        return replace(self, prior=prior, design=design, values=values, transport=transport)


def weigh_each(
    prior: Any, design: Tensor, values: Tensor, ess: float, draws: int
) -> Iterator[tuple[Tensor, Weighted]]:
    """Those functions that importance sampling serves, with `draws` for each chain."""
    return weigh(*_target(prior, design, values), SAMPLER.chains, draws, ess)


def sample_each(prior: Any, design: Tensor, values: Tensor, ess: float) -> Iterator[Outcome]:
    target, like = _target(prior, design, values)
    state, sampler = tempering.start(target, like, SAMPLER.chains, POOL), replace(SAMPLER, ess=ess)
    return drive(Run.of(target, state, sampler), sampler)


def _target(prior: Any, design: Tensor, values: Tensor) -> tuple[Regressions, Tensor]:
    """Also a tensor like the walkers' positions."""
    flow, size, walkers = prior.flow, design.shape[-1], SAMPLER.chains * SAMPLER.walkers  # type: ignore[operator]
    transport = fit(flow, design[None], values[None, None]) if isinstance(flow, Flow) else None
    kernel = Cycle(places=places_on(prior, size) if transport else None)
    readings = design.to(prior.dtype), values.to(prior.dtype)
    target = Regressions(prior, *readings, transport, kernel, BUDGET / max(size, 48))
    return target, readings[0].new_empty(len(design), walkers, prior.white_shape.numel())


def batch_size(prior: Any, readings: int) -> int:
    """How many functions to sample at once, with up to `readings` each."""
    size, walkers = math.prod(prior.event_shape), SAMPLER.chains * SAMPLER.walkers  # type: ignore[operator]
    by_matrices = MATRIX_NUMBERS // (max(size, readings) * max(min(size, MAX_HEAD), readings))
    return capacity(prior.device) * max(1, min(VALUES_AT_ONCE // (walkers * size), by_matrices))


def places_on(prior: Any, count: int) -> Tensor:
    """Where each of `count` values of flattened functions lies in its own, from 0 to 1."""
    return torch.arange(count, device=prior.device) % prior.grid.size / prior.grid.size
