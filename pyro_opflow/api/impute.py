"""The posteriors of many functions, as ArviZ data."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.api.archive import Archive
from pyro_opflow.api.noise import noise_for
from pyro_opflow.api.posteriors import DRAWS, Posteriors, deadline_after
from pyro_opflow.api.results import container, on_domain, storable_name
from pyro_opflow.api.summaries import listed, summarised
from pyro_opflow.ppl.regressions import CHAINS
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import ordinary_tensors, seeded

MAX_NUMBERS = 2**30  # In a result.


@ordinary_tensors()
def impute(
    prior: FunctionPrior,
    data: Any,
    *,
    covariates: Any = None,
    noise: Any = None,
    summaries: Any = None,
    seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Any:
    """The posteriors of many functions. An interrupt keeps those that are done.

    Each is given its own readings. If the prior has `lags`, it is also given its neighbours', and
    each draw is one coherent series.

    :param data: As for `fit`, with NaN for gaps. A function with no reading gets prior draws.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param noise: The readings' standard deviation, one or one per channel. Zero says that they are
        exact: they then come back unchanged, and only the gaps are sampled. None stands for the
        ``noise`` of the prior's `fit`, by default zero, unless they clearly show more.
    :param summaries: What to keep in place of the draws: a list of ``"mean"``, ``"sd"``,
        ``"draw"`` and quantiles. The result then has ``summary["u"]`` and no `posterior`.
    :param seconds: A time budget. Functions that it does not reach keep their gaps.
    :return: ArviZ's container, with ``posterior["u"]`` as ``(chain, draw, function, ...)``. Its
        `sample_stats` say which functions `converged` and which are `surprising`.
    """
    deadline, archive = deadline_after(seconds), Archive.read(prior, data, covariates)
    wanted = None if summaries is None else listed(summaries, "summaries")
    size = prior.event_shape.numel()
    leading: dict[str, Any] = {"chain": np.arange(CHAINS), "draw": np.arange(DRAWS)}
    leading = {"statistic": np.array(list(map(str, wanted)))} if wanted else leading
    shape = list(map(len, leading.values()))
    if len(archive) > (most := MAX_NUMBERS // (math.prod(shape) * size)):
        raise ValueError(
            f"the result for {len(archive):,} functions is too large: pass {most:,} at a time, or "
            "keep only a few summaries=, such as ['mean', 0.05, 0.95]"
        )
    kept = torch.empty(*shape, len(archive), size, dtype=prior.dtype, device="cpu")

    def keep(rows: Tensor, draws: Tensor) -> None:
        draws = draws.movedim(0, 2).to(prior.dtype)
        draws = summarised(draws.flatten(0, 1), wanted) if wanted else draws
        kept[..., rows.cpu(), :] = prior.unflatten(draws).flatten(-len(prior.event_shape)).cpu()

    with seeded(seed):
        posteriors = Posteriors(archive, noise_for(archive, noise), keep, deadline)
        posteriors.run(progress)
    posteriors.warn("The result's sample_stats mark them")
    return _result(posteriors, kept, leading)


def _result(posteriors: Posteriors, kept: Tensor, leading: dict[str, np.ndarray]) -> Any:
    prior, labels = posteriors.archive.prior, posteriors.archive.observations.labels
    functions = {"function": _storable(labels)}
    channels = {"channel": np.array(prior.channels)} if prior.channels else {}
    taken = *leading, "function", "u", *channels
    names = [f"u_{name}" if name in taken else name for name in map(storable_name, prior.grid.dims)]
    axes = dict(zip(names, prior.grid.dims.values(), strict=True))
    draws = kept.unflatten(-1, prior.event_shape).numpy()
    coords = leading | functions | channels | axes
    u = on_domain(xr.DataArray(draws, coords, list(coords)), prior.grid)
    for level, name in enumerate(labels.names):
        if isinstance(name, str) and storable_name(name) not in (*u.coords, "u"):
            u.coords[storable_name(name)] = "function", _storable(labels.get_level_values(level))
    converged = posteriors.converged
    attrs = {"inference_library": "pyro_opflow", "converged": int(converged.all())}
    stats = {"converged": converged, "r_hat": posteriors.rhat, "ess": posteriors.ess}
    stats["surprising"], sd = posteriors.surprising, posteriors.noise.numpy(force=True)
    return container(
        {
            "posterior" if "chain" in leading else "summary": xr.Dataset({"u": u}, attrs=attrs),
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
