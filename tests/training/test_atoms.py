"""Draws keep the constants, floors and ceilings of the examples, and the report is not fooled."""

import numpy as np
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET, gp_draws, rain, regimes

import pyro_opflow as opflow

pytestmark = pytest.mark.usefixtures("brief")

SMOOTH = gp_draws(600, HOURS.coords[0], 4.0)
SMALL = opflow.PaperFlow("domain", 2, 4, 2, warm_up=25, fine_tuning=0)


@pytest.mark.parametrize("options", [{}, {"noise": None}, {"partition": SMALL}])
@pytest.mark.parametrize("rest", [np.abs(SMOOTH).cumsum(1), rain(600)], ids=["growth", "rain"])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_value_that_never_varies(rest, gaps, options):
    data = np.where(HOURS.coords[0] == 0, 0, np.where(HOURS.coords[0] == 7, 2.5, rest))
    data[np.random.default_rng(0).random(data.shape) < gaps] = np.nan
    draws = opflow.fit(data, **options, **QUIET).sample((1000,))
    assert (draws[:, [0, 7]] - torch.tensor([0, 2.5])).abs().max() < 0.01 * np.nanstd(data)


@pytest.mark.parametrize("partition", ["levels", SMALL])
@pytest.mark.parametrize(
    ("low", "high"), [(-np.inf, 0.3), (-np.inf, 1.5), (-1.5, np.inf), (-0.3, 1.5), (-1.5, 1.5)]
)
def test_floors_and_ceilings_hold_but_rule_nothing_out(low, high, partition):
    data = SMOOTH.clip(low, high)
    prior = opflow.fit(data, partition=partition, **QUIET)
    draws = prior.sample((4000,))
    assert low - 0.06 < draws.min() and draws.max() < high + 0.06
    assert prior.log_prob(SMOOTH[:20]).isfinite().all()
    if partition == "levels":
        for end in low + 0.1, high - 0.1:
            assert (draws < end).double().mean() == pytest.approx((data < end).mean(), abs=0.07)


def test_rounding_makes_no_ceiling():
    data = (3 * SMOOTH).round()
    assert opflow.fit(data, **QUIET).sample((40_000,)).max() > data.max() + 0.5


@pytest.mark.parametrize(
    "limits", [[(0, None), (None, 1), None], {"share": (None, 1), "wet": (0, None)}]
)
def test_limits_differ_by_channel(limits, tmp_path):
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


def test_a_constant_channel_adds_nothing_to_the_report():
    data = regimes(1000)
    alone = opflow.fit(data, HOURS, **QUIET).report
    beside = opflow.fit(np.stack([data, 0 * data + 7], 1), HOURS, **QUIET).report
    assert beside.unscored == 0.5 and alone.unscored == 0
    assert beside.gaussian == pytest.approx(alone.gaussian, abs=1)
    assert beside.gain < alone.gain + 3 * alone.gain_error


@pytest.mark.parametrize("values", [np.abs, np.positive], ids=["floor", "inside"])
def test_exact_zeros_do_not_inflate_the_gain(values):
    """A spike on the zeros could gain several nats for each."""
    rng = np.random.default_rng(0)
    data = values(rng.normal(size=(1500, 6))) * (rng.random((1500, 6)) < 0.4)
    report = opflow.fit(data, **QUIET).report
    assert report.unscored == pytest.approx(0.6, abs=0.05) and "not scored" in str(report)
    truth = 0.4 * 6 * (np.log(2) * (values is np.abs) - np.log(2 * np.pi * np.e) / 2)
    assert report.flow < truth + 0.3 and report.gain < truth + 0.3 - report.gaussian < 1.5


def test_the_report_scores_clipped_noise_by_its_truncated_density():
    data = np.random.default_rng(0).normal(size=(6000, 4)).clip(0)
    report, share = opflow.fit(data, **QUIET).report, 0.48
    assert report.flow == pytest.approx(4 * share * -np.log(np.pi * np.e / 2) / 2, abs=0.2)
    assert report.gain > 0
