"""Which examples are held out. Dependent ones stay together, so that validation does not leak."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

MIN_EXAMPLES, MIN_GROUPS = 10, 4
HELD_OUT_SHARE, MAX_HELD_OUT = 0.15, 3000
COMMON = 0.02


def group_numbers(groups: Any, labels: pd.Index) -> Tensor:
    """Users' labels of groups, one for each example, as numbers."""
    if isinstance(groups, str):
        raise TypeError(
            f"groups needs a label for each example, such as table[{groups!r}], not a name"
        )
    if isinstance(groups, dict):
        groups = [groups.get(label) for label in labels]
    aligned = isinstance(groups, pd.Series) and groups.index.is_unique
    if aligned and labels.isin(groups.index).all() and not isinstance(labels, pd.RangeIndex):
        groups = groups.loc[labels]
    groups = pd.Series(groups.tolist() if hasattr(groups, "tolist") else list(groups))
    if len(groups) != len(labels):
        raise ValueError(
            f"groups needs a label for each of {len(labels)} examples, not {len(groups)}"
        )
    if groups.hasnans:
        raise ValueError(f"example {groups.isna().argmax()} has no group")
    return torch.tensor(pd.factorize(groups)[0])


def kinds_of(values: Tensor, groups: Tensor | None) -> Tensor:
    """A number for each example, which it shares with its group, or else with its copies."""
    different, kinds = values.nan_to_num(torch.inf).unique(dim=0, return_inverse=True)
    if len(different) < MIN_EXAMPLES:
        raise ValueError(
            f"fit needs at least {MIN_EXAMPLES} different examples, not {len(different)}. "
            "The first dimension, or a long table's first index level, counts them"
        )
    if groups is None:
        # A function that recurs often, such as a dry day, is no copy: both sides need their share.
        common = kinds.bincount()[kinds] > max(COMMON * len(kinds), 4)
        return kinds.where(~common, len(different) + common.cumsum(0))
    names, kinds = groups.to(kinds).unique(return_inverse=True)
    if len(names) < MIN_GROUPS:
        raise ValueError(f"fit needs at least {MIN_GROUPS} groups, not {len(names)}")
    if (largest := int(kinds.bincount().max())) > len(kinds) / 2:
        raise ValueError(f"one group holds {largest} of {len(kinds)} examples: use smaller groups")
    return kinds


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
