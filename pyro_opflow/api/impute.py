"""Filling the gaps of many functions."""

import math
import warnings
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.regression import NOISE_LOG_SD, TYPICAL_NOISE, check_reach
from pyro_opflow.api.results import container
from pyro_opflow.domains.detail import off_grid
from pyro_opflow.domains.kernels import minimise
from pyro_opflow.domains.sizes import MAX_DENSE, check_dense
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl import regressions
from pyro_opflow.ppl.advice import ConvergenceWarning
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.seeding import seeded
from pyro_opflow.training.examples import Examples, Readings
from pyro_opflow.training.gaussian import covariance_of
from pyro_opflow.training.marginal import affordable, batches, log_density
from pyro_opflow.training.reading import channel_noise, read_examples

MAX_NUMBERS = 2**30  # In a result.
MAX_DESIGN = 2**25  # Readings times values, for one function.
MOMENT_DRAWS, NOISE_OPERATIONS, LEAST_NOISE = 16_384, 1e9, 1e-3
CHAINS, DRAWS = 4, 64


class Posteriors(NamedTuple):
    draws: Tensor  # (function, chain, draw, value)
    rhat: Tensor  # The worst of each function's values,
    ess: Tensor  # and the least.
    converged: Tensor


def impute(
    prior: FunctionPrior,
    data: Any,
    *,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Any:
    """The posteriors of many functions, each given its own readings.

    :param data: As for `fit`, with NaN for gaps. A function with no reading gets prior draws.
    :param noise: The readings' standard deviation, one or one per channel. None estimates it
        from all the functions together.
    :return: ArviZ's container, with ``posterior["u"]`` as ``(chain, draw, function, ...)``.
        Its `sample_stats` say which functions `converged`, and a warning counts the others.
    """
    examples = read_for(prior, data)
    count, kept = len(examples.values), CHAINS * DRAWS
    if count * kept * examples.size > MAX_NUMBERS:
        most = MAX_NUMBERS // (kept * examples.size)
        raise ValueError(f"the draws of {count:,} functions are too many: pass {most:,} at a time")
    _most_readings(examples)
    sd = channel_noise(noise, examples, positive=True)
    values, channel = _telling_readings(examples)
    check_reach(prior, values, channel, None if sd is None else sd[channel])
    with seeded(seed):
        sd = _likeliest_noise(prior, examples) if sd is None else sd
        posteriors = sample_examples(prior, examples, sd, progress)
    failed = examples.labels[~posteriors.converged.numpy(force=True)]
    if len(failed):
        warnings.warn(
            f"{len(failed)} of {count} functions did not converge, first {failed[:5].tolist()}. "
            "The result's sample_stats mark them; `regress` samples one for longer.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return _result(prior, examples, posteriors, sd)


def read_for(prior: FunctionPrior, data: Any) -> Examples:
    """`data` on the prior's grid and device."""
    check_single(prior)
    examples = read_examples(data, prior.grid, prior.channels)
    if examples.size != math.prod(prior.event_shape) or not len(examples.values):
        raise ValueError(
            f"data must hold functions of shape {tuple(prior.event_shape)}, but hold "
            f"{len(examples.values)} with {examples.channel_count} channels"
        )
    return examples.to(prior.device)


def sample_examples(
    prior: FunctionPrior,
    examples: Examples,
    noise: Tensor,
    progress: bool,
    ess: float = Sampler.ess,
) -> Posteriors:
    largest = _most_readings(examples)
    order = examples.counts.argsort(stable=True)
    draws = torch.empty(
        len(order), CHAINS, DRAWS, examples.size, dtype=prior.dtype, device=prior.device
    )
    rhats, sizes = draws.new_empty(2, len(order))
    result = Posteriors(draws, rhats, sizes, order < 0)
    with tqdm(total=len(order), desc="impute", unit="function", disable=not progress) as bar:
        for rows in order.split(regressions.batch_size(prior, largest)):
            readings = _whitened(prior, examples.readings(rows), noise)
            outcomes = regressions.sample_each(prior, *readings, ess)
            for problems, run, ending, figures, converged in outcomes:
                if ending is Ending.INTERRUPT or figures is None:
                    raise KeyboardInterrupt
                paths, own = run.paths()[0], rows[problems]
                kept = torch.linspace(0, paths.shape[2] - 1, CHAINS * DRAWS // paths.shape[1])
                draws[own] = paths[:, :, kept.round().long()].reshape(len(own), CHAINS, DRAWS, -1)
                rhats[own] = figures.rhat.amax(1).to(draws)
                sizes[own] = figures.ess.amin(1).to(draws)
                result.converged[own] = converged
                bar.update(len(own))
    return result


def _most_readings(examples: Examples) -> int:
    """Of one function. Too many are refused."""
    most = min(MAX_DENSE, MAX_DESIGN // examples.size)
    if (largest := int(examples.counts.max())) > most:
        raise ValueError(
            f"on this grid a function may have {most:,} readings, not {largest:,}: use regress"
        )
    return largest


def _telling_readings(examples: Examples) -> tuple[Tensor, Tensor]:
    """Readings that include each channel's extremes, and their channels, with no large copy."""
    if listed := examples.scattered:
        return listed.values, listed.corners[:, 0] // examples.grid.size
    values = examples.values.numpy(force=True)
    ends = np.concatenate([np.fmin.reduce(values), np.fmax.reduce(values)])
    channel = torch.arange(examples.size, device=examples.values.device) // examples.grid.size
    return torch.from_numpy(ends).to(channel.device), channel.repeat(2)


def _whitened(prior: FunctionPrior, readings: Readings, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A design and values with standard normal errors, allowing for what interpolation misses."""
    design = readings.design(math.prod(prior.event_shape))
    rows = torch.cat([design, readings.values[..., None]], -1)
    sd = noise[readings.corners[..., 0] // prior.grid.size]
    if off_grid(readings.weights.movedim(-1, 0)).any():
        tril = torch.linalg.cholesky(sd.square().diag_embed() + _missed(prior, *readings[:2]))
        rows = torch.linalg.solve_triangular(tril, rows, upper=False)
    else:
        rows = rows / sd[..., None]
    return rows[..., :-1], rows[..., -1]


def with_residual(prior: FunctionPrior, readings: Readings) -> Readings:
    """Each reading gets the variance of what interpolation misses, as if they were independent."""
    missed = _missed(prior, readings.corners[..., None, :], readings.weights[..., None, :])
    return readings._replace(missed=missed[..., 0, 0].clamp(min=0))


def _missed(prior: FunctionPrior, corners: Tensor, weights: Tensor) -> Tensor:
    corners, weights, size = corners.movedim(-1, 0), weights.movedim(-1, 0), prior.grid.size
    detail, channels = prior.detail, range(prior.channel_count)
    parts = (
        detail.missed(c, corners % size, weights * (corners[0] // size == c)) for c in channels
    )
    return reduce(torch.add, parts)


def moments(prior: FunctionPrior) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the prior's flattened draws."""
    check_dense(prior.event_shape.numel(), "check, and impute without noise=, take")
    draws = torch.cat([prior.sample((512,)).flatten(1) for _ in range(MOMENT_DRAWS // 512)])
    return draws.mean(0, dtype=torch.float64), covariance_of(draws)


def _likeliest_noise(prior: FunctionPrior, examples: Examples) -> Tensor:
    """By the Gaussian with the prior's moments, which is consistent whatever the prior's shape."""
    (mean, covariance), scale = moments(prior), prior.detail.sd.to(prior.device, torch.float64)
    rows = affordable(
        examples, torch.arange(len(examples.values)).to(mean.device), NOISE_OPERATIONS
    )
    parts = [with_residual(prior, readings) for _, readings in batches(examples, rows[0])]
    count = 1 + sum(int(readings.present.sum()) for readings in parts)

    def loss(logs: Tensor) -> Tensor:
        noise = (scale * logs.to(scale).exp()).square().repeat_interleave(prior.grid.size)
        fit = sum(log_density(readings, mean, covariance, noise).sum().cpu() for readings in parts)
        return (
            ((logs - math.log(TYPICAL_NOISE)) / NOISE_LOG_SD).square().sum() / 2 - fit
        ) / count**0.5

    start, bounds = (
        [math.log(TYPICAL_NOISE)] * len(scale),
        [(math.log(LEAST_NOISE), 5.0)] * len(scale),
    )
    return scale * minimise(loss, start, bounds)[1].to(scale).exp()


def _result(prior: FunctionPrior, examples: Examples, posteriors: Posteriors, noise: Tensor) -> Any:
    labels = examples.labels
    functions = {"function": _storable(labels)}
    channels = {"channel": np.array(prior.channels)} if prior.channels else {}
    axes = dict(zip(prior.grid.names, prior.grid.coords, strict=True))
    draws = posteriors.draws.unflatten(-1, prior.event_shape).movedim(0, 2).numpy(force=True)
    coords = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1])}
    coords |= functions | channels | axes
    u = xr.DataArray(draws, coords, list(coords), attrs={"grid_axes": prior.grid.ndim})
    for level, name in enumerate(labels.names):
        if isinstance(name, str) and name not in coords:
            u.coords[name] = "function", _storable(labels.get_level_values(level))
    converged = posteriors.converged
    attrs = {"inference_library": "pyro_opflow", "converged": int(converged.all())}
    stats = {"converged": converged, "r_hat": posteriors.rhat, "ess": posteriors.ess}
    sd = noise.numpy(force=True)
    return container(
        {
            "posterior": xr.Dataset({"u": u}, attrs=attrs),
            "sample_stats": xr.Dataset(
                {name: ("function", v.numpy(force=True)) for name, v in stats.items()}, functions
            ),
            "constant_data": xr.Dataset(
                {"noise": ("channel", sd) if channels else sd[0]}, channels
            ),
        }
    )


def _storable(labels: pd.Index) -> np.ndarray:
    """In a form that netCDF holds. Zoned times become local ones, to keep their dates."""
    if isinstance(labels, pd.DatetimeIndex):
        return np.asarray(labels.tz_localize(None))
    return np.asarray(labels if labels.dtype.kind in "iufm" else labels.to_flat_index().map(str))
