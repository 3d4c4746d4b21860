"""The sampler's parts, on densities that need no Pyro model."""

import arviz as az
import numpy as np
import pytest
import torch
import xarray as xr

from pyro_opflow.inference.convergence import diagnose
from pyro_opflow.inference.langevin import Walkers, langevin
from pyro_opflow.inference.preconditioner import Preconditioner
from pyro_opflow.inference.tempering import next_increment, resample


def evaluator(excess):
    def evaluate(position):
        gradient = torch.func.grad(lambda z: excess(z).sum())(position)
        return Walkers(position, excess(position), gradient, position)

    return evaluate


def identity(problems, size):
    white = torch.randn(problems, 50, size).double()
    return Preconditioner.fit(white, -white, [])


def test_adjusted_steps_keep_each_problems_target_under_a_poor_preconditioner():
    # The first problem is the logarithm of a Gamma(2, 1), and the second the standard normal.
    evaluate = evaluator(lambda z: (2 * z - z.exp() + z**2 / 2).sum(-1))
    gamma = torch.distributions.Gamma(2.0, 1.0).sample((2, 10_000, 1)).log()
    walkers = evaluate(torch.stack([gamma, torch.randn_like(gamma)]).double())
    start, beta, angle = walkers.position, torch.tensor([1.0, 0.0]), torch.full((2, 1, 1), 1.1)
    for _ in range(20):
        walkers, _ = langevin(walkers, evaluate, beta, identity(2, 1), angle, 2, adjust=True)
    assert (walkers.position != start).double().mean() > 0.9
    error = 4.5 / 20_000**0.5
    assert walkers.position[0].exp().mean() == pytest.approx(2, abs=error * 2**0.5)
    assert walkers.position[0].var() == pytest.approx(np.pi**2 / 6 - 1, abs=error * 1.2)
    assert walkers.position[1].var() == pytest.approx(1, abs=error * 2**0.5)


def test_one_unadjusted_step_is_preconditioned_sgld():
    evaluate, h = evaluator(lambda z: 3 * z.sum(-1)), 1e-2
    x = torch.randn(1, 50, 1).double()
    preconditioner = Preconditioner.fit(2 * x, -x / 2, [])  # A variance of 4.
    walkers = evaluate(torch.ones(1, 1, 400_000, 1).double())
    moved, _ = langevin(
        walkers, evaluate, torch.ones(1), preconditioner, torch.full((1, 1, 1), h**0.5), 1, False
    )
    assert (moved.position - 1).mean() == pytest.approx(h / 2 * 4 * (3 - 1), rel=0.04)
    assert moved.position.var() == pytest.approx(4 * h, rel=0.02)


@pytest.mark.parametrize("size", [6, 400])
def test_the_preconditioner_is_exact_for_a_gaussian_from_any_points(size):
    design = torch.randn(4, size).double() * torch.tensor([[1e3], [30], [1], [1]]) / size**0.5
    precision, mean = torch.eye(size) + design.T @ design, design.T @ torch.randn(4).double() / 1e3
    x = mean + torch.randn(1, 300, size).double() @ torch.linalg.cholesky(precision).inverse() * 2
    fitted = Preconditioner.fit(x, (mean - x) @ precision, [])
    torch.testing.assert_close(
        fitted.pull_gradient((mean - x) @ precision), -fitted.to_standard(x), atol=0.05, rtol=0.05
    )


def test_blocks_and_shared_coordinates_compose_into_one_consistent_map():
    blocks = [torch.arange(2, 302).reshape(100, 3)]
    x = torch.randn(1, 200, 302).double()
    fitted = Preconditioner.fit(x, -x * torch.rand(302) * 9 + x[..., :1], blocks)
    y, slope = torch.randn(2, 1, 1, 5, 302).double()
    torch.testing.assert_close(fitted.to_standard(fitted.from_standard(y)), y)
    truth = torch.func.grad(lambda y: (fitted.from_standard(y) * slope).sum())(y)
    torch.testing.assert_close(fitted.pull_gradient(slope), truth)


def test_tempering_keeps_the_effective_walkers_asked_for():
    excess = torch.randn(2, 4, 500).double() * torch.tensor([1e6, 0.1])[:, None, None]
    rise = next_increment(excess, torch.ones(2).double(), 250)
    weights = (rise[0] * excess[0]).softmax(-1)
    assert (1 / weights.square().sum(-1)).mean() == pytest.approx(250, rel=0.02)
    assert rise[1] == 1


def test_resampling_is_proportional_within_one():
    weights = torch.tensor([0.0, 0.5, 0.123, 0.377, 0.0]).double()
    counts = resample(weights.log().expand(1, 1, 5), 100).flatten().bincount(minlength=5)
    assert ((counts - 100 * weights).abs() < 1).all()


def test_diagnostics_agree_with_arviz():
    draws = torch.randn(4, 30, 20, 5).double()
    draws[..., 1] += torch.randn(4, 30, 1)
    draws[0, ..., 2] += 0.5
    draws[0, ..., 3] *= 2
    draws[..., 4] = draws[..., 4].cumsum(-1).round()
    ours = diagnose(draws)
    data = xr.Dataset({"u": (("chain", "draw", "value"), draws.flatten(1, 2).numpy())})
    np.testing.assert_allclose(ours.rhat, az.rhat(data)["u"], atol=1e-3)
    np.testing.assert_allclose(ours.ess, az.ess(data)["u"], rtol=0.1)


def test_a_drift_of_all_walkers_fails_though_r_hat_passes():
    figures = diagnose(torch.randn(4, 100, 20, 1) + torch.linspace(0, 1, 20)[:, None])
    assert figures.rhat < 1.01 and figures.ess > 400 and figures.shortfall(400) > 1


def test_a_constant_value_passes_but_a_run_that_never_moved_fails():
    draws = torch.randn(4, 50, 10, 2) * torch.tensor([1, 0])
    assert diagnose(draws).shortfall(400).max() <= 1 < diagnose(0 * draws).shortfall(400).min()
