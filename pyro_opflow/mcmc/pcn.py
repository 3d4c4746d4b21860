"""The preconditioned Crank–Nicolson kernel (Cotter et al., 2013), on windows of a function."""

import torch
from torch import Tensor

from pyro_opflow.mcmc.state import Potential, State, metropolis

JITTER = 4.0  # Windows are up to this many times wider or narrower than the typical one.


def pcn(potential: Potential, state: State, places: Tensor, window: Tensor) -> tuple[State, Tensor]:
    """Redraw the coordinates in a random window. That needs no gradient.

    Fresh noise leaves the standard normal as it is, so only the likelihood is tested. Under a good
    transport map the window is the whole function, and a walker changes mode in one move.

    :param places: Where each coordinate lies in its function, from 0 to 1. NaN is never redrawn.
    :param window: Each problem's typical share of a function, ``(problem, 1)``.
    :return: Also the probabilities of acceptance.
    """
    position = state.position
    start, size = torch.rand_like(position[..., :1].expand(2, -1, -1, -1))
    inside = (places + start) % 1 < window[..., None] * JITTER ** (2 * size - 1)
    position = torch.where(inside, torch.randn_like(position), position)
    proposal = State.at(potential, position, state.beta, gradient=False)
    return metropolis(
        state, proposal, state.beta * (proposal.log_likelihood - state.log_likelihood)
    )
