"""The steps from the prior to the posterior. Tensors are ``(problem, population, walker)``."""

import torch
from torch import Tensor


def next_increment(excess: Tensor, room: Tensor, survivors: float) -> Tensor:
    """The largest rise of beta, up to `room`, that leaves `survivors` effective walkers.

    Walkers of zero density are lost at any rise, so they lower the aim instead.
    """
    aim = survivors * excess.isfinite().double().mean((1, 2))
    low, high = torch.full_like(room, -80.0), torch.zeros_like(room)

    def enough(log_share: Tensor) -> Tensor:
        weights = ((room * log_share.exp())[:, None, None] * excess).softmax(-1)
        return (1 / weights.square().sum(-1)).nan_to_num(0).mean(1) >= aim

    whole = enough(high)
    for _ in range(14):
        middle = (low + high) / 2
        fine = enough(middle)
        low, high = torch.where(fine, middle, low), torch.where(fine, high, middle)
    return torch.where(whole, room, room * low.exp())


def resample(log_weights: Tensor, count: int) -> Tensor:
    """Indices of `count` walkers from each population, drawn systematically."""
    ends = log_weights.softmax(-1).cumsum(-1)
    marks = (torch.arange(count).to(ends) + torch.rand_like(ends[..., :1])) / count
    return torch.searchsorted(ends, marks * ends[..., -1:], right=True).clamp(
        max=ends.shape[-1] - 1
    )
