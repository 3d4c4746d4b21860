"""Many functions, each with readings of its own, as the problems of one run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.devices import capacity
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.ordering import along_a_curve
from pyro_opflow.flows.flow import Flow
from pyro_opflow.mcmc import tempering
from pyro_opflow.mcmc.cycle import Cycle
from pyro_opflow.mcmc.driver import OutOfTime, Run, drive
from pyro_opflow.mcmc.importance import Weighted, weigh
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import Kernel, State
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl.problems import Knowledge, Problems
from pyro_opflow.transport.fitting import fit
from pyro_opflow.transport.flow import MAX_HEAD, FlowTransport
from pyro_opflow.transport.gaps import GapTransport
from pyro_opflow.transport.sparse import SparseTransport

CHAINS, WALKERS, POOL = 4, 64, 4
SAMPLER = Sampler(chains=CHAINS, walkers=WALKERS // CHAINS)
# For each effective draw, and fewer for a function that is larger than most. Then MCMC is cheaper.
PROPOSALS, USUAL_SIZE, LARGE_PROPOSALS = 400, 256, 8
VALUES_AT_ONCE, MATRIX_NUMBERS = 2**18, 2**23

Found = Iterator[tuple[Tensor, Weighted]]


@dataclass(frozen=True)
class Batched:
    """A `Target` for many problems, with no model behind it.

    :ivar like: ``(problem, walker, coordinate)``, as the walkers' positions are.
    :ivar places: For `pcn`, if the coordinates have a transport map.
    :ivar size: Of a function.
    """

    like: Tensor
    places: Tensor | None
    size: int
    deadline: float
    budget: float = field(default=0, kw_only=True)

    @property
    def kernel(self) -> Kernel:
        return Cycle(places=self.places)

    def evaluate(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The values to keep and the log likelihood, as ``(walker, problem, ...)``."""
        raise NotImplementedError

    def __call__(self, position: Tensor, gradient: bool = True, **_: bool) -> Any:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        with torch.set_grad_enabled(gradient):
            leaf = position.detach().requires_grad_(gradient)
            values, log_likelihood = self.evaluate(leaf.transpose(0, 1))
            grad = (
                torch.autograd.grad(log_likelihood.sum() + 0 * leaf.sum(), leaf)[0]
                if gradient
                else None
            )
        return log_likelihood.detach().T, grad, values.detach().transpose(0, 1)

    def near(self, state: State) -> tuple[Any, State]:
        return self, state

    def refit(self, state: State) -> None:
        return None

    def take(self, problems: Tensor) -> Any:
        places = None if self.places is None else self.places[problems]
        return replace(self, like=self.like[problems], places=places)


@dataclass(frozen=True)
class Regressions(Batched):
    """Functions that are independent of each other. Its values are the flattened functions.

    With a transport map, the coordinates run from coarse to fine.
    """

    prior: Any
    problems: Problems
    transport: FlowTransport | GapTransport | SparseTransport | None

    @classmethod
    def of(
        cls,
        prior: Any,
        problems: Problems,
        deadline: float,
        flows: Callable[[int], Flow] | None = None,
    ) -> Regressions:
        """:param flows: As for `GapTransport.fit`."""
        flow, (known, design, values, *_), size = prior.flow, problems, prior.white_shape.numel()
        transport: Any = None
        places = places_on(prior, size).expand(len(known), -1)
        if problems.is_sparse:
            parts = Stencil(*(own[:, 0] for own in design)), values[0], problems.sides[0]
            transport = SparseTransport(flow, known[0], *parts)
            size, places = transport.size, places[:, transport.unknown].argsort().argsort()
            places = places / size
        elif flows or not known.isnan().all():
            transport = GapTransport.fit(flow, known, design, values, flows)
            places, size = transport.places(places[0]), transport.size
        elif isinstance(flow, Flow):
            transport, places = fit(flow, design[None], values[None, None]), places[:, flow.order]
        like = known.new_empty(len(known), 1, 1, dtype=prior.dtype).expand(-1, WALKERS, size)
        shared = like, transport and places[:, None], known.shape[1], deadline
        return cls(*shared, prior, problems, transport)

    def evaluate(self, noise: Tensor, flow: Flow | None = None) -> tuple[Tensor, Tensor]:
        known, transport = self.problems.known.to(noise), self.transport
        if isinstance(transport, GapTransport):
            u, weight = transport(noise, flow)
            u = u.where(known.isnan(), known)
        elif isinstance(transport, SparseTransport):
            u, weight = transport(noise)
            u = u.where(known.isnan(), known)
        elif transport:
            white = noise[..., self.prior.flow.order.argsort()].unflatten(
                -1, self.prior.white_shape
            )
            u, weight = transport(white, noise.new_ones(len(noise), 1))
        else:
            u = self.prior.push(noise.unflatten(-1, self.prior.white_shape))
            weight = noise.new_zeros(())
        u = u.flatten(2)
        return u, weight + self.problems.constant - self.problems.misfit(u) / 2

    def take(self, problems: Tensor) -> Regressions:
        return replace(
            super().take(problems),
            prior=self.prior.take(problems),
            problems=self.problems.take(problems),
            transport=self.transport and self.transport.take(problems),
        )


