"""The Langevin step. Tensors are ``(problem, population, walker, ...)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.inference.preconditioner import Preconditioner

DIVERGENCE = 1000.0


class Walkers(NamedTuple):
    """Points of the density ``N(position; 0, I) * exp(beta * excess)``."""

    position: Tensor
    excess: Tensor
    gradient: Tensor  # of the excess
    record: Tensor  # what is kept of a draw

    def log_density(self, beta: Tensor) -> Tensor:
        return beta * self.excess - _half_square(self.position)

    def where(self, take: Tensor, other: Walkers) -> Walkers:
        masks = take[..., None], take, take[..., None], take[..., None]
        return Walkers(*map(torch.where, masks, self, other))

    def select(self, index: Tensor) -> Walkers:
        """The walkers at `index` within each population."""
        indices = index[..., None], index, index[..., None], index[..., None]
        return Walkers(*(f.take_along_dim(i, 2) for f, i in zip(self, indices, strict=True)))

    @staticmethod
    def join(parts: list[Walkers], dim: int) -> Walkers:
        return Walkers(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))


class Outcome(NamedTuple):
    acceptance_rate: Tensor
    diverging: Tensor
    step_size: Tensor
    lp: Tensor


def langevin(
    walkers: Walkers,
    evaluate: Callable[[Tensor], Walkers],
    beta: Tensor,
    preconditioner: Preconditioner,
    angle: Tensor,
    steps: int,
    adjust: bool,
) -> tuple[Walkers, Outcome]:
    """Draw a momentum, keep it for `steps` steps, and accept by Metropolis if `adjust`.

    In preconditioned coordinates y the target is close to a standard normal. That part of the
    motion is an exact rotation by `angle`, and only the rest acts as a force. One step with no
    adjustment is preconditioned SGLD: ``y + h/2 ∇log p + √h ξ`` to first order in h = angle².
    """
    beta, angle = beta[:, None, None], angle[..., None].to(walkers.position)
    pull, cos, sin = beta[..., None].to(angle), angle.cos(), angle.sin()

    def force(at: Walkers, y: Tensor) -> Tensor:
        return preconditioner.pull_gradient(pull * at.gradient - at.position) + y

    y = preconditioner.to_standard(walkers.position)
    momentum = torch.randn_like(y)
    before = walkers.log_density(beta) - _half_square(momentum)
    proposal, passable = walkers, torch.ones_like(walkers.excess, dtype=torch.bool)
    for step in range(steps):
        momentum = momentum + (angle if step else angle / 2) * force(proposal, y)
        y, momentum = cos * y + sin * momentum, cos * momentum - sin * y
        proposal = evaluate(preconditioner.from_standard(y))
        passable &= proposal.excess.isfinite()
    momentum = momentum + angle / 2 * force(proposal, y)

    change = proposal.log_density(beta) - _half_square(momentum) - before
    passable &= change.isfinite()
    chance = torch.where(passable, change.clamp(max=0).exp() if adjust else 1.0, 0.0).double()
    walkers = proposal.where(torch.rand_like(chance) < chance, walkers)
    diverging = ~passable | ((change < -DIVERGENCE) & adjust)
    size = angle[..., 0].square().expand_as(chance)
    return walkers, Outcome(chance, diverging, size, walkers.log_density(beta))


def _half_square(x: Tensor) -> Tensor:
    return x.square().sum(-1).double() / 2
