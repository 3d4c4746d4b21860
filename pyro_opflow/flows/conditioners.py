"""What the couplings of the coarse-to-fine flow look at."""

import torch
from torch import Tensor, nn

from pyro_opflow.flows.bijections import parameter_count
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.operator import NeuralOperator

SOURCE_FEATURES = TARGET_FEATURES = 3
SIZE_FLOOR = 0.05
EDGE_WEIGHT, EDGE_REACH = 8.0, 1.5


class LevelConditioner(nn.Module):
    """Turns the coarser levels' innovations into an operator's inputs.

    At the coarser points those are the values, the innovations and their log sizes. At the
    level's own points they are the Gaussian's guess, and how near it is to each end of `span`:
    real functions have floors and ceilings, which a network is slow to find for itself.

    :param factor: The Gaussian of the coarser points and then the level's own.
    :param span: ``(2, points)``, their range in training. Inputs stay within it, so that the
        operator never extrapolates.
    """

    tag = "level conditioner"
    span: Tensor
    reach: Tensor

    def __init__(self, factor: Factor, span: Tensor, operator: NeuralOperator) -> None:
        super().__init__()
        self.factor, self.operator = factor, operator
        self.register_buffer("span", span)
        self.register_buffer("reach", EDGE_REACH * factor.sd(len(operator.source))[:, None])

    def forward(self, innovations: Tensor) -> Tensor:
        known = innovations.shape[-1]
        values = self.factor.predict(innovations).clamp(*self.span)
        values, guess = values[..., :known], values[..., known:, None]
        room = (guess - self.span.T[known:]).abs() / self.reach
        edges = EDGE_WEIGHT * torch.exp(-room.clamp(max=20))  # Subnormal numbers are slow.
        softened = innovations * torch.rsqrt(1 + innovations.square() / 9)
        sizes = (softened.square() + SIZE_FLOOR).log() / 2 + 0.5
        at_source = torch.stack([values, softened, sizes], -2)
        return self.operator(at_source, torch.cat([guess, edges], -1))


class Unconditional(nn.Module):
    """The parameters of the first level, which has nothing to look at."""

    tag = "unconditional"

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins
        self.weight = nn.Parameter(torch.zeros(1, parameter_count(bins)))

    def forward(self, nothing: Tensor) -> Tensor:
        # Scaled so that these few weights learn as fast as a network's outputs.
        return (5 * self.weight).expand(*nothing.shape[:-1], -1, -1)
