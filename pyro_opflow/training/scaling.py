"""The data's scale, and the noise that training adds."""

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.arrays import first_index
from pyro_opflow.flows.limits import Confine
from pyro_opflow.training.examples import Examples

NOISE_SHARE, MIN_NOISE, MAX_NOISE = 0.1, 1e-4, 0.03

Limits = tuple[float | None, float | None]


def scale_and_noise(examples: Examples, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each value's scale, which is its channel's; and its training noise, in that scale.

    Exact zeros and constant points have no density without some noise. It is a tenth of what
    neighbouring points leave unexplained, so that it does not roughen smooth functions.
    """
    scales, noises = [], []
    for channel in examples.values.chunk(examples.channel_count, 1):
        channel = channel[:: max(1, len(channel) // 4000)].double()
        size = channel.abs().max()
        scale = usable(channel.var(0).mean().sqrt(), size)
        rounding = 16 * torch.finfo(dtype).eps * size / scale
        if rounding > 10 * MAX_NOISE:
            raise ValueError(
                f"the data vary by {scale:.3g} around {size:.3g}, which {dtype} cannot resolve: "
                "subtract an offset, or pass dtype=torch.float64"
            )
        unexplained = _unexplained(channel / scale, examples.grid.shape)
        scales.append(scale)
        noises.append((NOISE_SHARE * unexplained).clamp(MIN_NOISE, MAX_NOISE).maximum(rounding))
    points = examples.grid.size
    return torch.stack(scales).repeat_interleave(points), torch.stack(noises).repeat_interleave(
        points
    )


def usable(scale: Tensor, size: Tensor) -> Tensor:
    """`scale`; or for a constant channel the `size` of its values, or 1."""
    return scale.where(scale > 0, size.abs().where(size != 0, 1))


def _unexplained(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The typical error of a value predicted from its two neighbours, on the smoothest axis."""
    fields = (values - values.mean(0)).unflatten(1, shape)
    bends = [fields.diff(min(2, n - 1), axis) / 2 for axis, n in enumerate(shape, 1)]
    return torch.stack([bend.square().mean().sqrt() for bend in bends]).min()


def checked_limits(limits: Limits | None, examples: Examples, exact: bool) -> tuple[float, float]:
    """`limits` as numbers. Readings must lie within them, if they are `exact`."""
    if limits is None:
        return -torch.inf, torch.inf
    pair = hasattr(limits, "__len__") and len(limits) == 2 and not isinstance(limits, dict)
    if not pair or any(np.ndim(end) for end in limits if end is not None):
        raise ValueError(
            f"limits must be (low, high), for all channels alike; None is no limit: {limits}"
        )
    low = -torch.inf if limits[0] is None else float(limits[0])
    high = torch.inf if limits[1] is None else float(limits[1])
    if not low < high:
        raise ValueError(f"limits must have low < high; got {limits}")
    values = examples.values
    outside = (values < low) | (values > high)
    if exact and outside.any():
        where = first_index(outside)
        raise ValueError(
            f"example {examples.labels[where[0]]} holds {values[where]:g}, "
            f"outside the limits {limits}"
        )
    return low, high


def confinement(low: float, high: float, softness: Tensor) -> Confine | None:
    if (low, high) == (-torch.inf, torch.inf):
        return None
    ends = [None if abs(end) == torch.inf else end for end in (low, high)]
    return Confine([ends], softness.clamp(max=(high - low) / 50))
