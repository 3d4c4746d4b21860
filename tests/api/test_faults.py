"""Mishaps that must give the right result, or an error that names the cause."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, NOISE, QUIET, X, Y, assert_posterior, between_points, randomise, regimes
from scipy.stats import truncnorm

import pyro_opflow as opflow


def test_a_likelihood_that_is_nan_in_part_of_the_space_rules_that_part_out(gp):
    def model():
        u = pyro.sample("u", gp)
        pyro.factor("root", 0 * u[0].sqrt())
        pyro.sample("y", dist.Normal(u[0], 1.0), obs=torch.tensor(0.0))

    truth = truncnorm(0, np.inf, scale=0.5**0.5)
    with pytest.warns(UserWarning, match="cut off.*'root'"):
        draws = opflow.sample(model, **QUIET).posterior["u"][..., 0]
    assert_posterior(draws, truth.mean(), truth.std())


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_extreme_units_give_the_rescaled_posterior(unit, monkeypatch):
    grid = opflow.Grid(12, [(0, 11 * unit)])
    prior = opflow.MaternGP(grid, 4 * unit, 1.5, variance=unit**2)
    problem = {"x": X.double() * unit, "y": Y * unit, "noise": NOISE * unit, **QUIET}
    assert_posterior(opflow.regress(prior, **problem).posterior["u"] / unit, *between_points())
    mode = opflow.find_map(
        lambda: opflow.regression_model(prior, X.double() * unit, Y * unit, noise=NOISE * unit),
        **QUIET,
    )
    np.testing.assert_allclose(mode["u"] / unit, between_points()[0], atol=0.01)
    randomise(monkeypatch)
    data = regimes(100)
    for partition in "levels", opflow.PaperFlow("domain", 2, 4, 2):
        plain = opflow.fit(data, HOURS, partition=partition, **QUIET)
        scaled = opflow.fit(unit * data, grid, partition=partition, **QUIET)
        torch.testing.assert_close(
            scaled.residual(problem["x"]).stddev / unit,
            plain.residual(X).stddev,
            rtol=0.02,
            atol=1e-5,
        )


@pytest.mark.parametrize("unit", [1e-30, 1e-19, 1e19])
@pytest.mark.parametrize("x", [[1.0, 4.0, 9.0], X], ids=["on the grid", "between points"])
@pytest.mark.parametrize("noise", [NOISE, None])
def test_units_whose_squares_leave_float32_give_the_rescaled_posterior(gp, unit, x, noise):
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, variance=unit**2)
    plain = opflow.regress(gp, x, Y, noise=noise, **QUIET).posterior["u"]
    scaled = opflow.regress(prior, x, Y * unit, noise=noise and noise * unit, **QUIET).posterior[
        "u"
    ]
    assert_posterior(
        scaled.astype(float) / unit, plain.mean(axis=(0, 1)), plain.std(axis=(0, 1)), 0.1
    )
