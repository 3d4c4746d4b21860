"""What a run's draws say of themselves, for thousands of values at once.

R-hat and ESS are ArviZ's (Vehtari et al., 2021), for chains that list their walkers' paths end to
end. They show only that the chains agree, which walkers that never move do too. The other figures
ask whether each walker explores the whole posterior.
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_RHAT = 1.01
MAX_INDEPENDENT = 32  # Neighbouring values move together, so more than these earn no more slack.
MAX_BETWEEN, MAX_STILL = 1 / 3, 0.01
MIN_DRIFT, MIN_DIVERGING = 0.05, 0.005  # Less does no harm, even where it is beyond chance.
FALSE_ALARMS = 0.01
DIRECTIONS, SEARCHED = 16, 2048
VALUES_AT_ONCE = 1_000_000


class Diagnostics(NamedTuple):
    """Each figure is ``(problem, value)``.

    :ivar between: The share of the variance that lies between walkers, not along their paths. A
        value also answers for the slowest combination of values, if it weighs most in that.
    :ivar still: The share of the walkers that never moved.
    :ivar drift: How far all walkers moved between the halves of the run, over what chance allows.
    :ivar bunching: How far to one side the divergences lie, over what chance allows.
    :ivar undefined: Whether any draw is NaN.
    :ivar order: ``(problem, walker)``: the walkers, sorted along the slowest value or combination.
    """

    rhat: Tensor
    ess: Tensor
    between: Tensor
    still: Tensor
    drift: Tensor
    bunching: Tensor
    undefined: Tensor
    order: Tensor

    def shortfalls(self, ess: float, chains: int) -> Shortfalls:
        odds = self.between / (1 - self.between).clamp(min=1e-3)
        return Shortfalls(
            ess / self.ess,
            (self.rhat - 1) / (max_rhat(ess, chains, self.rhat.shape[1]) - 1),
            (odds * (1 / MAX_BETWEEN - 1)).maximum(self.still / MAX_STILL),
            self.drift,
            self.bunching,
        )


class Shortfalls(NamedTuple):
    """Each test's figure over its limit, so that a value passes at 1 or less.

    The first three are also about how many times as many draws it needs.
    """

    ess: Tensor
    rhat: Tensor
    mixing: Tensor
    drift: Tensor
    bunching: Tensor

    @property
    def worst(self) -> Tensor:
        return torch.stack(self).amax(0)


def max_rhat(ess: float, chains: int, count: int) -> float:
    """The worst R-hat that `count` values with this ESS show by chance, and at least 1.01."""
    # R-hat² - 1 is about χ² / ESS, whose quantile is Wilson and Hilferty's.
    count = min(count, MAX_INDEPENDENT)
    freedom, z = 2 * chains - 1, NormalDist().inv_cdf(count / (count + 1))
    chi_square = freedom * (1 - 2 / (9 * freedom) + z * math.sqrt(2 / (9 * freedom))) ** 3
    return max(MAX_RHAT, math.sqrt(1 + chi_square / ess))


def diagnose(draws: Tensor, diverging: Tensor, chains: int) -> Diagnostics:
    """`draws` is ``(problem, walker, draw, value)``. A constant value passes, unless all are."""
    problems, walkers, length, count = draws.shape
    limit = NormalDist().inv_cdf(1 - FALSE_ALARMS / (4 * count))
    limit *= 1 + limit**2 / (3 * walkers)  # Student's t has wider tails.
    width = max(1, VALUES_AT_ONCE // (problems * walkers * length))
    parts = [
        _figures(part.movedim(-1, 1).contiguous(), diverging, chains, limit)
        for part in draws.split(width, -1)
    ]
    figures = (torch.cat(figure, 1) for figure in zip(*parts, strict=True))
    rhat, ess, between, drift, bunching, undefined, still, means = figures
    stride = -(-count // SEARCHED)
    share, heaviest, places = _slowest_direction(_tame(draws[..., ::stride].movedim(-1, 1)))
    own, worst = between.max(1, keepdim=True)
    places = torch.where(share > own, places, means.take_along_dim(worst[..., None], 1)[:, 0])
    between = between.scatter_reduce(1, stride * heaviest, share, "amax")
    still = still.all(1).to(rhat).mean(1, keepdim=True).expand_as(rhat)
    return Diagnostics(rhat, ess, between, still, drift, bunching, undefined, places.argsort(1))


def _figures(draws: Tensor, diverging: Tensor, chains: int, limit: float) -> list[Tensor]:
    """`draws` is ``(problem, value, walker, draw)``."""
    walkers, length = draws.shape[2:]
    undefined, still = draws.isnan().flatten(2).any(2), (draws == draws[..., :1]).all(-1)
    constant = (draws == draws[..., :1, :1]).flatten(2).all(2) | undefined
    scores, tamed = _normal_scores(draws.flatten(2)).view(draws.shape), _tame(draws)
    middle = draws.flatten(2).nanmedian(2).values[..., None, None]
    # The distances from the median show a difference in spread.
    folded = _normal_scores((draws - middle).abs().flatten(2)).view(draws.shape)

    def halves(x: Tensor) -> Tensor:
        x, half = x.flatten(2).unflatten(2, (chains, -1)), walkers // chains * length // 2
        return torch.cat([x[..., :half], x[..., -half:]], 2)

    def drift(x: Tensor) -> Tensor:
        moved = x[..., length // 2 :].mean(-1) - x[..., : length // 2].mean(-1)
        return moved.mean(-1).abs() / (limit * moved.std(-1) / walkers**0.5).clamp(min=MIN_DRIFT)

    weights = diverging[:, None].to(scores)
    divergences = weights.sum((2, 3))
    side = (scores * weights).sum((2, 3)).abs() / divergences
    bunching = side / (limit / divergences.sqrt()).clamp(min=1)
    figures = (
        (_rhat(halves(scores)).fmax(_rhat(halves(folded))), 1.0),
        (_ess(halves(scores)), torch.inf),
        (_between(tamed).fmax(_between(folded)), 0.0),
        (drift(scores).fmax(drift(folded)), 0.0),
        (bunching.where(divergences > MIN_DIVERGING * walkers * length, 0), 0.0),
    )
    figures = [figure.masked_fill(constant, passing) for figure, passing in figures]  # type: ignore[assignment]
    return [*figures, undefined, still | undefined[..., None], tamed.mean(-1)]  # type: ignore[list-item]


def _slowest_direction(draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The combination of values that mixes worst.

    Modes may lie apart in no single value. Each half of the walkers looks for the direction in
    which its paths' means differ most, and the other half is measured along it.

    :return: Its share of variance between walkers, the value that weighs most in it, and each
        walker's place along it.
    """
    shares = []
    for searched, held_out in (
        (draws[:, :, ::2], draws[:, :, 1::2]),
        (draws[:, :, 1::2], draws[:, :, ::2]),
    ):
        means = searched.mean(-1)
        rank = max(1, min(DIRECTIONS, means.shape[1], means.shape[2] // 4))
        basis = torch.svd_lowrank(means - means.mean(-1, keepdim=True), rank)[0]
        paths = torch.einsum("pvwd,pvr->prwd", searched, basis).double()
        paths = paths - paths.mean((2, 3), keepdim=True)
        variances, axes = torch.linalg.eigh(paths.flatten(2) @ paths.flatten(2).mT)
        axes = axes * (variances + 1e-6 * variances[:, -1:] + 1e-30).rsqrt()[:, None]
        apart = axes.mT @ paths.mean(-1)
        direction = basis @ (axes @ torch.linalg.eigh(apart @ apart.mT)[1][..., -1:]).to(basis)
        shares.append(_between(torch.einsum("pvwd,pvr->prwd", held_out, direction)).nan_to_num(0))
    places = torch.einsum("pvw,pvr->pw", draws.mean(-1), direction)
    return (shares[0] + shares[1]) / 2, direction.abs().argmax(1), places


def _between(paths: Tensor) -> Tensor:
    return paths.mean(-1).var(-1, correction=0) / paths.var((-2, -1), correction=0)


def _tame(draws: Tensor) -> Tensor:
    """Standardised, with heavy tails drawn in. Unlike ranks, that keeps the gaps between modes."""
    ends = draws[..., [0, -1]].flatten(2)[..., None]
    centre = ends.median(2, keepdim=True).values
    scale = (ends - centre).abs().nan_to_num(0, 0).mean(2, keepdim=True)
    tamed = ((draws - centre) / (3 * scale)).nan_to_num(0, 1e3, -1e3).float().asinh()
    return tamed / tamed.std((2, 3), keepdim=True).clamp(min=1e-30)


def _normal_scores(flat: Tensor) -> Tensor:
    """The ranks along the last dimension, ties averaged, as normal quantiles."""
    # On a CPU, numpy sorts six times as fast.
    order = torch.from_numpy(flat.numpy().argsort()) if flat.is_cpu else flat.argsort()
    count, ordered = flat.shape[-1], flat.gather(-1, order)
    place = torch.arange(count, device=flat.device)
    rises = pad(ordered[..., 1:] != ordered[..., :-1], (1, 1), value=True)
    first = (place * rises[..., :-1]).cummax(-1).values
    last = count - 1 - (place * rises[..., 1:].flip(-1)).cummax(-1).values.flip(-1)
    halves = torch.arange(2 * count, dtype=torch.float64, device=flat.device) / 2
    scores = torch.special.ndtri((halves + 5 / 8) / (count + 1 / 4)).float()[first + last]
    return torch.empty_like(scores).scatter_(-1, order, scores)


def _variances(chains: Tensor) -> tuple[Tensor, Tensor]:
    within, length = chains.var(-1).mean(-1), chains.shape[-1]
    return within, within * (length - 1) / length + chains.mean(-1).var(-1)


def _rhat(chains: Tensor) -> Tensor:
    within, total = _variances(chains)
    return (total / within).sqrt()


def _ess(chains: Tensor) -> Tensor:
    within, total = _variances(chains)
    length, count = chains.shape[-1], chains.shape[-2:].numel()
    spectrum = torch.fft.rfft(chains - chains.mean(-1, keepdim=True), 2 * length)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(-2)
    covariance = torch.fft.irfft(power, 2 * length)[..., : length // 2 * 2] / length
    correlation = 1 - (within[..., None] - covariance) / total[..., None]
    pairs = correlation.unflatten(-1, (-1, 2)).sum(-1).clamp(min=0).cummin(-1).values
    return count / (2 * pairs.sum(-1) - 1).clamp(min=0.25)
