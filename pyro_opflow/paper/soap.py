"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each axis of a weight.

Smooth functions make the loss of the paper's architectures ill-conditioned, and plain Adam crawls.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM, AVERAGING, EPSILON = 0.95, 0.99, 1e-8
STEPS_PER_BASIS = 20


class Soap(torch.optim.Optimizer):
    """Weights of one shape are updated as a stack, whose state is kept under the first of them."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), alike = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                alike[weight.shape].append(weight)
        for weights in alike.values():
            gradients = torch.stack([torch.atleast_1d(weight.grad) for weight in weights])
            # A batch that overflowed must not spoil the bases.
            directions = _direction(self.state[weights[0]], gradients.nan_to_num(0, 0, 0))
            for weight, direction in zip(weights, directions, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction.view_as(weight), alpha=group["lr"])


def _direction(state: dict[str, Any], gradients: Tensor) -> Tensor:
    """Adam's direction for a stack of weights. The first call only finds the bases."""
    direction, step = torch.zeros_like(gradients), state.setdefault("calls", 0)
    if step:
        bases = state["bases"]
        state["mean"].lerp_(gradients, 1 - MOMENTUM)
        state["square"].lerp_(_rotate(gradients, bases).square(), 1 - AVERAGING)
        size = (state["square"] / (1 - AVERAGING**step)).sqrt() + EPSILON
        direction = _rotate(state["mean"], bases) / (1 - MOMENTUM**step) / size
        direction = _rotate(direction, [basis.mT for basis in bases])
    else:
        state.update(mean=direction.clone(), square=direction.clone())
        state["grams"] = [gradients.new_zeros(len(gradients), n, n) for n in gradients.shape[1:]]
    for axis, gram in enumerate(state["grams"], 1):
        rows = gradients.movedim(axis, 1).reshape(*gram.shape[:2], -1)
        gram.baddbmm_(rows, rows.mT, beta=AVERAGING)
    if step < STEPS_PER_BASIS // 2 or step % STEPS_PER_BASIS == 0:
        state["bases"] = [torch.linalg.eigh(g.double())[1].to(g) for g in state["grams"]]
    state["calls"] += 1
    return direction


def _rotate(stack: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Each axis in turn is rotated and moved to the end, which leaves them in their order."""
    shape = stack.shape
    for basis in bases:
        stack = stack.reshape(*basis.shape[:2], -1).mT @ basis
    return stack.view(shape)
