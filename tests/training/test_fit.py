import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET, gp_draws, matern, rain, regimes
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import pyro_opflow as opflow
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.training import levels
from pyro_opflow.training.gaussian import best_factor
from pyro_opflow.training.validation import arranged, hold_out

DATA = (100 * regimes(60)).round()
AXIS = HOURS.coords[0]


def test_the_flow_closes_most_of_the_gap_from_a_gaussian_to_the_truth(learned):
    unseen = regimes(3000, seed=10)
    calm = multivariate_normal(1.5 * np.sin(np.pi * AXIS / 11), 0.09 * matern(AXIS, 6.0))
    rough = multivariate_normal(np.zeros(12), 0.64 * matern(AXIS, 1.5))
    truth = logsumexp([calm.logpdf(unseen), rough.logpdf(unseen)], 0, b=0.5).mean()
    gaussian = multivariate_normal(unseen.mean(0), np.cov(unseen.T)).logpdf(unseen).mean()
    flow, report = learned.log_prob(unseen).mean().item(), learned.report
    assert gaussian + 0.75 * (truth - gaussian) < flow < truth + 0.1
    assert report.gaussian == pytest.approx(gaussian, abs=1)
    assert report.gain == pytest.approx(flow - gaussian, abs=4 * report.gain_error)
    assert report.trained_on + report.held_out == 1500


def test_a_smooth_gaussian_process_is_learned_from_fewer_examples_than_points(brief):
    points = np.linspace(0, 1, 100)
    prior = opflow.fit(gp_draws(80, points, 0.5), **QUIET)
    unseen = gp_draws(500, points, 0.5, seed=1)
    truth = multivariate_normal(cov=matern(points, 0.5)).logpdf(unseen).mean()
    assert truth - 4 < prior.log_prob(unseen).mean() < truth


@pytest.mark.parametrize(
    "held",
    [
        lambda: DATA.tolist(),
        lambda: DATA.astype(int),
        lambda: np.asfortranarray(DATA.astype("f4")),
        lambda: list(torch.tensor(DATA)),
        lambda: torch.tensor(DATA, requires_grad=True),
        lambda: pd.DataFrame(DATA, columns=AXIS).astype("Int64"),
        lambda: pd.DataFrame(DATA, columns=AXIS.astype(str)).iloc[:, np.r_[5:12, 0:5]],
        lambda: xr.DataArray(DATA, {"hour": AXIS}, ("day", "hour")).roll(hour=3, roll_coords=True),
    ],
)
def test_every_container_gives_the_same_prior(held, untrained):
    prior, clean = opflow.fit(held(), **QUIET), opflow.fit(DATA, **QUIET)
    assert prior.dtype == torch.float32
    torch.testing.assert_close(prior.log_prob(DATA), clean.log_prob(DATA), atol=0.02, rtol=0)


def test_labels_become_the_grid_and_the_channels(untrained):
    array = xr.DataArray(DATA, {"hour": AXIS}, ("day", "hour"))
    prior = opflow.fit(xr.Dataset({"small": array / 1e6, "large": array[::-1] * 1e6}), **QUIET)
    assert (prior.grid, prior.channels) == (HOURS, ("small", "large"))
    spread = prior.sample((2000,)).double().std((0, 2)).numpy()
    np.testing.assert_allclose(spread, [DATA.std() / 1e6, DATA.std() * 1e6], rtol=0.25)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_only_the_jacobian(unit, brief):
    plain, scaled = opflow.fit(DATA, **QUIET), opflow.fit(DATA * unit, **QUIET)
    shifted = scaled.log_prob(DATA * unit) + 12 * np.log(unit)
    torch.testing.assert_close(shifted, plain.log_prob(DATA), atol=0.02, rtol=0)


def test_a_seed_fixes_the_result_and_leaves_global_state_alone(brief):
    state = torch.get_rng_state()
    with torch.no_grad():
        first, second = (opflow.fit(regimes(400), **QUIET) for _ in range(2))
    assert first.report == second.report and first.report.gain > 0
    assert torch.equal(state, torch.get_rng_state())
    assert torch.distributions.Distribution._validate_args


def test_limits_hold_and_constant_points_stay_nearly_constant(brief):
    data = regimes(200).clip(0)
    data[:, 0] = 0
    prior = opflow.fit(data, limits=(0, None), **QUIET)
    draws = prior.sample((2000,))
    assert draws.min() >= 0 and draws[:, 0].max() < 0.1
    assert prior.log_prob(data).isfinite().all() and prior.log_prob(draws).isfinite().all()
    assert not prior.support.check(-draws).any()


def test_empty_rows_are_left_out_aloud(untrained):
    with pytest.warns(UserWarning, match="left out 2 examples"):
        prior = opflow.fit(np.vstack([np.full((2, 12), np.nan), DATA]), **QUIET)
    assert prior.report == opflow.fit(DATA, **QUIET).report


def held_out(values, groups=None):
    order, kinds = arranged(values, groups)
    return hold_out(kinds)[order.argsort()]


def test_copies_are_held_out_together():
    held = held_out(torch.randn(40, 3).repeat(2, 1))
    assert held.any() and torch.equal(held[:40], held[40:])


def test_a_function_that_recurs_often_is_on_both_sides():
    dry = torch.arange(1000) < 600
    held = held_out(torch.randn(1000, 3) * ~dry[:, None])
    assert dry[held].double().mean() == pytest.approx(0.6, abs=4.5 * (0.24 / 150) ** 0.5)


