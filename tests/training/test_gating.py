"""The mixture that the default flow starts from."""

import numpy as np
import pytest
import torch
from examples import ARCH, HOURS, QUIET, gp_draws, matern
from scipy.stats import multivariate_normal, norm

import pyro_opflow as opflow
from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.gate import Forecast
from pyro_opflow.training.levels import BINS, Levels

AXIS = HOURS.coords[0]


@pytest.fixture(autouse=True)
def small_searches(monkeypatch):
    """In place of the usual fixture: the whole search for a mixture, and no network."""
    monkeypatch.setattr(Levels, "learn", lambda *_: None)


def test_a_gate_has_its_mixtures_quantiles():
    weights, means, sd = np.array([0.3, 0.7]), np.array([-1.5, 0.8]), np.array([0.5, 0.6])
    forecast = Forecast(
        torch.tensor(weights), *(torch.tensor(own)[:, None] for own in (means, sd**2))
    )
    white = torch.linspace(-2.5, 2.5, 41, dtype=torch.float64)[:, None]
    values = Spline(forecast.parameters(BINS))(white).numpy()
    assert abs(norm.cdf(values, means, sd) @ weights - norm.cdf(white[:, 0])).max() < 0.025


def test_few_examples_of_three_regimes_are_learned_with_no_network():
    means, sizes = np.outer([-2, 0, 2], ARCH), np.array([0.2, 0.6, 0.3])
    kinds = np.random.default_rng(0).integers(3, size=1300)
    curves = means[kinds] + sizes[kinds, None] * gp_draws(1300, AXIS, 2.0)
    prior, unseen = opflow.fit(curves[:300], **QUIET), curves[300:]
    parts = zip(means, sizes, strict=True)
    truth = sum(multivariate_normal(m, s**2 * matern(AXIS, 2.0)).pdf(unseen) for m, s in parts) / 3
    gaussian = multivariate_normal(curves.mean(0), np.cov(curves.T)).logpdf(unseen).mean()
    gain = float(prior.log_prob(unseen).mean()) - gaussian
    assert gain > 0.75 * (np.log(truth).mean() - gaussian)


@pytest.mark.parametrize("count", [60, 600])
def test_gaussian_examples_get_no_gate(count):
    assert not opflow.fit(gp_draws(count, AXIS, 3.0), **QUIET).transform.levels
