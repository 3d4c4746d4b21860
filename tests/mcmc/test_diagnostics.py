"""What the diagnostics make of draws whose faults are known: ``(walker, draw, value)``."""

import arviz as az
import numpy as np
import pytest
import torch
import xarray as xr

from pyro_opflow.mcmc.diagnostics import diagnose, max_rhat

CHAINS, ESS = 4, 400


def figures_of(draws, diverging=None):
    diverging = torch.zeros(draws.shape[:2], dtype=torch.bool) if diverging is None else diverging
    return diagnose(draws[None], diverging[None], CHAINS)


def failing(draws, diverging=None):
    """The values that do not pass."""
    figures = figures_of(draws, diverging)
    passes = (figures.shortfalls(ESS, CHAINS).worst <= 1) & ~figures.undefined
    return (~passes[0]).nonzero()[:, 0].tolist()


def passes_the_usual_tests(draws):
    figures = figures_of(draws)
    return figures.rhat.max() < 1.01 and figures.ess.min() > ESS


@pytest.mark.parametrize("count", [1, 128, 65_536])
def test_no_count_of_values_excuses_an_r_hat_above_1_02(count):
    assert 1.01 <= max_rhat(ESS, CHAINS, count) < 1.02


def test_r_hat_and_ess_agree_with_arviz():
    draws = torch.randn(120, 20, 5).double()
    draws[..., 1] += torch.randn(120, 1)
    draws[:30, :, 2] += 0.5
    draws[:30, :, 3] *= 2
    draws[..., 4] = draws[..., 4].cumsum(-1).round()
    ours = figures_of(draws)
    data = xr.Dataset({"u": (("chain", "draw", "value"), draws.view(CHAINS, -1, 5).numpy())})
    np.testing.assert_allclose(ours.rhat[0], az.rhat(data)["u"], atol=1e-3)
    np.testing.assert_allclose(ours.ess[0], az.ess(data)["u"], rtol=0.1)


@pytest.mark.parametrize(("walkers", "length"), [(32, 26), (64, 14), (256, 12)])
def test_independent_draws_of_thousands_of_values_pass(walkers, length):
    draws = torch.randn(walkers, length, 3000)
    draws[..., :1000] /= torch.randn(walkers, length, 1000)  # Cauchy.
    draws[..., -100:] = draws[..., -100:] > 1
    assert failing(draws) == []


def test_walkers_that_sit_still_at_exact_draws_fail():
    draws = torch.randn(2000, 1, 2).expand(-1, 12, -1)
    assert passes_the_usual_tests(draws)
    assert failing(draws) == failing(draws + 0.01 * torch.randn_like(draws)) == [0, 1]


def test_a_few_walkers_that_never_move_fail():
    draws = torch.randn(512, 12, 2)
    draws[::25] = draws[::25, :1]
    assert passes_the_usual_tests(draws) and failing(draws)


@pytest.mark.parametrize("one_in", [2, 20])
def test_modes_that_no_walker_crosses_fail_though_each_chain_has_both(one_in):
    draws = torch.randn(1280, 12, 3)
    draws[::one_in, :, 1] += 12
    assert passes_the_usual_tests(draws) and failing(draws) == [1]
    assert failing(draws.flatten(0, 1)[torch.randperm(1280 * 12)].view(draws.shape)) == []


def test_so_do_modes_that_lie_apart_in_no_single_value():
    draws = torch.randn(512, 12, 200)
    draws[torch.rand(512) < 0.5] += 0.6
    assert passes_the_usual_tests(draws) and failing(draws)


def test_so_do_modes_that_differ_only_in_width():
    draws = torch.randn(1280, 12, 2)
    draws[::2, :, 0] /= 100
    assert passes_the_usual_tests(draws) and failing(draws) == [0]


@pytest.mark.parametrize("where", [(5, 7), (slice(None), slice(None))], ids=["one", "all"])
def test_nan_fails_and_spoils_no_other_value(where):
    draws = torch.randn(128, 12, 3)
    draws[(*where, 1)] = torch.nan
    assert failing(draws) == [1]


def test_a_drift_of_all_walkers_fails_though_r_hat_passes():
    draws = torch.randn(400, 20, 1) + torch.linspace(0, 1, 20)[:, None]
    assert passes_the_usual_tests(draws) and failing(draws) == [0]


def test_a_constant_value_passes_but_a_run_that_never_moved_fails():
    draws = torch.randn(200, 10, 2) * torch.tensor([1, 0])
    assert failing(draws) == [] and failing(0 * draws) == [0, 1]


def test_divergences_fail_only_where_they_bunch():
    draws = torch.randn(256, 20, 4)
    assert failing(draws, torch.rand(256, 20) < 0.02) == []
    assert failing(draws, (draws[..., 2] < -1.5) & (torch.rand(256, 20) < 0.3)) == [2]


def test_each_problem_is_judged_alone():
    draws = torch.randn(2, 128, 12, 3)
    draws[1, ::2] += 10
    figures = diagnose(draws, torch.zeros(2, 128, 12, dtype=torch.bool), CHAINS)
    assert (figures.shortfalls(ESS, CHAINS).worst.amax(1) > 1).tolist() == [False, True]
