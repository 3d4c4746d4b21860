"""Mishaps that must give the right result, or an error that names the cause."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, NOISE, QUIET, X, Y, assert_posterior, between_points, randomise, regimes
from scipy.stats import truncnorm

import pyro_opflow as opflow

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("name", ["levels", "sparse", "domain", "codomain"])
def test_a_prior_of_format_version_1_opens_whole(name):
    prior = opflow.load(SAVED / f"version_1_{name}.prior")
    white = torch.arange(prior.white_shape.numel()).sin().view(prior.white_shape)
    with np.load(SAVED / "version_1_values.npz") as expected:
        np.testing.assert_allclose(prior.from_white(white), expected[name], atol=1e-4)
        np.testing.assert_allclose(prior.log_prob_at(white), expected[f"{name}_density"], atol=0.01)
        missed = prior.residual(prior.grid.points[:2].mean(0, keepdim=True)).stddev
        np.testing.assert_allclose(missed, expected[f"{name}_residual"], rtol=1e-4)
    assert prior.report.trained_on == 51


def test_a_save_that_is_killed_half_way_leaves_the_old_file(tmp_path):
    path, before = tmp_path / "prior", (SAVED / "version_1_levels.prior").read_bytes()
    path.write_bytes(before)
    # The system kills a process that writes past its limit on file sizes.
    code = """
import resource, signal, sys, torch, pyro_opflow as opflow
prior = opflow.load(sys.argv[1]).to(torch.float64)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
prior.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-Bc", code, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before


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
