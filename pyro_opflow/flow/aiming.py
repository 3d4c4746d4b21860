"""Fitting a guide's Gaussian to a flow that is not one."""

import torch
from torch import Tensor, nn

from pyro_opflow.flow.bijections import Bend
from pyro_opflow.flow.guide import GaussianPosterior, Guide, split
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.flow.unwarp import unwarp
from pyro_opflow.flow.warp import Warp

DRAWS, ROUNDS = 32, 3
MIN_READINGS = 16  # Fewer say too little of the scales.
MIN_GAIN = 0.5  # Nats.


@torch.no_grad()
def aim_at(
    flow: OpFlowTransform, design: Tensor, values: Tensor, like: GaussianPosterior | None = None
) -> GaussianPosterior:
    """For any readings. With `like`, it takes that one's scales and basis.

    A calm function's innovations are all small, and a wild one's large. A guide that assumed
    otherwise would ask too much or too little of the finer levels. So the scales are set, in a
    few rounds, to those that the couplings give the guide's own draws.
    """
    readings = _unwarped(flow, design, values)
    if like:
        return GaussianPosterior(flow, *readings, like.scales, like.basis)
    gaussian = GaussianPosterior(flow, *readings)
    if not split(flow)[0] or design.shape[-2] < MIN_READINGS:
        return gaussian
    white = torch.randn(DRAWS, *design.shape[:-2], *flow.shape).to(gaussian.aim)

    def log_weights(gaussian: GaussianPosterior) -> Tensor:
        u, own = Guide(gaussian)(white, gaussian.aim)
        read = torch.einsum("...j,...ij->...i", u.flatten(-len(flow.shape)).double(), design)
        return (own - (read - values).square().sum(-1) / 2).nan_to_num(-1e30, -1e30, -1e30)

    fits = log_weights(gaussian)
    for _ in range(ROUNDS):
        shares = (fits / fits.std(0).clamp(min=1)).softmax(0)[..., None]
        squares = _mean_squares(flow, Guide(gaussian).plain(white, gaussian.aim))
        rescaled = GaussianPosterior(flow, *readings, (shares * squares).sum(0).sqrt())
        new_fits = log_weights(rescaled)
        if (new_fits - fits).median(0).values.mean() < MIN_GAIN:
            break
        gaussian, fits = rescaled, new_fits
    return gaussian


def _mean_squares(flow: OpFlowTransform, noise: Tensor) -> Tensor:
    """Of each innovation, given the coarser ones that `noise` makes."""
    x = noise.flatten(-len(flow.shape)).clone()
    squares = torch.ones_like(x)
    for coupling in split(flow)[0]:
        bend, own = Bend(coupling.conditioner(x[..., coupling.source])), x[..., coupling.target]
        low, high, bent = bend(torch.stack([own * 0 - 1, own * 0 + 1, own]))
        x[..., coupling.target], squares[..., coupling.target] = bent, (low**2 + high**2) / 2
    return squares


def _unwarped(flow: OpFlowTransform, design: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    colour, units, *rest = split(flow)[1]
    if not any(isinstance(layer, Warp) for layer in rest):
        return design, values
    precise, scale = colour.in_float64(), units.scale.double()

    def root(index: Tensor) -> Tensor:
        rows = scale.new_zeros(*index.shape, len(scale))
        return precise.transposed(rows.scatter(-1, index[..., None], scale[index, None]))

    return unwarp(design, values, units.loc.double(), root, nn.Sequential(*rest))
