"""Gradient descent that stops by itself."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

LEARNING_RATE, WEIGHT_DECAY = 5e-3, 0.2
STEPS_PER_CHECK, PATIENCE = 25, 10
AVERAGING = 0.995


def descend(
    module: nn.Module,
    loss: Callable[[nn.Module, Any], Tensor],
    batches: Iterator[Any],
    validate: Callable[[nn.Module], float] | None,
    max_steps: int,
    tolerance: float,
) -> int:
    """Train `module`, and leave it at the running average of weights that validated best.

    Training ends once the validation loss has not fallen by `tolerance` for a while. Without
    `validate` it takes all `max_steps`.

    :return: The step at which it was best.
    """
    average, best_state = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    weights, averaged = list(module.parameters()), list(average.parameters())
    optimiser = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    best = to_beat = validate(module) if validate else 0.0
    best_step = last_gain = 0
    for step in range(1, max_steps + 1):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 - 2 * step / max_steps)
        optimiser.zero_grad()
        loss(module, next(batches)).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimiser.step()
        with torch.no_grad():
            for mean, weight in zip(averaged, weights, strict=True):
                mean.lerp_(weight, max(1 - AVERAGING, 3 / (step + 2)))
        if not validate or step % STEPS_PER_CHECK:
            continue
        score = validate(average)
        if score < best:
            best, best_step, best_state = score, step, copy.deepcopy(average.state_dict())
        if score < to_beat - tolerance:
            to_beat, last_gain = score, step
        if step - last_gain >= max(PATIENCE * STEPS_PER_CHECK, last_gain // 2):
            break
    module.zero_grad()
    module.load_state_dict(best_state if validate else average.state_dict())
    return best_step
