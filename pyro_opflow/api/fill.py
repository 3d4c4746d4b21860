"""Users' own tables and arrays, with their gaps filled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.api.archive import Archive, with_residual
from pyro_opflow.api.noise import noise_for
from pyro_opflow.api.posteriors import Posteriors, deadline_after
from pyro_opflow.api.summaries import is_list, listed, summarised
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.log import Log
from pyro_opflow.data.observations import Readings
from pyro_opflow.data.writing import filled, numbered_gaps
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import ordinary_tensors, seeded


@ordinary_tensors()
def fill(
    prior: FunctionPrior,
    data: Any,
    value: Any = "mean",
    *,
    covariates: Any = None,
    noise: Any = None,
    seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Any:
    """A copy of `data` with its gaps filled. Its type, labels, order and readings are kept.

    :param data: As for `impute`, with NaN for gaps. No row or column is added, except that a `Log`
        comes back as its table, in the order of time, with a row for every step.
    :param value: ``"mean"``; a quantile, such as 0.5; or ``"draw"``, for one draw of each
        function. A list of these gives a list of copies, from one run of the sampler.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param noise: As for `impute`, as is `seconds`. An interrupt keeps what is filled so far.
    """
    deadline, wanted = deadline_after(seconds), listed(value, "value", ("mean", "draw"))
    data = data.completed(prior.grid) if isinstance(data, Log) else data
    archive = Archive.read(prior, data, covariates)
    twin, count = numbered_gaps(data, prior.grid)
    values = np.full((len(wanted), count), np.nan)
    with seeded(seed):
        sd = noise_for(archive, noise)
        if count:
            gaps = read_functions(twin, prior.grid, prior.channels, strict=False).to(prior.device)
            detail = prior.detail

            def keep(rows: Tensor, draws: Tensor) -> None:
                if not (has_gaps := gaps.counts[rows] > 0).any():
                    return
                places, draws = gaps.readings(rows[has_gaps]), draws[has_gaps].flatten(1, 2)
                places = with_residual(detail, places) if places.stencil.off_grid.any() else places
                found = summarised(_read(prior, places, draws.transpose(0, 1)), wanted)
                cells = places.values[places.present].long().numpy(force=True)
                values[:, cells] = found[:, places.present].numpy(force=True)

            posteriors = Posteriors(archive, sd, keep, deadline)
            posteriors.run(progress, gaps.counts > 0)
            posteriors.warn("`impute` marks them all")
    copies = [filled(data, prior.grid, own) for own in values]
    return copies if is_list(value) else copies[0]


def _read(prior: FunctionPrior, gaps: Readings, draws: Tensor) -> Tensor:
    """The values of `draws` in the gaps, with what interpolation misses between grid points."""
    values = gaps.stencil(draws.double())
    limits = values.new_tensor(prior.limits)[gaps.stencil.corners[0] // prior.grid.size]
    return (values + gaps.missed**0.5 * torch.randn_like(values)).clamp(*limits.unbind(-1))
