"""The joint posterior of consecutive functions, by a particle filter and a backward pass.

Known functions cut a series into independent *pieces*. Each function of a piece is an ordinary
problem, with one more coordinate, which picks an *ancestor* from the draws of the one before. Its
weights look ahead: they hold a *twist*, which estimates the density of the next function's
readings, and which that function divides out again. The backward pass then draws whole paths, and
lets each try other ancestors, so that early functions do not run out of different draws (Bunch and
Godsill, 2013).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.covariates.response import Context
from pyro_opflow.data.sequence import ancestors, successors
from pyro_opflow.flows.flow import Flow
from pyro_opflow.mcmc.importance import Weighted
from pyro_opflow.ppl.problems import Knowledge
from pyro_opflow.ppl.regressions import CHAINS, Batched, Regressions, batches, weighed
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.series import appended

# As multiples of the ESS that is wanted, as the backward pass loses some; and of the draws kept.
EFFORT, POOL = 2, 2
RETRY = 4  # Times the effort, for the functions that fell short in a first run of their piece.
MOVES, PILOT = 3, 16
PROPOSALS = 1000  # For each effective draw. MCMC cannot take over, as ancestors have no gradient.


class Particles(NamedTuple):
    """Equally weighted draws of a function: ``(particle, ...)``.

    :ivar history: ``(particle, lag, value)``, ending with the function itself.
    """

    history: Tensor
    twist: Tensor
    ancestor: Tensor


@dataclass(frozen=True)
class Step(Batched):
    """One function of each of some pieces. Its values are the function, its twist and its ancestor.

    :ivar history: With `twists`, the `Particles` of the functions before: ``(problem, particle)``.
    :ivar contexts: Of the covariates of the functions, and of the next ones.
    """

    transition: Any
    own: Regressions
    ahead: Regressions | None
    history: Tensor
    twists: Tensor
    contexts: tuple[Context | None, Context | None]

    def evaluate(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        count, problems = self.twists.shape[1], torch.arange(len(self.twists), device=noise.device)
        ancestor = (torch.special.ndtr(noise[..., 0].detach()) * count).long().clamp(0, count - 1)
        before = self.history[problems, ancestor]
        flow = self.transition.after(before, self.contexts[0]) if count > 1 else None
        u, log_likelihood = self.own.evaluate(noise[..., 1:], flow)
        twist = 0 * log_likelihood
        if self.ahead:
            flow = self.transition.after(appended(before, u), self.contexts[1])
            middle = noise.new_zeros(*noise.shape[:2], self.ahead.like.shape[-1])
            twist = self.ahead.evaluate(middle, flow)[1]
        notes = torch.stack([twist.to(u), ancestor.to(u)], -1)
        return torch.cat([u, notes], -1), log_likelihood + twist - self.twists[problems, ancestor]

    def take(self, problems: Tensor) -> Step:
        return replace(
            super().take(problems),
            own=self.own.take(problems),
            ahead=self.ahead and self.ahead.take(problems),
            history=self.history[problems],
            twists=self.twists[problems],
            contexts=tuple(own and own.take(problems) for own in self.contexts),
        )


class Consecutive:
    """Functions under a `prior` with lags, with `covariates` for each if it follows any."""

    def __init__(
        self,
        prior: Any,
        covariates: Tensor | None,
        knowledge: Knowledge,
        earlier: Tensor,
        deadline: float,
    ) -> None:
        self.prior, self.covariates, self.knowledge = prior, covariates, knowledge
        self.earlier, self.later, self.deadline = earlier, successors(earlier), deadline
        self.transition, self.context = prior.transition, prior.transition.context(covariates)
        self.known = pad(knowledge.exact.to(prior.dtype), (0, 0, 0, 1), value=torch.nan)
        self.before = ancestors(earlier, prior.lags)

    def prior_of_first(self, rows: Tensor) -> Any:
        """The prior of functions that follow no other, given their covariates."""
        return self.prior if self.covariates is None else self.prior.at_rows(self.covariates[rows])

    def context_of(self, rows: Tensor) -> Context | None:
        return self.context and self.context.take(rows)


class Smoother(Consecutive):
    def __call__(
        self, pieces: list[list[int]], ess: float, draws: int
    ) -> Iterator[dict[int, Weighted]]:
        """Each function's posterior. A piece that falls short comes again, from a larger run."""
        efforts = {row: EFFORT if len(piece) > 1 else 1 for piece in pieces for row in piece}
        for _ in range(2):
            if not pieces:
                return
            particles, filtered = self._filter(pieces, efforts, ess, draws)
            found = dict[int, Weighted]()
            for piece in pieces:
                found |= self._backward(piece, particles, filtered, ess, draws)
            yield found
            lost = {row for row, own in found.items() if filtered[row].converged & ~own.converged}
            efforts |= dict.fromkeys([*lost, *self.later[list(lost)].tolist()], EFFORT * RETRY)
            pieces = [piece for piece in pieces if lost.intersection(piece)]

    def _filter(
        self, pieces: list[list[int]], efforts: dict[int, int], ess: float, draws: int
    ) -> tuple[dict[int, Particles], dict[int, Weighted]]:
        particles, filtered = dict[int, Particles](), dict[int, Weighted]()
        for turn, wave in enumerate(zip_longest(*pieces)):
            rows = self.earlier.new_tensor([row for row in wave if row is not None])
            own, before = (
                rows.new_tensor([efforts.get(row, 0) for row in part.tolist()])
                for part in (rows, self.earlier[rows])
            )
            kinds = (16 * own + before * bool(turn)) * 4
            kinds = kinds + 2 * (self.earlier[rows] >= 0) + (self.later[rows] >= 0)
            for batch in batches(self.knowledge, rows, kinds):
                effort = efforts[int(batch[0])]
                target, count = self._step(batch, particles if turn else None), draws
                count *= effort * POOL if effort > 1 else 1
                for done, found in weighed(target, effort * ess, count, PROPOSALS / effort):
                    for problem, *parts in zip(done.tolist(), *found, strict=True):
                        row, posterior = int(batch[problem]), Weighted(*parts)
                        particles[row] = _particles(posterior.draws, target.history[problem])
                        filtered[row] = posterior._replace(draws=posterior.draws[:0].clone())
        return particles, filtered

    def _step(self, rows: Tensor, particles: dict[int, Particles] | None) -> Step:
        history = self.known[self.before[rows]][:, None]
        twists = history.new_zeros(len(rows), 1)
        if particles:
            pools = [particles[row] for row in self.earlier[rows].tolist()]
            history, twists, _ = map(torch.stack, zip(*pools, strict=True))
        history, later = history.transpose(0, 1), self.later[rows]
        contexts = self.context_of(rows), self.context_of(later)
        problems = self.knowledge.problems(rows)
        if self.earlier[rows[0]] < 0:
            own = Regressions.of(self.prior_of_first(rows), problems, self.deadline)
        else:
            own = self._following(problems, history, contexts[0])
        ahead = None
        if later[0] >= 0:
            before = _some(history, PILOT)
            flow = self.transition.after(before, contexts[0]) if particles else None
            with torch.no_grad():
                u = own.evaluate(torch.randn_like(own.like.transpose(0, 1)[:PILOT]), flow)[0]
            before = appended(before, u)
            ahead = self._following(self.knowledge.problems(later), before, contexts[1])
        like = own.like[..., :1].expand(-1, -1, 1 + own.like.shape[-1])
        parts = self.transition, own, ahead, history.transpose(0, 1), twists, contexts
        return Step(like, None, own.size, self.deadline, *parts)

    def _following(self, problems: Any, before: Tensor, context: Context | None) -> Regressions:
        """With a transport map that suits these ``(particle, problem, lag, value)`` histories."""

        def flows(count: int) -> Flow:
            return self.transition.after(_some(before, count), context)

        prior = self.prior.following(before.mean(0), context)
        return Regressions.of(prior, problems, self.deadline, flows if len(before) > 1 else None)

    @torch.no_grad()
    def _backward(
        self,
        piece: list[int],
        particles: dict[int, Particles],
        filtered: dict[int, Weighted],
        ess: float,
        draws: int,
    ) -> dict[int, Weighted]:
        count, found, last = CHAINS * draws, {}, int(self.later[piece[-1]])
        future = [(last, self.known[last].expand(count, -1))] * (last >= 0)
        start = None
        for row in reversed(piece):
            own, posterior = particles.pop(row), filtered[row]
            if start is None:
                chosen = torch.arange(len(own.twist), device=own.twist.device).view(CHAINS, -1)
                chosen = chosen[:, :draws].flatten()
            else:
                chosen = self._moved(own, start, future)
                # Paths meet more often than by chance as far as few particles carry the weight.
                meetings = sum(n * (n - 1) for n in Counter(chosen.tolist()).values())
                left = posterior.ess / max(meetings * len(own.twist) / (count * (count - 1)), 1)
                posterior = posterior._replace(
                    ess=left, converged=posterior.converged & (left >= ess)
                )
            u, start = own.history[chosen, -1], own.ancestor[chosen]
            found[row] = posterior._replace(draws=u.view(CHAINS, draws, -1))
            future = [(row, u), *future][: self.prior.lags]
        return found

    def _moved(self, own: Particles, start: Tensor, future: list[tuple[int, Tensor]]) -> Tensor:
        """Each path's particle, after a few Metropolis moves to random ones."""
        tried = torch.cat(
            [start[None], torch.randint_like(start.expand(MOVES, -1), len(own.twist))]
        )
        before, log_densities = own.history[tried], -own.twist[tried]
        for row, u in future:
            context = self.context_of(start.new_tensor(row))
            white, log_det = self.transition.after(before, context).pull(
                u.unflatten(-1, self.prior.packed_shape)
            )
            log_densities = (
                log_densities + log_det + white_log_prob(white, len(self.prior.packed_shape))
            )
            before = appended(before, u.expand(1 + MOVES, -1, -1))
        chosen, log_density = tried[0], log_densities[0]
        for other, new in zip(tried[1:], log_densities[1:], strict=True):
            accepted = torch.rand_like(log_density).log() < new - log_density
            chosen, log_density = other.where(accepted, chosen), new.where(accepted, log_density)
        return chosen


def _particles(draws: Tensor, history: Tensor) -> Particles:
    u, twist, ancestor = draws.flatten(0, 1).tensor_split([-2, -1], -1)
    ancestor = ancestor[:, 0].long()
    return Particles(appended(history[ancestor], u), twist[:, 0].clone(), ancestor)


def _some(particles: Tensor, count: int) -> Tensor:
    return particles[torch.randint(len(particles), (count,), device=particles.device)]
