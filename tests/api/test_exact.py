import time

import numpy as np
import pandas as pd
import pytest
import torch
from examples import (
    HOURS,
    QUIET,
    assert_posterior,
    gaussian_posterior,
    gp_draws,
    matern,
    rain,
    regimes,
    weighted,
)
from scipy.stats import multivariate_normal

import pyro_opflow as opflow
from pyro_opflow.api import posteriors
from pyro_opflow.mcmc import importance
from pyro_opflow.ppl import problems, regressions

AXIS = HOURS.coords[0]
COVARIANCE = matern(AXIS, 4.0)


def hidden(rows, *places):
    rows = np.array(rows)
    for row, own in zip(rows, places, strict=True):
        row[own] = np.nan
    return rows


def by_quadrature(prior, row):
    """The moments of two gaps, and the log evidence."""
    axis = torch.linspace(-4, 4, 161)
    functions = torch.tensor(row, dtype=torch.float32).repeat(len(axis) ** 2, 1)
    functions[:, np.isnan(row)] = values = torch.cartesian_prod(axis, axis)
    density = prior.log_prob(functions)
    return *weighted(values, density, least=5), float(density.logsumexp(0) + 2 * np.log(0.05))


def pooled(result, number, step):
    return result.posterior["u"].values[:, :, number::step].swapaxes(1, 2).reshape(4, -1, 12)


@pytest.mark.parametrize("by_mcmc", [False, True])
def test_gaps_and_evidence_agree_with_quadrature(learned, light, by_mcmc, monkeypatch):
    prior, rows = light if by_mcmc else learned, hidden(regimes(3, 7), [5, 6], [0, 9], [2, 11])
    if by_mcmc:
        monkeypatch.setattr(importance, "MAX_PARETO_K", -np.inf)
        monkeypatch.setattr(posteriors, "FITTED", 0)
        monkeypatch.setattr(regressions.weighed, "__defaults__", (0,))
    result = opflow.impute(prior, np.tile(rows, (4, 1)), noise=0, **QUIET)
    evidence = opflow.log_evidence(prior, rows, noise=0, **QUIET)
    for number, row in enumerate(rows):
        *moments, truth = by_quadrature(prior, row)
        assert_posterior(pooled(result, number, 3)[..., np.isnan(row)], *moments, slack=0.03)
        assert evidence[number] == pytest.approx(truth, abs=0.2)


@pytest.mark.parametrize("most", [2048, 0])
def test_exact_readings_of_a_gaussian_process_give_the_closed_form(gp, most, monkeypatch):
    monkeypatch.setattr(problems, "MAX_GAPS", most)
    rows = hidden(gp_draws(2, AXIS, 4.0), slice(3, 9), slice(1, 12))
    result = opflow.impute(gp, np.tile(rows, (4, 1)), **QUIET)
    assert result.constant_data["noise"] == 0
    for number, row in enumerate(rows):
        seen, draws = ~np.isnan(row), pooled(result, number, 2)
        errors = 1e-9 * np.eye(seen.sum())
        mean, sd = gaussian_posterior(COVARIANCE, np.eye(12)[seen], row[seen], errors)
        assert (draws[..., seen] == row[seen].astype("f4")).all()
        assert_posterior(draws[..., ~seen], mean[~seen], sd[~seen], slack=0.03 * (not most))


def test_complete_rows_are_not_sampled(learned, monkeypatch):
    monkeypatch.delattr(regressions.Regressions, "of")
    result = opflow.impute(learned, rows := regimes(5), noise=0, **QUIET)
    assert (result.posterior["u"] == rows.astype("f4")).all() and result.posterior.converged


def test_channels_may_be_exact_or_noisy():
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["a", "b"])
    row = hidden(gp_draws(2, AXIS, 4.0), [3, 4], [7])
    u = opflow.impute(prior, [row] * 4, noise={"a": 0, "b": 0.3}, **QUIET).posterior["u"].values
    for channel, noise in enumerate([1e-5, 0.3]):
        seen, draws = ~np.isnan(row[channel]), u[:, :, :, channel].swapaxes(1, 2).reshape(4, -1, 12)
        errors = noise**2 * np.eye(seen.sum())
        mean, sd = gaussian_posterior(COVARIANCE, np.eye(12)[seen], row[channel, seen], errors)
        assert_posterior(draws[..., sd > 1e-3], mean[sd > 1e-3], sd[sd > 1e-3])


