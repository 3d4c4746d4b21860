from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import (
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    assert_posterior,
    exact,
    gp_draws,
    rain,
    regimes,
    weighted,
)

import pyro_opflow as opflow
from pyro_opflow.api import posteriors
from pyro_opflow.mcmc import importance
from pyro_opflow.ppl import regressions
from pyro_opflow.training import levels

AXIS = HOURS.coords[0]


def gappy(data, share=0.7):
    return np.where(np.random.default_rng(5).random(data.shape) < share, np.nan, data)


def reference(prior, row, noise):
    draws = prior.sample((200_000,))
    misfit = (draws - torch.tensor(row)).nan_to_num(0) / noise
    return weighted(draws, -misfit.square().sum(1) / 2)


def pooled(result):
    """Copies of one function, as further draws."""
    return result.posterior["u"].values.swapaxes(1, 2).reshape(4, -1, 12)


def test_each_function_gets_its_own_posterior(learned):
    rows = np.full((3, 12), np.nan)
    rows[0, [2, 6]], rows[2, [1, 5, 10]] = [0.9, 1.5], [-0.5, 0.3, 0.1]
    result = opflow.impute(learned, np.tile(rows, (6, 1)), noise=NOISE, **QUIET)
    assert result.posterior["u"].dims == ("chain", "draw", "function", "hour")
    assert result.sample_stats["converged"].all()
    assert result.sample_stats["ess"].min() >= opflow.Sampler().ess
    for number, row in enumerate(rows):
        own = result.posterior["u"].values[:, :, number::3].swapaxes(1, 2).reshape(4, -1, 12)
        assert_posterior(own, *reference(learned, row, NOISE), slack=0.03)


def test_points_off_the_grid_under_a_gaussian_process_give_the_closed_form(gp):
    assert_posterior(pooled(opflow.impute(gp, [(X, Y)] * 8, noise=NOISE, **QUIET)), *exact())


def test_dry_and_wet_readings_of_rain_give_the_priors_draws_weighted(monkeypatch):
    monkeypatch.setattr(levels, "MAX_STEPS", 50)
    prior, row = opflow.fit(rain(600), HOURS, **QUIET), np.full(12, np.nan)
    row[[2, 5]] = 0.0, 1.0
    truth = reference(prior, row, 0.2)
    many = pooled(opflow.impute(prior, [row] * 60, noise=0.2, **QUIET))
    one = opflow.regress(prior, AXIS, row, noise=0.2, sampler=opflow.Sampler(ess=8000), **QUIET)
    for draws in many, one.posterior["u"]:
        assert_posterior(draws[..., 2:7], truth[0][2:7], truth[1][2:7], slack=0.06)


def test_the_noise_is_estimated_from_the_whole_archive(gp):
    data = gp_draws(60, AXIS, 4.0) + 0.4 * np.random.default_rng(1).normal(size=(60, 12))
    result = opflow.impute(gp, gappy(data, 0.2), **QUIET)
    assert result.constant_data["noise"] == pytest.approx(0.4, rel=0.15)


def test_labels_are_kept_through_a_file_and_a_plot(gp, tmp_path):
    days = pd.date_range("2024", periods=3)
    table = pd.DataFrame(gappy(regimes(3)), days, AXIS)
    result = opflow.impute(gp, table.iloc[:, ::-1], noise=0.1, **QUIET)
    same = opflow.impute(gp, table.values, noise=0.1, **QUIET)
    np.testing.assert_array_equal(result.posterior["u"], same.posterior["u"])
    result.to_netcdf(tmp_path / "filled.nc")
    assert (az.from_netcdf(tmp_path / "filled.nc").posterior["function"] == days).all()
    assert len(opflow.plot(result, select={"function": 1}).axes) == 1


def test_channels_are_matched_by_name_wherever_they_stand():
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["a", "b"])
    ones = xr.DataArray(np.ones((3, 12)), {"hour": AXIS}, ("day", "hour"))
    data = xr.Dataset({"b": -ones, "a": ones})
    for held in data, data.to_dataarray():
        result = opflow.impute(prior, held, noise={"b": 0.02, "a": 0.01}, **QUIET)
        np.testing.assert_allclose(
            result.posterior["u"].mean(axis=(0, 1, 2, 4)), [1, -1], atol=0.01
        )
        np.testing.assert_array_equal(result.constant_data["noise"], [0.01, 0.02])


