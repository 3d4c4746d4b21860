"""The pointwise warp, from normal scores to values."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.layers import Layer

REACH, SPACING = 8.0, 0.25


def knots() -> Tensor:
    return torch.arange(-REACH, REACH + SPACING / 2, SPACING, dtype=torch.float64, device="cpu")


class Warp(Layer):
    """A rising function for each channel, with a slope that is linear between the `knots`.

    :param slopes: ``(channel, knot)``. Beyond the ends they stay as they are.
    :param origin: ``(channel, 1)``, the value at zero.
    """

    tag = "warp"
    slopes: Tensor
    origin: Tensor
    heights: Tensor

    def __init__(self, slopes: Tensor, origin: Tensor) -> None:
        super().__init__()
        self.register_buffer("slopes", slopes)
        self.register_buffer("origin", origin)
        heights = pad(torch.cumulative_trapezoid(slopes.double(), dx=SPACING), (1, 0))
        self.register_buffer("heights", (heights - heights[:, [len(knots()) // 2]]).to(slopes))

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (len(self.slopes), -1))
        inner = x.clamp(-REACH, REACH)
        piece = ((inner.detach() + REACH) / SPACING).nan_to_num(0).long()
        height, slope, curve = self._pieces(piece)
        t = inner - (piece * SPACING - REACH)
        return (self.origin + (height + t * curve * t / 2 + slope * (t + x - inner))).flatten(-2)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y = y.unflatten(-1, (len(self.slopes), -1)) - self.origin
        pairs = zip(self.heights[:, 1:], y.detach().unbind(-2), strict=True)
        piece = torch.stack([torch.bucketize(v.contiguous(), h, right=True) for h, v in pairs], -2)
        height, slope, curve = self._pieces(piece)
        rise = y - height
        final = (slope.square() + 2 * curve * rise.clamp(min=0)).clamp(min=0).sqrt()
        x = piece * SPACING - REACH + 2 * rise / (slope + final)
        return x.flatten(-2), -final.log().sum((-2, -1))

    @property
    def flat_side(self) -> Tensor:
        """For each channel: -1 if it has a floor at a score of zero, 1 for a ceiling, or else 0."""
        below, above = self.slopes.tensor_split([len(knots()) // 2], 1)
        floor, ceiling = ((own == own[:, :1]).all(1) for own in (below, above))
        return ceiling.double() - floor.double()

    def on(self, move: Resampling) -> Layer:
        return self

    def _pieces(self, piece: Tensor) -> tuple[Tensor, ...]:
        starts = torch.arange(0, self.slopes.numel(), self.slopes.shape[1], device=piece.device)
        place = piece + starts[:, None]
        curves = pad(self.slopes.diff() / SPACING, (0, 1))
        return tuple(table.flatten()[place] for table in (self.heights, self.slopes, curves))


def warp_among(layers: Iterable[Layer]) -> Warp | None:
    return next((layer for layer in layers if isinstance(layer, Warp)), None)
