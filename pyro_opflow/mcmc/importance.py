"""Importance sampling, for targets that the standard normal is already close to.

Its draws are independent and need no gradient, so it is tried before any chain is run. Each round
after the first fits its proposal to the draws so far, and all are weighed against the mixture of
the proposals (Cornuet et al., 2012).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyro_opflow.mcmc.driver import Target
from pyro_opflow.mcmc.tempering import next_increment, resample

SURPLUS, GROWTH = 1.15, (1.3, 2.5)  # Over the proposals that seem needed; and the limits of that.
FAIR_TRIAL = 0.1  # The share of its budget before which no problem is given up.
MAX_PARETO_K = 0.7  # Past it an estimate is unreliable (Vehtari et al., 2024).
EQUAL = 1e-2  # Log weights that differ by less do so by rounding, and have no tail.
FITTED = 32  # The first coordinates, to which a proposal is fitted. The others stay as they are.
MAX_NUMBERS = 2**25
IMPOSSIBLE = -1e300


class Weighted(NamedTuple):
    """Each problem's posterior draws, with their diagnostics.

    :ivar draws: ``(problem, chain, draw, value)``, with equal weights. Chains share no proposal.
    :ivar rhat: Of the worst value.
    :ivar log_evidence: The log of the likelihood's mean under the standard normal.
    """

    draws: Tensor
    rhat: Tensor
    ess: Tensor
    converged: Tensor
    log_evidence: Tensor


class Student(NamedTuple):
    """A proposal, whose `draws` are ``centre + (a t variable * scales) @ axes``."""

    centre: Tensor
    axes: Tensor
    scales: Tensor
    draws: int

    @classmethod
    def fit(cls, position: Tensor, log_weights: Tensor, count: int) -> Student:
        """Fitted to weighted draws, with its moments shrunk toward the standard normal's."""
        size, ones = position.shape[-1], torch.ones_like(log_weights[:, :1])
        least = min(max(2 * size, 32) / position.shape[1], 0.25)
        shares = (log_weights * next_increment(log_weights, ones, 1, least)).softmax(1)[..., None]
        chance = shares.square().sum(1, keepdim=True)
        centre = shares.mT @ position.double()
        spread = (position - centre) * shares.sqrt()
        variances, axes = torch.linalg.eigh(spread.mT @ spread)
        logs = variances[:, None].clamp(min=1e-12).log()
        logs = logs.sign() * (logs.abs() - 1.5 * (size * chance).sqrt()).clamp(min=0)
        error = chance * variances.sum(1)[:, None, None] / centre.square().sum(-1, keepdim=True)
        parts = centre * (1 - error).clamp(min=0), axes.mT, (logs / 2).exp()
        return cls(*(part.to(position) for part in parts), count)  # type: ignore[call-arg, arg-type]

    @property
    def freedom(self) -> int:
        """As few degrees as cost a Gaussian target about a tenth of the draws."""
        return 3 + self.centre.shape[-1]

    def draw(self) -> Tensor:
        white = torch.randn_like(self.centre.expand(-1, self.draws, -1))
        chi = torch.randn_like(white[..., :1].expand(-1, -1, self.freedom)).square()
        return self.centre + white * chi.mean(-1, keepdim=True).rsqrt() * self.scales @ self.axes

    def log_ratio(self, position: Tensor) -> Tensor:
        """The log of its density, times its count of draws, over the standard normal's."""
        position = position[..., :FITTED]
        own = ((position - self.centre) @ self.axes.mT / self.scales).square().sum(-1).double()
        half, size = self.freedom / 2, position.shape[-1] / 2
        constant = math.lgamma(half + size) - math.lgamma(half) - size * math.log(half)
        ratio = position.square().sum(-1) / 2 - (half + size) * (own / self.freedom).log1p()
        return ratio - self.scales.log().sum(-1) + constant + math.log(self.draws)


