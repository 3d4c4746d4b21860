"""Every verb on a coast, on stations and on a ring."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from matplotlib.collections import PathCollection
from pyro.infer import MCMC, NUTS

import pyro_opflow as opflow
from pyro_opflow import Averages, Grid, MaternGP, Points
from pyro_opflow.domains import kernels
from pyro_opflow.training import gating, levels, responding

QUIET = {"seed": 0, "progress": False}
SEA = np.add.outer(np.arange(4), np.arange(5)) > 1
COAST = Grid.from_coords(np.arange(4.0), np.arange(5.0), names=["y", "x"], mask=SEA)
NETWORK = pd.DataFrame(
    np.random.default_rng(0).uniform([45, 175], [50, 185], (12, 2)),
    pd.Index(list("LAKBJCIDHEGF"), name="station"),
    ["lat", "lon"],
)
DOMAINS = {
    "coast": (COAST, [[0.2, 1.7], [2.5, 3.5]]),
    "stations": (Points(NETWORK, sphere=True), [[47.0, -179.0], [48.0, 178.0]]),
    "ring": (Grid((12,), [(0, 11)], periods=[12]), [11.5, -3.2]),
}


def examples(grid, count=300):
    """Calm and wild functions, as a labelled array that says no more than users' files do."""
    generator = np.random.default_rng(count)
    with torch.random.fork_rng():
        torch.manual_seed(count)
        values = MaternGP(grid, 3.0, 1.5).sample((count,)).numpy()
    values = (values.T * generator.choice([0.7, 1.3], count)).T
    array = xr.DataArray(values, grid.dims, ["day", *grid.dims])
    if isinstance(grid, Points):
        array = array.assign_coords({name: ("station", NETWORK[name].values) for name in NETWORK})
    return array


@pytest.fixture(scope="module", params=DOMAINS)
def case(request):
    grid, x = DOMAINS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "SMOOTHNESSES", (1.5,))
        patch.setattr(gating, "COUNTS", (2,))
        patch.setattr(levels, "MAX_STEPS", 50)
        return opflow.fit(examples(grid), grid if any(grid.periods) else None, **QUIET), grid, x


def test_the_data_bring_their_domain_and_it_is_saved(case, tmp_path):
    prior, grid, x = case
    assert prior.grid == grid and prior.event_shape == grid.shape
    prior.save(tmp_path / "prior")
    loaded, u = opflow.load(tmp_path / "prior"), prior.sample((3,))
    assert loaded.grid == grid and str(loaded.grid.dims) == str(grid.dims)
    assert torch.equal(loaded.log_prob(u), prior.log_prob(u))
    assert torch.equal(loaded.residual(x).stddev, prior.residual(x).stddev)
    through = dist.TransformedDistribution(prior.base_dist, prior.transforms)
    torch.testing.assert_close(through.log_prob(u), prior.log_prob(u), rtol=1e-3, atol=1e-2)


def test_a_regression_agrees_with_weighted_draws_and_is_plotted(case):
    prior, grid, x = case
    y, u = torch.tensor([0.8, -0.3]), prior.sample((20_000,))
    errors = prior.residual(x).covariance_matrix + 0.4**2 * torch.eye(2)
    weights = dist.MultivariateNormal(y, errors).log_prob(prior.at(u, x)).softmax(0)
    result = opflow.regress(prior, x, y, noise=0.4, **QUIET)
    mean = result.posterior["u"].mean(["chain", "draw"]).values
    np.testing.assert_allclose(mean, torch.tensordot(weights, u, 1), atol=0.15)
    assert np.isnan(mean).sum() == np.prod(grid.shape) - grid.size
    ax = opflow.plot(result, truth=examples(grid, 1)[0]).axes[0]
    assert isinstance(ax.collections[0], PathCollection) == isinstance(grid, Points)
    assert grid.mask is None or ax.collections[0].levels == [0.5]


def test_gaps_are_filled_whatever_the_order_of_the_data(case):
    prior, grid, _ = case
    data = examples(grid, 3)
    gappy = data.where(np.arange(data[0].size).reshape(grid.shape) % 4 != 3)
    mixed = gappy.isel({data.dims[-1]: slice(None, None, -1)})
    filled = opflow.fill(prior, mixed, noise=0, **QUIET).sel(data.indexes)
    assert (filled.isnull() == data.isnull()).all()
    xr.testing.assert_equal(filled.where(gappy.notnull()), gappy)
    result = opflow.impute(prior, gappy, noise=0, **QUIET)
    draws = result.posterior["u"].values.reshape(-1, *data.shape)
    assert not (abs(draws.mean(0) - filled) > 0.35 * draws.std(0) + 1e-4).any()
    assert abs(filled - data).max() < 2 and opflow.plot(result, select={"function": 0})
    evidence = opflow.log_evidence(prior, data, noise=0, **QUIET)
    np.testing.assert_allclose(evidence, prior.log_prob(data), rtol=1e-4)


