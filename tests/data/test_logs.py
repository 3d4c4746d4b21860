import numpy as np
import pandas as pd
import pytest
from examples import QUIET

import pyro_opflow as opflow
from pyro_opflow.data.functions import read_functions

CLOCK = opflow.Grid.from_coords(pd.timedelta_range("0h", periods=24, freq="h"))


def hourly(start, days, zone="Europe/Rome"):
    """Each reading is the hour on the local clock."""
    stamps = pd.date_range(start, periods=24 * days, freq="h", tz=zone, name="when")
    return pd.Series(stamps.hour + 0.0, stamps, name="kW")


@pytest.fixture(scope="module")
def ramp():
    return opflow.MaternGP(CLOCK, "3h", 1.5, mean=np.arange(24.0), variance=1e-4)


@pytest.mark.parametrize("start", ["2024-03-29", "2024-10-25"])
@pytest.mark.parametrize("zone", ["Europe/Rome", None])
def test_a_log_comes_back_whole_through_a_change_of_clocks_and_a_missing_day(ramp, start, zone):
    log = hourly(start, 5, zone)
    kept = log.drop(log.index[np.r_[5, 45:75]]).sample(frac=1, random_state=0)
    kept[log.index[100]] = np.nan
    filled = opflow.fill(ramp, opflow.Log(kept), **QUIET)
    pd.testing.assert_series_equal(filled, log, atol=0.05, check_freq=False)
    assert filled[kept.dropna().index].equals(kept.dropna())


def test_sensors_may_be_columns_or_an_index_level(ramp):
    wide = pd.DataFrame({"b": hourly("2024-10-26", 3), "a": hourly("2024-10-26", 3)})
    gappy = wide.drop(wide.index[20:30]).assign(a=lambda own: own.a.mask(own.a == 7))
    found = opflow.fill(ramp, opflow.Log(gappy), **QUIET)
    pd.testing.assert_frame_equal(found, wide, atol=0.05, check_freq=False)
    for turn in lambda own: own, lambda own: own.swaplevel():
        found = opflow.fill(ramp, opflow.Log(turn(gappy.stack().dropna())), **QUIET)
        pd.testing.assert_series_equal(found, turn(wide.stack()).sort_index(), atol=0.05)


@pytest.mark.parametrize("start", ["00:00", "00:30"])
def test_stamps_that_are_a_little_off_count_for_the_nearest_step(start):
    log = hourly(f"2024-01-01 {start}", 3, None)
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, len(log)), "s")
    read = read_functions(opflow.Log(log.set_axis(log.index + jitter)), None, learns=True)
    assert read.is_complete and (read.values == np.arange(24)).all() and len(read.values) == 3


def test_weeks_start_on_monday_and_columns_beside_a_sensor_level_are_channels():
    log = hourly("2024-01-03", 14, None).to_frame().assign(volts=230.0)
    read = read_functions(opflow.Log(pd.concat({"A": log}), "7D"), None, learns=True)
    assert read.channels == ("kW", "volts") and read.grid.shape == (168,)
    assert read.labels.get_level_values("date").day.tolist() == [1, 8, 15]


def test_a_prior_learns_from_a_log_with_its_calendar_and_fills_it(untrained):
    base, rng = hourly("2024-01-01", 30)[::6], np.random.default_rng(0)
    truth = pd.DataFrame({name: base + level for name, level in [("a", 0), ("b", 50)]})
    truth += rng.normal(size=truth.shape)
    log = opflow.Log(truth.drop(truth.index[40:44]))
    prior = opflow.fit(log, covariates=log.calendar, lags=1, **QUIET)
    filled = opflow.fill(prior, log, covariates=log.calendar, **QUIET)
    assert prior.covariates == ("date", "sensor") and (filled - truth).abs().max().max() < 5
    assert prior.series(2, log.calendar[:2], before=log).sample().shape == (2, 2, 4)
    weather = pd.DataFrame({"rain": rng.normal(size=40)}, pd.date_range("2023-12-30", periods=40))
    assert opflow.fit(log, covariates=weather, **QUIET).covariates == ("rain",)


def test_one_sensor_keeps_its_name_in_the_calendar_and_tomorrow_is_a_gap(untrained):
    base, rng = hourly("2024-01-01", 21)[::6], np.random.default_rng(0)
    two = pd.DataFrame({"a": base, "b": base + 50}) + rng.normal(size=(len(base), 2))
    both, one = opflow.Log(two[:-4]), opflow.Log(two[["b"]][:-4].reindex(two.index))
    prior = opflow.fit(both, covariates=both.calendar, **QUIET)
    assert (opflow.fill(prior, one, covariates=one.calendar, **QUIET).b - two.b).abs().max() < 8
    assert opflow.fit(one, covariates=one.calendar, **QUIET).covariates == ("date",)


@pytest.mark.parametrize(
    ("zone", "name"),
    [("Asia/Tokyo", "Asia/Tokyo"), ("dateutil/Asia/Tokyo", "Asia/Tokyo"), ("+09:00", "UTC.09:00")],
)
def test_a_prior_refuses_a_log_on_another_clock(untrained, tmp_path, zone, name):
    log = hourly("2024-01-01", 12, zone)[::6] + np.random.default_rng(0).normal(size=48)
    opflow.fit(opflow.Log(log), **QUIET).save(tmp_path / "prior")
    prior, gappy = opflow.load(tmp_path / "prior"), log[:8].mask(np.arange(8) == 2)
    for own in prior, prior.on(prior.grid.clocked(None)):
        with pytest.raises(ValueError, match=f"is UTC, but .* in {name}"):
            opflow.fill(own, opflow.Log(gappy.tz_convert("UTC")), **QUIET)
    for same in gappy.tz_convert("Asia/Seoul"), gappy.tz_localize(None):
        assert opflow.fill(prior, opflow.Log(same), **QUIET).iloc[2] == pytest.approx(12, abs=3)


def test_mistakes_are_named(gp, ramp):
    log = hourly("2024-01-01", 3)
    for call, cause in [
        (lambda: opflow.Log(log.reset_index()), "set_index"),
        (lambda: opflow.Log(log.to_frame().assign(status="ok")), "'status' holds text.*drop it"),
        (lambda: opflow.Log(log.astype(object).mask(log == 3, "?").to_frame()), "'kW'.*to_numeric"),
        (
            lambda: opflow.fit(pd.concat({"A": log.to_frame().assign(arm="B")})),
            "'arm'.*covariates=",
        ),
        (lambda: opflow.fit(log.to_frame()), r"^to cut .* opflow\.Log"),
        (lambda: opflow.fit(log.to_frame().assign(volts=1.0)), r"^to cut .* opflow\.Log"),
        (lambda: opflow.fill(ramp, log.to_frame().assign(volts=1.0)), r"^to cut .* opflow\.Log"),
        (lambda: opflow.Log(log.set_axis([[None] * 72, log.index])), "row 0 .* its sensor"),
        (lambda: opflow.Log(hourly("2024-03-30", 3).rename(index=str)), "tz_convert"),
        (lambda: opflow.Log(log, 24), "must be a duration"),
        (lambda: opflow.fit(log), r"opflow\.Log"),
        (lambda: opflow.fit(opflow.Log(log, "1h")), "at least two steps"),
        (lambda: opflow.fill(gp, opflow.Log(log)), "grid of even steps"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