def test_functions_that_fall_short_are_flagged(gp, monkeypatch):
    monkeypatch.setattr(regressions, "SAMPLER", replace(regressions.SAMPLER, steps=4))
    monkeypatch.setattr(importance, "MAX_PARETO_K", -np.inf)
    monkeypatch.setattr(regressions.weighed, "__defaults__", (0,))
    with pytest.warns(opflow.ConvergenceWarning, match="2 of 2 functions did not converge"):
        result = opflow.impute(gp, gappy(regimes(2)), noise=0.1, **QUIET)
    assert not result.sample_stats["converged"].any() and not result.posterior.converged


@pytest.mark.parametrize(
    ("data", "noise", "cause"),
    [
        (np.ones((2, 11)), 1, r"shape \(n, 12\)"),
        (np.ones((2, 3, 12)), 1, "3 channels"),
        (np.ones((0, 12)), 1, "but hold 0"),
        (np.ones((2, 12)), -1, "not negative"),
        (pd.DataFrame(np.ones((2, 12)), columns=AXIS + 6), 1, "on other points"),
        (np.broadcast_to(np.float32(1), (400_000, 12)), 1, "at a time"),
    ],
)
def test_bad_archives_are_refused(gp, data, noise, cause):
    with pytest.raises(ValueError, match=cause):
        opflow.impute(gp, data, noise=noise, **QUIET)


@pytest.mark.slow
def test_a_check_finds_what_the_flow_gains_and_what_a_wrong_prior_loses(learned, gp):
    unseen = gappy(regimes(80, seed=20), 0.1)
    good = opflow.check(learned, unseen, readings=3, **QUIET)
    assert good.ratio < 1 - good.ratio_error and good.coverage == pytest.approx(0.9, abs=0.06)
    assert len(good.plot().axes) == 3 and f"{good.ratio:.2f}" in str(good)
    smooth = opflow.check(gp, unseen, readings=3, **QUIET)
    assert smooth.ratio == pytest.approx(1, abs=0.03) and smooth.coverage < 0.85


@pytest.mark.slow
def test_a_check_hides_the_gaps_that_it_is_given(gp):
    data, gaps = gp.sample((200,)), np.arange(12) > 2
    found = opflow.check(gp, data, gaps=np.stack([gaps, 0 * gaps]), noise=0.3, **QUIET)
    expected = exact(np.arange(3.0), np.zeros(3))[1][gaps].mean() / np.pi**0.5
    np.testing.assert_allclose(found.table.crps, expected, rtol=0.12)
    with pytest.raises(ValueError, match="gaps must have a function's shape"):
        opflow.check(gp, data, gaps=gaps[1:])


def test_a_check_of_fields_has_the_closed_form_crps():
    prior = opflow.MaternGP(opflow.Grid((4, 5)), 1e-3, 0.5, variance=9.0)  # White noise.
    found = opflow.check(prior, prior.sample((40,)), **QUIET)
    assert found.crps == pytest.approx(np.pi**-0.5, abs=4.5 * 0.4 / (40 * 14) ** 0.5)
    assert len(found.plot().axes) == 13


@pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning")
def test_hard_functions_share_the_work_unless_there_is_a_time_budget(gp, monkeypatch):
    budgets = []
    monkeypatch.setattr(importance, "MAX_PARETO_K", -np.inf)
    monkeypatch.setattr(regressions.weighed, "__defaults__", (0,))
    monkeypatch.setattr(regressions, "sampled", lambda *_, budget: budgets.append(budget) or ())
    monkeypatch.setattr(posteriors, "WORK", 120)
    for count, seconds in (1, None), (50, None), (50, 1000):
        opflow.impute(gp, gappy(regimes(count)), noise=0.1, seconds=seconds, **QUIET)
    assert budgets == [400, 10, posteriors.BUDGET]
