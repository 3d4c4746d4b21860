"""The warp for channels that no bend of a Gaussian suits: rain, counts, concentrations.

Their values are mapped to normal scores. Those that sit on a floor, such as exact zeros, stand
for scores somewhere below it, and these are drawn to suit their neighbours. A ceiling is
treated in the same way.
"""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.flows.warp import SPACING, Warp, knots
from pyro_opflow.training.atoms import varying
from pyro_opflow.training.examples import freed
from pyro_opflow.training.scaling import usable

MIN_FLOOR_SHARE = 0.25
# A series is warped sooner, as the way from one function to the next is linear.
MIN_SKEW, SERIES_SKEW = 2.0, 1.0
MIN_SHARE_THROUGHOUT = 0.05  # A floor needs fewer values if most points have this share there.
FLOOR_SLOPE = 0.003  # In sd: how far under its floor a draw may lie.
RARE = 10  # Values beyond a knot, for its slope to be measured.
KERNEL_ROUNDS, KERNEL_FUNCTIONS, SWEEPS = 4, 300, 40
TILE, HALO = 1024, 256


def warp_for(
    values: Tensor, grid: Domain, varies: Tensor, dtype: torch.dtype, skew: float
) -> Warp | None:
    """The warp from normal scores to `values`, if any channel is crowded or has that `skew`."""
    channels = varying(values, varies, grid.size)
    fits = [
        _fitted(c.double(), dtype) if crowded_side(c) or is_skewed(c, skew) else None
        for c in channels
    ]
    if not any(fits):
        return None
    straight = []
    for channel, own in zip(values.split(grid.size, 1), channels, strict=True):
        sd, middle = torch.std_mean((own if own.numel() else channel).double())
        straight.append((usable(sd, middle).expand(len(knots())), middle))
    slopes, origins = zip(*(a or b for a, b in zip(fits, straight, strict=True)), strict=True)
    return Warp(torch.stack(slopes), torch.stack(origins)[:, None])


def scores_of(warp: Warp, values: Tensor, grid: Domain, varies: Tensor) -> Tensor:
    """Values on a crowded floor or ceiling get scores beyond it."""
    scores = freed(values, [warp])
    parts = (part.split(grid.size, -1) for part in (scores, values, varies))
    for whole, channel, kept in zip(*parts, strict=True):
        channel, points = channel[:, kept], grid.unit_points.to(scores)[kept]
        if side := crowded_side(channel):
            own, censored = -side * whole[:, kept], side * channel == (side * channel).max()
            done = points.new_zeros(0, dtype=torch.long)
            for tile in _tiles(points):
                # Neighbours that are drawn already are held fixed, so that no seam shows.
                near = torch.cdist(points[done], points[tile]).amin(1).argsort()[:HALO]
                both = torch.cat([tile, done[near]])
                drawn = _draw_censored(
                    own[:, both].float(), censored[:, both], points[both], len(tile)
                )
                own[:, tile], done = drawn[:, : len(tile)].double(), torch.cat([done, tile])
            whole[:, kept] = -side * own
    return scores


def _tiles(points: Tensor) -> list[Tensor]:
    """Compact sets of points, each small enough for a dense covariance."""
    if len(points) <= TILE:
        return [torch.arange(len(points), device=points.device)]
    longest = max(points.T, key=lambda axis: (len(axis.unique()), float(axis.std())))
    return [
        half[tile]
        for half in longest.argsort(stable=True).chunk(2)
        for tile in _tiles(points[half])
    ]


def crowded_side(channel: Tensor) -> int:
    """-1 if many values lie on a floor, 1 if more lie on a ceiling, and otherwise 0."""
    if not channel.numel():
        return 0
    # Points that are nearly always there do not count: night is no reason for a warp.
    shares = [(channel == end).double().mean(0) for end in channel.aminmax()]
    floor, ceiling = (_crowding(own[own < 0.98]) for own in shares)
    return 0 if max(floor, ceiling) <= 1 else -1 if floor >= ceiling else 1


def _crowding(shares: Tensor) -> float:
    """Above 1 where the points' `shares` of values at one end call for a warp."""
    if not len(shares):
        return 0.0
    throughout = float(shares.quantile(0.25)) / MIN_SHARE_THROUGHOUT
    return max(float(shares.mean()) / MIN_FLOOR_SHARE, throughout)


