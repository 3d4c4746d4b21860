"""Labelled data are read by their labels, wherever they come in."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET

import pyro_opflow as opflow
from pyro_opflow.training.levels import Levels
from pyro_opflow.training.reading import read_examples

VALUES, AXIS = np.arange(36.0).reshape(3, 12), HOURS.coords[0]
ARRAY = xr.DataArray(VALUES, {"hour": AXIS}, ("day", "hour"))
TABLE = pd.DataFrame(VALUES, columns=AXIS.astype(int).astype(str))
MIXED = [ARRAY[:, ::-1], ARRAY.roll(hour=5, roll_coords=True), TABLE.sort_index(axis=1)]


@pytest.mark.parametrize("data", MIXED)
def test_reordered_labels_are_put_in_the_grids_order(data, gp):
    np.testing.assert_array_equal(read_examples(data, HOURS).values, VALUES)
    np.testing.assert_array_equal(gp.at(data, AXIS), VALUES)
    torch.testing.assert_close(gp.log_prob(data), gp.log_prob(VALUES))


@pytest.mark.parametrize(
    "axis",
    [AXIS + 1, pd.to_timedelta(AXIS, "h"), pd.date_range("2024-03", periods=12, tz="Asia/Tokyo")],
)
def test_labels_of_other_points_are_refused(axis):
    prior = opflow.MaternGP(opflow.Grid.from_coords(axis), 1.0, 0.5)
    own, late = (pd.DataFrame(VALUES, columns=a) for a in (axis, axis + (axis[1] - axis[0])))
    readers = prior.log_prob, lambda u: prior.at(u, axis), lambda u: read_examples(u, prior.grid)
    for read in readers:
        read(own)
        with pytest.raises(ValueError, match="other points than the grid's"):
            read(late)


def test_a_range_of_labels_is_kept():
    grid = read_examples(pd.DataFrame(VALUES, columns=range(1, 13)), None).grid
    np.testing.assert_array_equal(grid.coords[0], AXIS + 1)


def test_a_whole_number_selects_by_label_before_position(gp):
    table = pd.DataFrame(VALUES / 36 * [[1], [-1], [1]], [1, 2, 3], AXIS)
    result = opflow.impute(gp, table, noise=0.01, **QUIET)
    for pick, sign in (1, 1), (2, -1), (3, 1), (0, 1), (-2, -1):
        lines = opflow.plot(result, select={"function": pick}).axes[0].lines
        assert np.sign(lines[0].get_ydata()[-1]) == sign


def test_rows_and_transposed_fields(gp):
    np.testing.assert_array_equal(gp.at(TABLE.sort_index(axis=1).iloc[1], AXIS), VALUES[1])
    prior = opflow.MaternGP(opflow.Grid((2, 2), names=["lat", "lon"]), 1, 0.5)
    assert prior.at(xr.DataArray([[0, 1], [2, 3]], dims=("lon", "lat")), [[0, 1]]) == 2


@pytest.mark.parametrize("data", [pd.DataFrame(VALUES), xr.DataArray(VALUES), VALUES])
def test_unlabelled_curves_lie_on_the_unit_interval(data):
    np.testing.assert_allclose(read_examples(data, None).grid.coords[0], AXIS / 11)


@pytest.mark.parametrize(
    "y",
    [
        pd.DataFrame({"heat": [-1.0, -1.0], "wind": [1.0, 1.0]}),
        pd.DataFrame([[-1.0, -1.0], [1.0, 1.0]], index=["heat", "wind"]),
        xr.DataArray([[-1.0, 1.0], [-1.0, 1.0]], {"kind": ["heat", "wind"]}, ("m", "kind")),
    ],
)
def test_readings_go_to_the_channels_that_they_name(y):
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["wind", "heat"])
    noise = pd.Series({"heat": 0.01, "wind": 0.1})
    u = opflow.regress(prior, [2, 7], y, noise=noise, **QUIET).posterior["u"].sel(hour=2)
    np.testing.assert_allclose(u.mean(("chain", "draw")), [1, -1], atol=0.03)
    np.testing.assert_allclose(u.std(("chain", "draw")), [0.1, 0.01], rtol=0.1)
    with pytest.raises(ValueError, match="channels are"):
        opflow.regress(opflow.MaternGP(HOURS, 4, 1.5, channels=["wind", "rain"]), [2, 7], y)


@pytest.mark.parametrize("zones", [("Europe/Paris", None), (None, "Europe/Paris")])
def test_times_with_and_without_a_zone_are_not_mixed(zones):
    axis, x = (pd.date_range("2024-03-01", periods=3, tz=zone) for zone in zones)
    grid = read_examples(pd.DataFrame(np.eye(3), columns=axis), None).grid
    assert grid.locate(axis)[0].tolist() == [0, 86_400, 172_800]
    with pytest.raises(ValueError, match="time zone"):
        grid.locate(x)


def csv_table(**options):
    lines = ["date,station,00:00,06:00,12:00,18:30,"]
    counts = np.random.default_rng(0).integers(100, size=(30, 4))
    lines += [
        f"2024-01-{d + 1:02},north,{','.join(map(str, row))}," for d, row in enumerate(counts)
    ]
    return pd.read_csv(io.StringIO("\n".join([*lines, "2024-01-31,,,,,,"])), **options), counts


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index_col": 0, "parse_dates": True},
        {"parse_dates": [0], "dtype_backend": "numpy_nullable"},
    ],
)
def test_a_table_as_read_csv_returns_it_gives_the_clean_prior(monkeypatch, options):
    monkeypatch.setattr(Levels, "learn", lambda *_: None)
    table, counts = csv_table(**options)
    with pytest.warns(UserWarning, match="'station'"), pytest.warns(UserWarning, match="no value"):
        prior = opflow.fit(table, **QUIET)
    times = pd.to_timedelta([0, 6, 12, 18.5], "h")
    clean = opflow.fit(counts, opflow.Grid.from_coords(times), **QUIET)
    assert prior.grid == clean.grid
    torch.testing.assert_close(prior.log_prob(counts), clean.log_prob(counts))
    for x in ["3:00", "18:30"], [datetime.time(3), datetime.time(18, 30)]:
        assert prior.at([0, 2, 4, 7], x).tolist() == [1, 7]


def test_columns_that_may_be_data_are_never_guessed_at():
    table = csv_table(index_col=0)[0].drop(columns="station")
    with pytest.raises(ValueError, match=r"column 'id' holds numbers.*drop it"):
        opflow.fit(table.assign(id=range(31)))
    with pytest.raises(ValueError, match="column '06:00' must be real numbers"):
        opflow.fit(table.assign(**{"06:00": "broken"}))
    with pytest.raises(ValueError, match="pass midnight"):
        opflow.fit(table[["06:00", "12:00", "18:30", "00:00"]])


@pytest.fixture
def ocean(monkeypatch):
    monkeypatch.setattr(Levels, "learn", lambda *_: None)
    dims, coords = ("time", "lat", "lon"), {"lat": [3.0, 0, -3], "lon": [-3.0, 3]}
    values = np.random.default_rng(0).normal(size=(2, 40, 3, 2))
    data = xr.Dataset({"sst": (dims, 290 + values[0]), "chl": (dims, values[1])}, coords)
    return data, opflow.fit(data, **QUIET)


def test_names_decide_and_wrong_ones_are_refused(ocean):
    data, prior = ocean
    finer = prior.on(opflow.Grid.from_coords([3, 1.5, 0, -3], [-3, 3]))
    buoy = pd.DataFrame({"lon": [-3.0], "id": ["a"], "lat": [3.0]})
    assert finer.grid.names == ("lat", "lon")
    first = data.isel(time=0)
    assert prior.at(first.where(first.lat > 0), buoy)[0] == first.sst.values[0, 0]
    noise = {"chl": 1, "sst": 0.01}
    u = opflow.regress(finer, buoy, pd.Series([291.0], name="sst"), noise=noise, **QUIET).posterior[
        "u"
    ]
    assert float(u.sel(channel="sst", lat=3, lon=-3).mean()) == pytest.approx(291, abs=0.01)
    filled = opflow.impute(finer, data[["sst"]].isel(time=[0]), noise=0.01, **QUIET).posterior["u"]
    np.testing.assert_allclose(
        filled.sel(channel="sst", lat=data.lat)[0, 0, 0], first.sst, atol=0.05
    )
    for cause, call in {
        "columns are": lambda: prior.at(first, pd.DataFrame({"longitude": [0], "latitude": [0]})),
        "channels are": lambda: opflow.impute(prior, data.rename(sst="SST", chl="CHL")),
        "same dimensions": lambda: opflow.fit(data.assign(mask=first.sst > 0)),
        "same order": lambda: prior.on(opflow.Grid.from_coords(data.lon, data.lat)),
        "wraps around": lambda: opflow.fit(
            data.isel(lon=[0, 1, 0]).assign_coords(lon=[170, 179, -172])
        ),
        "all channels alike": lambda: opflow.fit(data, limits={"sst": (0, None), "chl": (0, 9)}),
        "reading of 17 is far": lambda: opflow.regress(prior, buoy, [[17], [0]], noise=1),
        "reading of -9999": lambda: opflow.impute(prior, data.where(data.lat > 0, -9999)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_readings_whose_labels_contradict_their_points_are_refused(gp):
    x = pd.Series([1.0, 2.0], ["a", "b"])
    with pytest.raises(ValueError, match="different orders"):
        opflow.regress(gp, x, x[::-1], noise=1)


def test_repeated_rows_and_clock_digits_change_nothing():
    wide = pd.DataFrame(VALUES[:, :3], columns=["0000", "0030", "0100"])
    long = wide.stack()
    examples = read_examples(pd.concat([long, long[:2]]), None)
    assert examples.scattered is None and examples.values.tolist() == wide.values.tolist()
    assert examples.grid.axes[0].tolist() == [0, 1800, 3600]
