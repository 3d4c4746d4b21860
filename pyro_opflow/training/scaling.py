"""The data's scale, and the noise that training adds."""

import torch
from torch import Tensor

from pyro_opflow.domains.detail import differenced, second_differences
from pyro_opflow.domains.domain import Domain

NOISE_SHARE, MIN_NOISE, MAX_NOISE = 0.1, 1e-4, 0.03


def scale_and_noise(
    values: Tensor, grid: Domain, varies: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each value's scale, which is its channel's; and its training noise, in that scale.

    Exact zeros and constant points have no density without some noise. It is a tenth of what
    neighbouring points leave unexplained, so that it does not roughen smooth functions. A
    value that never `varies` gets the least there is.
    """
    scales, noises, differences = [], [], second_differences(grid)
    for channel, own in zip(values.split(grid.size, 1), varies.split(grid.size), strict=True):
        channel = channel[:: max(1, len(channel) // 4000)].double()
        size = channel.abs().max()
        scale = usable(channel.var(0).mean().sqrt(), size)
        rounding = 16 * torch.finfo(dtype).eps * size / scale
        if rounding > 10 * MAX_NOISE:
            raise ValueError(
                f"the data vary by {scale:.3g} around {size:.3g}, which {dtype} cannot resolve: "
                "subtract an offset, or pass dtype=torch.float64"
            )
        unexplained = _unexplained(channel / scale, differences)
        scales.append(scale.expand(grid.size))
        noises.append(training_noise(unexplained * own).maximum(rounding))
    return torch.cat(scales), torch.cat(noises)


def training_noise(unexplained: Tensor) -> Tensor:
    """Its sd, from the sd that a standardised value's neighbours leave `unexplained`."""
    return (NOISE_SHARE * unexplained).clamp(MIN_NOISE, MAX_NOISE)


def usable(scale: Tensor, size: Tensor) -> Tensor:
    """`scale`; or for a constant channel the `size` of its values, or 1."""
    return scale.where(scale > 0, size.abs().where(size != 0, 1))


def _unexplained(values: Tensor, differences: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The typical error of a value predicted from its neighbours, on the smoothest axis."""
    centred = values - values.mean(0)
    return torch.stack(
        [differenced(centred, *difference).square().mean().sqrt() for difference in differences]
    ).min()
