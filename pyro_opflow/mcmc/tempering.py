"""From the prior to the posterior, by sequential Monte Carlo.

Walkers are resampled within their chains, which therefore stay independent.
"""

import math

import torch
from torch import Tensor

from pyro_opflow.mcmc.state import Kernel, Potential, State

GROWTH = 1.5  # The least factor by which beta rises.
KEPT = 0.7  # The share of the walkers that a rise leaves effective, where the evidence is wanted.
SEARCH = 20  # How many times the pool may be drawn in search of points with any density.


class NoStart(ValueError):
    """No point was found where the density is finite."""


def start(potential: Potential, like: Tensor, chains: int, pool: int) -> State:
    """Walkers, shaped `like`, chosen from up to `pool` times as many draws of the prior."""
    ones = like.new_ones(len(like), 1, dtype=torch.float64)
    positions, log_likelihoods, size = [], [], like.shape[1] // chains
    for count in range(1, SEARCH * pool + 1):
        position = torch.randn_like(like) if 2 * count <= SEARCH * pool else _extreme(like)
        log_likelihood = State.at(potential, position, ones, gradient=False).log_likelihood
        # Points of no density are dropped, so that a long search takes no memory.
        useful = log_likelihood.isfinite().any(0)
        positions.append(position[:, useful])
        log_likelihoods.append(log_likelihood[:, useful])
        log_likelihood = torch.cat(log_likelihoods, 1)
        found = int(log_likelihood.isfinite().sum(1).min())
        enough = count >= pool and (found >= size or 2 * count >= SEARCH * pool)
        if found and (enough or (_effective(log_likelihood) >= like.shape[1] / 2).all()):
            break
    else:
        raise NoStart
    position = torch.cat(positions, 1)
    order = (
        torch.arange(chains * -(-log_likelihood.shape[1] // chains), device=log_likelihood.device)
        % log_likelihood.shape[1]
    )
    order = order.view(-1, chains).T.flatten()  # Dealt to the chains in turn.
    if not log_likelihood[:, order].unflatten(1, (chains, -1)).isfinite().any(-1).all():
        order, chains = order.unique(), 1
    beta = next_increment(
        log_likelihood[:, order], ones, chains, min(0.5, like.shape[1] / 2 / found)
    )
    chosen = order[resample(beta * log_likelihood[:, order], chains, like.shape[1])]
    return State.at(potential, position.take_along_dim(chosen[..., None], 1), beta)


def temper(state: State, chains: int) -> State:
    """Raise beta, and resample.

    With thousands of readings, steps that keep half the walkers would be too many. Beta then rises
    further than the weights allow for, and the kernel's moves make up the rest.
    """
    room = 1 - state.beta
    careful = next_increment(state.log_likelihood, room, chains, 0.5)
    rise = careful.maximum((GROWTH - 1) * state.beta)
    chosen = resample(careful * state.log_likelihood, chains, state.position.shape[1])
    return state.select(chosen)._replace(beta=torch.where(rise < room, state.beta + rise, 1.0))


def anneal(potential: Potential, kernel: Kernel, like: Tensor, chains: int) -> Tensor:
    """Each chain's estimate of the log evidence, ``(problem, chain)``. Beta rises with care."""
    zeros = like.new_zeros(len(like), 1, dtype=torch.float64)
    state, total = State.at(potential, torch.randn_like(like), zeros), zeros
    tuning = kernel.init(potential, state)
    while True:
        room = 1 - state.beta
        rise = next_increment(state.log_likelihood, room, chains, KEPT)
        log_weights = (rise * state.log_likelihood).nan_to_num(0, neginf=-torch.inf)
        total = total + log_weights.unflatten(1, (chains, -1)).logsumexp(-1)
        total = total - math.log(like.shape[1] / chains)
        if ((rise >= room) | ~total.isfinite().all(1, keepdim=True)).all():
            return total
        state = state.select(resample(log_weights, chains, like.shape[1]))
        state = state._replace(beta=torch.where(rise < room, state.beta + rise, 1.0))
        state, tuning = kernel.adapt(potential, state, tuning, False)


def drop_stragglers(state: State, chains: int) -> State:
    """Replace the walkers whose density is far below their chain's. That ignores minor modes."""
    heights = state.log_density.unflatten(1, (chains, -1))
    best, middle = heights.amax(-1, keepdim=True), heights.median(-1, keepdim=True).values
    is_kept = (heights >= middle - 3 * (best - middle)).flatten(1)
    return state.select(resample(is_kept.to(heights).log(), chains, is_kept.shape[1]))


def next_increment(log_likelihood: Tensor, room: Tensor, chains: int, share: float) -> Tensor:
    """The largest rise of beta, up to `room`, that keeps a `share` of the walkers effective."""
    target_ess = share * log_likelihood.isfinite().sum(1, keepdim=True)

    def is_enough(log_share: Tensor) -> Tensor:
        log_weights = (room * log_share.exp() * log_likelihood).unflatten(1, (chains, -1))
        return _effective(log_weights).sum(1, keepdim=True) >= target_ess

    low, high = torch.full_like(room, -80.0), torch.zeros_like(room)
    whole = is_enough(high)
    for _ in range(14):
        fine = is_enough(middle := (low + high) / 2)
        low, high = torch.where(fine, middle, low), torch.where(fine, high, middle)
    return torch.where(whole, room, room * low.exp())


def resample(log_weights: Tensor, chains: int, count: int) -> Tensor:
    """The indices of `count` walkers, drawn systematically within each chain."""
    ends = log_weights.unflatten(1, (chains, -1)).softmax(-1).cumsum(-1)
    size, each = ends.shape[-1], count // chains
    marks = (torch.arange(each).to(ends) + torch.rand_like(ends[..., :1])) / each
    chosen = torch.searchsorted(ends, marks * ends[..., -1:], right=True).clamp(max=size - 1)
    return (chosen + size * torch.arange(chains).to(chosen)[:, None]).flatten(1)


def _effective(log_weights: Tensor) -> Tensor:
    return (1 / log_weights.softmax(-1).square().sum(-1)).nan_to_num(0)


def _extreme(like: Tensor) -> Tensor:
    """Points far in or far out, and in few coordinates. They meet constraints that draws do not."""
    share, scale = torch.rand_like(like[..., :1].expand(2, -1, -1, -1))
    kept = torch.rand_like(like) < like.shape[-1] ** -share
    return torch.randn_like(like) * kept * 10 ** (2 * scale - 1)
