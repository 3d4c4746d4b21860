"""The layers that hold no network. Each maps flattened functions, ``(..., channels * points)``."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyro_opflow.flow.factor import Factor

EDGE = 0.05  # Data on a limit count as lying this many `softness` inside it.


class Layer(nn.Module):
    """An invertible map of flattened functions."""

    def forward(self, x: Tensor) -> Tensor:
        """From latent to data."""
        raise NotImplementedError

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """From data to latent, and the log-determinant of that."""
        raise NotImplementedError


class Colour(Layer):
    """Gives white noise the covariance of `factor`, which spans one channel or all."""

    def __init__(self, factor: Factor) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor.colour(self._parts(x)).flatten(-2)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._parts(y)
        return self.factor.whiten(parts).flatten(-2), -parts.shape[-2] * self.factor.log_det()

    def transposed(self, slopes: Tensor) -> Tensor:
        return self.factor.transposed(self._parts(slopes)).flatten(-2)

    def in_float64(self) -> "Colour":
        """A copy that no gradient flows back from."""
        return copy.deepcopy(self, {id(b): b.detach() for b in self.buffers()}).double()

    def _parts(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (x.shape[-1] // self.factor.size, self.factor.size))


class Whiten(Layer):
    """Undoes `Colour`: turns a latent Gaussian process into white noise."""

    def __init__(self, factor: Factor) -> None:
        super().__init__()
        self.colour = Colour(factor)

    def forward(self, x: Tensor) -> Tensor:
        return self.colour.inverse(x)[0]

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        factor = self.colour.factor
        return self.colour(y), y.shape[-1] // factor.size * factor.log_det()


class ActNorm(Layer):
    """A learned shift and scale for each channel. It starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.shift = nn.Parameter(torch.zeros(channels, 1))
        self.log_scale = nn.Parameter(torch.zeros(channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (self.channels, -1))
        return (self.shift + x * self.log_scale.exp()).flatten(-2)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y = y.unflatten(-1, (self.channels, -1))
        x = (y - self.shift) / self.log_scale.exp()
        return x.flatten(-2), -y.shape[-1] * self.log_scale.sum()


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