class Proposals(NamedTuple):
    """All the draws proposed so far, as ``(problem, proposal, ...)``.

    :ivar mixture: The log of the summed `Student.log_ratio`, and of the count of `plain` draws.
    """

    position: Tensor
    values: Tensor
    log_likelihood: Tensor
    mixture: Tensor
    plain: int
    students: tuple[Student, ...] = ()

    @classmethod
    def first(cls, target: Target, position: Tensor, width: int) -> Proposals:
        count = position.shape[1]
        parts = [
            target(own, gradient=False) for own in position.split(1 + width // len(position), 1)
        ]
        log_likelihood, values = (torch.cat([part[i] for part in parts], 1) for i in (0, 2))  # type: ignore[misc]
        log_likelihood = log_likelihood.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)
        return cls(
            position,
            values.nan_to_num(0, 0, 0),
            log_likelihood,
            0 * log_likelihood + math.log(count),
            count,
        )

    def extended(self, target: Target, count: int, width: int) -> Proposals:
        student = Student.fit(self.position[..., :FITTED], self.log_weights, count)
        rest = torch.randn_like(self.position[:, :1, FITTED:].expand(-1, count, -1))
        new = Proposals.first(target, torch.cat([student.draw(), rest], -1), width)
        mixture = 0 * new.mixture + math.log(self.plain)
        for earlier in self.students:
            mixture = mixture.logaddexp(earlier.log_ratio(new.position))
        pairs = zip(self[:4], (*new[:3], mixture), strict=True)
        position, values, log_likelihood, mixture = (torch.cat(pair, 1) for pair in pairs)
        mixture = mixture.logaddexp(student.log_ratio(position))
        return Proposals(
            position, values, log_likelihood, mixture, self.plain, (*self.students, student)
        )

    @property
    def log_weights(self) -> Tensor:
        return self.log_likelihood - self.mixture

    def ess(self, chains: int) -> Tensor:
        """The ESS of the chains' average. One chain with a dominant weight spoils it."""
        by_chain = self.log_weights.unflatten(1, (-1, chains))
        ess = chains**2 / by_chain.softmax(1).square().sum((1, 2))
        return ess * (by_chain.amax(1).amin(1) > IMPOSSIBLE / 2)

    def weighted(self, chains: int, draws: int, converged: Tensor, plain: bool) -> Weighted:
        logs, values = (
            part.unflatten(1, (-1, chains)).transpose(1, 2)
            for part in (self.log_weights, self.values)
        )
        used = (logs > IMPOSSIBLE / 2).double().log().where(plain & ~converged[:, None, None], logs)
        chosen = resample(used.flatten(1), chains, chains * draws).unflatten(1, (chains, -1))
        turns = torch.randperm(draws, device=logs.device)  # Resampling leaves copies together.
        kept = values.take_along_dim(chosen[..., turns, None] % logs.shape[-1], 2)
        shares, offsets = logs.softmax(-1).to(values)[:, :, None], values - kept[:, :1, :1]
        mean = shares @ offsets
        within = (shares @ offsets.square() - mean.square()).mean(1).clamp(min=1e-37)
        rhat = (1 + mean.var(1) / within).sqrt().amax((1, 2))
        return Weighted(kept, rhat, self.ess(chains), converged, self.log_weights.logsumexp(1))

    def take(self, problems: Tensor) -> Proposals:
        return tree_map_only(Tensor, lambda part: part[problems], self)


def weigh(
    target: Target,
    like: Tensor,
    width: int,
    chains: int,
    draws: int,
    ess: float,
    budget: float,
    plain: bool = False,
) -> Iterator[tuple[Tensor, Weighted]]:
    """Yields problems with their draws as their weights pass, or as `budget` proves too small.

    :param like: ``(problem, walker, coordinate)``, as positions are.
    :param width: How many positions to evaluate at once.
    :param plain: Whether a problem that fails gets the proposals as they are. Else it gets copies
        of the few that have any weight.
    """

    def carry_on(
        target: Target, made: Proposals, problems: Tensor
    ) -> Iterator[tuple[Tensor, Weighted]]:
        count, reached = made.position.shape[1], made.ess(chains)
        passed = (reached >= ess) & (pareto_k(made.log_weights) < MAX_PARETO_K)
        hopeless = (reached * budget < ess * count) & (count >= FAIR_TRIAL * budget) | (
            count >= budget
        )
        if (done := passed | hopeless).any():
            yield problems[done], made.take(done).weighted(chains, draws, passed[done], plain)
        left = (~done).nonzero()[:, 0]
        size = GROWTH[1] * count * (made.position.shape[-1] + made.values.shape[-1])
        for own in left.split(1 + int(MAX_NUMBERS // size)) if len(left) else ():
            growth = float((SURPLUS * ess / reached[own]).median().clamp(*GROWTH))
            more, part = chains * math.ceil((growth - 1) * count / chains), target.take(own)
            extended = made.take(own).extended(part, more, width)
            yield from carry_on(part, extended, problems[own])

    count = chains * math.ceil(SURPLUS * ess / chains)
    first = Proposals.first(target, torch.randn_like(like[:, :1].expand(-1, count, -1)), width)
    return carry_on(target, first, torch.arange(len(like), device=like.device))


def pareto_k(log_weights: Tensor) -> Tensor:
    """The shape of each row's upper tail, by Zhang and Stephens' estimate (2009)."""
    count = math.ceil(min(0.2 * log_weights.shape[1], 3 * log_weights.shape[1] ** 0.5))
    top = log_weights.topk(count + 1).values.flip(1)
    weights = (top - top[:, -1:]).exp()
    excess = (weights[:, 1:] - weights[:, :1]).clamp(min=1e-200)
    steps = torch.arange(30 + math.isqrt(count)).to(excess) + 0.5
    quartile = excess[:, int(count / 4 + 0.5) - 1, None]
    rates = 1 / excess[:, -1:] + (1 - (len(steps) / steps).sqrt()) / (3 * quartile)
    shapes = (-rates[..., None] * excess[:, None]).log1p().mean(-1)
    likelihoods = count * ((-rates / shapes).log() - shapes - 1)
    rate = (rates * likelihoods.softmax(1)).sum(1, keepdim=True)
    shape = (count * (-rate * excess).log1p().mean(1) + 5) / (count + 10)
    return shape.masked_fill(top[:, -1] - top[:, 0] < EQUAL, 0)
