"""The paper's partitions, and the couplings that an operator on the whole grid drives.

A partition maps the shape ``(channels, *grid)`` to a mask of the values that a coupling bends.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.layers import Layer

Partition = Callable[[Sequence[int]], Tensor]


def check_even(grid: Domain) -> None:
    if not grid.is_box or grid.mask is not None:
        raise ValueError(
            f"the paper's partitions need a plain grid, not {grid}: use the default partition"
        )
    for name, steps in zip(grid.names, (axis.diff() for axis in grid.axes), strict=True):
        if (steps / steps.mean() - 1).abs().max() > 0.01:
            raise ValueError(
                f"the paper's partitions need evenly spaced points, and axis {name!r} has others: "
                "use the default partition"
            )


class Checkerboard(nn.Module):
    """The domain partition: squares with sides of `run` points. `swap` takes the other colour."""

    tag = "checkerboard"

    def __init__(self, run: int, swap: bool) -> None:
        super().__init__()
        self.run, self.swap = run, swap

    def forward(self, shape: Sequence[int]) -> Tensor:
        squares = torch.meshgrid([torch.arange(n) // self.run for n in shape[1:]], indexing="ij")
        return (torch.stack(squares).sum(0) % 2 != self.swap).expand(*shape)


class ChannelHalves(nn.Module):
    """The codomain partition: the later half of the channels, or with `swap` the earlier."""

    tag = "channel halves"

    def __init__(self, swap: bool) -> None:
        super().__init__()
        self.swap = swap

    def forward(self, shape: Sequence[int]) -> Tensor:
        later = torch.arange(shape[0]) >= shape[0] // 2
        return (later != self.swap).view(-1, *[1] * (len(shape) - 1)).expand(*shape)


class MixChannels(Layer):
    """Rotates each channel of the earlier half by 45° toward one of the later half.

    Independent halves say nothing of each other, so without it no coupling has a gradient.
    """

    tag = "mix channels"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor, sign: int = 1) -> Tensor:
        half = self.channels // 2 * (x.shape[-1] // self.channels)
        earlier, middle, later = x.tensor_split([half, -half], -1)
        turned = (earlier - sign * later) / 2**0.5, middle, (later + sign * earlier) / 2**0.5
        return torch.cat(turned, -1)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(y, -1), y.new_zeros(())

    def on(self, move: Resampling) -> Layer:
        return self

    def suits(self, shape: tuple[int, ...]) -> bool:
        return self.channels == shape[0]


def operator_coupling(partition: Partition, operator: nn.Module, shape: Sequence[int]) -> Coupling:
    """An affine coupling for functions of `shape`, which is ``(channels, *grid)``.

    :param partition: Maps `shape` to a mask of that shape: the values to be bent.
    :param operator: Maps ``(batch, channels + axes, *grid)`` to ``(batch, 2 * channels, *grid)``.
        It reads the function, with the values to be bent set to zero, and then the coordinates
        in the unit cube. It gives the shifts and then the log-scales.
    """
    if len(shape) < 2:
        raise ValueError(f"shape must be (channels, *grid), such as {(1, *shape)}")
    conditioner = OperatorConditioner(partition, operator, shape)
    return Coupling(conditioner.source, conditioner.target, conditioner)


class OperatorConditioner(nn.Module):
    tag = "operator conditioner"
    source: Tensor
    target: Tensor
    coordinates: Tensor

    def __init__(self, partition: Partition, operator: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.partition, self.operator, self.shape = partition, operator, tuple(shape)
        bent = partition(shape).flatten()
        axes = torch.meshgrid([torch.linspace(0, 1, n).double() for n in shape[1:]], indexing="ij")
        self.register_buffer("source", (~bent).nonzero()[:, 0], persistent=False)
        self.register_buffer("target", bent.nonzero()[:, 0], persistent=False)
        self.register_buffer("coordinates", torch.stack(axes), persistent=False)

    def on(self, move: Resampling) -> "OperatorConditioner":
        """The same operator, with new masks."""
        check_even(move.new)
        if not torch.equal(move.old.unit_points[0], move.new.unit_points[0]):
            raise ValueError("the paper's partitions need each axis to keep its direction")
        return OperatorConditioner(self.partition, self.operator, (self.shape[0], *move.new.shape))

    def forward(self, known: Tensor) -> Tensor:
        batch, size = known.shape[:-1], len(self.source) + len(self.target)
        rows = known.reshape(batch.numel(), len(self.source))
        function = rows.new_zeros(len(rows), size).scatter(1, self.source.expand(rows.shape), rows)
        coordinates = self.coordinates.to(rows).expand(len(rows), *self.coordinates.shape)
        parameters = self.operator(torch.cat([function.unflatten(1, self.shape), coordinates], 1))
        if parameters.shape[1:] != (wanted := (2 * self.shape[0], *self.shape[1:])):
            raise ValueError(
                f"an operator must give the shape {wanted}, not {tuple(parameters.shape[1:])}"
            )
        return parameters.reshape(*batch, 2, size)[..., self.target].mT
