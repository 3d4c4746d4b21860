"""One level of a transport map: its innovations, each drawn nearer to what the readings want."""

import torch
from torch import Tensor

from pyro_opflow.flows.bijections import Spline

MIN_PRECISION = 1e-6
PIECES, REACH = 5, 3.5


def causal_root(precision: Tensor) -> tuple[Tensor, Tensor]:
    """A lower triangle whose row i is the distribution of innovation i given the earlier ones.

    Also what the readings add there to the innovation's own precision, which is 1.
    """
    precision.diagonal(0, -2, -1).mul_(1 + 1e-14)
    root = torch.linalg.cholesky_ex(precision.flip(-2, -1)).L.mT.flip(-2, -1)
    return root, (root.diagonal(0, -2, -1).square() - 1).clamp(min=MIN_PRECISION)


class Level:
    """Each innovation gets a reading of its own, which shifts with the earlier innovations.

    :param rows: ``(knot, ..., own, earlier + own)``, of the `causal_root`; as is `added`.
    """

    def __init__(self, rows: Tensor, added: Tensor, dtype: torch.dtype) -> None:
        coarser, own = rows.tensor_split([rows.shape[-1] - rows.shape[-2]], -1)
        diagonal = own.diagonal(0, -2, -1)[..., None]
        gain = diagonal / added[..., None]
        within = gain * own.tril(-1)
        # How a change of one value moves the later ones' readings, once the rest have followed.
        knock_on = torch.linalg.solve_triangular(own / diagonal, within, upper=False, left=False)
        self.earlier = cast(torch.cat([gain * coarser, within], -1), dtype)
        self.knock_on = cast(knock_on, dtype)

    def condition(
        self,
        noise: Tensor,
        spline: Spline,
        known: Tensor,
        reading: Tensor,
        precision: Tensor,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and sd of the flow's white noise, given the readings."""
        middle, sd, unconditioned = outline(spline, noise)
        ratio = sd * sd * precision
        gain, width = ratio / (1 + ratio), (1 + ratio).rsqrt()
        shift = blend(weights, times(self.earlier, torch.cat([known, unconditioned], -1)))
        miss = reading - middle - shift
        if noise.shape[-1] > 1:
            change = gain * miss + (width - 1) * (unconditioned - middle)
            miss = miss - blend(weights, times(self.knock_on, change))
        centre = gain * miss / sd
        if spline.is_affine:
            return centre, width
        if spline.tail is not None:  # It bends too gently to need pieces.
            ends = spline.inverse(middle + sd * torch.stack([centre - width, centre + width]))[0]
            return ends.mean(0), ((ends[1] - ends[0]) / 2).maximum(width / 20)
        exact_centre, exact_width = _through_spline(spline, middle + miss, precision.rsqrt())
        return centre.lerp(exact_centre, gain), width.lerp(exact_width, gain)


def outline(spline: Spline, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The middle and the sd of what `spline` makes of white noise; and what it makes of `noise`."""
    if spline.is_affine:
        return spline.shift, spline.scale, spline(noise)
    ones = torch.ones_like(noise)
    low, high, mapped = spline(torch.stack([-ones, ones, noise]))
    return (high + low) / 2, (high - low) / 2, mapped


def _through_spline(spline: Spline, reading: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of standard normal noise, given a Gaussian reading of what it is mapped to.

    The reading's range is cut into pieces, and each is taken for a Gaussian reading of the noise.
    """
    cuts = torch.linspace(-REACH, REACH, PIECES + 1, dtype=reading.dtype, device=reading.device)
    cuts = cuts.view(-1, *[1] * reading.ndim)
    ends = spline.inverse(reading + cuts * error)[0]
    middle, sd = (ends[1:] + ends[:-1]) / 2, (ends.diff(dim=0) / 3).clamp(min=1e-7)
    gain = 1 / (1 + sd * sd)
    centre, variance = gain * middle, gain * sd * sd
    weights = ((variance.log() - centre * middle - (cuts[1:] + cuts[:-1]) ** 2 / 4) / 2).softmax(0)
    mean = (weights * centre).sum(0)
    return mean, (weights * (variance + (centre - mean) ** 2)).sum(0).sqrt()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype`, with zeros in place of subnormal numbers, which are slow."""
    return tensor.masked_fill(tensor.abs() < 1e-18, 0).to(dtype).contiguous()


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each knot's matrix times each walker's vector."""
    return torch.einsum("w...j,k...ij->kw...i", vectors, matrices)


def blend(weights: Tensor | None, at_knots: Tensor) -> Tensor:
    return at_knots.squeeze(0) if weights is None else (weights * at_knots).sum(0)
