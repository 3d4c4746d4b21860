"""Readings between grid points."""

import numpy as np
import pytest
import torch
from examples import (
    HOURS,
    QUIET,
    assert_posterior,
    gaussian_posterior,
    gp_draws,
    matern,
    missed,
)
from scipy.stats import multivariate_normal

import pyro_opflow as opflow
from pyro_opflow.api import regression
from pyro_opflow.priors.errors import CorrelatedNormal, Errors

POINTS = np.array([0.0, 2.3, 2.35, 2.35, 2.8, 5.0, 7.5, 10.9])


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_a_matern_process_misses_what_its_kernel_says(nu):
    variances = torch.tensor([[1.0], [4.0]])
    prior = opflow.MaternGP(HOURS, 4.0, nu, variance=variances, channels=2, dtype=torch.float64)
    residual = prior.residual(POINTS)
    assert residual.batch_shape == (2,) and residual.log_prob(residual.sample()).isfinite().all()
    expected = variances[..., None].numpy() * missed(POINTS, nu=nu)
    np.testing.assert_allclose(residual.covariance_matrix, expected, rtol=1e-4, atol=1e-11)


def test_in_a_field_and_for_a_batch_of_length_scales():
    grid, x = opflow.Grid((4, 3)), np.array([[0.1, 0.2], [0.15, 0.3], [0.9, 0.5]])
    prior = opflow.MaternGP(grid, torch.tensor([[0.3], [0.8]]), 1.5, dtype=torch.float64)
    design = prior.at(torch.eye(12).double().view(12, 4, 3), x).T.numpy()
    difference = np.hstack([-design, np.eye(3)])
    for ours, lengthscale in zip(prior.residual(x).covariance_matrix, (0.3, 0.8), strict=True):
        truth = difference @ matern(np.r_[grid.points, x], lengthscale) @ difference.T
        np.testing.assert_allclose(ours, truth, rtol=1e-4, atol=1e-8)


def test_a_learned_prior_misses_more_where_its_functions_are_rougher(untrained):
    fine = np.linspace(0, 1, 61)
    draws = gp_draws(4000, fine + 2 * fine**2, 0.6)
    prior = opflow.fit(draws[:, ::2], **QUIET)
    truth = (draws[:, 1::2] - (draws[:, :-1:2] + draws[:, 2::2]) / 2).std(0)
    assert truth[-2] > 5 * truth[1]
    np.testing.assert_allclose(prior.residual(fine[1::2]).stddev[1:-1], truth[1:-1], rtol=0.3)


@pytest.mark.parametrize("verb", ["regress", "impute"])
def test_precise_readings_of_a_rough_process_give_the_true_posterior(verb):
    prior, x = opflow.MaternGP(HOURS, 4.0, 0.5), np.array([2.3, 2.4, 2.9, 7.5])
    y = np.array([0.5, 0.9, -0.4, 1.0])
    joint, design = matern(np.r_[HOURS.coords[0], x], 4.0, 0.5), np.eye(16)[12:]
    mean, sd = gaussian_posterior(joint, design, y, 1e-6 * np.eye(4))
    if verb == "regress":
        chains = opflow.regress(prior, x, y, noise=1e-3, **QUIET).posterior["u"]
    else:
        filled = opflow.impute(prior, [(x, y)] * 8, noise=1e-3, **QUIET)
        chains = filled.posterior["u"].values.reshape(4, -1, 12)
    assert_posterior(chains, mean[:12], sd[:12], slack=0.02)


def test_correlated_errors_have_the_gaussian_density_draws_and_conditionals():
    index = torch.tensor([[4, 0, 2], [1, 3, -1]])
    roots = torch.randn(2, 2, 3, 3).double()
    noise, extra = roots @ roots.mT + 0.1 * torch.eye(3)
    scale, covariance = torch.tensor([[0.5], [2.0]]).double(), np.zeros((5, 5))
    for rows, block in zip(index, scale[..., None] ** 2 * noise + extra, strict=True):
        own = rows[rows >= 0]
        covariance[np.ix_(own, own)] = block[: len(own), : len(own)]
    loc, value = torch.randn(2, 5).double()
    ours = CorrelatedNormal(loc, scale, Errors(index, noise, extra, torch.float64))
    whole = multivariate_normal(loc, covariance).logpdf(value)
    assert ours.log_prob(value) == pytest.approx(whole)
    for i, term in enumerate(ours.given_the_rest(value)):
        rest = np.arange(5) != i
        others = multivariate_normal(loc[rest], covariance[rest][:, rest]).logpdf(value[rest])
        assert term == pytest.approx(whole - others)
    sd = np.sqrt(np.diag(covariance))
    error = (ours.sample((40_000,)).T.cov().numpy() - covariance) / np.outer(sd, sd)
    assert abs(error).max() < 4.5 * (2 / 40_000) ** 0.5


def test_many_readings_in_blocks_give_nearly_the_same_posterior(monkeypatch):
    prior, x = opflow.MaternGP(HOURS, 4.0, 0.5), np.random.default_rng(0).uniform(0, 11, 60)
    joint = matern(np.r_[HOURS.coords[0], x], 4.0, 0.5)
    y = np.linalg.cholesky(joint)[12:] @ np.random.default_rng(1).normal(size=72)
    mean, sd = gaussian_posterior(joint, np.eye(72)[12:], y, 0.04 * np.eye(60))
    monkeypatch.setattr(regression, "ONE_BLOCK", 10)
    monkeypatch.setattr(regression, "BLOCK", 32)
    result = opflow.regress(prior, x, y, noise=0.2, **QUIET)
    assert result.log_likelihood["y"].dims == ("chain", "draw", "reading")
    assert_posterior(result.posterior["u"], mean[:12], sd[:12], slack=0.25)
