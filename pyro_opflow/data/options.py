"""The arguments that come with many functions: noise and limits by channel, gaps and groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.data.gridded import on_grid
from pyro_opflow.data.labelled import is_default, is_named, is_sequence
from pyro_opflow.data.matching import Channels, by_name, rows_for
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.points import row_labels
from pyro_opflow.data.tables import is_long


def channel_noise(noise: Any, observations: Observations, positive: bool = False) -> Tensor | None:
    """One sd for each channel."""
    if noise is None:
        return None
    noise = _by_channel(noise, observations.channels, "noise")
    sd, count = as_floats(noise, "noise").detach().double().flatten(), observations.channel_count
    if len(sd) not in (1, count):
        raise ValueError(f"noise must be one number or one per channel, not {len(sd)} numbers")
    if not (sd.isfinite() & (sd >= 0)).all():
        raise ValueError(f"noise must be finite and not negative; got {sd.tolist()}")
    if positive and not sd.all():
        raise ValueError("noise must be positive: give a small one")
    return sd.expand(count).to(observations.values.device)


def channel_limits(limits: Any, observations: Observations) -> np.ndarray:
    """``(channel, 2)``, infinite where there is no limit. Channels that a dict omits have none."""
    channels, count = observations.channels, observations.channel_count
    if isinstance(limits, Mapping):
        limits = dict.fromkeys(map(str, channels or ())) | {str(k): v for k, v in limits.items()}
    pairs = _by_channel(limits, channels, "limits")
    if not is_sequence(pairs) or not (any(map(is_sequence, pairs)) or len(pairs) == count != 2):
        pairs = [pairs] * count
    pairs = [(None, None) if pair is None else pair for pair in pairs]
    if len(pairs) != count or not all(is_sequence(pair) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            f"limits must be (low, high), or such a pair for each of {count} channels, with None "
            f"for no limit; got {limits}"
        )
    ends = np.array(
        [[-np.inf if a is None else float(a), np.inf if b is None else float(b)] for a, b in pairs]
    )
    if not (ends[:, 0] < ends[:, 1]).all():
        raise ValueError(f"limits must have low < high; got {limits}")
    return ends


def read_gaps(gaps: Any, observations: Observations) -> Tensor:
    """``(pattern, value)``: masks that each hide something."""
    grid, channels = observations.grid, observations.channels
    marks, shape = on_grid(gaps, grid, channels, "gaps"), (observations.channel_count, *grid.shape)
    if channels and marks.shape == grid.shape:
        marks = marks.expand(shape)
    if marks.shape[-len(grid.shape) - bool(channels) :] != shape[not channels :]:
        raise ValueError(
            f"gaps must have a function's shape, {shape[not channels :]}, not {tuple(marks.shape)}"
        )
    masks = grid.flatten(marks).reshape(-1, observations.size).nan_to_num(0)
    if not ((masks == 0) | (masks == 1)).all() or not masks.any():
        raise ValueError("gaps must be true where a value is hidden, and false elsewhere")
    return masks[masks.any(1)].bool()


def group_numbers(groups: Any, data: Any, labels: pd.Index) -> Tensor:
    """A number for the group of each of the functions in `data`, which have these `labels`."""
    if isinstance(groups, str):
        raise TypeError(
            f"groups needs a label for each example, such as table[{groups!r}], not a name"
        )
    groups = groups.squeeze(axis=1) if isinstance(groups, pd.DataFrame) else groups
    groups = pd.Series(groups) if isinstance(groups, Mapping) else groups
    own = row_labels(groups)
    groups = pd.Series(groups.values.tolist() if own is not None else _listed(groups))
    groups = by_function(groups, own, data, labels, "groups", "is in more than one group")
    return torch.tensor(pd.factorize(groups)[0])


def by_function(
    entries: pd.Series, own: pd.Index | None, data: Any, labels: pd.Index, what: str, torn: str
) -> pd.Series:
    """`entries`, which are labelled `own`, in the order of the functions in `data`.

    :param torn: What to say of a function that has two different entries.
    """
    if labels.nlevels == 1 and is_long(data):
        entries, own = _without_repeats(entries, own, data.index, labels, what)
        if own is not None and own.has_duplicates:
            raise ValueError(f"example {own[own.duplicated()][0]} {torn}")
    elif not isinstance(data, pd.DataFrame) and is_default(labels):
        own = None  # Bare examples have no labels to match.
    wanted = labels
    if own is not None and own.nlevels == 1 < labels.nlevels and not is_default(own):
        # An entry for each date serves all the sensors, and one for each sensor all the dates.
        levels = map(labels.get_level_values, range(labels.nlevels))
        wanted = next((level for level in levels if level.isin(own).any()), labels)
    entries = entries.iloc[rows_for(own, wanted, what, "the examples")]
    if len(entries) != len(labels):
        raise ValueError(
            f"{what} needs an entry for each of {len(labels)} examples, not {len(entries)}"
        )
    return entries


def _without_repeats(
    entries: pd.Series, own: pd.Index | None, rows: pd.Index, labels: pd.Index, what: str
) -> tuple[pd.Series, pd.Index | None]:
    """A long table's entries may come for each row or for each function."""
    if own is not None and own.nlevels > 1:
        listed = own.get_level_values(0)
    elif len(entries) == len(rows) != len(labels) and (own is None or own.is_unique):
        listed = rows.get_level_values(0)
    elif own is not None and (not is_default(own) or labels.isin(own).all()):
        listed = own
    else:
        if not rows.get_level_values(0).dropna().unique().equals(labels):
            raise ValueError(
                f"the table does not list its functions in sorted order, so bare {what} may be in "
                "either order: give them by label"
            )
        return entries, labels if len(entries) == len(labels) else None
    pairs = pd.DataFrame({"label": listed, "entry": entries}).dropna().drop_duplicates()
    return pairs.entry, pd.Index(pairs.label)


def _by_channel(entries: Any, channels: Channels, what: str) -> Any:
    if isinstance(entries, xr.DataArray) and entries.indexes:
        entries = entries.to_pandas()
    if isinstance(entries, pd.DataFrame):
        entries = entries if entries.columns.isin(channels or ()).any() else entries.T
        entries = {name: column.squeeze() for name, column in entries.items()}
    named = is_named(entries) or isinstance(entries, Mapping)
    return by_name(entries, channels, what, "channels") if named else entries


def _listed(values: Any) -> list[Any]:
    values = values.values if isinstance(values, xr.DataArray) else values
    return values.tolist() if hasattr(values, "tolist") else list(values)
