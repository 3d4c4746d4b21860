"""The noise of an archive's readings: as given, or its prior's unless they clearly show more."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.api.archive import Archive, drawn, moments, with_residual
from pyro_opflow.api.regression import NOISE_LOG_SD, TYPICAL_NOISE, screen
from pyro_opflow.api.surprise import DRAWS, Surprise, SurpriseWarning
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.options import channel_noise
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.interpolation import nearest
from pyro_opflow.domains.kernels import matern, minimise
from pyro_opflow.domains.sizes import MAX_DENSE
from pyro_opflow.ppl import regressions
from pyro_opflow.ppl.problems import LEAST_NOISE
from pyro_opflow.training.marginal import affordable, batches, log_density

TRIED, TRIED_VALUES, SAMPLE, OPERATIONS = 48, 2**14, 2**21, 1e9
ROUGHER = 1.3  # Times the typical surprise of exact readings.
CLEAR, SMOOTHER = 5.0, 0.03  # Nats; and more for each reading.
PATCH, PATCH_DRAWS = 200, 2048  # The noise of a large function is judged on so many values.
REACH = 3  # Of smooth errors, in cells.


def noise_for(archive: Archive, noise: Any) -> Tensor:
    """Each channel's sd, once the readings have passed as genuine."""
    prior, observations = archive.prior, archive.observations
    sd = channel_noise(noise, observations)
    screen(prior.overall(), observations, sd)
    if sd is not None:
        return sd
    rows = observations.counts.nonzero()[:, 0]
    most = TRIED + SAMPLE // observations.size
    rows = rows[torch.randperm(len(rows), device=rows.device)[:most]]
    usual = archive.usual_noise
    tried = rows[: min(TRIED, 8 + TRIED_VALUES // observations.size)]
    if not len(rows) or _pass_with(archive.select(tried), usual):
        return usual
    return _likeliest(archive.select(rows)).maximum(usual)


def _pass_with(archive: Archive, noise: Tensor) -> bool:
    """Whether a short run finds that `noise` enough. More would make the readings too rough."""
    knowledge, prior, parts = archive.knowledge(noise), archive.given, []
    for rows in regressions.batches(knowledge, archive.rows):
        target = regressions.Regressions.of(prior.take(rows), knowledge.problems(rows), math.inf)
        for done, found in regressions.weighed(target, DRAWS, DRAWS // regressions.CHAINS, 0):
            parts.append(Surprise.given(prior, knowledge, rows[done], found.draws))
    surprise = Surprise(*map(torch.cat, zip(*parts, strict=True)))
    rough, half = ~(surprise.size <= ROUGHER * surprise.chi_square(0)), len(archive) / 2
    return bool(rough.sum() <= half + len(archive) ** 0.5 and surprise.is_great.sum() <= half)


def _likeliest(archive: Archive) -> Tensor:
    """Each channel's most probable noise, under the Gaussian with the prior's moments.

    That estimate is consistent whatever the prior's shape.
    """
    prior, observations = archive.prior, archive.observations
    if observations.size <= MAX_DENSE:
        draws, detail = drawn(archive.given), prior.detail
    else:
        points = _patch(observations)
        observations, draws = observations.within(points), drawn(archive.given, PATCH_DRAWS, points)
        detail = Detail.of(draws, observations.grid)
    (mean, covariance), grid = moments(draws), observations.grid
    scale, rows = detail.sd.to(mean), affordable(observations, archive.rows, OPERATIONS)[0]
    parts = [with_residual(detail, readings) for _, readings in batches(observations, rows)]
    count = 1 + sum(int(readings.present.sum()) for readings in parts)

    def fit(logs: Tensor, covariance: Tensor = covariance) -> Tensor:
        noise = (scale * logs.to(scale).exp()).square().repeat_interleave(grid.size)
        return torch.cat([log_density(own, mean, covariance, noise) for own in parts]).sum().cpu()

    def loss(logs: Tensor) -> Tensor:
        unlikely = ((logs - math.log(TYPICAL_NOISE)) / NOISE_LOG_SD).square().sum() / 2
        return (unlikely - fit(logs)) / count**0.5

    start, least = [math.log(TYPICAL_NOISE)], math.log(LEAST_NOISE)
    logs = minimise(loss, start * len(scale), [(least, 5.0)] * len(scale))[1]
    without = torch.stack([fit(logs.masked_fill(own > 0, least)) for own in logs.exp().diag()])
    sd = scale * (logs.exp() * (fit(logs) - without > CLEAR)).to(scale)
    # Functions of another shape also pass for noisy ones, but their errors are smooth.
    smooth = matern(grid.unit_points, REACH * grid.spacing, 1.5).to(sd)
    others = covariance + torch.kron(sd.square().diag(), smooth)
    gain = max(float(fit(logs - drop, others) - fit(logs)) for drop in (0.3, 1.0))
    if gain > CLEAR + SMOOTHER * count:
        warnings.warn(
            "the readings are unlike anything that the prior knows: check their units and their "
            f"clocks. They were taken to have a noise of {', '.join(f'{own:.3g}' for own in sd)}",
            SurpriseWarning,
            stacklevel=5,
        )
    return sd


def _patch(observations: Observations) -> Tensor:
    """The points around the one that is read most."""
    points, channels = observations.grid.unit_points, observations.channel_count
    counts = (~observations.nearest.isnan()).sum(0).view(channels, -1).sum(0)
    near = nearest(points, points[int(counts.argmax()), None], max(PATCH // channels, 16))
    return near[0].sort().values.to(counts.device)
