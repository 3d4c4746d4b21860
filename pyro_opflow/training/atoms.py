"""Values that examples take exactly, again and again: constants, floors and ceilings."""

import numpy as np
import torch
from torch import Tensor

CERTAIN = 100  # Equal readings that show a constant, even if most examples lack it.
MIN_COUNT, MIN_SHARE = 10, 0.01  # Of a channel's readings, on a floor or a ceiling.
SAMPLE = 2**22


def constants_of(values: Tensor) -> Tensor:
    """For each column of gappy `values`, the one number that it holds; or NaN if it varies."""
    columns = values.numpy(force=True)
    low, high = np.fmin.reduce(columns), np.fmax.reduce(columns)
    enough = (~np.isnan(columns)).sum(0) >= min(len(values) / 2, CERTAIN)
    return torch.from_numpy(np.where((low == high) & enough, low, np.nan)).to(values.device)


def atoms_of(channel: Tensor) -> list[float]:
    """The floor, the ceiling and another value that readings pile up on; NaN for any it lacks."""
    readings = channel.numpy(force=True)
    some = readings[:: 1 + readings.size // SAMPLE]
    levels, counts = np.unique(some[~np.isnan(some)], return_counts=True)
    if len(levels) < 2:
        return [np.nan] * 3
    often = counts >= max(MIN_COUNT, MIN_SHARE * counts.sum())
    # Rounded readings tie everywhere, but toward a mere tail the ties thin out.
    atoms = [
        levels[end]
        if often[end] and 2 * counts[end] > counts[inner] and levels[end] == extreme
        else np.nan
        for end, inner, extreme in ((0, 1, np.nanmin(readings)), (-1, -2, np.nanmax(readings)))
    ]
    counts = np.where(np.isin(levels, atoms), 0, counts)
    second, mode = counts.argsort()[-2:]
    piles = often[mode] and counts[mode] > 3 * counts[second] > 0
    return [*map(float, atoms), float(levels[mode]) if piles else np.nan]
