import arviz as az
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from examples import (
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    assert_posterior,
    between_points,
    gaussian_posterior,
    hat_functions,
    matern,
    missed,
    regimes,
    weighted,
)
from scipy.stats import multivariate_normal, norm

import pyro_opflow as opflow
from pyro_opflow.training import levels

BY_MCMC = {"sampler": opflow.Sampler(walkers=128), **QUIET}


def test_a_gaussian_process_gives_the_exact_mean_and_sd(gp):
    result = opflow.regress(gp, X, Y, noise=NOISE, **QUIET)
    assert_posterior(result.posterior["u"], *between_points())
    assert result.posterior["u"].dims == ("chain", "draw", "hour")
    np.testing.assert_array_equal(result.posterior["hour"], HOURS.coords[0])


def test_a_learned_prior_gives_its_own_draws_weighted(learned):
    draws = learned.sample((400_000,))
    sd = (NOISE**2 + learned.residual(X).variance).sqrt()  # One point is between grid points.
    reference = weighted(draws, -((learned.at(draws, X) - Y) / sd).square().sum(1) / 2)
    result = opflow.regress(learned, X, Y, noise=NOISE, **QUIET)
    assert_posterior(result.posterior["u"], *reference, slack=0.05)


def test_gaps_change_nothing(gp):
    x, y = [1.0, 3.0, 4.5, np.nan, 9.0], pd.array([0.5, None, 1.4, None, -0.3], "Float64")
    gappy = opflow.regress(gp, x, y, noise=[NOISE, np.nan, NOISE, 1, NOISE], **QUIET)
    clean = opflow.regress(gp, X, Y, noise=NOISE, **QUIET)
    np.testing.assert_array_equal(gappy.posterior["u"], clean.posterior["u"])


def test_a_gaussian_regression_needs_no_sampler_and_has_the_same_groups(gp):
    exact, sampled = (opflow.regress(gp, X, Y, noise=NOISE, **own) for own in (QUIET, BY_MCMC))
    assert "exact" in exact.posterior.ended_by and not hasattr(exact, "sampler_state")
    for group in (
        "posterior",
        "sample_stats",
        "log_likelihood",
        "posterior_predictive",
        "observed_data",
    ):
        for name, theirs in sampled[group].items():
            assert exact[group][name].dims == theirs.dims
    np.testing.assert_allclose(
        *(own.log_likelihood["y"].mean(axis=(0, 1)) for own in (exact, sampled)), atol=0.08
    )
    longer = opflow.Sampler(resume=exact, ess=5000)
    assert opflow.regress(gp, X, Y, noise=NOISE, sampler=longer).posterior.sizes["draw"] == 2500


@pytest.mark.filterwarnings("ignore::pyro_opflow.SurpriseWarning")
@pytest.mark.parametrize("options", [QUIET, BY_MCMC])
def test_every_reading_counts_with_its_own_error_bar(gp, options):
    x, y, noise = [9, 2, 9, 2, 5.5], [1.0, 0.2, 0.4, -0.2, 0.7], [0.5, 0.01, 0.2, 0.02, 1.0]
    result = opflow.regress(gp, x, y, noise=noise, **options)
    assert_posterior(result.posterior["u"], *between_points(x, y, noise))
    assert len(az.summary(result)) == 12
    assert result.log_likelihood["y"].shape[2:] == (5,)


@pytest.mark.slow
def test_raw_units_give_the_rescaled_result(monkeypatch):
    monkeypatch.setattr(levels, "MAX_STEPS", 25)
    data, years = regimes(300), opflow.Grid(12, [(2000, 2011)])
    plain, raw = opflow.fit(data, HOURS, **QUIET), opflow.fit(15_000 + 40 * data, years, **QUIET)
    expected = opflow.regress(plain, X, Y, noise=NOISE, **QUIET).posterior["u"]
    result = opflow.regress(raw, 2000 + X, 15_000 + 40 * Y, noise=40 * NOISE, **QUIET)
    mean, sd = expected.mean(("chain", "draw")).values, expected.std(("chain", "draw")).values
    assert_posterior(result.posterior["u"], 15_000 + 40 * mean, 40 * sd, slack=0.1)


