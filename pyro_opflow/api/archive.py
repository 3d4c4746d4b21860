"""The posteriors of many functions: what `impute`, `fill` and `check` share."""

import math
import warnings
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.regression import NOISE_LOG_SD, TYPICAL_NOISE, screen
from pyro_opflow.data.covariates import matched_rows
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.matching import brief
from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.data.options import channel_noise
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.kernels import minimise
from pyro_opflow.domains.sizes import MAX_DENSE, check_dense
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl import regressions
from pyro_opflow.ppl.advice import ConvergenceWarning
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.training.gaussian import covariance_of
from pyro_opflow.training.marginal import affordable, batches, log_density

MAX_DESIGN = 2**25  # Readings times values, for one function.
MOMENT_DRAWS, NOISE_OPERATIONS, LEAST_NOISE = 16_384, 1e9, 1e-3
CHAINS, DRAWS = 4, 64


class Posteriors(NamedTuple):
    draws: Tensor  # (function, chain, draw, value)
    rhat: Tensor  # The worst of each function's values,
    ess: Tensor  # and the least.
    converged: Tensor


def read_for(prior: Any, data: Any, covariates: Any) -> tuple[FunctionPrior, Observations]:
    """The prior with a row for each function, if it has covariates; and `data` on its grid."""
    check_single(prior)
    observations = read_functions(data, prior.grid, prior.channels)
    if observations.size != math.prod(prior.event_shape) or not len(observations.values):
        raise ValueError(
            f"data must hold functions of shape {tuple(prior.event_shape)}, but hold "
            f"{len(observations.values)} with {observations.channel_count} channels"
        )
    if covariates is not None:
        if not isinstance(prior, OpFlow):
            raise ValueError("a MaternGP takes no covariates")
        prior = prior.at_rows(matched_rows(covariates, prior.needed(), data, observations.labels))
    return prior, observations.to(prior.device)


def noise_for(prior: FunctionPrior, observations: Observations, noise: Any) -> Tensor:
    """Each channel's sd, as given or estimated, once the readings have passed as genuine."""
    _most_readings(observations)
    sd = channel_noise(noise, observations, positive=True)
    screen(prior, observations, sd)
    return _likeliest_noise(prior, observations) if sd is None else sd


def sample_batches(
    prior: FunctionPrior,
    observations: Observations,
    noise: Tensor,
    progress: bool,
    ess: float = Sampler.ess,
) -> Iterator[tuple[Tensor, Posteriors]]:
    """The positions of some functions and their posteriors, until all have had their turn.

    Importance sampling comes first, and MCMC takes the functions that fail its diagnostics.
    """
    size = regressions.batch_size(prior, _most_readings(observations))
    order = observations.counts.argsort(stable=True)
    detail = prior.detail if observations.others.stencil.off_grid.any() else None
    left = torch.ones_like(order, dtype=torch.bool)
    with tqdm(total=len(order), desc="impute", unit="function", disable=not progress) as bar:
        for method in _weighed, _sampled:
            for rows in order[left[order]].split(size) if left.any() else ():
                readings = _whitened(prior, observations.readings(rows), noise, detail)
                for problems, posteriors in method(prior.take(rows), *readings, ess):
                    left[rows[problems]] = False
                    yield rows[problems], posteriors
                    bar.update(len(problems))


def _weighed(*problems: Any) -> Iterator[tuple[Tensor, Posteriors]]:
    for passed, sample in regressions.weigh_each(*problems, DRAWS):  # type: ignore[call-arg]
        draws = sample.draws
        yield passed, Posteriors(draws, sample.rhat.to(draws), sample.ess.to(draws), passed >= 0)