def test_groups_are_held_out_whole():
    held = held_out(torch.randn(70, 3), torch.arange(70) // 7).view(10, 7)
    assert held.any() and (held == held[:, :1]).all()


def test_rain_keeps_its_zeros_its_range_and_its_wet_spells(brief):
    data = rain(1500)
    prior = opflow.fit(data, HOURS, **QUIET)
    draws = prior.sample((20_000,)).numpy()
    wet, ours = data > 0.01, draws > 0.01
    assert ours.mean() == pytest.approx(wet.mean(), abs=0.03)
    assert (ours[:, 1:] & ours[:, :-1]).mean() == pytest.approx(
        (wet[:, 1:] & wet[:, :-1]).mean(), abs=0.03
    )
    np.testing.assert_allclose(
        np.quantile(draws, [0.9, 0.99]), np.quantile(data, [0.9, 0.99]), rtol=0.25
    )
    assert draws.min() > -0.05 and draws.max() < 3 * data.max()
    assert prior.log_prob(data).isfinite().all() and prior.log_prob(draws).isfinite().all()


def test_a_constant_channel_beside_rain_has_a_density(brief):
    data = np.stack([rain(100), np.zeros((100, 12)), np.full((100, 12), 7.0)], 1)
    prior = opflow.fit(data, HOURS, limits=(0, None), **QUIET)
    assert prior.log_prob(data).isfinite().all()
    assert (prior.sample((100,))[:, 2] - 7).abs().max() < 0.05


@pytest.mark.slow
def test_thirty_examples_do_as_well_as_a_gaussian_process():
    prior, unseen = (
        opflow.fit(gp_draws(30, AXIS, 4.0), HOURS, **QUIET),
        gp_draws(2000, AXIS, 4.0, 1),
    )
    truth = multivariate_normal(cov=matern(AXIS, 4.0)).logpdf(unseen).mean()
    assert prior.log_prob(unseen).mean() > truth - 2


def spoiled(value):
    data = DATA.copy()
    data[3, 7] = value
    return data


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (DATA[0], {}, r"must be \(n"),
        (DATA[:4], {}, "at least 10 different"),
        (DATA[:0], {}, "at least 10 different"),
        (np.ones((50, 12)), {}, "at least 10 different"),
        (DATA, {"grid": opflow.Grid(11)}, r"shape \(n, 11\)"),
        (DATA.reshape(60, 2, 6), {}, "cannot tell channels from axes"),
        (xr.DataArray(DATA.reshape(60, 2, 6), dims=["n", "a", "b"]), {}, "cannot tell the axes"),
        (spoiled(np.inf), {}, "in function 3 at x = 0.636364 is infinite"),
        (DATA, {"noise": -1}, "not negative"),
        (DATA, {"noise": [1, 2]}, "one per channel"),
        (DATA, {"noise": {"a": 1}}, "the channels are"),
        (DATA, {"groups": [1, 2]}, "each of 60 examples"),
        (DATA, {"groups": np.arange(60) % 2}, "at least 4 groups"),
        (DATA, {"groups": np.arange(60).clip(max=9)}, "one group holds 51"),
        ([([0, 1], [1, 2, 3])] * 20, {}, "function 0 has 2 points"),
        ([([0, 1], [1, np.inf])] * 20, {}, "in function 0 at x = 1 is infinite"),
        ([([0, 2], [1, 2])] * 20, {"grid": opflow.Grid(5)}, "outside the domain"),
        ([[1, 2], [1]], {}, "rows of one length"),
        (DATA * 1j, {}, "real numbers"),
        (pd.DataFrame(DATA).assign(note=1.0), {}, "column 'note'"),
        (DATA, {"limits": (0, None)}, "outside the limits"),
        (DATA, {"limits": (1, 0)}, "low < high"),
        (DATA + 1e12, {}, "cannot resolve"),
        (np.zeros((12, 70_000)), {}, "limit is 65,536"),
        (np.zeros((12, 5)), {"partition": "squares"}, "partition must be"),
    ],
)
def test_bad_data_are_refused_before_training(data, options, cause, monkeypatch):
    monkeypatch.setattr(levels.Levels, "learn", None)
    with pytest.raises(ValueError, match=cause):
        opflow.fit(data, **options, **QUIET)


def test_solar_days():
    days = opflow.datasets.solar()
    assert days.dims == ("day", "hour") and days.shape == (1405, 96)
    assert days.min() == 0 and days.max() < 1400
    assert 11 <= days.mean("day").idxmax() <= 12.5


def test_a_fine_level_follows_its_neighbours_alone_unless_far_values_tell_more():
    days = torch.tensor(opflow.datasets.solar().values[:, 28:68] / 300).double()
    order = Ordering(opflow.Grid(40), 1).coarse_to_fine(40)
    sites, noise = torch.stack([0 * order, order / 39], 1).double(), torch.full((40,), 1e-2)
    mirrored = days + days.flip(1) + 0.05 * torch.randn_like(days)
    for values, for_flow, is_local in (
        (days, True, True),
        (days, False, False),
        (mirrored, True, False),
    ):
        tril = best_factor(values[:, order], sites, noise, torch.arange(len(days)), for_flow)
        assert ((tril.inverse()[20].abs() > 1e-8).sum() == 5) == is_local
