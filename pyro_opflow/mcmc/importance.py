"""Importance sampling from the standard normal, for targets that it is already close to.

Its draws are independent and need no gradient, so it is tried before any chain is run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pyro_opflow.mcmc.driver import Target
from pyro_opflow.mcmc.tempering import resample

FIRST, GROWTH = 1024, 1.4  # Proposals before the first diagnostics, and between the later ones.
MAX_PARETO_K = 0.7  # Past it an estimate is unreliable (Vehtari et al., 2024).
EQUAL = 1e-2  # Log weights that differ by less do so by rounding, and have no tail.


class Weighted(NamedTuple):
    """Independent runs, here called chains, each with a sample of what it has proposed so far.

    :ivar draws: ``(problem, chain, draw, value)``, with equal weights.
    :ivar log_weights: ``(problem, chain, proposal)``, of all the proposals.
    :ivar mean: With `square`, the weighted moments of each chain's values.
    """

    draws: Tensor
    log_weights: Tensor
    mean: Tensor
    square: Tensor

    def extended(self, values: Tensor, log_weights: Tensor) -> Weighted:
        before, count = self.log_weights.logsumexp(-1, keepdim=True), self.draws.shape[2]
        shares = torch.cat([before, log_weights], -1).softmax(-1)
        old, new = shares[..., :1], shares[..., None, 1:]
        pool = torch.cat([(old / count).expand(-1, -1, count), new[..., 0, :]], -1).log()
        chosen = resample(pool.flatten(1), pool.shape[1], pool.shape[1] * count)
        draws = (
            torch.cat([self.draws, values], 2).flatten(1, 2).take_along_dim(chosen[..., None], 1)
        )
        precise = values.double()
        return Weighted(
            draws.view_as(self.draws),
            torch.cat([self.log_weights, log_weights], -1),
            old * self.mean + (new @ precise)[..., 0, :],
            old * self.square + (new @ precise.square())[..., 0, :],
        )

    @property
    def ess(self) -> Tensor:
        """Of the chains' average. One chain with a dominant weight spoils it."""
        chains = self.log_weights.shape[1]
        return chains**2 / self.log_weights.softmax(-1).square().sum((1, 2))

    @property
    def rhat(self) -> Tensor:
        """Of the worst value."""
        within = (self.square - self.mean.square()).mean(1)
        floor = 1e-13 * self.square.mean(1) + 1e-300
        return (1 + self.mean.var(1) / within.maximum(floor)).sqrt().amax(1)


def weigh(
    target: Target, like: Tensor, chains: int, draws: int, ess: float
) -> Iterator[tuple[Tensor, Weighted]]:
    """The problems whose weights pass, as they do. The others are given up when they cannot.

    :param like: ``(problem, walker, coordinate)``: as many positions as are evaluated at once.
    """
    (problems, walkers, size), active = like.shape, torch.arange(len(like), device=like.device)
    budget, made, wanted, sample = max(target.budget * walkers, FIRST), 0, FIRST, None
    while True:
        while made < wanted:
            count = chains * math.ceil(
                min(walkers * problems / len(active), wanted - made) / chains
            )
            position = torch.randn(len(active), count, size, dtype=like.dtype, device=like.device)
            fits, _, values = target(position, gradient=False)
            values = values.nan_to_num(0, 0, 0).unflatten(1, (chains, -1))
            if sample is None:
                none = fits.new_zeros(problems, chains, values.shape[-1])
                sample = Weighted(
                    none[:, :, None].repeat(1, 1, draws, 1).to(values), none[..., :0], none, none
                )
            sample = sample.extended(
                values, fits.nan_to_num(-1e300, -1e300, -1e300).unflatten(1, (chains, -1))
            )
            made += count
        assert sample
        passed = (sample.ess >= ess) & (pareto_k(sample.log_weights.flatten(1)) < MAX_PARETO_K)
        passed &= sample.log_weights.amax(-1).amin(-1) > -1e300
        if passed.any():
            done = _take(sample, passed)
            turns = torch.randperm(draws, device=like.device)  # Resampling leaves copies together.
            yield active[passed], done._replace(draws=done.draws[:, :, turns])
        hopeful = ~passed & (sample.ess * budget / made >= ess) & (made < budget)
        if not hopeful.any():
            return
        if not hopeful.all():
            active, sample, target = active[hopeful], _take(sample, hopeful), target.take(hopeful)
        wanted = math.ceil(GROWTH * made)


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


def _take(sample: Weighted, problems: Tensor) -> Weighted:
    return tree_map(lambda part: part[problems], sample)
