"""The neural operator that drives the default flow's couplings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu

from pyro_opflow.domains.interpolation import nearest

SPECTRAL_GAIN = 0.3  # Its many weights fit noise, so the local path is let learn first.


class NeuralOperator(nn.Module):
    """Maps a function known at `source` to one at `target`, through their coordinates alone.

    A spectral path mixes the lowest cosine modes of the input, and a local path reads the
    nearest source points. A pointwise network joins the two. The output starts at zero.

    :param source: ``(point, 1 + axes)``: the channel, then the position in the unit cube.
    :param target: The same for the output.
    :param features: How many inputs a source point and a target point have, and how many outputs.
    """

    tag = "neural operator"
    source: Tensor
    target: Tensor
    analysis: Tensor
    synthesis: Tensor
    nearest: Tensor

    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        features: Sequence[int],
        width: int,
        modes: int,
        neighbours: int,
    ) -> None:
        super().__init__()
        self.features, self.width, self.modes, self.neighbours = features, width, modes, neighbours
        inputs, own_inputs, outputs = features
        self.register_buffer("source", source)
        self.register_buffer("target", target)
        basis = _cosines(source, modes)
        ridge = 0.1 * torch.eye(basis.shape[1]).to(basis)
        analysis = torch.linalg.solve(basis.T @ basis + ridge, basis.T)
        self.register_buffer("analysis", analysis.contiguous())
        synthesis = _cosines(target, modes)
        self.register_buffer("synthesis", synthesis / synthesis.norm(dim=1, keepdim=True))
        self.register_buffer("nearest", _nearest(source, target, neighbours))
        self.encode = nn.Linear(inputs * basis.shape[1], width)
        self.decode = nn.Linear(width, synthesis.shape[1] * width)
        self.local = nn.Linear(inputs * self.nearest.shape[1] + own_inputs, width)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, function: Tensor, own: Tensor) -> Tensor:
        """``(..., inputs, source)`` and ``(..., target, inputs)`` to ``(..., target, outputs)``."""
        code = silu(self.encode((function @ self.analysis.T).flatten(-2)))
        coefficients = self.decode(SPECTRAL_GAIN * code).unflatten(-1, (-1, self.width))
        spectral = self.synthesis @ coefficients
        rows = torch.arange(function.shape[-2], device=function.device) * function.shape[-1]
        index = (self.nearest[..., None] + rows).flatten().expand(*function.shape[:-2], -1)
        around = function.flatten(-2).gather(-1, index).unflatten(-1, (len(self.nearest), -1))
        around = torch.cat([around, own], -1)
        return self.head(silu(self.hidden(silu(spectral + self.local(around)))))


def _cosines(sites: Tensor, modes: int) -> Tensor:
    """The lowest cosine modes of each channel at `sites`, no more than can be told apart."""
    channel, position = sites[:, 0].unique(return_inverse=True)[1], sites[:, 1:]
    channels, axes = int(channel.max()) + 1, position.shape[1]
    frequencies = torch.arange(min(modes, modes // axes + 2))
    waves = torch.cartesian_prod(*[frequencies] * axes).reshape(-1, axes)
    count = min(modes, -(-len(sites) // channels))
    waves = waves[waves.square().sum(1).argsort(stable=True)[:count]].to(position)
    basis = torch.cos(torch.pi * position[:, None] * waves).prod(-1)
    return (one_hot(channel)[:, :, None] * basis[:, None]).flatten(1)


def _nearest(source: Tensor, target: Tensor, count: int) -> Tensor:
    """Each target's nearest sources, by channel (its own first) and then by direction."""
    channels = len(source[:, 0].unique())
    near = nearest(source[:, 1:], target[:, 1:], min(4 * count * channels, len(source)))
    near = near.sort(1).values  # Ties go to the coarser point.
    offsets, foreign = source[near, 1:] - target[:, None, 1:], source[near, 0] != target[:, :1]
    chosen = (offsets.norm(dim=-1) * (1 + foreign)).argsort(dim=1, stable=True)[:, :count]
    direction = (offsets[..., 0] + 2 * foreign).gather(1, chosen)
    return near.gather(1, chosen.gather(1, direction.argsort(dim=1, stable=True)))
