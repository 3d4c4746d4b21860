"""How well a prior recovers functions that it has not seen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.api.archive import Archive, moments, with_residual
from pyro_opflow.api.fit import fit
from pyro_opflow.api.plot import gallery
from pyro_opflow.api.posteriors import DRAWS, Posteriors
from pyro_opflow.api.regression import TYPICAL_NOISE, screen
from pyro_opflow.api.rivals import Component, mixtures, predictions
from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.data.options import channel_noise, read_gaps
from pyro_opflow.ppl.regressions import CHAINS
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.seeding import seeded
from pyro_opflow.training.marginal import root_of
from pyro_opflow.training.scaling import MAX_NOISE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FUNCTIONS, MAX_EXAMPLES, SHOWN = 256, 4000, 12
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
    learned from as many of the prior's draws as it had examples.

    :param data: As for `fit`: functions that the prior did not learn from. If there are
        over 256, that many are taken at random.
    :param covariates: A row for each function, as for `fit`, if the prior follows any.
    :param readings: How many values of each function are shown, at random; half of them at most.
    :param gaps: In place of `readings`, a function that is true where values are hidden. Of
        several, such as ``table.isna()``, each function gets one at random.
    :param noise: The sd of the noise added to those, by default a tenth of each channel's sd.
    """
    if readings < 0 or readings % 1:
        raise ValueError(f"readings must be a whole number, at least 0; got {readings}")
    archive = Archive.read(prior, data, covariates)
    observations = archive.observations
    sd = channel_noise(noise, observations, positive=True)
    screen(prior.overall(), observations, sd)
    with seeded(seed):
        overall, detail = prior.overall(), prior.detail
        mean, covariance = moments(overall)
        sd = TYPICAL_NOISE * detail.sd.to(mean) if sd is None else sd
        scale, errors = (own.repeat_interleave(prior.grid.size) for own in (detail.sd.to(mean), sd))
        rows = observations.counts.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), device=rows.device)[:MAX_FUNCTIONS]]
        observations = observations.select(rows)
        shown, hidden = _pose(observations, readings, gaps, errors)
        if len(kept := hidden.counts.nonzero()[:, 0]) < 2:
            raise ValueError("check needs at least 2 functions with values to hide")
        shown, hidden = shown.select(kept), hidden.select(kept)
        archive = replace(archive.select(rows[kept]), observations=shown)
        problems = [
            (
                with_residual(detail, shown.readings(row)),
                with_residual(detail, hidden.readings(row)),
            )
            for row in torch.arange(len(kept), device=kept.device)[:, None]
        ]

        def scored(draws: Tensor, truth: Readings) -> tuple[float, float]:
            values = truth.values + truth.missed**0.5 * torch.randn_like(draws)
            return score((draws - values) / scale[truth.stencil.corners[0]])

        def of_flow(own: Archive) -> Tensor:
            table = torch.empty(len(problems), 2, device="cpu")

            def keep(rows: Tensor, functions: Tensor) -> None:
                for row, draws in zip(rows.tolist(), functions.flatten(1, 2), strict=True):
                    if len(draws) > 1:
                        truth = problems[row][1]
                        table[row] = table.new_tensor(scored(truth.stencil(draws.double()), truth))

            (posteriors := Posteriors(own, sd, keep, ess=ESS)).run(progress, linked=False)
            if posteriors.ended_by:
                raise KeyboardInterrupt
            passed.append(posteriors.converged)
            return table

        def of_mixture(components: Iterator[Component]) -> Tensor:
            draws = predictions(components, problems, errors.square(), CHAINS * DRAWS)
            pairs = zip(draws, problems, strict=True)
            return torch.tensor([scored(own, truth) for own, (_, truth) in pairs], device="cpu")

        passed: list[Tensor] = []
        examples = overall.pooled(_example_count(prior))
        tried = map(of_mixture, mixtures(prior.flatten(examples).double(), scale))
        scores = {PRIOR: of_flow(archive), GAUSSIAN: of_mixture(iter([(1.0, mean, covariance)]))}
        scores[MIXTURE] = min(tried, key=lambda own: float(own[:, 0].mean()))
        if covariates is not None:
            options = {"limits": prior.limits.tolist(), "dtype": prior.dtype, "progress": progress}
            scores[PLAIN] = of_flow(Archive(fit(examples, prior.grid, **options), shown))
        sets = {
            "data": observations.nearest[:SHOWN],
            "prior": prior.flatten(archive.given.pooled(SHOWN)),
            "Gaussian": mean + torch.randn(SHOWN, len(mean)).to(mean) @ root_of(covariance).T,
        }
    return Check(_table(scores), float(torch.cat(passed).double().mean()), prior, sets)


def _example_count(prior: FunctionPrior) -> int:
    report = prior.report if isinstance(prior, OpFlow) else None
    return min(report.trained_on + report.held_out, MAX_EXAMPLES) if report else MAX_EXAMPLES


def _table(scores: dict[str, Tensor]) -> pd.DataFrame:
    """From each function's CRPS and coverage."""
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
