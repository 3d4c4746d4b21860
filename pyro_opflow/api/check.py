"""How well a prior recovers functions that it has not seen."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_opflow.api.impute import moments, read_for, sample_examples, with_residual
from pyro_opflow.api.plot import gallery
from pyro_opflow.api.regression import TYPICAL_NOISE
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import seeded
from pyro_opflow.training.examples import Examples, Readings
from pyro_opflow.training.marginal import condition, root_of
from pyro_opflow.training.reading import channel_noise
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
    examples = read_for(prior, data)
    sd = channel_noise(noise, examples, positive=True)
    with seeded(seed):
        turns = (
            torch.rand(len(examples.counts)).to(prior.device) + (examples.counts == 0)
        ).argsort()
        examples = examples.select((turns.argsort() < MAX_FUNCTIONS) & (examples.counts > 0))
        if len(examples.values) < 2:
            raise ValueError("check needs at least 2 functions with values")
        (mean, covariance), scale = moments(prior), prior.detail.sd.to(prior.device, torch.float64)
        sd = TYPICAL_NOISE * scale if sd is None else sd
        scale, errors = (part.repeat_interleave(prior.grid.size) for part in (scale, sd))
        shown, hidden = _pose(examples, readings, errors)
        root = root_of(covariance)

        def gaussian_draws(count: int) -> Tensor:
            return mean + torch.randn(count, len(mean)).to(mean) @ root.T

        posteriors, scores = sample_examples(prior, shown, sd, progress, ESS), []
        for row, ours in enumerate(posteriors.draws.flatten(1, 2)):
            given, truth = (
                with_residual(prior, part.readings(torch.tensor([row], device=ours.device)))
                for part in (shown, hidden)
            )
            given, truth = (
                Readings(*(field.expand(len(ours), *field.shape[1:]) for field in part))  # type: ignore[union-attr]
                for part in (given, truth)
            )
            theirs = condition(given, gaussian_draws(len(ours)), covariance, errors.square())
            values = truth.values + truth.missed**0.5 * torch.randn_like(truth.values)
            units = scale[truth.corners[..., 0]]
            scores.append([score((truth.of(d) - values) / units) for d in (ours, theirs)])
        rows = {
            "data": examples.values[torch.randperm(len(examples.values))[:SHOWN]],
            "prior": prior.sample((SHOWN,)).flatten(1),
            "Gaussian": gaussian_draws(SHOWN),
        }
    table = torch.tensor(scores)
    (crps, coverage), (their_crps, their_coverage) = table.mean(0).tolist()
    spread = float((table[:, 0, 0] - crps / their_crps * table[:, 1, 0]).std())
    error, converged = spread / their_crps / len(table) ** 0.5, posteriors.converged.double().mean()
    return Check(crps, their_crps, error, coverage, their_coverage, float(converged), prior, rows)


def _pose(examples: Examples, count: int, errors: Tensor) -> tuple[Examples, Examples]:
    """A few noisy readings of each function, and its other readings."""
    listed, counts = examples.listed(), examples.counts
    turn = (listed.function + torch.rand_like(listed.values)).argsort().argsort()
    shown = turn < (counts.cumsum(0) - counts + (counts // 2).clamp(max=count))[listed.function]
    noisy = listed.values + errors[listed.corners[:, 0]] * torch.randn_like(listed.values)
    return (
        replace(examples, scattered=listed._replace(values=noisy).where(shown)),
        replace(examples, scattered=listed.where(~shown)),
    )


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