def test_it_can_be_checked(case):
    prior, grid, _ = case
    found = opflow.check(prior, examples(grid, 8), readings=2, **QUIET)
    assert found.coverage > 0.75 and found.ratio < 1.15 and found.plot()


def test_it_moves_to_other_points(case):
    prior, grid, x = case
    places = np.r_[grid.points, np.reshape(x, (2, -1))]
    ours, theirs = prior.on(Points(places)).sample((4000,)), prior.sample((4000,))
    np.testing.assert_allclose(ours[:, :-2].T.cov(), grid.flatten(theirs).T.cov(), atol=0.15)
    assert (ours[:, -2:] - prior.at(grid.unflatten(ours[:, :-2]), x)).std() < 0.5


@pytest.mark.parametrize("name", ["coast", "stations"])
def test_covariates_and_lags(name, untrained, monkeypatch):
    grid, _ = DOMAINS[name]
    forcing, values = examples(grid, 200), 0.3 * examples(grid, 201)[:200].values
    for day in range(1, 200):
        values[day] += 0.7 * values[day - 1] + forcing.values[day]
    monkeypatch.setattr(responding, "MAX_STEPS", 25)
    prior = opflow.fit(values, grid, covariates={"forcing": forcing}, lags=1, **QUIET)
    series = prior.series(3, {"forcing": forcing[5:8]}, values[4:5])
    draws = series.sample((200,))
    assert series.log_prob(draws).isfinite().all()
    assert np.nanstd(draws.mean(0).numpy() - values[5:8]) < 0.5 * np.nanstd(values)
    gappy = values[:5].copy()
    gappy[2, ..., -1] = np.nan
    filled = opflow.fill(prior, gappy, covariates={"forcing": forcing[:5]}, noise=0, **QUIET)
    np.testing.assert_allclose(filled, values[:5], atol=0.8)


def test_stations_become_a_map_with_their_own_covariance(untrained):
    grid = DOMAINS["stations"][0]
    prior = opflow.fit(MaternGP(grid, 3.0, 1.5).sample((3000,)), grid, **QUIET)
    chart = prior.on(Grid((6, 8), [(45, 50), (175, 185)]))
    assert chart.grid.sphere and chart.grid.names == ("lat", "lon")
    truth = MaternGP(chart.grid, 3.0, 1.5).correlation(chart.grid.points)
    np.testing.assert_allclose(chart.sample((4000,)).flatten(1).T.cov(), truth, atol=0.3)


def test_a_finer_grid_keeps_the_coast(untrained):
    prior = opflow.fit(examples(COAST), **QUIET)
    finer = prior.on(Grid((7, 9), [(0, 3), (0, 4)]))
    assert (finer.sample()[::2, ::2].isfinite().numpy() == SEA).all()
    with pytest.raises(ValueError, match="masked cell"):
        prior.on(Points([[0, 0], [3, 3]]))


def test_land_takes_no_reading_unless_the_mask_is_given(untrained):
    data = examples(COAST)
    prior = opflow.fit(data, **QUIET)
    for call in (
        lambda: opflow.regress(prior, [[0, 0]], [1.0], noise=0.1),
        lambda: opflow.impute(prior, data[:2].fillna(0)),
    ):
        with pytest.raises(ValueError, match="masked cell"):
            call()
    with pytest.warns(UserWarning, match="follows the neighbours"):
        whole = opflow.fit(data, COAST.replace(mask=SEA | True), **QUIET)
    assert whole.sample().isfinite().all()


def test_longitudes_that_close_a_circle_have_no_seam(untrained):
    grid = Grid.from_coords([-30, 0, 30], range(-180, 180, 60), names=["lat", "lon"], sphere=True)
    prior = opflow.fit(examples(grid), **QUIET)
    assert prior.grid == grid
    assert not any(prior.on(Grid.from_coords([-30, 30], [0, 30, 60])).grid.periods)


def test_a_long_table_names_its_stations(untrained):
    grid = DOMAINS["stations"][0]
    data = examples(grid)
    wide, long = data.to_pandas().iloc[:, ::-1], data.to_series()
    priors = [opflow.fit(own, grid, **QUIET) for own in (data.values, wide, long)]
    assert len({float(own.log_prob(data[0])) for own in priors}) == 1
    with pytest.raises(ValueError, match="not those of the points"):
        opflow.fit(wide.rename(columns={"A": "Z"}), grid)


