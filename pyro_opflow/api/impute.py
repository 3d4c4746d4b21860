"""The posteriors of many functions, as ArviZ data."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.api.archive import (
    CHAINS,
    DRAWS,
    Posteriors,
    noise_for,
    read_for,
    sample_batches,
    warn_of_failures,
)
from pyro_opflow.api.results import container, grid_attrs, storable_name
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import seeded

MAX_NUMBERS = 2**30  # In a result.


def impute(
    prior: FunctionPrior,
    data: Any,
    *,
    covariates: Any = None,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Any:
    """The posteriors of many functions, each given its own readings.

    :param data: As for `fit`, with NaN for gaps. A function with no reading gets prior draws.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param noise: The readings' standard deviation, one or one per channel. None estimates it
        from all the functions together.
    :return: ArviZ's container, with ``posterior["u"]`` as ``(chain, draw, function, ...)``.
        Its `sample_stats` say which functions `converged`, and a warning counts the others.
    """
    prior, observations = read_for(prior, data, covariates)
    count, size = observations.values.shape
    if count > (most := MAX_NUMBERS // (CHAINS * DRAWS * size)):
        raise ValueError(
            f"the draws of {count:,} functions are too many: pass {most:,} at a time, or use fill"
        )
    with seeded(seed):
        sd = noise_for(prior, observations, noise)
        draws = torch.empty(count, CHAINS, DRAWS, size, dtype=prior.dtype, device=prior.device)
        rhats, sizes = draws.new_empty(2, count)
        posteriors = Posteriors(draws, rhats, sizes, torch.empty_like(rhats, dtype=torch.bool))
        for rows, batch in sample_batches(prior, observations, sd, progress):
            for whole, part in zip(posteriors, batch, strict=True):
                whole[rows] = part
    failed = (~posteriors.converged).nonzero()[:, 0]
    warn_of_failures(observations.labels, failed, "The result's sample_stats mark them")
    return _result(prior, observations.labels, posteriors, sd)


def _result(prior: FunctionPrior, labels: pd.Index, posteriors: Posteriors, noise: Tensor) -> Any:
    functions = {"function": _storable(labels)}
    channels = {"channel": np.array(prior.channels)} if prior.channels else {}
    taken = "chain", "draw", "function", "u", *channels
    names = [
        f"u_{name}" if name in taken else name for name in map(storable_name, prior.grid.names)
    ]
    axes = dict(zip(names, prior.grid.coords, strict=True))
    draws = posteriors.draws.unflatten(-1, prior.event_shape).movedim(0, 2).numpy(force=True)
    coords = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1])}
    coords |= functions | channels | axes
    u = xr.DataArray(draws, coords, list(coords), attrs=grid_attrs(prior.grid))
    for level, name in enumerate(labels.names):
        if isinstance(name, str) and storable_name(name) not in (*coords, "u"):
            u.coords[storable_name(name)] = "function", _storable(labels.get_level_values(level))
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