def weighed(target: Batched, ess: float, draws: int, proposals: float = PROPOSALS) -> Found:
    """Each problem's importance sample, with `draws` for each chain, whether it passes or not."""
    width = capacity(target.like.device) * VALUES_AT_ONCE // target.size
    is_sparse = isinstance(target, Regressions) and target.problems.is_sparse
    budget = proposals * ess * min(1, USUAL_SIZE / target.size)
    budget = min(budget, LARGE_PROPOSALS * ess) if is_sparse else budget
    return weigh(target, target.like, width, CHAINS, draws, ess, budget, plain=is_sparse)


def sampled(target: Batched, ess: float, draws: int, budget: float) -> Found:
    """As `weighed`, but by MCMC, which gives no evidence. An interrupt is raised again.

    :param budget: Evaluations after warm-up.
    """
    target = replace(target, budget=budget)
    state, sampler = tempering.start(target, target.like, CHAINS, POOL), replace(SAMPLER, ess=ess)
    for done, run, ending, figures, converged in drive(Run.of(target, state, sampler), sampler):
        if figures is not None:
            paths = run.paths()[0]
            kept = torch.linspace(0, paths.shape[2] - 1, -(-CHAINS * draws // WALKERS))
            own = paths[:, :, kept.round().long()].unflatten(1, (CHAINS, -1)).flatten(2, 3)
            rhat, least = figures.rhat.amax(1), figures.ess.amin(1)
            yield done, Weighted(own[:, :, :draws], rhat, least, converged, torch.nan * rhat)
        if ending in (Ending.INTERRUPT, Ending.TIME):
            raise KeyboardInterrupt if ending is Ending.INTERRUPT else OutOfTime


def batches(knowledge: Knowledge, rows: Tensor, kinds: Tensor | int = 0) -> Iterator[Tensor]:
    """`rows` in parts of one kind, with about as many gaps and readings, in bounded memory."""
    gaps, counts, size = knowledge.gaps[rows], knowledge.rest.counts[rows], knowledge.rest.size
    kinds = 64 * kinds + torch.where(gaps == size, 63, gaps.double().log1p().ceil().long())
    is_large = knowledge.is_large[rows]
    yield from rows[is_large, None]  # One at a time.
    kinds = kinds.masked_fill(is_large, -1)
    for kind in kinds[~is_large].unique():
        own = kinds == kind
        side = max(int(counts[own].max()), min(int(gaps[own].max()), MAX_HEAD), 1)
        most = min(VALUES_AT_ONCE // (WALKERS * size), MATRIX_NUMBERS // (max(size, side) * side))
        # The levels before a batch's first gap are run only once.
        turns = (knowledge.first_gaps[rows] * (1 + size) + counts)[own].argsort(stable=True)
        yield from rows[own][turns].split(capacity(rows.device) * max(1, most))


def places_on(prior: Any, count: int) -> Tensor:
    """Where each of `count` values of flattened functions lies in its own, from 0 to 1."""
    turns = along_a_curve(prior.grid.unit_points).to(prior.device)
    return turns.repeat(count // len(turns)) / len(turns)
