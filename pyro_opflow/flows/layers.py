"""The layers that hold no network. Each maps flattened functions, ``(..., channels * points)``."""

import copy

import torch
from torch import Tensor, nn

from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.factor import Factor


class Layer(nn.Module):
    """An invertible map of flattened functions."""

    def forward(self, x: Tensor) -> Tensor:
        """From latent to data."""
        raise NotImplementedError

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """From data to latent, and the log-determinant of that."""
        raise NotImplementedError

    def scored(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From latent to data, and the log-determinant of the way back."""
        y = self(x)
        return y, self.inverse(y)[1]

    def free(self, y: Tensor) -> Tensor:
        """The inverse alone, for data. A layer with limits first moves the data inside them."""
        return self.inverse(y)[0]

    def on(self, move: Resampling) -> "Layer":
        """The layer for another grid."""
        raise TypeError(f"a flow that holds a {type(self).__name__} cannot change grid")

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether it can map functions of the shape ``(channels, *grid)``."""
        return True


class Colour(Layer):
    """Gives white noise the covariance of `factor`, which spans one channel or all."""

    tag = "colour"

    def __init__(self, factor: Factor) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor.colour(self._parts(x)).flatten(-2)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._parts(y)
        return self.factor.whiten(parts).flatten(-2), -parts.shape[-2] * self.factor.log_det()

    def transposed(self, gradient: Tensor) -> Tensor:
        return self.factor.transposed(self._parts(gradient)).flatten(-2)

    def in_float64(self) -> "Colour":
        """A copy that no gradient flows back from."""
        return copy.deepcopy(self, {id(b): b.detach() for b in self.buffers()}).double()

    def _parts(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (x.shape[-1] // self.factor.size, self.factor.size))


class Whiten(Layer):
    """Undoes `Colour`: turns a latent Gaussian process into white noise."""

    tag = "whiten"

    def __init__(self, factor: Factor) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return Colour(self.factor).inverse(x)[0]

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return Colour(self.factor)(y), y.shape[-1] // self.factor.size * self.factor.log_det()


class ActNorm(Layer):
    """A learned shift and scale for each channel. It starts as the identity."""

    tag = "actnorm"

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

    def on(self, move: Resampling) -> Layer:
        return self

    def suits(self, shape: tuple[int, ...]) -> bool:
        return self.channels == shape[0]


class Rescale(Layer):
    """Restores the data's mean and units. Given covariates, both have a batch of rows."""

    tag = "rescale"
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y - self.loc) / self.scale, -self.scale.log().sum(-1)

    def on(self, move: Resampling) -> "Rescale":
        return Rescale(move(self.loc), move(self.scale))
