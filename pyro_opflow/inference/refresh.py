"""The step that needs no gradient. Tensors are ``(problem, population, walker, ...)``."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_opflow.domain.grid import Grid
from pyro_opflow.inference.langevin import Outcome, Walkers

JITTER = 4.0
SHORTEST_STEP = 0.1


def places_on(grid: Grid, count: int, device: torch.device) -> Tensor:
    """Where each of `count` values of flattened functions lies in its own, from 0 to 1."""
    return torch.arange(count, device=device) % grid.size / grid.size


def refresh(
    walkers: Walkers,
    evaluate: Callable[[Tensor], Walkers],
    beta: Tensor,
    places: Tensor,
    window: Tensor,
) -> tuple[Walkers, Outcome, Tensor]:
    """Redraw the noise in a window of each function, and accept by Metropolis.

    Under a good guide the window is the whole function, and a walker changes mode in one step.
    Half the walkers also redraw their other coordinates, wholly or in part.

    :param places: Where each coordinate lies in its function, from 0 to 1; NaN for the others.
    :param window: Each problem's typical share of a function.
    :return: Also each problem's rate of acceptance for windows alone.
    """
    position, beta = walkers.position, beta[:, None, None]
    start, size, stride = torch.rand_like(position[..., :1].expand(3, -1, -1, -1, -1))
    inside = (places + start) % 1 < window[:, None, None, None] * JITTER ** (2 * size - 1)
    stride = (SHORTEST_STEP ** (2 * stride - 1)).clamp(max=1)
    plain = slice(int(torch.randint(2, (), device="cpu")), None, 2)
    stride[:, :, plain] = 0
    # Any share of fresh noise leaves the standard normal as it is, so only the excess is tested.
    fresh = torch.where(places.isnan(), stride, inside)
    proposal = evaluate((1 - fresh.square()).sqrt() * position + fresh * torch.randn_like(position))
    chance = (beta * (proposal.excess - walkers.excess)).nan_to_num(-torch.inf).clamp(max=0).exp()
    walkers = proposal.where(torch.rand_like(chance) < chance, walkers)
    outcome = Outcome(chance, chance < 0, 0 * chance, walkers.log_density(beta))
    return walkers, outcome, chance[:, :, plain].mean((1, 2))
