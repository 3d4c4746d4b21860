"""Labelled data are read by their labels, wherever they come in."""

import calendar
import datetime
import io

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET, matern, regimes

import pyro_opflow as opflow

pytestmark = pytest.mark.usefixtures("untrained")

VALUES, AXIS = np.arange(36.0).reshape(3, 12), HOURS.coords[0]
ARRAY = xr.DataArray(VALUES, {"hour": AXIS}, ("day", "hour"))
TABLE = pd.DataFrame(VALUES, columns=AXIS.astype(int).astype(str))
MIXED = [ARRAY[:, ::-1], ARRAY.roll(hour=5, roll_coords=True), TABLE.sort_index(axis=1)]


@pytest.mark.parametrize("data", MIXED)
def test_reordered_labels_are_put_in_the_grids_order(data, gp):
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, variance=400)
    u = opflow.impute(prior, data, noise=0.001, **QUIET).posterior["u"]
    np.testing.assert_allclose(u.mean(("chain", "draw")), VALUES, atol=0.01)
    np.testing.assert_array_equal(gp.at(data, AXIS), VALUES)
    torch.testing.assert_close(gp.log_prob(data), gp.log_prob(VALUES))


@pytest.mark.parametrize(
    "axis",
    [AXIS + 1, pd.to_timedelta(AXIS, "h"), pd.date_range("2024-03", periods=12, tz="Asia/Tokyo")],
)
def test_labels_of_other_points_are_refused(axis):
    prior = opflow.MaternGP(opflow.Grid.from_coords(axis), axis[1] - axis[0], 0.5, variance=400)
    own, late = (pd.DataFrame(VALUES, columns=a) for a in (axis, axis + (axis[1] - axis[0])))
    readers = prior.log_prob, lambda u: prior.at(u, axis), lambda u: opflow.fill(prior, u)
    for read in readers:
        read(own)
        with pytest.raises(ValueError, match="other points than the grid's"):
            read(late)


def test_a_range_of_labels_is_kept():
    grid = opflow.fit(pd.DataFrame(regimes(20), columns=range(1, 13)), **QUIET).grid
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


@pytest.mark.parametrize("hold", [pd.DataFrame, xr.DataArray, np.array])
def test_unlabelled_curves_lie_on_the_unit_interval(hold):
    np.testing.assert_allclose(opflow.fit(hold(regimes(20)), **QUIET).grid.coords[0], AXIS / 11)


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
    prior = opflow.fit(pd.DataFrame(regimes(20)[:, :3], columns=axis), **QUIET)
    assert prior.at([5, 6, 7], axis).tolist() == [5, 6, 7]
    with pytest.raises(ValueError, match="time zone"):
        prior.at([5, 6, 7], x)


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
def test_a_table_as_read_csv_returns_it_gives_the_clean_prior(untrained, options):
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
    with pytest.raises(ValueError, match="column '06:00' holds text"):
        opflow.fit(table.assign(**{"06:00": "broken"}))
    with pytest.raises(ValueError, match="pass midnight"):
        opflow.fit(table[["06:00", "12:00", "18:30", "00:00"]])


