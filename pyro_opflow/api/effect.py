"""What one covariate does to the functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.api.plot import contrasts, labelled
from pyro_opflow.covariates.response import Response, encoded
from pyro_opflow.data.covariate import Covariate
from pyro_opflow.data.covariates import read_rows
from pyro_opflow.data.points import Times
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.seeding import seeded

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NUMBERS, MAX_DRAWS, MAX_ROWS = 2**22, 16, 512
QUANTILES = 0.1, 0.5, 0.9


@dataclass(frozen=True)
class Effect:
    """The change in the mean function, from a covariate's first value to each of its others.

    :ivar mean: In the data's units, with the covariate's values along its first dimension.
    :ivar error: Its standard error, which is due to the examples being few.
    """

    mean: xr.DataArray
    error: xr.DataArray

    def plot(self, ax: Any = None) -> Figure:
        """Curves with 90% bands, or for a field each change beside its standard error."""
        return contrasts(self.mean, self.error, ax)


@torch.no_grad()
def effect(
    prior: OpFlow, name: str, values: Any = None, *, covariates: Any = None, seed: int | None = 0
) -> Effect:
    """The effect of the covariate `name`, averaged over the others: its partial dependence.

    It is what the examples show, and is a cause only if nothing else differs between them.

    :param values: Those to compare, the baseline first. By default all of a category's, or the
        examples' 10%, 50% and 90% quantiles of a number. Dates and arrays have no default.
    :param covariates: Rows to average over, in place of a sample of the examples'.
    """
    if not isinstance(prior, OpFlow):
        raise TypeError(f"prior must be an OpFlow with covariates, not {prior!r:.60}")
    needed, response = prior.needed(), prior.response
    assert response
    if name not in prior.covariates:
        raise ValueError(
            f"the prior has no covariate named {name!r}, only {list(prior.covariates)}"
        )
    place = prior.covariates.index(name)
    own, start = needed[place], sum(other.width for other in needed[:place])
    columns = slice(start, start + own.width)
    values = _typical(own, response.examples[:, columns]) if values is None else values
    settings = own.read(values)[0].to(prior.device)
    if settings.ndim != 2 or len(settings) < 2:
        raise ValueError(f"values must list at least two of {name!r}, the baseline first")
    rows = response.examples.double()
    if covariates is not None:
        rows = read_rows(covariates, needed, {name: None})[0].reshape(-1, rows.shape[1]).to(rows)
    if not len(rows):
        raise ValueError("covariates has no row to average over")
    with seeded(seed):
        rows = rows[torch.randperm(len(rows), device=rows.device)[:MAX_ROWS]]
        count = max(min(NUMBERS // prior.event_shape.numel(), MAX_DRAWS * MAX_ROWS) // len(rows), 2)
        white = torch.randn(
            count, len(rows), *prior.white_shape, dtype=prior.dtype, device=prior.device
        )

    def drawn(setting: Tensor) -> tuple[Tensor, Tensor]:
        """The same noise serves every setting, so that most of it cancels."""
        rows[:, columns] = setting
        return prior.at_rows(rows).from_white(white), encoded(response.encoders, rows)[0]

    examples = prior.report.trained_on + prior.report.held_out if prior.report else len(rows)
    precision = _precision(response, place)
    base, base_features = drawn(settings[0])
    # Draws have no measurement noise, but the examples had.
    noise = base.new_tensor(prior.noise or [0.0]).view(-1, *[1] * (len(prior.event_shape) - 1))
    means, errors = [0 * base[0, 0]], [0 * base[0, 0]]
    weights = rows.new_tensor([1, -1]).repeat_interleave(len(rows))[None] / len(rows)
    for draws, features in map(drawn, settings[1:]):
        both, change = torch.cat([features, base_features]), draws - base
        spread = noise.square() + (
            (draws.var(0) + base.var(0)).mean(0) / 2 / (1 + response.regression(both)[1].mean())
        )
        variance = response.regression.variance_of(both, weights)
        # The regression is sure of a covariate that it has left out. A straight line is not.
        step = (features - base_features)[0]
        variance = spread * variance.maximum(step @ precision @ step / examples).to(spread)
        means.append(change.mean((0, 1)))
        errors.append((variance + change.var(0).mean(0) / count / len(rows)).sqrt())
    values = values.values if isinstance(values, Times) else values
    values = values.tolist() if isinstance(values, Tensor) else values
    labels = pd.RangeIndex(len(settings)) if own.shape else pd.Index(values)
    return Effect(*(labelled(prior, torch.stack(part), name, labels) for part in (means, errors)))


def _precision(response: Response, place: int) -> Tensor:
    """The precision of one covariate's features among the examples, with zeros for the others."""
    features = encoded(response.encoders, response.examples)[0]
    sizes = [own.size for own in response.encoders]
    own = torch.zeros_like(features[0])
    own[sum(sizes[:place]) :][: sizes[place]] = 1
    return torch.linalg.pinv(torch.atleast_2d((features * own).T.cov()), rtol=1e-4, hermitian=True)


def _typical(covariate: Covariate, examples: Tensor) -> Any:
    if covariate.kind == "category":
        return covariate.categories
    if covariate.kind != "number" or covariate.shape:
        raise ValueError(f"list the values of {covariate.name!r} to compare, the baseline first")
    numbers = examples.double().numpy(force=True) * covariate.scale + covariate.loc
    numbers = np.unique(np.nanquantile(numbers, QUANTILES, method="nearest"))
    numbers = numbers if len(numbers) > 1 else np.r_[covariate.low, covariate.high]
    # As few digits as tell a value from zero and from the others, and none that are rounding.
    scale = covariate.scale[0]
    digits = 3 - np.log10(abs(numbers).clip(1e-4 * scale, scale))
    return [
        round(own, int(count)) + 0.0 for own, count in zip(numbers.tolist(), digits, strict=True)
    ]
