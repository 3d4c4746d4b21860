"""Users' own tables and arrays, with their gaps filled."""

from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.api.archive import (
    noise_for,
    read_for,
    sample_batches,
    warn_of_failures,
    with_residual,
)
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.observations import Readings
from pyro_opflow.data.writing import filled, numbered_gaps
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import seeded


def fill(
    prior: FunctionPrior,
    data: Any,
    value: Any = "mean",
    *,
    covariates: Any = None,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Any:
    """A copy of `data` with its gaps filled. Its type, labels, order and readings are kept.

    :param data: As for `impute`, with NaN for gaps. No row or column is added.
    :param value: ``"mean"``; a quantile, such as 0.5; or ``"draw"``, for one draw of each
        function. A list of these gives a list of copies, from one run of the sampler.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param noise: The readings' standard deviation, as for `impute`.
    """
    several = isinstance(value, list | tuple | np.ndarray)
    wanted = list(value) if several else [value]
    for own in wanted:
        if own not in ("mean", "draw") and not (isinstance(own, Real) and 0 < float(own) < 1):
            raise ValueError(
                f"value must be 'mean', 'draw' or a quantile inside (0, 1); got {own!r}"
            )
    prior, observations = read_for(prior, data, covariates)
    twin, count = numbered_gaps(data, prior.grid)
    values = np.full((len(wanted), count), np.nan)
    with seeded(seed):
        sd = noise_for(prior, observations, noise)
        if count:
            gaps = read_functions(twin, prior.grid, prior.channels).to(prior.device)
            gappy, detail, failed = gaps.counts.nonzero()[:, 0], prior.detail, []
            own = prior.take(gappy), observations.select(gappy)
            for rows, posteriors in sample_batches(*own, sd, progress):
                failed.append(gappy[rows][~posteriors.converged])
                for row, draws in zip(gappy[rows], posteriors.draws.flatten(1, 2), strict=True):
                    places = with_residual(detail, gaps.readings(row[None]))
                    cells = places.values[0].long().numpy(force=True)
                    values[:, cells] = _summaries(_read(prior, places, draws), wanted)
            warn_of_failures(observations.labels, torch.cat(failed), "`impute` marks them all")
    copies = [filled(data, prior.grid, own) for own in values]
    return copies if several else copies[0]


def _read(prior: FunctionPrior, gaps: Readings, draws: Tensor) -> Tensor:
    """The values of `draws` in the gaps, with what interpolation misses between grid points."""
    values = gaps.stencil(draws.double())
    limits = values.new_tensor(prior.limits)[gaps.stencil.corners[0, 0] // prior.grid.size]
    return (values + gaps.missed**0.5 * torch.randn_like(values)).clamp(*limits.T)


def _summaries(draws: Tensor, wanted: list[Any]) -> np.ndarray:
    """Each "draw" is another, as long as the `draws` last."""
    turns = cycle(draws[torch.randperm(len(draws), device=draws.device)])
    named = {"mean": lambda: draws.mean(0), "draw": lambda: next(turns)}
    rows = [named[own]() if own in named else draws.quantile(float(own), 0) for own in wanted]
    return torch.stack(rows).numpy(force=True)
