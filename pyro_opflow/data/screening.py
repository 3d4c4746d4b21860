"""Readings and examples that are mistakes, found before they change anything."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.arrays import first_index
from pyro_opflow.data.labelled import brief
from pyro_opflow.data.observations import Observations

# The digits that loggers and file formats write for "no reading".
FILL_VALUE = re.compile(r"9{2,}[89]?0*|8{3,}0*|7{3,}0*|99925|3276[78]|65535|214748\d")
ODD, NEIGHBOURS, APART = 3, 20, 5  # Up to ODD values may stand APART from the next NEIGHBOURS.
REACH = 5  # In ranges of a prior's draws.
ERRORS, SLACK = 8, 0.05  # Noise may carry a reading past a limit: in sd, and in ranges besides.
UNLIKE = 3  # How many times further out than the others' tail suggests an example may lie.
SAMPLE = 2**20


def check_finite(observations: Observations) -> None:
    for channel in range(observations.channel_count):
        _refuse(observations, channel, torch.isinf, "is infinite: use NaN for a gap")


def check_examples(observations: Observations, limits: np.ndarray, noise: Tensor | None) -> None:
    """Refuse fill values, and readings further outside the `limits` than `noise` explains."""
    for channel, ends in enumerate(limits):
        sample = _sample(observations, channel)
        if not len(sample):
            continue
        for sign, limit in zip((-1, 1), ends.tolist(), strict=True):
            if np.isfinite(limit):
                sd = float(sample.std()) / 2 if noise is None else float(noise[channel])
                margin = sd and ERRORS * sd + SLACK * float(np.ptp(sample.clip(*ends)))
                cause = f"is outside the limits ({ends[0]:g}, {ends[1]:g})"
                _refuse(observations, channel, _beyond(limit + sign * margin, sign), cause)
            elif (odd := _odd_value(observations, channel, sample, sign)) is not None:
                cause = (
                    "is far from all the others, like a fill value. Use NaN for a gap. If it is "
                    "real, give limits= that include it"
                )
                _refuse(observations, channel, lambda values, odd=odd: values == odd, cause)  # type: ignore[misc]


def check_reach(
    observations: Observations, draws: Tensor, limits: np.ndarray, noise: Tensor | None
) -> None:
    """Refuse readings that no function of a prior comes near, given each channel's `noise`."""
    for channel, own in enumerate(draws.view(len(draws), len(limits), -1).unbind(1)):
        low, high = float(own.min()), float(own.max())
        sd = 0.0 if noise is None else float(noise[channel])
        span, ends = high - low, limits[channel].tolist()
        far = (
            f"is far from all the prior's functions, which run from about {low:.3g} to "
            f"{high:.3g}: check its units, and use NaN for a gap"
        )
        for sign, end, limit in zip((-1, 1), (low, high), ends, strict=True):
            cause = f"is far outside the prior's limits ({ends[0]:g}, {ends[1]:g})"
            margin = ERRORS * sd + SLACK * span
            unknown = ERRORS * float(own.double().std()) / 3 * (noise is None)
            _refuse(observations, channel, _beyond(limit + sign * (margin + unknown), sign), cause)
            _refuse(observations, channel, _beyond(end + sign * REACH * (span + sd), sign), far)
            # Less is needed to convict a value that is a well-known code.
            positive = sign < 0 and low > -SLACK * span
            beyond = _beyond(end + sign * (margin if positive else ERRORS * sd + span), sign)
            for value in _distinct(observations, channel, beyond).tolist():
                if _is_code(value, positive):
                    _refuse(observations, channel, lambda values, v=value: values == v, far)  # type: ignore[misc]


def totals(observations: Observations) -> Tensor:
    """A mask of the example, if any, that is the sum of all the others."""
    values = observations.nearest
    half = values.nansum(0, dtype=torch.float64) / 2
    parts = [(part.nan_to_num(0) - half).abs().sum(1) for part in values.split(256)]
    found = torch.cat(parts) < 1e-3 * half.abs().sum()
    # A few rows that hold all there is, among rows of zeros, may add up by chance.
    found &= (values.abs() > 0).any(1).sum() > ODD
    return found


