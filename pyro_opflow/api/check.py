"""How well a prior recovers functions that it has not seen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.api.archive import Archive, drawn, moments, with_residual
from pyro_opflow.api.fit import fit
from pyro_opflow.api.plot import gallery
from pyro_opflow.api.posteriors import DRAWS, Posteriors
from pyro_opflow.api.regression import TYPICAL_NOISE, screen
from pyro_opflow.api.rivals import Component, mixtures, predictions, sparse_gaussian
from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.data.options import channel_noise, read_gaps
from pyro_opflow.domains.sizes import MAX_DENSE
from pyro_opflow.ppl.regressions import CHAINS
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.seeding import ordinary_tensors, seeded
from pyro_opflow.training.marginal import root_of
from pyro_opflow.training.scaling import MAX_NOISE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FUNCTIONS, MAX_EXAMPLES, SHOWN = 256, 4000, 12
LARGE_VALUES, EXAMPLE_VALUES = 2**19, 2**24  # In all the large functions; and in the examples.
PRIOR, GAUSSIAN, MIXTURE = "prior", "Gaussian process", "Gaussian mixture"
PLAIN = "prior without covariates"
# In sd. Draws only come within the training noise of a floor, so a value on it is covered by an
# interval that nearly reaches it.
SLACK = MAX_NOISE / 3
ESS = 100  # Enough for a score that is averaged over many values.


@dataclass(frozen=True)
class Check:
    """Scores on the hidden values, for the prior and for its rivals.

    :ivar table: A row for each. The CRPS is in units of each channel's sd, and lower is better.
        The ratio is the prior's CRPS over the row's, with its standard error if the functions are
        independent. Coverage is of 90% intervals. The property `ratio` is to the Gaussian process.
    :ivar converged: The share of functions whose sampling converged.
    """

    table: pd.DataFrame
    converged: float
    prior: FunctionPrior = field(repr=False)
    rows: dict[str, Tensor] = field(repr=False)

    @property
    def crps(self) -> float:
        return float(self.table.crps[PRIOR])

    @property
    def coverage(self) -> float:
        return float(self.table.coverage[PRIOR])

    @property
    def gaussian_crps(self) -> float:
        return float(self.table.crps[GAUSSIAN])

    @property
    def gaussian_coverage(self) -> float:
        return float(self.table.coverage[GAUSSIAN])

    @property
    def ratio(self) -> float:
        return float(self.table.ratio[GAUSSIAN])

    @property
    def ratio_error(self) -> float:
        return float(self.table.ratio_error[GAUSSIAN])

    def plot(self) -> Figure:
        """The data beside draws from the prior and from the Gaussian."""
        return gallery(self.prior, self.rows)

    def __str__(self) -> str:
        lines = [f"{'':26}{'CRPS':>7}  {'90% intervals cover':>19}  the prior's ratio to it"]
        for name, (crps, coverage, ratio, error) in self.table.iterrows():
            gain = f"  {ratio:.2f} ± {error:.2f}" * (name != PRIOR)
            lines.append(f"{name:26}{crps:#7.3g}  {coverage:19.0%}{gain}")
        return "\n".join([*lines, f"{self.converged:.0%} of runs converged."])


@ordinary_tensors()
def check(
    prior: FunctionPrior,
    data: Any,
    *,
    covariates: Any = None,
    readings: int = 6,
    gaps: Any = None,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Check:
    """Recover each function of `data` from some of its values, and score the rest.

    The rivals know no covariates. One is the Gaussian process with the prior's mean and
    covariance. The best Gaussian mixture, and if there are covariates a prior without them, are
    learned from as many of the prior's draws as it had examples. Past 4,096 values the Gaussian
    is learned so too, no mixture is, and fewer functions are scored.

    :param data: As for `fit`: functions that the prior did not learn from. If there are
        over 256, that many are taken at random.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param readings: How many values of each function are shown, at random; half of them at most.
    :param gaps: In place of `readings`, a function that is true where values are hidden. Of
        several, such as ``table.isna()``, each function gets one at random.
    :param noise: The sd of the noise added to those, by default a tenth of each channel's sd.
        All of `data` is taken to have the noise of the prior's examples already.
    """
    if readings < 0 or readings % 1:
        raise ValueError(f"readings must be a whole number, at least 0; got {readings}")
    archive = Archive.read(prior, data, covariates)
    observations = archive.observations
    sd = channel_noise(noise, observations, positive=True)
    screen(prior.overall(), observations, sd if sd is None else sd.hypot(archive.usual_noise))
    with seeded(seed):
        trial, overall = _Trial(archive, readings, gaps, sd, progress), prior.overall()
        scores, examples = {}, drawn(overall, _example_count(prior))
        scores[PRIOR], converged = trial.of_prior(trial.archive)
        if observations.size <= MAX_DENSE:
            mean, covariance = moments(drawn(overall))
            scores[GAUSSIAN] = trial.of_mixture(iter([(1.0, mean, covariance)]))
            tried = map(trial.of_mixture, mixtures(examples.double(), trial.scale))
            scores[MIXTURE] = min(tried, key=lambda own: float(own[:, 0].mean()))
            plain = mean + torch.randn(SHOWN, len(mean)).to(mean) @ root_of(covariance).T
        else:
            gaussian = sparse_gaussian(examples, prior)
            scores[GAUSSIAN] = trial.of_prior(Archive(gaussian, trial.archive.observations))[0]
            plain = drawn(gaussian, SHOWN)
        if covariates is not None:
            options = {"limits": prior.limits.tolist(), "dtype": prior.dtype, "progress": progress}
            other = fit(prior.unflatten(examples), prior.grid, **options)
            scores[PLAIN], passed = trial.of_prior(Archive(other, trial.archive.observations))
            converged = torch.cat([converged, passed])
        sets = {"data": trial.whole[:SHOWN], "prior": drawn(trial.archive.given, SHOWN)}
    return Check(
        _table(scores), float(converged.double().mean()), prior, sets | {"Gaussian": plain}
    )


class _Trial:
    """Some functions with values hidden. Each score is a row of CRPS and coverage.

    :ivar archive: What is shown of them.
    :ivar usual: The noise that each value came with. What is shown has the `errors` in all.
    """

    def __init__(
        self, archive: Archive, readings: int, gaps: Any, noise: Tensor | None, progress: bool
    ) -> None:
        observations, self.progress = archive.observations, progress
        self.detail, rows = archive.prior.detail, observations.counts.nonzero()[:, 0]
        sd = self.detail.sd.to(rows.device, torch.float64)
        added = TYPICAL_NOISE * sd if noise is None else noise
        self.noise = added.hypot(archive.usual_noise)
        self.scale, self.errors, self.usual, added = (
            own.repeat_interleave(observations.grid.size)
            for own in (sd, self.noise, archive.usual_noise, added)
        )
        is_dense = observations.size <= MAX_DENSE
        most = MAX_FUNCTIONS if is_dense else LARGE_VALUES // observations.size
        rows = rows[torch.randperm(len(rows), device=rows.device)[:most]]
        self.whole = (observations := observations.select(rows)).nearest
        shown, hidden = _pose(observations, readings, gaps, added)
        if len(kept := hidden.counts.nonzero()[:, 0]) < 2:
            raise ValueError("check needs at least 2 functions with values to hide")
        self.archive = replace(archive.select(rows[kept]), observations=shown.select(kept))
        self.hidden = self._each(hidden.select(kept))

    def of_prior(self, archive: Archive) -> tuple[Tensor, Tensor]:
        """The scores of the archive's prior, and which functions' runs converged."""
        table = torch.empty(len(self.hidden), 2, device="cpu")

        def keep(rows: Tensor, functions: Tensor) -> None:
            for row, draws in zip(rows.tolist(), functions.flatten(1, 2), strict=True):
                if len(draws) > 1:
                    own = self.hidden[row].stencil(draws.double())
                    table[row] = table.new_tensor(self._scored(own, self.hidden[row]))

        posteriors = Posteriors(archive, self.noise, keep, ess=ESS)
        posteriors.run(self.progress, linked=False)
        if posteriors.ended_by:
            raise KeyboardInterrupt
        return table, posteriors.converged

    def of_mixture(self, components: Iterator[Component]) -> Tensor:
        draws = predictions(components, self._problems, self.errors.square(), CHAINS * DRAWS)
        return torch.tensor(list(map(self._scored, draws, self.hidden)), device="cpu")

    @cached_property
    def _problems(self) -> list[tuple[Readings, Readings]]:
        return list(zip(self._each(self.archive.observations), self.hidden, strict=True))

    def _each(self, observations: Observations) -> list[Readings]:
        rows = torch.arange(len(observations.values), device=self.scale.device)[:, None]
        return [with_residual(self.detail, observations.readings(row)) for row in rows]

    def _scored(self, draws: Tensor, truth: Readings) -> tuple[float, float]:
        variance = truth.missed + self.usual[truth.stencil.corners[0]].square()
        values = truth.values + variance**0.5 * torch.randn_like(draws)
        return score((draws - values) / self.scale[truth.stencil.corners[0]])


def _example_count(prior: FunctionPrior) -> int:
    report = prior.report if isinstance(prior, OpFlow) else None
    most = min(MAX_EXAMPLES, EXAMPLE_VALUES // prior.packed_shape.numel())
    return min(report.trained_on + report.held_out, most) if report else most


def _table(scores: dict[str, Tensor]) -> pd.DataFrame:
    """`Check.table`, from each function's CRPS and coverage under each rival."""
    ours, rows = scores[PRIOR][:, 0], {}
    for name, own in scores.items():
        crps, coverage = own.mean(0).tolist()
        ratio = float(ours.mean()) / crps
        error = float((ours - ratio * own[:, 0]).std()) / crps / len(ours) ** 0.5
        rows[name] = {"crps": crps, "coverage": coverage, "ratio": ratio, "ratio_error": error}
    return pd.DataFrame.from_dict(rows, orient="index")


def _pose(
    observations: Observations, count: int, gaps: Any, errors: Tensor
) -> tuple[Observations, ...]:
    """Some noisy readings of each function, and its other readings."""
    listed, counts = observations.listed(), observations.counts
    stencil, values, _ = listed.others
    if gaps is None:
        turn = (listed.owners + torch.rand_like(values)).argsort().argsort()
        shown = turn < (counts.cumsum(0) - counts + (counts // 2).clamp(max=count))[listed.owners]
    else:
        patterns = read_gaps(gaps, observations).to(values.device)
        chosen = torch.randint(len(patterns), counts.shape, device=counts.device)
        shown = ~patterns[chosen[listed.owners], stencil.nearest]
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