def _sampled(*problems: Any) -> Iterator[tuple[Tensor, Posteriors]]:
    for done, run, ending, figures, converged in regressions.sample_each(*problems):
        if ending is Ending.INTERRUPT or figures is None:
            raise KeyboardInterrupt
        paths = run.paths()[0]
        kept = torch.linspace(0, paths.shape[2] - 1, CHAINS * DRAWS // paths.shape[1])
        draws = paths[:, :, kept.round().long()].reshape(len(paths), CHAINS, DRAWS, -1)
        rhat, least = figures.rhat.amax(1).to(draws), figures.ess.amin(1).to(draws)
        yield done, Posteriors(draws, rhat, least, converged)


def warn_of_failures(labels: pd.Index, failed: Tensor, where: str) -> None:
    if len(failed):
        names = brief(labels[failed.sort().values.numpy(force=True)])
        warnings.warn(
            f"{len(failed)} of {len(labels)} functions did not converge: {names}. {where}, and "
            "`regress` samples one for longer.",
            ConvergenceWarning,
            stacklevel=3,
        )


def with_residual(detail: Detail, readings: Readings) -> Readings:
    """Each reading gets the variance of what interpolation misses, as if they were independent."""
    missed = _missed(detail, Stencil(*(part[..., None] for part in readings.stencil)))
    return readings._replace(missed=missed[..., 0, 0].clamp(min=0))


def moments(prior: FunctionPrior) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the prior's flattened draws."""
    check_dense(prior.event_shape.numel(), "check, and impute without noise=, take")
    draws = torch.cat([prior.pooled(512).flatten(1) for _ in range(MOMENT_DRAWS // 512)])
    return draws.mean(0, dtype=torch.float64), covariance_of(draws)


def _most_readings(observations: Observations) -> int:
    """Of one function. Too many are refused."""
    most = min(MAX_DENSE, MAX_DESIGN // observations.size)
    if (largest := int(observations.counts.max())) > most:
        raise ValueError(
            f"on this grid a function may have {most:,} readings, not {largest:,}: use regress"
        )
    return largest


def _whitened(
    prior: FunctionPrior, readings: Readings, noise: Tensor, detail: Detail | None
) -> tuple[Tensor, Tensor]:
    """A design and values with standard normal errors, allowing for what interpolation misses."""
    stencil = readings.stencil
    rows = torch.cat([stencil.design(math.prod(prior.event_shape)), readings.values[..., None]], -1)
    sd = noise[stencil.corners[0] // prior.grid.size]
    if detail and stencil.off_grid.any():
        tril = torch.linalg.cholesky(sd.square().diag_embed() + _missed(detail, stencil))
        rows = torch.linalg.solve_triangular(tril, rows, upper=False)
    else:
        rows = rows / sd[..., None]
    return rows[..., :-1], rows[..., -1]


def _missed(detail: Detail, stencil: Stencil) -> Tensor:
    (corners, weights), size = stencil, detail.grid.size
    parts = (
        detail.missed(channel, Stencil(corners % size, weights * (corners[0] // size == channel)))
        for channel in range(len(detail.kernels))
    )
    return reduce(torch.add, parts)


def _likeliest_noise(prior: FunctionPrior, observations: Observations) -> Tensor:
    """By the Gaussian with the prior's moments, which is consistent whatever the prior's shape."""
    (mean, covariance), detail = moments(prior), prior.detail
    scale, rows = detail.sd.to(mean), torch.arange(len(observations.values), device=mean.device)
    rows = affordable(observations, rows, NOISE_OPERATIONS)[0]
    parts = [with_residual(detail, readings) for _, readings in batches(observations, rows)]
    count = 1 + sum(int(readings.present.sum()) for readings in parts)

    def loss(logs: Tensor) -> Tensor:
        noise = (scale * logs.to(scale).exp()).square().repeat_interleave(prior.grid.size)
        fit = sum(log_density(readings, mean, covariance, noise).sum().cpu() for readings in parts)
        surprise = ((logs - math.log(TYPICAL_NOISE)) / NOISE_LOG_SD).square().sum() / 2
        return (surprise - fit) / count**0.5

    start, bounds = [math.log(TYPICAL_NOISE)], [(math.log(LEAST_NOISE), 5.0)]
    return scale * minimise(loss, start * len(scale), bounds * len(scale))[1].to(scale).exp()
