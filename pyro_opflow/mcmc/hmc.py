"""Split Hamiltonian Monte Carlo (Shahbaba et al., 2014), and its one-step form, SGLD.

In the metric's coordinates y the target is close to a standard normal. That part of the motion is
an exact rotation, and only the rest acts as a force.
"""

import torch
from torch import Tensor

from pyro_opflow.mcmc.metric import Metric
from pyro_opflow.mcmc.state import Info, Potential, State, half_square, metropolis

DIVERGENCE = 1000.0  # An error in the energy.
JITTER = 0.5  # The sd of the log of a walker's step size.
MAX_STEP = 2.0
CALM_FORCE = 4.0  # A squared force for each coordinate, past which steps shorten.


def hmc(
    potential: Potential,
    state: State,
    metric: Metric,
    step_size: Tensor,
    steps: int,
    jitter: bool = True,
) -> tuple[State, Info, Tensor]:
    """One trajectory and its Metropolis test. With one step this is MALA.

    With `jitter`, each walker draws a step size that is shorter where its force is stronger, so
    that it can enter the neck of a funnel. The test allows for that.

    :return: Also which trajectories ended, without diverging, where the density is zero.
    """
    state = state.with_gradient(potential)
    y = metric.to_standard(state.position)
    force, momentum = _force(state, metric, y), torch.randn_like(y)
    stiffness, noise = _stiffness(force), torch.randn_like(state.log_likelihood)
    size = step_size.expand_as(noise)
    if jitter:
        size = (size * (JITTER * noise - stiffness).exp()).clamp(max=MAX_STEP)
    angle, kinetic = size[..., None].to(y), half_square(momentum)
    for step in range(steps):
        y, momentum = _rotate(y, momentum + (angle if step else angle / 2) * force, angle)
        end = State.at(potential, metric.from_standard(y), state.beta, exact=step == steps - 1)
        force = _force(end, metric, y)
    kinetic_change = half_square(momentum + angle / 2 * force) - kinetic
    log_ratio = end.log_density - state.log_density - kinetic_change
    blocked = end.log_likelihood.isinf() & (kinetic_change < DIVERGENCE)
    # Far out, rounding can make a density seem huge. The way back would be refused too.
    diverging = ~blocked & ~(log_ratio.abs() < DIVERGENCE)
    if jitter:
        noise_back = noise + (_stiffness(force) - stiffness) / JITTER
        log_ratio = log_ratio + (noise.square() - noise_back.square()) / 2
    state, probability = metropolis(state, end, log_ratio.masked_fill(diverging, -torch.inf))
    return state, Info(probability, diverging, size.square(), state.log_density), blocked


def sgld(
    potential: Potential, state: State, metric: Metric, step_size: Tensor
) -> tuple[State, Info]:
    """One step with no test: ``y + h/2 ∇log p + √h ξ``, to first order in h = step_size²."""
    state = state.with_gradient(potential)
    y, angle = metric.to_standard(state.position), step_size[..., None].to(state.position)
    y = _rotate(y, torch.randn_like(y) + angle / 2 * _force(state, metric, y), angle)[0]
    end = State.at(potential, metric.from_standard(y), state.beta, exact=False)
    state, probability = metropolis(state, end, 0 * end.log_density)  # It must have a density.
    size = step_size.square().expand_as(probability)
    return state, Info(probability, probability == 0, size, state.log_density)


def _force(state: State, metric: Metric, y: Tensor) -> Tensor:
    return metric.pull_gradient(state.score) + y


def _rotate(y: Tensor, momentum: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * y + sin * momentum, cos * momentum - sin * y


def _stiffness(force: Tensor) -> Tensor:
    return (force.double().square().mean(-1) / CALM_FORCE).log1p() / 2