def test_coordinates_outrank_the_numbers_of_stations(untrained):
    data = examples(DOMAINS["stations"][0], 60).assign_coords(station=range(12))
    forcing = data + 0.1 * np.random.randn(*data.shape)
    prior = opflow.fit(data, covariates={"f": forcing}, **QUIET)
    turned, other = (own[0, ::-1].assign_coords(station=range(12)) for own in (data, forcing))
    assert prior.given(f=other).log_prob(turned) == prior.given(f=forcing[0]).log_prob(data[0])
    with pytest.raises(ValueError, match="coordinates along 'station' are not those"):
        prior.given(f=other).log_prob(turned.assign_coords(lat=turned.lat + 0.1))
    with pytest.raises(ValueError, match="in the same order"):
        prior.on(Points(NETWORK[["lon", "lat"]].set_axis(["longitude", "latitude"], axis=1)))


def test_an_axis_with_places_beside_it_stays_an_axis(untrained):
    data = examples(DOMAINS["stations"][0], 60)
    transect = data.assign_coords(station=np.arange(12.0))
    profile = data.assign_coords(lat=0 * data.lat, lon=0 * data.lon).drop_vars("station")
    for own in transect, profile:
        assert isinstance(opflow.fit(own, **QUIET).grid, Grid)


def test_a_model_on_a_coast_with_averages_has_the_exact_posterior():
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1e-3))
        gp = MaternGP(COAST, 3.0 * scale, 1.5)
        u = pyro.sample("u", gp)
        pyro.deterministic("double", 2 * u)
        pyro.sample("y", dist.Normal(gp.at(u, areas), 0.2).to_event(1), obs=y)

    areas, y = Averages([[0, 0], [1, 2]], [[2, 3], [3, 4]]), torch.tensor([1.0, -0.5])
    gp = MaternGP(COAST, 3.0, 1.5)
    design, covariance = gp.at(COAST.unflatten(torch.eye(17)), areas), gp.correlation(COAST.points)
    cross = covariance.float() @ design
    truth = COAST.unflatten(cross @ torch.linalg.solve(design.T @ cross + 0.04 * torch.eye(2), y))
    mean = opflow.sample(model, **QUIET).posterior.mean(["chain", "draw"])
    np.testing.assert_allclose(mean["u"], truth, atol=0.12)
    np.testing.assert_allclose(mean["double"], 2 * mean["u"], atol=1e-5)


def test_pyros_own_sampler_leaves_the_land_alone():
    def model():
        pyro.sample("u", MaternGP(COAST, 1.0, 0.5))

    mcmc = MCMC(NUTS(model, max_tree_depth=2), 3, 3, disable_progbar=True)
    mcmc.run()
    assert ((mcmc.get_samples()["u"].abs() > 0).numpy() == SEA).all()


@pytest.mark.parametrize("sphere", [False, True])
@pytest.mark.parametrize(("name", "ids"), [("StationID", [30, 10, 20]), ("town", list("cab"))])
def test_a_column_of_ids_labels_the_points(sphere, name, ids):
    table = pd.DataFrame({"land": "DE", name: ids, "lat": [52.5, 48, 50], "lon": [13.4, 11, 8]})
    prior = opflow.MaternGP(opflow.Points(table, sphere), 4.0, 1.5)
    assert prior.grid.names == ("lat", "lon")
    result = opflow.impute(prior, pd.DataFrame([[0.1, 0.2, 0.3]], columns=sorted(ids)), **QUIET)
    np.testing.assert_allclose(result.posterior["u"][0, 0, 0], [0.3, 0.1, 0.2], atol=1e-6)
    with pytest.raises(ValueError, match="'id' cannot label the points, as its values repeat"):
        opflow.Points(table[["lat", "lon"]].assign(id=[7, 7, 8]), sphere)


def test_a_table_with_two_columns_of_ids_needs_one_to_be_chosen():
    table = pd.DataFrame({"id": [1, 2, 3], "station_id": [3, 1, 2], "x": [0, 1, 2]})
    with pytest.raises(ValueError, match=r"\['id', 'station_id'\] could each label"):
        opflow.Points(table)
    points = opflow.Points(table.set_index("station_id"))
    assert list(points.labels) == [3, 1, 2] and points.names == ("x",)


def test_a_filtered_table_with_repeated_ids_is_labelled_by_its_names():
    table = pd.DataFrame({"name": list("abcd"), "state_id": [1, 1, 2, 2], "x": [0, 1, 2, 3]})
    assert list(opflow.Points(table[table.name != "b"]).labels) == list("acd")


def test_a_longitude_that_is_counted_the_other_way_gets_a_hint():
    grid = opflow.Grid((3, 3), [(-5, 5), (245, 289)], ["lat", "lon"])
    for domain in grid, opflow.Points(grid.points, names=grid.names):
        prior = opflow.MaternGP(domain, 9.0, 1.5)
        with pytest.raises(ValueError, match="longitude -110 as 250"):
            prior.at(prior.sample(), [[0, -110]])
        with pytest.raises(ValueError, match=r"outside the domain.*289(\.0)?$"):
            prior.at(prior.sample(), [[0, 10]])
