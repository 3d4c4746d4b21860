"""The layers that keep values above a floor and under a ceiling."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.layers import Layer
from pyro_opflow.flows.support import AtMost

EDGE = 0.05  # Data on a limit count as lying this many `softness` inside it.
LEAK = 0.01  # The slope beyond a floor or a ceiling that was only seen, and not stated.

Ends = Sequence[float | None]  # (low, high)


class Limited(Layer):
    """Bends values at their limits, and is nearly the identity a few `softness` away from them.

    :param limits: One pair for all the channels, or one for each.
    """

    softness: Tensor

    def __init__(self, limits: Sequence[Ends], softness: Tensor) -> None:
        super().__init__()
        self.limits = [tuple(ends) for ends in limits]
        self.register_buffer("softness", softness)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for part, softness, sides in self._channels(x):
            for limit, sign in sides:
                part = self._bend(part, limit, sign * softness)
            parts.append(part)
        return torch.cat(parts, -1)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        parts, log_det = [], y.new_zeros(y.shape[:-1])
        for part, softness, sides in self._channels(y):
            for limit, sign in reversed(sides):
                part, log_slopes = self._unbend(part, limit, sign * softness)
                log_det = log_det + log_slopes.sum(-1)
            parts.append(part)
        return torch.cat(parts, -1), log_det

    def on(self, move: Resampling) -> Self:
        return type(self)(self.limits, move(self.softness))

    def _channels(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, list[tuple[float, int]]]]:
        """Their values, their softness, and each limit with the direction away from it."""
        count = len(self.limits)
        for *own, ends in zip(
            x.chunk(count, -1), self.softness.chunk(count), self.limits, strict=True
        ):
            sides = [
                (end, sign) for end, sign in zip(ends, (1, -1), strict=True) if end is not None
            ]
            yield own[0], own[1], sides

    def _bend(self, x: Tensor, limit: float, unit: Tensor) -> Tensor:
        raise NotImplementedError

    def _unbend(self, y: Tensor, limit: float, unit: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Confine(Limited):
    """No value passes a limit."""

    tag = "confine"

    def forward(self, x: Tensor) -> Tensor:
        return self._within(super().forward(x), 0)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._ends()
        return super().inverse(torch.where((y == low) | (y == high), self._within(y, EDGE), y))

    def free(self, y: Tensor) -> Tensor:
        return super().free(self._within(y, EDGE))

    def values(self, axes: int) -> constraints.Constraint:
        """The set that each value lies in, on a grid with that many `axes`."""
        sets = [_between(*ends) for ends in self.limits]
        return sets[0] if len(sets) == 1 else constraints.cat(sets, -axes - 1)

    def _ends(self) -> tuple[Tensor, Tensor]:
        parts = list(zip(self.softness.chunk(len(self.limits)), self.limits, strict=True))
        low, high = (
            torch.cat([torch.full_like(s, far if e[i] is None else e[i]) for s, e in parts])  # type: ignore[arg-type]
            for i, far in enumerate((-math.inf, math.inf))
        )
        return low, high

    def _within(self, y: Tensor, margin: float) -> Tensor:
        low, high = self._ends()
        return y.clamp(low + margin * self.softness, high - margin * self.softness)

    def _bend(self, x: Tensor, limit: float, unit: Tensor) -> Tensor:
        # Two forms of one function: floats keep the first exact far from the limit, the other near.
        room = (x - limit) / unit
        return torch.where(room > 0, x, limit) + unit * softplus(torch.where(room > 0, -room, room))

    def _unbend(self, y: Tensor, limit: float, unit: Tensor) -> tuple[Tensor, Tensor]:
        bend = torch.log(-torch.expm1((limit - y) / unit))
        return y + unit * bend, -bend


class Saturate(Limited):
    """Values pass a limit, but barely: a hyperbola, whose slope falls from 1 to `LEAK`."""

    tag = "saturate"

    def _bend(self, x: Tensor, limit: float, unit: Tensor) -> Tensor:
        room = (x - limit) / unit
        inside, root = room >= 0, (room.square() + 4).sqrt()
        rounding = 2 * (1 - LEAK) / (root + torch.where(inside, room, -room))
        return torch.where(inside, x, limit + LEAK * (x - limit)) + unit * rounding

    def _unbend(self, y: Tensor, limit: float, unit: Tensor) -> tuple[Tensor, Tensor]:
        room = (y - limit) / unit
        inside, root = room >= 0, (room.square() + 4 * LEAK).sqrt()
        rounding = 2 / (root + torch.where(inside, room, -room))
        x = torch.where(inside, y, limit + (y - limit) / LEAK) - unit * (1 - LEAK) * rounding
        slope = (torch.where(inside, room, -room / LEAK) + (1 + LEAK) * rounding) / root
        return x, slope.log()


def _between(low: float | None, high: float | None) -> constraints.Constraint:
    if high is None:
        return constraints.real if low is None else constraints.greater_than_eq(low)
    return AtMost(high) if low is None else constraints.interval(low, high)