@pytest.fixture
def ocean(untrained):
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
        "channels are .*'sst'": lambda: opflow.fit(data, limits={"SST": (0, None)}),
        "dimensions are": lambda: opflow.impute(prior, data.rename(lat="y", lon="x")),
        "reading of 17 at .* is far": lambda: opflow.regress(prior, buoy, [[17], [0]], noise=1),
        "reading of -9999": lambda: opflow.impute(prior, data.where(data.lat > 0, -9999)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_rows_of_readings_error_bars_and_correlations_follow_their_points(gp):
    table = pd.DataFrame({"x": [1.0, 4.0, 9.0], "y": [0.5, 1.4, -0.3], "sd": [0.1, 1, 0.3]})
    near = pd.DataFrame(matern(table.x.values, 5.0))

    def draws(x, y, noise, correlation):
        result = opflow.regress(gp, x, y, noise=noise, correlation=correlation, **QUIET)
        return result.posterior["u"].values

    clean, turn = draws(*table.values.T, near.values), [2, 0, 1]
    mixed = table.iloc[turn]
    np.testing.assert_array_equal(draws(table.x, mixed.y, mixed.sd, near.iloc[turn, ::-1]), clean)
    np.testing.assert_array_equal(draws(table.x.values, table.y, mixed.sd.to_xarray(), near), clean)
    named = table.set_axis(list("abc"))
    with pytest.raises(ValueError, match=r"noise is matched .* lacks \[c\]"):
        opflow.regress(gp, named.x, named.y, noise=named.sd.set_axis(list("abd")))
    with pytest.raises(ValueError, match="y has 3 rows, but there are 2 points"):
        opflow.regress(gp, named.x[:2], named.y, noise=named.sd)
    with pytest.raises(ValueError, match="different orders"):
        opflow.regress(gp, [9, 1, 4], table.set_index("x").y, noise=1)


def test_the_index_of_at_follows_its_points(gp):
    table = pd.DataFrame({"x": [0.0, 11.0], "who": [2, 0]}, ["a", "b"])
    assert gp.at(VALUES, table.x, index=table.who[::-1]).tolist() == [24, 11]


def test_hours_from_zero_are_not_put_on_hours_from_one():
    prior = opflow.MaternGP(opflow.Grid.from_coords(AXIS + 1), 4.0, 0.5)
    for call in opflow.impute, lambda prior, data: opflow.fit(data, prior.grid):
        with pytest.raises(ValueError, match=r"labels \[0, 1, .* the grid's, \[1, 2, "):
            call(prior, pd.DataFrame(regimes(20), columns=np.arange(12)))


@pytest.mark.parametrize(
    ("names", "grid"),
    [
        ([f"week{i}" for i in range(1, 13)], None),
        ([f"Visit {i}" for i in range(12)], opflow.Grid(12, [(7, 84)])),
        (list(calendar.month_abbr)[1:], HOURS),
        (list(AXIS * 2), opflow.Grid(12)),
    ],
)
def test_a_prior_remembers_its_columns(names, grid, tmp_path):
    table = pd.DataFrame(regimes(40) + AXIS, columns=names)
    opflow.fit(table, grid, **QUIET).save(tmp_path / "prior")
    prior, mixed = opflow.load(tmp_path / "prior"), table.iloc[:2, np.r_[0, 9:12, 1:9]]
    torch.testing.assert_close(prior.log_prob(mixed), prior.log_prob(table.values[:2]))
    result = opflow.impute(prior, mixed.iloc[:, 1:], noise=0.001, **QUIET)
    np.testing.assert_allclose(result.posterior["u"][0, 0, :, 1:], table.iloc[:2, 1:], atol=0.01)
    truth = opflow.plot(result, truth=mixed.iloc[0], select={"function": 0}).axes[0].lines[-1]
    np.testing.assert_allclose(truth.get_ydata(), table.iloc[0], rtol=1e-6)
    with pytest.raises(ValueError, match="other points"):
        prior.log_prob(table.rename(columns={names[3]: 99 if names[0] == 0 else "week99"}))


def test_months_in_alphabetical_order_are_refused():
    with pytest.raises(ValueError, match="calendar's order"):
        opflow.fit(pd.DataFrame(regimes(20), columns=sorted(calendar.month_abbr[1:])), HOURS)


def test_a_prior_on_an_unnamed_grid_remembers_its_dimensions():
    data = xr.DataArray(regimes(30)[:, :9].reshape(30, 3, 3), dims=("n", "lat", "lon"))
    prior = opflow.fit(data, opflow.Grid((3, 3)), **QUIET)
    torch.testing.assert_close(prior.log_prob(data.transpose()), prior.log_prob(data.values))


def test_a_gaussian_process_matches_its_labelled_arguments():
    lat, lon = pd.Index([10.0, 20, 30], name="lat"), pd.Index([0.0, 5], name="lon")
    grid, field = opflow.Grid.from_coords(lat, lon), xr.DataArray(VALUES[:, :2], [lat, lon])
    for mean in field[::-1].T, field.to_pandas().T, field.to_series()[::-1]:
        np.testing.assert_array_equal(opflow.MaternGP(grid, 9, 1.5, mean=mean).mean, field)
    prior = opflow.MaternGP(
        grid,
        {"lon": 2, "lat": 9},
        1.5,
        mean={"b": field.lat[::-1], "a": 1},
        variance=pd.Series({"b": 4, "a": 9}),
        channels=["a", "b"],
    )
    assert prior.lengthscale.tolist() == [9, 2] and prior.variance[:, 0, 0].tolist() == [9, 4]
    assert prior.mean[:, :, 1].tolist() == [[1, 1, 1], [10, 20, 30]]
    listed = opflow.MaternGP(grid, 9, 1.5, mean=[field, -field[::-1]], channels=2)
    np.testing.assert_array_equal(listed.mean, [field, -field])


def test_groups_follow_their_examples_however_they_are_given():
    ids, family = np.random.default_rng(0).permutation(40), np.arange(40) // 5
    wide = pd.DataFrame(regimes(40), pd.Index(ids, name="id"), pd.Index(AXIS, name="hour"))
    long, named = wide.stack(), pd.Series(family, wide.index)
    clean = opflow.fit(wide, groups=family, **QUIET).report
    for data, groups in [
        (wide, named.sort_index()),
        (wide.stack().to_xarray(), named.to_xarray()),
        (long, named.to_dict()),
        (long, np.repeat(family, 12)),
        (long[::-1], pd.Series(np.repeat(family, 12))[::-1]),
        (wide.values, named),
        (wide, named.to_frame()),
        (long, pd.Series(np.repeat(family, 12), long.index)[::-1]),
        (long.sort_index(), named.sort_index().values),
    ]:
        assert opflow.fit(data, groups=groups, **QUIET).report == clean
    for cause, data, groups in [
        ("either order", long, family),
        ("more than one group", long, np.arange(480) // 7),
        (rf"lacks \[{ids[0]}\]", wide, named[1:]),
    ]:
        with pytest.raises(ValueError, match=cause):
            opflow.fit(data, groups=groups)


def test_a_cut_out_with_rounded_coordinates_has_gaps_elsewhere():
    lat = np.round(np.arange(10.1, 10.85, 0.1), 1)
    prior = opflow.MaternGP(opflow.Grid.from_coords(lat, names=["lat"]), 0.3, 1.5)
    part = xr.DataArray([[1.0, 2.0]], {"lat": lat[2:4].astype("f4")}, ("time", "lat"))
    read = prior.at(part, lat)[0]
    assert read[2:4].tolist() == [1, 2] and read.isnan().sum() == 6


def test_one_level_is_no_axis_and_one_variable_takes_flat_readings():
    coords = {"level": [500.0], "lat": [0.0, 5, 10], "lon": [0.0, 5]}
    data = xr.DataArray(regimes(40)[:, :6].reshape(40, 1, 3, 2), coords, ("time", *coords))
    prior = opflow.fit(data.to_dataset(name="z"), **QUIET)
    assert (prior.grid.names, prior.event_shape) == (("lat", "lon"), (1, 3, 2))
    u = opflow.regress(prior, [[0, 0]], [0.3], noise=0.001, **QUIET).posterior["u"]
    assert float(u[..., 0, 0, 0].mean()) == pytest.approx(0.3, abs=0.001)
    assert (
        opflow.impute(opflow.fit(data, **QUIET), data[:1], noise=0.1, **QUIET).posterior["u"].ndim
        == 5
    )


@pytest.mark.parametrize("names", [("Date (MM/DD)", "km/h"), ("u", "draw")])
def test_names_that_a_result_cannot_hold_are_changed(names, tmp_path):
    prior = opflow.MaternGP(opflow.Grid(4, names=names[1:]), 0.3, 1.5)
    table = pd.DataFrame([[1.0, np.nan, 1, 1]], pd.Index(["07/01"], name=names[0]))
    for result in (
        opflow.impute(prior, table, noise=0.01, **QUIET),
        opflow.regress(prior, [0], [1], noise=0.01, **QUIET),
    ):
        result.to_netcdf(tmp_path / "result.nc")
        assert float(result.posterior["u"][..., 0].mean()) == pytest.approx(1, abs=0.01)


def test_a_list_of_labelled_functions_is_matched_one_by_one(gp):
    rows = [row[::-1] if number % 2 else row for number, row in TABLE.iterrows()]
    for data in rows, [ARRAY[0], ARRAY[1, ::-1], ARRAY[2]]:
        np.testing.assert_array_equal(gp.at(data, AXIS), VALUES)
    rows = [row.mask(row.index == "3") / 36 for row in rows]
    for row, filled in zip(rows, opflow.fill(gp, rows, noise=0.01, **QUIET), strict=True):
        assert filled.index.equals(row.index) and row["2"] < filled["3"] < row["4"]


def test_points_lengths_and_noise_by_name_in_any_container():
    grid = opflow.Grid((2, 2), names=["lat", "lon"])
    prior = opflow.MaternGP(grid, xr.DataArray([1, 2], {"axis": ["lon", "lat"]}), 0.5)
    assert prior.lengthscale.tolist() == [2, 1]
    table = pd.DataFrame({"lon": [1, 0], "lat": [0, 1]}, ["p", "q"])
    for x in {"lat": table.lat, "lon": table.lon[::-1]}, xr.DataArray(table):
        assert prior.at([[0, 1], [2, 3]], x).tolist() == [1, 2]
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["a", "b"])
    noise = pd.DataFrame({"b": [2.0], "a": [1.0]})
    for own in noise, noise.T:
        result = opflow.impute(prior, np.zeros((1, 2, 12)), noise=own, **QUIET)
        assert result.constant_data["noise"].values.tolist() == [1, 2]


def test_tables_that_their_labels_contradict_are_refused(gp):
    square = pd.DataFrame(regimes(12), columns=pd.Index(AXIS, name="hour")).rename_axis("id")
    named = opflow.fit(square.set_axis([f"temp_{i}" for i in range(12)], axis=1), **QUIET)
    clock = pd.DataFrame(regimes(20)[:, :4], columns=["06:00", "12:00", "18:00", "00:00"])
    for cause, call in [
        ("'hour' is an axis", lambda: opflow.fill(gp, square.T)),
        ("'hour' is an axis", lambda: opflow.fill(gp, square.stack().swaplevel())),
        ("other points", lambda: named.log_prob(TABLE.add_prefix("rain_"))),
        ("pass midnight", lambda: opflow.fit(clock, opflow.Grid(4, [(6, 24)]))),
        (
            "x and noise have",
            lambda: opflow.regress(gp, [3, 1], [0, 0], noise=pd.Series({1: 1, 3: 2})),
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    torch.testing.assert_close(named.log_prob(TABLE.add_prefix("TEMP_")), named.log_prob(VALUES))
