"""Values that examples take exactly, again and again: constants, floors and ceilings."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CERTAIN = 100  # Equal readings that show a constant, even if most examples lack it.
MIN_COUNT, MIN_SHARE = 10, 0.01  # Of a channel's readings, on a floor or a ceiling.
STRAYS = 0.02  # Readings beyond it, as a share of those on it and of those inside it.
SAMPLE = 2**22


class Atoms(NamedTuple):
    """Each part has an entry for every value of a flattened function.

    :ivar constants: NaN where a value varies.
    :ivar low: The floor or the lower limit, or else infinite. `high` is the same from above.
    :ivar mode: Another number that readings pile up on, or NaN.
    """

    constants: Tensor
    low: Tensor
    high: Tensor
    mode: Tensor

    @classmethod
    def of(cls, values: Tensor, limits: np.ndarray) -> Atoms:
        """From gappy `values`, and each channel's stated `limits`."""
        columns = values.numpy(force=True)
        least, most = np.fmin.reduce(columns), np.fmax.reduce(columns)
        enough = (~np.isnan(columns)).sum(0) >= min(len(values) / 2, CERTAIN)
        constants = np.where((least == most) & enough, least, np.nan)
        some = columns[:: 1 + columns.size // len(limits) // SAMPLE]
        channels = np.split(np.where(np.isnan(constants), some, np.nan), len(limits), 1)
        low, high, mode = np.array(list(map(_piles, channels))).T
        ends = np.fmax(low, limits[:, 0]), np.fmin(high, limits[:, 1]), mode
        parts = (own.repeat(len(constants) // len(limits)) for own in ends)
        return cls(*(torch.tensor(own, device=values.device) for own in (constants, *parts)))

    @property
    def varies(self) -> Tensor:
        return self.constants.isnan()

    def impose(self, values: Tensor) -> Tensor:
        if self.varies.all() and self.low.isinf().all() and self.high.isinf().all():
            return values
        ends = self.low.to(values), self.high.to(values)
        return values.clamp(*ends).where(self.varies, self.constants.to(values))


def varying(values: Tensor, varies: Tensor, points: int) -> list[Tensor]:
    """For each channel, the columns that vary."""
    pairs = zip(values.split(points, 1), varies.split(points), strict=True)
    return [channel if own.all() else channel[:, own] for channel, own in pairs]


def _piles(readings: np.ndarray) -> list[float]:
    """The floor, the ceiling and the mode; NaN for any that the `readings` lack."""
    levels, counts = np.unique(readings[~np.isnan(readings)], return_counts=True)
    if len(levels) < 2:
        return [np.nan] * 3
    often, ends = counts >= max(MIN_COUNT, MIN_SHARE * counts.sum()), []
    for turn in slice(None), slice(None, None, -1):
        first, own = often[turn][:-1].argmax(), counts[turn]
        # Rounded readings tie everywhere, but toward a mere tail the ties thin out.
        piles = often[turn][first] and 2 * own[first] > own[first + 1]
        is_end = piles and own[:first].sum() <= STRAYS * min(own[first], own[first + 1 :].sum())
        ends.append(float(levels[turn][first]) if is_end else np.nan)
    counts = np.where(np.isin(levels, ends), 0, counts)
    second, mode = counts.argsort()[-2:]
    return [
        *ends,
        float(levels[mode]) if often[mode] and counts[mode] > 3 * counts[second] > 0 else np.nan,
    ]
