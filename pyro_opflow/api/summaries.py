"""What is kept of draws that are too many to keep."""

from collections.abc import Sequence
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

NAMES = "mean", "sd", "draw"


def listed(summaries: Any, what: str, names: Sequence[str] = NAMES) -> list[Any]:
    wanted = list(summaries) if is_list(summaries) else [summaries]
    for own in wanted or [wanted]:
        if own not in names and not (isinstance(own, Real) and 0 < float(own) < 1):
            raise ValueError(
                f"{what} must be {', '.join(map(repr, names))} or a quantile inside (0, 1), or a "
                f"list of those; got {own!r}"
            )
    return wanted


def is_list(summaries: Any) -> bool:
    return isinstance(summaries, list | tuple | np.ndarray)


def summarised(draws: Tensor, wanted: Sequence[Any]) -> Tensor:
    """``(summary, ...)``, from ``(draw, ...)``.

    Each "draw" is another, as long as they last; and the same for all the functions of a series.
    """
    levels = [float(own) for own in wanted if own not in NAMES]
    quantiles = iter(draws.quantile(draws.new_tensor(levels), 0) if levels else ())
    turns = cycle(draws[turn * 67 % len(draws)] for turn in range(len(draws)))  # Not neighbours.
    offsets = draws - draws[0]  # A reading then stays exactly as it is.
    named = {
        "mean": lambda: draws[0] + offsets.mean(0),
        "sd": lambda: offsets.std(0, correction=len(draws) > 1),
        "draw": lambda: next(turns),
    }
    return torch.stack([named[own]() if own in named else next(quantiles) for own in wanted])
