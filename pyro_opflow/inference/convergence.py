"""ArviZ's diagnostics (Vehtari et al., 2021), for thousands of values at once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.devices import capacity

MAX_RHAT, ROUGH_RHAT = 1.01, 1.05
MAX_DRIFT = 0.1
FROZEN = 0.6
VALUES_AT_ONCE = 2_000_000


class Diagnostics(NamedTuple):
    """One figure for each value of a draw.

    :ivar drift: How far, in sd and beyond chance, all walkers moved between the halves of the
        run. R-hat cannot see that, as each chain lists its walkers one after another.
    :ivar frozen: The share of the variance that lies between walkers, not along their paths.
    """

    rhat: Tensor
    ess: Tensor
    drift: Tensor
    frozen: Tensor

    def shortfall(self, ess: float, rough: bool = False) -> Tensor:
        """About how many times as many draws each value needs; at most 1 where it passes."""
        rhat = ROUGH_RHAT if rough else MAX_RHAT
        ratios = [ess / self.ess, (self.rhat - 1) / (rhat - 1), self.drift / MAX_DRIFT]
        return torch.stack(ratios).amax(0)


def diagnose(draws: Tensor) -> Diagnostics:
    """`draws` is ``(chain, walker, step, value)``. A constant value passes, unless all are."""
    width = max(1, capacity(draws.device) * VALUES_AT_ONCE // draws.shape[:3].numel())
    parts = [_diagnose(part.movedim(-1, 0).contiguous()) for part in draws.split(width, -1)]
    figures = Diagnostics(*map(torch.cat, zip(*parts, strict=True)))
    return (
        figures._replace(ess=torch.zeros_like(figures.ess))
        if figures.ess.isinf().all()
        else figures
    )


def _diagnose(draws: Tensor) -> Diagnostics:
    values, chains, walkers, steps = draws.shape
    flat = draws.flatten(1)
    bulk, median = _normal_scores(flat)
    folded = _normal_scores((flat - median).abs())[0]

    def halves(scores: Tensor) -> Tensor:
        scores, half = scores.reshape(values, chains, -1), walkers * steps // 2
        return torch.cat([scores[..., :half], scores[..., -half:]], 1)

    rhat = torch.fmax(_rhat(halves(bulk)), _rhat(halves(folded)))
    paths = bulk.reshape(values, -1, steps)
    moved = paths[..., steps // 2 :].mean(-1) - paths[..., : steps // 2].mean(-1)
    drift = moved.mean(-1).abs() - 4 * moved.std(-1) / (chains * walkers) ** 0.5
    # Ranks close the gap between modes, so the values themselves are looked at too.
    spread = draws.flatten(1, 2).mean(-1).var(-1) / flat.var(-1)
    frozen = torch.fmax(paths.mean(-1).var(-1) / bulk.var(-1), spread)
    figures = rhat, _ess(halves(bulk)), drift, frozen
    constant = (flat == flat[:, :1]).all(1) | flat.isnan().any(1)
    passing = 1.0, torch.inf, 0.0, 0.0
    return Diagnostics(*(f.masked_fill(constant, p) for f, p in zip(figures, passing, strict=True)))


def _normal_scores(flat: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's ranks, ties averaged, as normal quantiles; and its median."""
    # On a CPU, numpy sorts six times as fast.
    order = torch.from_numpy(flat.numpy().argsort(1)) if flat.is_cpu else flat.argsort(1)
    count, ordered = flat.shape[1], flat.gather(1, order)
    place = torch.arange(count, device=flat.device)
    rises = pad(ordered[:, 1:] != ordered[:, :-1], (1, 1), value=True)
    first = (place * rises[:, :-1]).cummax(1).values
    last = count - 1 - (place * rises[:, 1:].flip(1)).cummax(1).values.flip(1)
    quantiles = torch.special.ndtri((torch.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))
    scores = quantiles.to(flat.device)[first + last]
    return torch.empty_like(scores).scatter_(1, order, scores), ordered[:, count // 2, None]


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
    power = (spectrum.real.square() + spectrum.imag.square()).mean(1)
    covariance = torch.fft.irfft(power, 2 * length)[:, : length // 2 * 2] / length
    correlation = 1 - (within[:, None] - covariance) / total[:, None]
    pairs = correlation.unflatten(1, (-1, 2)).sum(-1).clamp(min=0).cummin(1).values
    return count / (2 * pairs.sum(1) - 1).clamp(min=0.25)
