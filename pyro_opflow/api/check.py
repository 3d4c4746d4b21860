"""How well a prior recovers functions that it has not seen."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_opflow.api.archive import moments, read_for, sample_batches, with_residual
from pyro_opflow.api.plot import gallery
from pyro_opflow.api.regression import TYPICAL_NOISE, screen
from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.data.options import channel_noise
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import seeded
from pyro_opflow.training.marginal import condition, root_of
from pyro_opflow.training.scaling import MAX_NOISE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FUNCTIONS, SHOWN = 256, 12
# In sd. Draws only come within the training noise of a floor, so a value on it is covered by an
# interval that nearly reaches it.
SLACK = MAX_NOISE / 3
ESS = 100  # Enough for a score that is averaged over many values.


@dataclass(frozen=True)
class Check:
    """Scores on the hidden values, for the prior and for the Gaussian with its mean and covariance.

    The CRPS is in units of each channel's sd, and lower is better. Coverage is of 90% intervals.

    :ivar ratio_error: The standard error of `ratio`, if the functions are independent.
    :ivar converged: The share of functions whose sampling converged.
    """

    crps: float
    gaussian_crps: float
    ratio_error: float
    coverage: float
    gaussian_coverage: float
    converged: float
    prior: FunctionPrior = field(repr=False)
    rows: dict[str, Tensor] = field(repr=False)

    @property
    def ratio(self) -> float:
        return self.crps / self.gaussian_crps

    def plot(self) -> Figure:
        """The data beside draws from the prior and from the Gaussian."""
        return gallery(self.prior, self.rows)

    def __str__(self) -> str:
        return (
            f"CRPS {self.crps:.3g}, the Gaussian's {self.gaussian_crps:.3g} (a ratio of "
            f"{self.ratio:.2f} ± {self.ratio_error:.2f}). 90% intervals cover {self.coverage:.0%}, "
            f"the Gaussian's {self.gaussian_coverage:.0%}. {self.converged:.0%} of runs converged."
        )


def check(
    prior: FunctionPrior,
    data: Any,
    *,
    covariates: Any = None,
    readings: int = 6,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Check:
    """Recover each function of `data` from a few of its values, and score the rest.

    :param data: As for `fit`: functions that the prior did not learn from. If there are
        over 256, that many are taken at random.
    :param readings: How many values of each function are shown, at random; half of them at most.
    :param noise: The sd of the noise added to those, by default a tenth of each channel's sd.
    """
    if readings < 1 or readings % 1:
        raise ValueError(f"readings must be a whole number, at least 1; got {readings}")
    prior, observations = read_for(prior, data, covariates)
    sd = channel_noise(noise, observations, positive=True)
    screen(prior, observations, sd)
    with seeded(seed):
        rows = observations.counts.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), device=rows.device)[:MAX_FUNCTIONS]]
        if len(rows) < 2:
            raise ValueError("check needs at least 2 functions with values")
        observations, detail = observations.select(rows), prior.detail
        mean, covariance = moments(prior)
        scale, root = detail.sd.to(mean), root_of(covariance)
        sd = TYPICAL_NOISE * scale if sd is None else sd
        scale, errors = (part.repeat_interleave(prior.grid.size) for part in (scale, sd))
        shown, hidden = _pose(observations, readings, errors)

        def gaussian_draws(count: int) -> Tensor:
            return mean + torch.randn(count, len(mean)).to(mean) @ root.T

        scores, passed = [], []
        for rows, posteriors in sample_batches(prior, shown, sd, progress, ESS):
            passed.append(posteriors.converged)
            for row, ours in zip(rows[:, None], posteriors.draws.flatten(1, 2), strict=True):
                given, truth = (with_residual(detail, own.readings(row)) for own in (shown, hidden))
                given = given.take(row.new_zeros(len(ours)))
                theirs = condition(given, gaussian_draws(len(ours)), covariance, errors.square())
                theirs, ours = truth.stencil(theirs), truth.stencil(ours.double())
                values = truth.values + truth.missed**0.5 * torch.randn_like(ours)
                units = scale[truth.stencil.corners[0]]
                scores.append([score((draws - values) / units) for draws in (ours, theirs)])
        sets = {
            "data": observations.nearest[:SHOWN],
            "prior": prior.sample((SHOWN,)).flatten(1),
            "Gaussian": gaussian_draws(SHOWN),
        }
    table = torch.tensor(scores)
    (crps, coverage), (their_crps, their_coverage) = table.mean(0).tolist()
    spread = float((table[:, 0, 0] - crps / their_crps * table[:, 1, 0]).std())
    error, converged = spread / their_crps / len(table) ** 0.5, torch.cat(passed).double().mean()
    return Check(crps, their_crps, error, coverage, their_coverage, float(converged), prior, sets)


def _pose(observations: Observations, count: int, errors: Tensor) -> tuple[Observations, ...]:
    """A few noisy readings of each function, and its other readings."""
    listed, counts = observations.listed(), observations.counts
    stencil, values, _ = listed.others
    turn = (listed.owners + torch.rand_like(values)).argsort().argsort()
    shown = turn < (counts.cumsum(0) - counts + (counts // 2).clamp(max=count))[listed.owners]
    noisy = Readings(stencil, values + errors[stencil.corners[0]] * torch.randn_like(values))
    return replace(listed, others=noisy).keeping(shown), listed.keeping(~shown)


def score(errors: Tensor) -> tuple[float, float]:
    """The mean CRPS, and the coverage of 90% intervals, from draws less the truth, in sd.

    The CRPS is the mean distance to the truth, less half that between two different draws.
    """
    ordered, count = errors.sort(0).values, len(errors)
    # The gap above the k lowest draws lies between k * (count - k) pairs.
    below = torch.arange(1, count).to(errors)
    half_distance = (below * (count - below)) @ ordered.diff(dim=0) / (count * (count - 1))
    tail = max(round(0.05 * count), 1)
    distance_outside = ordered[tail - 1].clamp(min=0) - ordered[-tail].clamp(max=0)
    crps = errors.abs().mean(0) - half_distance
    return float(crps.mean()), float((distance_outside <= SLACK).double().mean())
