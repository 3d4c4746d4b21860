"""Draws keep the constants, floors and ceilings of the examples, and the report is not fooled."""

import numpy as np
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET, gp_draws, rain, regimes

import pyro_opflow as opflow

SMOOTH = gp_draws(600, HOURS.coords[0], 4.0)
SMALL = opflow.PaperFlow("domain", 2, 4, 2, warm_up=25, fine_tuning=0)


@pytest.mark.parametrize("rest", [np.abs(SMOOTH).cumsum(1), rain(600)], ids=["growth", "rain"])
@pytest.mark.parametrize(
    ("gaps", "options"), [(0, {}), (0.2, {}), (0, {"noise": None}), (0, {"partition": SMALL})]
)
def test_a_value_that_never_varies(rest, gaps, options, untrained):
    data = np.where(HOURS.coords[0] == 0, 0, np.where(HOURS.coords[0] == 7, 2.5, rest))
    data[np.random.default_rng(0).random(data.shape) < gaps] = np.nan
    draws = opflow.fit(data[:100], **options, **QUIET).sample((1000,))
    assert (draws[:, [0, 7]] - torch.tensor([0, 2.5])).abs().max() < 0.01 * np.nanstd(data)


@pytest.mark.parametrize("partition", ["levels", SMALL])
@pytest.mark.parametrize(
    ("low", "high"), [(-np.inf, 0.3), (-np.inf, 1.5), (-1.5, np.inf), (-0.3, 1.5), (-1.5, 1.5)]
)
def test_floors_and_ceilings_hold_but_rule_nothing_out(low, high, partition, brief):
    data = SMOOTH.clip(low, high)
    prior = opflow.fit(data, partition=partition, **QUIET)
    draws = prior.sample((4000,))
    assert low - 0.06 < draws.min() and draws.max() < high + 0.06
    assert prior.log_prob(SMOOTH[:20]).isfinite().all()
    if partition == "levels":
        for end in low + 0.1, high - 0.1:
            assert (draws < end).double().mean() == pytest.approx((data < end).mean(), abs=0.07)


def test_rounding_makes_no_ceiling(untrained):
    data = (3 * SMOOTH).round()
    assert opflow.fit(data, **QUIET).sample((40_000,)).max() > data.max() + 0.5


@pytest.mark.parametrize(
    "limits", [[(0, None), (None, 1), None], {"share": (None, 1), "wet": (0, None)}]
)
def test_limits_differ_by_channel(limits, tmp_path, untrained):
    parts = {"wet": np.exp(SMOOTH), "share": 1 - np.exp(SMOOTH[::-1]), "free": SMOOTH}
    data = xr.Dataset({name: (("n", "x"), values) for name, values in parts.items()})
    opflow.fit(data, limits=limits, **QUIET).save(tmp_path / "prior")
    prior = opflow.load(tmp_path / "prior").on(opflow.Grid(23))
    draws = prior.sample((2000,))
    assert draws[:, 0].min() >= 0 and draws[:, 1].max() <= 1
    assert draws[:, 0].max() > 1 and draws[:, 1].min() < 0 and draws[:, 2].min() < -1
    assert prior.support.check(draws).all() and not prior.support.check(draws.roll(1, 1)).any()
    assert prior.support.check(torch.distributions.biject_to(prior.support)(draws)).all()
    assert prior.log_prob(draws).isfinite().all()


def test_a_constant_channel_adds_nothing_to_the_report(brief):
    data = regimes(1000)
    alone = opflow.fit(data, HOURS, **QUIET).report
    beside = opflow.fit(np.stack([data, 0 * data + 7], 1), HOURS, **QUIET).report
    assert beside.unscored == 0.5 and alone.unscored == 0
    assert beside.gaussian == pytest.approx(alone.gaussian, abs=1)
    assert beside.gain < alone.gain + 3 * alone.gain_error


@pytest.mark.parametrize("values", [np.abs, np.positive], ids=["floor", "inside"])
def test_exact_zeros_do_not_inflate_the_gain(values, brief):
    """A spike on the zeros could gain several nats for each."""
    rng = np.random.default_rng(0)
    data = values(rng.normal(size=(1500, 6))) * (rng.random((1500, 6)) < 0.4)
    report = opflow.fit(data, **QUIET).report
    assert report.unscored == pytest.approx(0.6, abs=0.05) and "not scored" in str(report)
    truth = 0.4 * 6 * (np.log(2) * (values is np.abs) - np.log(2 * np.pi * np.e) / 2)
    assert report.flow < truth + 0.3 and report.gain < truth + 0.3 - report.gaussian < 1.5


def test_the_report_scores_clipped_noise_by_its_truncated_density(brief):
    data = np.random.default_rng(0).normal(size=(6000, 4)).clip(0)
    report, share = opflow.fit(data, **QUIET).report, 0.48
    assert report.flow == pytest.approx(4 * share * -np.log(np.pi * np.e / 2) / 2, abs=0.2)
    assert report.gain > 0


@pytest.mark.parametrize("floor", [0.1, 0.101, 0.3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_floor_just_inside_a_limit(floor, dtype, untrained):
    data = (SMOOTH + 1.2).clip(floor).astype(dtype)
    draws = opflow.fit(data, limits=(0.1, None), **QUIET).sample((4000,))
    shares = [0.05, 0.25, 0.5, 0.99]
    np.testing.assert_allclose(np.quantile(draws, shares), np.quantile(data, shares), atol=0.2)


@pytest.mark.parametrize("data", [(SMOOTH + 1).clip(0), rain(600)])
def test_one_reading_beyond_a_floor_leaves_it_a_floor(data, untrained):
    odd = data.copy()
    odd[np.unravel_index(data.argmin(), data.shape)] = -0.001
    first, second = (opflow.fit(own, **QUIET).sample((4000,)).numpy() for own in (data, odd))
    assert second.min() > -0.06
    assert (second < 0.05).mean() == pytest.approx((first < 0.05).mean(), abs=0.04)


@pytest.mark.parametrize("data", [SMOOTH, rain(600)])
def test_a_constant_channel_has_a_little_spread(data, untrained):
    prior = opflow.fit(np.stack([data, 0 * data + 0.1], 1), HOURS, **QUIET)
    assert 0 < prior.residual([0.5]).stddev[1] < 1e-3
    assert prior.log_prob([data[0], 0 * data[0] + 0.1]).isfinite()


def test_rain_at_a_single_point(untrained):
    data = rain(600) * (HOURS.coords[0] == 3)
    draws = opflow.fit(data, **QUIET).sample((4000,))
    assert (draws[:, 3] > 0.05).double().mean() == pytest.approx(
        (data[:, 3] > 0.05).mean(), abs=0.06
    )


@pytest.mark.parametrize("data", [SMOOTH, rain(600)])
def test_constants_stay_constant_on_a_finer_grid(data, untrained):
    data = data * (HOURS.coords[0] > 3)
    prior = opflow.fit(data, **QUIET)
    with torch.inference_mode():
        draws = prior.on(opflow.Grid(23)).sample((2000,))
    assert draws[:, :7].abs().max() < 0.01 and draws.std(0).max() < 1.5 * data.std(0).max()


def test_the_order_of_dry_days_in_groups_changes_nothing(untrained):
    data, weeks = rain(200) * (np.arange(200) % 5 > 0)[:, None], np.arange(200) // 7
    turn = np.random.default_rng(0).permutation(200)
    mixed = opflow.fit(data[turn], groups=weeks[turn], **QUIET)
    assert mixed.report == opflow.fit(data, groups=weeks, **QUIET).report