def test_a_field_with_channels_and_precise_readings():
    grid = opflow.Grid((5, 4))
    prior, points = opflow.MaternGP(grid, 0.6, 1.5, channels=["a", "b"]), grid.points.numpy()
    y = np.array([[1.0, np.nan, 0.5], [np.nan, -1.0, 0.0]])
    result = opflow.regress(prior, points[[0, 7, 18]], y, noise=[[1e-3], [0.2]], **QUIET)
    design, noise = np.eye(40)[[0, 18, 27, 38]], np.diag([1e-6, 1e-6, 0.04, 0.04])
    truth = gaussian_posterior(
        np.kron(np.eye(2), matern(points, 0.6)), design, [1, 0.5, -1, 0], noise
    )
    assert_posterior(result.posterior["u"], *truth)
    assert result.posterior["channel"].values.tolist() == ["a", "b"]


def test_noise_is_inferred_when_none_is_given(gp):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 11, 30)
    y, design = np.sin(x / 2) + 0.25 * rng.normal(size=30), hat_functions(x)
    signal = design @ matern(HOURS.coords[0], 4.0) @ design.T + missed(x)
    logs = np.linspace(-3, 0, 300)
    evidence = [
        multivariate_normal(cov=signal + np.exp(2 * s) * np.eye(30)).logpdf(y) for s in logs
    ]
    weights = torch.tensor(evidence + norm(np.log(0.1), 1.5).logpdf(logs)).softmax(0).numpy()
    mean = weights @ logs
    result = opflow.regress(gp, x, y, **QUIET)
    assert_posterior(
        np.log(result.posterior["noise"]), mean, np.sqrt(weights @ (logs - mean) ** 2), 0.02
    )


def test_noise_is_inferred_for_each_channel():
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["quiet", "loud"])
    y = torch.randn(2, 60) * torch.tensor([[0.05], [0.5]])
    noise = opflow.regress(prior, np.arange(60) // 5, y, **QUIET).posterior["noise"]
    np.testing.assert_allclose(
        noise.mean(("chain", "draw")), y.view(2, 12, 5).var(2).mean(1).sqrt(), rtol=0.15
    )
    assert noise.sel(channel="quiet").max() < noise.sel(channel="loud").min()


@pytest.mark.parametrize("as_matrix", [True, False])
def test_correlated_noise(gp, as_matrix):
    x, y = np.array([1, 1.5, 2, 6, 6.2]), np.array([1.0, 1.2, np.nan, 0.0, 0.4])
    correlation = matern(x, 2.0, 0.5) if as_matrix else opflow.MaternGP(HOURS, 2.0, 0.5)
    result = opflow.regress(gp, x, y, noise=0.5, correlation=correlation, **QUIET)
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    truth = gaussian_posterior(
        matern(HOURS.coords[0], 4.0), hat_functions(x), y, 0.25 * matern(x, 2.0, 0.5) + missed(x)
    )
    assert_posterior(result.posterior["u"], *truth)


def test_a_seed_fixes_the_result_and_leaves_global_state_alone(gp):
    state = torch.get_rng_state()
    first, again, other = (
        opflow.regress(gp, X, Y, noise=NOISE, seed=seed, progress=False).posterior["u"].values
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert pyro.distributions.is_validation_enabled() and not list(pyro.get_param_store())


def test_the_public_model_is_the_one_behind_regress(gp):
    direct = opflow.sample(opflow.regression_model, gp, X, Y, noise=NOISE, **BY_MCMC)
    result = opflow.regress(gp, X, Y, noise=NOISE, **BY_MCMC)
    np.testing.assert_array_equal(direct.posterior["u"], result.posterior["u"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": [1, 2, 12]}, "point 2 of x .* outside the domain"),
        ({"x": [1, 2, np.nan]}, "point 2 of x"),
        ({"x": [1, 2]}, r"y must have shape \(2,\)"),
        ({"x": [[1, 2]] * 3}, r"x must have shape \(m,\)"),
        ({"y": [1, np.inf, 0]}, "infinite at reading 1"),
        ({"y": [np.nan] * 3}, "no reading"),
        ({"x": [], "y": []}, "no reading"),
        ({"y": ["a", "b", "c"]}, "y must be real numbers"),
        ({"noise": -1}, "noise must be positive"),
        ({"noise": 0}, "noise must be positive"),
        ({"noise": [1, 1]}, "one per reading"),
        ({"correlation": np.ones((3, 3))}, "positive definite"),
        ({"correlation": 2 * np.eye(3)}, "ones on its diagonal"),
        ({"correlation": np.eye(2)}, r"shape \(3, 3\)"),
    ],
)
def test_bad_readings_are_refused(gp, options, cause):
    with pytest.raises(ValueError, match=cause):
        opflow.regress(gp, **{"x": X, "y": Y, "noise": 0.1} | options)