def unlike(observations: Observations) -> Tensor:
    """A mask of the few examples, if any, that lie far beyond the tail of all the others."""
    found = torch.zeros(
        len(observations.values), dtype=torch.bool, device=observations.values.device
    )
    for values in observations.nearest.split(observations.grid.size, 1):
        middle = values[:: 1 + values.numel() // SAMPLE].nanmedian(0).values
        parts = [(part - middle).double().square().nanmean(1).sqrt() for part in values.split(256)]
        distances, rows = torch.cat(parts).nan_to_num(0).sort(descending=True)
        distances = distances[distances > 0]
        for count in range(1, 1 + min(ODD, len(distances) // 10)):
            # The heavier the tail, the further the next one out may lie.
            tail = distances[count] / distances[count:].median()
            if distances[count - 1] > UNLIKE * distances[count] * tail.clamp(min=2):
                found[rows[:count]] = True
    return found


def without(observations: Observations, rows: Tensor, reason: str) -> Tensor:
    """The positions of the examples that a mask leaves, with a warning that names the others."""
    if count := int(rows.sum()):
        labels = brief(observations.labels[rows.numpy(force=True)])
        warnings.warn(
            f"left out {count} example{'s' * (count > 1)} {reason}: {labels}", stacklevel=6
        )
    return (~rows).nonzero()[:, 0]


def warn_of_unread(observations: Observations) -> None:
    """Where most readings lie between grid points, some points are expected to have none."""
    unread = observations.nearest.isnan().all(0).nonzero()[:, 0].tolist()
    if unread and 2 * len(observations.owners) < observations.counts.sum():
        more = f", or at {len(unread) - 1} more of the points" * (len(unread) > 1)
        warnings.warn(
            f"no example has a reading at {observations.describe(unread[0])}{more}. There the "
            "prior follows the neighbours",
            stacklevel=5,
        )


def _odd_value(
    observations: Observations, channel: int, sample: np.ndarray, sign: int
) -> float | None:
    """The outermost value on the side of `sign`, if it stands apart from all the others."""
    levels = np.unique(sign * sample)[::-1]
    start = sign * float(levels[: ODD + NEIGHBOURS + 1][-1])
    outer = _distinct(observations, channel, lambda values: sign * values >= sign * start)
    outer = sign * outer[::-sign]
    for count in range(1, min(ODD + 1, len(outer))):
        value, edge = outer[count - 1 : count + 1]
        rest = levels[levels <= edge]
        if not len(rest) or value == 0:
            continue
        gap, span = value - edge, edge - rest[-1]
        steps, positive = -np.diff(outer[count : count + NEIGHBOURS + 1]), sign < 0 and edge <= 0
        # Below readings that are never negative, a code need only stand clear of their steps.
        spread = steps.sum() / (max(len(steps), 1) if positive else 1)
        if _is_code(sign * value, positive) and gap > APART * spread:
            return sign * float(outer[0])
        # Any other number must also be beyond what the weight of the tails could explain.
        core = np.ptp(np.quantile(rest, [0.05, 0.95]))
        if len(rest) > NEIGHBOURS and gap > APART * span * (span / core):
            return sign * float(outer[0])
    return None


def _is_code(value: float, positive: bool) -> bool:
    """`positive` says that real readings are never negative."""
    digits = f"{abs(value):.7g}".replace(".", "").split("e")[0]
    common = abs(value) > 9.8 and bool(FILL_VALUE.fullmatch(digits))
    huge = abs(value) > 1e19 and digits in ("1", "996921", "3402823")
    return common or huge or (positive and value in (-1, -9))


def _beyond(end: float, sign: int) -> Callable[[Tensor], Tensor]:
    return lambda values: values > end if sign > 0 else values < end


def _parts(observations: Observations, channel: int) -> list[Tensor]:
    values, own = observations.of_channel(channel)
    return [*values.split(1 + SAMPLE // values.shape[1]), observations.others.values[own]]


def _sample(observations: Observations, channel: int) -> np.ndarray:
    values, own = observations.of_channel(channel)
    parts = values[:: 1 + values.numel() // SAMPLE].flatten(), observations.others.values[own]
    sample = torch.cat([part.double() for part in parts]).numpy(force=True)
    return sample[~np.isnan(sample)]


def _distinct(
    observations: Observations, channel: int, test: Callable[[Tensor], Tensor]
) -> np.ndarray:
    found = [part[test(part)].double().unique() for part in _parts(observations, channel)]
    return torch.cat(found).unique().numpy(force=True)


def _refuse(
    observations: Observations, channel: int, test: Callable[[Tensor], Tensor], cause: str
) -> None:
    """The first reading of a channel that `test` picks, by its value and its place."""
    (values, own), others = observations.of_channel(channel), observations.others
    if (picked := test(values)).any():
        function, point = first_index(picked)
        value, place = values[function, point], "at"
        position = channel * observations.grid.size + point
    elif (picked := own & test(others.values)).any():
        (row,) = first_index(picked)
        function, value = int(observations.owners[row]), others.values[row]
        position = int(others.stencil.nearest[row])
        place = "near" if others.stencil.off_grid[row] else "at"
    else:
        return
    label = observations.labels[function]
    whose = "" if label is None else f" in function {label}"
    place += f" {observations.describe(position)}"
    raise ValueError(f"the reading of {float(value):.7g}{whose} {place} {cause}")
