"""Which examples are held out. Dependent ones stay together, so that validation does not leak."""

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.source import MIN_EXAMPLES
from pyro_opflow.training.loop import TOLERANCE

MIN_GROUPS = 4
HELD_OUT_SHARE, MAX_HELD_OUT = 0.15, 3000
COMMON = 0.02


def arranged(values: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """A random order of the examples that does not depend on the one given; and their kinds.

    An example shares its kind with its group, or else with its copies.
    """
    different, kinds = values.nan_to_num(torch.inf).unique(dim=0, return_inverse=True)
    if len(different) < MIN_EXAMPLES:
        raise ValueError(
            f"fit needs at least {MIN_EXAMPLES} different examples, not {len(different)}. "
            "The first dimension, or a long table's first index level, counts them"
        )
    order = torch.arange(len(kinds), device=kinds.device)
    if groups is not None:  # Copies in different groups are told apart by their groups' others.
        groups = groups.to(kinds)
        order = groups.bincount(kinds.double().square())[groups].argsort()
    order = order[kinds[order].argsort(stable=True)]
    order = order[torch.randperm(len(kinds), device=kinds.device)]
    if groups is None:
        # A function that recurs often, such as a dry day, is no copy: both sides need their share.
        common = (kinds.bincount()[kinds] > max(COMMON * len(kinds), 4))[order]
        return order, kinds[order].where(~common, len(different) + common.cumsum(0))
    kinds = kinds.new_tensor(pd.factorize(groups[order].numpy(force=True))[0])
    if (count := int(kinds.max()) + 1) < MIN_GROUPS:
        raise ValueError(f"fit needs at least {MIN_GROUPS} groups, not {count}")
    if (largest := int(kinds.bincount().max())) > len(kinds) / 2:
        raise ValueError(f"one group holds {largest} of {len(kinds)} examples: use smaller groups")
    return order, kinds


def among(functions: Tensor, others: Tensor) -> Tensor:
    """Which `functions` are copies of one of the `others`."""
    both = torch.cat([functions, others]).nan_to_num(torch.inf)
    return torch.isin(*both.unique(dim=0, return_inverse=True)[1].tensor_split([len(functions)]))


def shuffled(kinds: Tensor) -> Tensor:
    """Each example's turn, from zero on, when the kinds are taken in a random order."""
    names, kinds = kinds.unique(return_inverse=True)
    return torch.randperm(len(names), device=kinds.device)[kinds]


def hold_out(kinds: Tensor) -> Tensor:
    """A random mask: whole kinds, as many as come nearest to the share wanted."""
    turns = shuffled(kinds)
    totals = turns.bincount().cumsum(0)[:-2]
    wanted = max(min(HELD_OUT_SHARE * len(kinds), MAX_HELD_OUT), 2)
    return turns <= (totals - wanted).abs().where(totals > 1, torch.inf).argmin()


def is_clear_gain(gains: Tensor) -> bool:
    """Whether the held-out functions' mean gain exceeds its standard error and the `TOLERANCE`."""
    return bool(gains.mean() > max(gains.std() / len(gains) ** 0.5, TOLERANCE))