@pytest.mark.parametrize("limits", [None, (0, None)])
def test_dry_readings_stand_for_any_score_below_the_floor(untrained, limits):
    data, dry = rain(3000), np.r_[np.zeros(5), np.nan, np.nan, np.zeros(5)]
    prior = opflow.fit(data[:500], HOURS, limits=limits, **QUIET)
    result = opflow.impute(prior, [dry] * 2, noise=0, **QUIET)
    u = result.posterior["u"].values
    assert not result.sample_stats["surprising"].any()
    alike = data[(data[:, ~np.isnan(dry)] == 0).all(1)]
    # Scores held on the floor itself would make half of the gaps wet.
    assert 1 / 3 < (u[..., 5] > 0.01).mean() / (alike[:, 5] > 0.01).mean() < 3
    assert (u[..., :5] == 0).all()
    chance = np.exp(opflow.log_evidence(prior, [dry], noise=0, **QUIET)[0])
    assert chance == pytest.approx(len(alike) / len(data), rel=0.3)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_the_evidence_of_a_gaussian_process_is_its_marginal_density(gp, noise):
    rows = hidden(gp_draws(4, AXIS, 4.0), [], [2, 3, 9], slice(1, 12), slice(12))
    found = opflow.log_evidence(gp, pd.DataFrame(rows, list("wxyz")), noise=noise, **QUIET)
    covariance = COVARIANCE + noise**2 * np.eye(12)
    truth = [
        multivariate_normal(cov=covariance[seen][:, seen]).logpdf(row[seen]) if seen.any() else 0
        for row, seen in zip(rows, ~np.isnan(rows), strict=True)
    ]
    np.testing.assert_allclose(found[list("wxyz")], truth, atol=0.01)


def test_summaries_are_those_of_the_draws(gp):
    rows = hidden(gp_draws(3, AXIS, 4.0), [], [2, 3], [9])
    draws = opflow.impute(gp, rows, noise=0, **QUIET).posterior["u"].values.reshape(-1, 3, 12)
    result = opflow.impute(gp, rows, noise=0, summaries=["mean", "sd", 0.9], **QUIET)
    expected = draws.mean(0), draws.std(0, ddof=1), np.quantile(draws, 0.9, 0)
    np.testing.assert_allclose(result.summary["u"], expected, atol=1e-5)
    assert result.summary["statistic"].values.tolist() == ["mean", "sd", "0.9"]
    with pytest.raises(ValueError, match="summaries must be"):
        opflow.impute(gp, rows, summaries=["median"])


@pytest.mark.parametrize("cause", ["an interrupt", "its time budget"])
def test_a_run_that_is_cut_short_keeps_what_is_done(gp, cause, monkeypatch):
    rows, note = hidden(gp_draws(3, AXIS, 4.0), [], [2], slice(8)), posteriors.Posteriors._note

    def once(*arguments):
        count = note(*arguments)
        monkeypatch.setattr(time, "monotonic", lambda: np.inf)
        if cause == "an interrupt":
            raise KeyboardInterrupt
        return count

    monkeypatch.setattr(posteriors.Posteriors, "_note", once)
    with pytest.warns(opflow.ConvergenceWarning, match=f"1 of 3 .* before {cause}.*: \\[2\\]"):
        result = opflow.impute(gp, rows, noise=0, seconds=1000, **QUIET)
    monkeypatch.undo()
    assert result.sample_stats["converged"].values.tolist() == [True, True, False]
    u = result.posterior["u"].values
    assert np.isfinite(u[:, :, :2]).all()
    np.testing.assert_allclose(u[0, 0, 2], rows[2], rtol=1e-6)


def test_readings_unlike_the_prior_get_a_warning_and_its_own_get_none(gp, recwarn):
    rows = hidden(gp_draws(40, AXIS, 4.0), *[[5]] * 40)
    opflow.impute(gp, rows, **QUIET)
    opflow.regress(gp, AXIS, rows[0], noise=0.05, **QUIET)
    assert not [own for own in recwarn if own.category is opflow.SurpriseWarning]
    rows[7, 8:] += 3
    with pytest.warns(opflow.SurpriseWarning, match=r"1 of 40 functions .*: \[7\]"):
        result = opflow.impute(gp, rows, **QUIET)
    assert np.flatnonzero(result.sample_stats["surprising"]).tolist() == [7]
    with pytest.warns(opflow.SurpriseWarning):
        opflow.regress(gp, AXIS, rows[7], noise=0.05, **QUIET)


def test_an_archive_of_another_shape_does_not_pass_for_a_noisy_one_in_silence():
    prior = opflow.MaternGP(opflow.Grid(24), 0.6, 2.5)
    rough = opflow.MaternGP(prior.grid, 0.15, 2.5).sample((30,))
    with pytest.warns(opflow.SurpriseWarning, match="taken to have a noise"):
        opflow.log_evidence(prior, rough, **QUIET)