def is_skewed(channel: Tensor, least: float) -> bool:
    """By at `least` that much, in a way that one warp for all its points would mend."""

    def skew(values: Tensor) -> float:
        standard = (values - values.mean(0)) / values.std(0)
        return float(standard.pow(3).mean(0).nanmedian().abs().nan_to_num(0))

    some = channel[:: max(1, len(channel) // 2000)].double()
    if not some.numel() or skew(some) < least:
        return False
    ordered, some = some.flatten().sort().values, some.contiguous()
    ranks = torch.searchsorted(ordered, some) + torch.searchsorted(ordered, some, right=True)
    return skew(ndtri(ranks.double() / (2 * some.numel()))) < skew(some) / 3


def _fitted(channel: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A ceiling is the floor of the negated values."""
    if (side := crowded_side(channel)) < 1:
        return _slopes(channel, side < 0, dtype)
    slopes, origin = _slopes(-channel, True, dtype)
    return slopes.flip(0), -origin


def _slopes(channel: Tensor, has_floor: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The quantile function's slopes at the knots, and its value at zero, which is any floor."""
    ordered = channel.flatten().sort().values
    count = len(ordered)
    zero = (ordered == ordered[0]).double().mean() if has_floor else ordered.new_tensor(0.5)
    scores = knots().to(ordered) + ndtri(zero)
    below, above = (ndtr(scores + side * SPACING) * count for side in (-1, 1))
    low, high = (ordered[place.long().clamp(max=count - 1)] for place in (below, above))
    slopes, origin = (high - low) / (2 * SPACING), ordered[0 if has_floor else count // 2]
    measured = (below >= RARE) & (above <= count - RARE)
    # Tails go on at the mean slope of their side, so that no draw blows up.
    ends = torch.where(knots().to(ordered) < 0, origin - ordered[0], ordered[-1] - origin)
    slopes = torch.where(measured, slopes, ends / ndtri(ordered.new_tensor(1 - 0.5 / count)))
    least = 64 * torch.finfo(dtype).eps * origin.abs() + 1e-9 * ordered.std()
    if has_floor:
        least = least + FLOOR_SLOPE * ordered[ordered > origin].sub(origin).median().minimum(
            ordered.std()
        )
        slopes[knots() <= 0] = 0
    return slopes.maximum(least.maximum(1e-3 * slopes[len(slopes) // 2])), origin


def _draw_censored(scores: Tensor, censored: Tensor, points: Tensor, free: int) -> Tensor:
    """`scores`, with the `censored` ones of the first `free` columns drawn below zero.

    They come from a Matérn process that is fitted to all.
    """
    mean = -ndtri((censored.sum(0) + 0.5) / (len(censored) + 1))
    censored = censored & (torch.arange(len(points), device=censored.device) < free)
    some = torch.randperm(len(scores), device=scores.device)[:KERNEL_FUNCTIONS]
    drawn = scores[some] - censored[some] * (0.5 + 0.01 * torch.randn_like(scores[some]))
    for rows in [some] * KERNEL_ROUNDS + [slice(None)]:
        kernel = Kernel.fit(drawn, points)(points)
        drawn = mean + _truncated(scores[rows] - mean, censored[rows], -mean, kernel)
    return drawn


def _truncated(values: Tensor, censored: Tensor, ceiling: Tensor, covariance: Tensor) -> Tensor:
    """Gibbs sweeps between a smooth function and its sum with white noise.

    The noise starts large, which lets whole regions move, and ends as the process's own.
    """
    variances, basis = (part.to(values) for part in torch.linalg.eigh(covariance))
    last = variances[0].clamp(min=1e-3)
    for noise in last ** torch.linspace(0.2, 1, SWEEPS).to(last).sqrt():
        kept = (1 - noise / variances.clamp(min=1e-9)).clamp(min=0)
        smooth = (
            values @ basis * kept + (noise * kept).sqrt() * torch.randn_like(values)
        ) @ basis.T
        room = ndtr(((ceiling - smooth) / noise.sqrt()).clamp(min=-5))
        drawn = smooth + noise.sqrt() * ndtri((room * torch.rand_like(room)).clamp(1e-12, 1 - 1e-7))
        values = torch.where(censored, drawn.minimum(ceiling), values)
    return values
