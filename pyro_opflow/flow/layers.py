"""The layers that hold no network.

A layer maps flattened functions, ``(..., channels * points)``. `forward` runs from latent to
data. `inverse` runs back, and also returns its own log-determinant.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyro_opflow.flow.factor import DenseFactor

EDGE = 0.05  # Data on a limit count as lying this many `softness` inside it.


class Layer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Whiten(Layer):
    """Turns each channel of a latent Gaussian process into white noise."""

    def __init__(self, factor: DenseFactor, channels: int) -> None:
        super().__init__()
        self.factor, self.channels = factor, channels

    def forward(self, x: Tensor) -> Tensor:
        return self.factor.whiten(x.unflatten(-1, (self.channels, -1))).flatten(-2)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        x = self.factor.colour(y.unflatten(-1, (self.channels, -1))).flatten(-2)
        return x, self.channels * self.factor.log_det()


class Colour(Layer):
    """Gives white noise the covariance of `factor`."""

    def __init__(self, factor: DenseFactor) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor.colour(x)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.factor.whiten(y), -self.factor.log_det()


class Rescale(Layer):
    """Restores the data's mean and units."""

    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y - self.loc) / self.scale, -self.scale.log().sum()


class Confine(Layer):
    """Bends values into ``[low, high]``, and is the identity a few `softness` away from both."""

    softness: Tensor

    def __init__(self, low: float | None, high: float | None, softness: Tensor) -> None:
        super().__init__()
        self.low, self.high = low, high
        self.register_buffer("softness", softness)

    def forward(self, x: Tensor) -> Tensor:
        if self.low is not None:
            x = self.low + self.softness * softplus((x - self.low) / self.softness)
        if self.high is not None:
            # Two forms of one function, each exact in floats near one of the limits.
            over = (x - self.high) / self.softness
            x = torch.where(
                over < 0,
                x - self.softness * softplus(over),
                self.high - self.softness * softplus(-over),
            )
        return x.clamp(self.low, self.high)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        log_det = y.new_zeros(y.shape[:-1])
        limits = [(end, sign) for end, sign in ((self.high, -1), (self.low, 1)) if end is not None]
        for limit, _ in limits:
            y = torch.where(y == limit, self.inside(y), y)
        for limit, sign in limits:
            bend = torch.log(-torch.expm1(sign * (limit - y) / self.softness))
            y, log_det = y + sign * self.softness * bend, log_det - bend.sum(-1)
        return y, log_det

    def inside(self, y: Tensor) -> Tensor:
        """`y`, kept as far from the limits as data on them count as lying."""
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return y.clamp(low + EDGE * self.softness, high - EDGE * self.softness)
