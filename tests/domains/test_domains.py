"""Rings, spheres, coasts and sets of points: their geometry, against closed forms."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.spatial.distance import cdist

import pyro_opflow as opflow
from pyro_opflow import Averages, Grid, MaternGP, Points
from pyro_opflow.domains.ordering import _farthest_first

F64 = {"dtype": torch.float64}
RING = Grid((12,), bounds=[(0, 330)], periods=[360])
SEA = np.add.outer(np.arange(6), np.arange(8)) > 2
COAST = Grid((6, 8), bounds=[(0, 5), (0, 7)], mask=SEA)
GLOBE = Grid.from_coords(np.arange(-75, 90, 30), np.arange(0, 360, 45), sphere=True)


def scatter(count, axes, seed=0):
    return np.random.default_rng(seed).uniform(size=(count, axes))


def on_sphere(places):
    lat, lon = np.radians(places).T
    return np.degrees(np.c_[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def matern(places, lengthscale):
    r = 3**0.5 * cdist(places, places) / lengthscale
    return (1 + r) * np.exp(-r)


def covariance_of(gp):
    root = gp.flatten(gp.from_white(torch.eye(gp.grid.size, **F64).view(-1, *gp.white_shape)))
    return (root.T @ root).numpy()


@pytest.mark.parametrize(
    "grid, embedded",
    [
        (RING, lambda x: on_sphere(np.c_[0 * x, x])),
        (GLOBE, on_sphere),
        (Points(scatter(30, 2) * [180, 720] - 90, sphere=True), on_sphere),
        (Points(100 * scatter(30, 3)), lambda x: x),
        (COAST, lambda x: x),
    ],
)
def test_a_process_has_the_covariance_of_the_chord(grid, embedded):
    gp, truth = MaternGP(grid, 40.0, 1.5, **F64), matern(embedded(grid.points.numpy()), 40)
    np.testing.assert_allclose(covariance_of(gp), truth, atol=1e-8)
    u = gp.sample((3,))
    exact = torch.distributions.MultivariateNormal(0 * gp.flatten(u), torch.tensor(truth))
    torch.testing.assert_close(gp.log_prob(u), exact.log_prob(gp.flatten(u)), rtol=1e-3, atol=1e-3)


def test_many_points_keep_their_covariance_with_a_sparse_factor():
    places = scatter(4200, 2) * [120, 360] - [60, 0]
    gp = MaternGP(Points(places, sphere=True), 20.0, 1.5, **F64)
    chosen = torch.eye(4200, **F64)[::100]
    root = gp.factor.transposed(chosen)
    np.testing.assert_allclose(root @ root.T, matern(on_sphere(places[::100]), 20), atol=0.03)
    near = gp.factor.colour(root)
    truth = matern(on_sphere(places), 20)[::100]
    assert abs(near.numpy() - truth).max() < 0.05


def test_each_next_point_is_the_farthest_from_those_taken():
    points = scatter(200, 3)
    distances = cdist(*[points[_farthest_first(points).argsort()]] * 2)
    for turn in range(1, 200):
        assert distances[turn:, :turn].min(1).argmax() == 0


def test_places_wrap_round_a_period():
    gp, u = MaternGP(RING, 50.0, 1.5, **F64), torch.arange(12, **F64)
    read = gp.at(u, [345.0, -15.0, 705.0, 390.0, 360.0])
    torch.testing.assert_close(read, torch.tensor([5.5, 5.5, 5.5, 1, 0], **F64))
    sd = gp.residual([345.0, 15.0, 375.0]).stddev
    torch.testing.assert_close(sd, sd[:1].expand(3), rtol=1e-4, atol=0)
    hours = Grid.from_coords(pd.timedelta_range("0h", "23h", freq="h"), periods="24h")
    assert MaternGP(hours, "3h", 1.5).at(torch.arange(24.0), ["23:30"]) == 11.5


def test_a_globe_has_no_seam_and_reaches_its_poles():
    gp = MaternGP(GLOBE, 40.0, 1.5, **F64)
    u = gp.sample()
    read = gp.at(u, [[15, -22.5], [90, 45], [15, 405]])
    torch.testing.assert_close(read, torch.stack([u[3, [0, -1]].mean(), u[-1, 1], u[3, 1]]))
    places = np.array([[90, 45], [75, 45]])
    exact = math.sqrt(2 - 2 * matern(on_sphere(places), 40)[0, 1])
    assert float(gp.residual([[88, 45], [90, 50]]).stddev[1]) == pytest.approx(exact, rel=0.1)


def test_masked_cells_hold_nothing_and_lend_nothing():
    mean = np.where(SEA, 2.0, np.nan)
    gp = MaternGP(COAST, 3.0, 1.5, mean=mean, channels=2, **F64)
    u = gp.sample((4,))
    assert (u.isfinite().numpy() == SEA).all() and (gp.mean.isfinite().numpy() == SEA).all()
    torch.testing.assert_close(gp.log_prob(u.nan_to_num(7)), gp.log_prob(u))
    torch.testing.assert_close(gp.at(u, [[0.0, 2.6]])[..., 0], u[..., 0, 3])
    with pytest.raises(ValueError, match="masked cell"):
        gp.at(u, [[0.0, 2.4]])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_interpolation_among_points_is_convex_continuous_and_nearly_exact_for_planes(axes):
    places, x = scatter(300, axes), 0.25 + scatter(50, axes, 1) / 2
    gp, slopes = MaternGP(Points(places), 0.3, 1.5, **F64), np.arange(1.0, axes + 1)
    weights = gp.at(torch.eye(300, **F64), x)
    assert (weights >= 0).all() and torch.allclose(weights.sum(0), torch.ones(50, **F64))
    misses = (places @ slopes) @ weights.numpy() - x @ slopes
    nearest = (places[cdist(x, places).argmin(1)] - x) @ slopes
    assert np.median(abs(misses)) < 0.15 * np.median(abs(nearest))
    u = gp.sample()
    torch.testing.assert_close(gp.at(u, places), u)
    path = torch.linspace(0.5, 0.52, 2000, **F64)[:, None].expand(-1, axes)
    assert gp.at(torch.eye(300, **F64), path).diff().abs().max() < 0.1


def test_the_residual_at_new_places_is_what_interpolation_misses():
    places, x = scatter(20, 2), np.array([[0.5, 0.5], [0.52, 0.5], [1.3, 1.2]])
    gp = MaternGP(Points(places), 0.4, 1.5, **F64)
    misses = np.c_[-gp.at(torch.eye(20, **F64), x).numpy().T, np.eye(3)]
    truth = misses @ matern(np.r_[places, x], 0.4) @ misses.T
    np.testing.assert_allclose(gp.residual(x).covariance_matrix, truth, atol=1e-5)


def test_a_latent_place_has_its_gradient_under_vmap():
    gp = MaternGP(Points(scatter(20, 2)), 0.4, 1.5, **F64)
    u, x = gp.sample(), torch.tensor(scatter(3, 2, 1))[:, None].requires_grad_()
    mapped = torch.vmap(lambda own: gp.at(u, own))(x)
    torch.testing.assert_close(mapped[:, 0], gp.at(u, x[:, 0]))
    assert torch.autograd.gradcheck(lambda own: gp.at(u, own), x[0].detach().requires_grad_())


def test_points_take_their_labels_and_named_columns():
    table = pd.DataFrame({"lon": [2.4, 13.4, -0.1], "lat": [48.9, 52.5, 51.5]}, ["P", "B", "L"])
    gp = MaternGP(Points(table, sphere=True), 5.0, 1.5, **F64)
    u = pd.Series([3.0, 1.0, 2.0], ["L", "P", "B"])
    assert gp.at(u, ["B", "L"]).tolist() == pytest.approx([2, 3])
    assert gp.at(u, {"latitude": [52.5], "longitude": [13.4]}).tolist() == pytest.approx([2])
    np.testing.assert_allclose(covariance_of(gp), matern(on_sphere(table.values[:, ::-1]), 5))


def test_a_labelled_mask_is_matched_by_its_labels():
    grid = Grid.from_coords(range(6), range(8), names=["y", "x"])
    mask = xr.DataArray(SEA, grid.dims, ["y", "x"])
    for own in mask.T[::-1], mask[::-1].rename(y="north", x="east"), mask[::-1].to_pandas():
        assert (grid.replace(mask=own).mask == SEA).all()
    with pytest.raises(ValueError, match="lack points of axis 'y'"):
        grid.replace(mask=mask[1:])
    west = xr.DataArray(SEA, {"lat": GLOBE.coords[0], "lon": (GLOBE.coords[1] + 180) % 360 - 180})
    assert (GLOBE.replace(mask=west.sortby("lon")).mask == SEA).all()


def test_labelled_periods_and_averages_go_by_their_labels():
    periods = pd.Series({"b": 2.0, "a": 5.0})
    assert Grid((3, 3), names=["a", "b"], periods=periods).periods == (5, 2)
    gp, u = MaternGP(RING, 50.0, 1.5), torch.arange(12.0)
    low, high = pd.Series([0, 90], ["a", "b"]), pd.Series([150, 60], ["b", "a"])
    assert gp.at(u, Averages(low, high)).tolist() == pytest.approx([1, 4])
    weights = pd.DataFrame(np.eye(2), ["a", "b"], [0, 180])
    y = pd.Series([2.0, -1.0], ["b", "a"])
    result = opflow.regress(gp, Averages(weights=weights), y, noise=0.01, progress=False)
    assert result.posterior["u"].mean(["chain", "draw"])[[0, 6]].values.round().tolist() == [-1, 2]


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Points([[0, 1], [2, 3], [0, 1]]), "repeated: point = 0 and point = 2"),
        (lambda: Points([[10, 180], [0, 0], [10, -180]], sphere=True), "repeated"),
        (lambda: Points([[90, 10], [0, 0], [90, 70]], sphere=True), "repeated"),
        (lambda: Points([[1, 1], [1, 1]]), "repeated"),
        (lambda: Points([[116, 40], [117, 39]], sphere=True), "117 is past the pole"),
        (lambda: Points([[0, np.nan], [1, 1]]), "point = 0 lacks a coordinate"),
        (lambda: Points(scatter(5, 4)), "one to three"),
        (lambda: Points(scatter(5, 3), sphere=True), "a latitude and a longitude"),
        (lambda: Grid((4, 4), [(0, 91), (0, 9)], sphere=True), "past the pole"),
        (lambda: Grid((4,), [(0, 24)], periods=[20]), "period of 20 is shorter than the axis"),
        (lambda: Grid((4,), [(0, 24)], periods=[24]), "two ends one point"),
        (lambda: Grid((4, 4), [(0, 9), (0, 360)], sphere=True), "two ends one point"),
        (lambda: Grid((4, 4), periods=[2]), "for each of the axes"),
        (lambda: Grid((4, 4), mask=np.ones((4, 3))), "grid's shape"),
        (lambda: Grid((4, 4), mask=np.zeros((4, 4))), "at least 2 cells"),
        (lambda: MaternGP(GLOBE, [10.0, 20.0], 1.5), "share one lengthscale"),
        (lambda: MaternGP(GLOBE, 10.0, 1.5).residual([[95, 0]]), "past the pole"),
        (lambda: MaternGP(Points(scatter(9, 2)), 1.0, 1.5).residual([[9, 0]]), "outside"),
        (lambda: MaternGP(COAST, 1.0, 1.5).residual(Averages([[0, 0]], [[1, 0]])), "wholly"),
        (lambda: MaternGP(COAST, 1.0, 1.5).residual(Averages([[4, 4]], [[6, 5]])), "outside"),
        (lambda: MaternGP(COAST, 1.0, 1.5).residual(Averages([[4, 4]], [[3, 5]])), "low <= high"),
        (lambda: MaternGP(Points(scatter(9, 2)), 1.0, 1.5).residual([5.0, 7.0]), "shape"),
        (lambda: Averages([1.0]), "either low and high"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize(
    "grid, x, lengthscale",
    [
        (RING, np.array([[350.0], [-20], [365], [100], [120]]), 60.0),
        (Points(scatter(25, 2)), np.r_[scatter(4, 2, 1), [[1.2, 0.5]]], 0.5),
    ],
)
def test_precise_readings_between_points_give_the_true_posterior(grid, x, lengthscale):
    gp, size = MaternGP(grid, lengthscale, 1.5, channels=2, **F64), grid.size
    joint = gp.correlation(torch.cat([grid.points, torch.tensor(x)])).numpy()
    errors = joint[size:, size:] + 0.02**2 * np.eye(5)
    y = np.random.multivariate_normal(np.zeros(5), errors, 2)
    gain = np.linalg.solve(errors, joint[size:, :size])
    sd = np.sqrt(1 - (gain * joint[size:, :size]).sum(0))
    result = opflow.regress(gp, x, y, noise=0.02, seed=0, progress=False)
    draws = result.posterior["u"].values.reshape(-1, 2, size)
    assert abs((draws.mean(0) - y @ gain) / sd).max() < 0.2
    assert abs(np.log(draws.std(0) / sd)).max() < 0.08


def test_averages_are_integrals():
    line = MaternGP(Grid((11,), [(0, 10)]), 2.0, 1.5, **F64)
    u = torch.arange(11, **F64) ** 2
    read = line.at(u, Averages([0, 2.25, 4], [10, 2.75, 4]))
    torch.testing.assert_close(read, torch.tensor([33.5, 6.5, 16], **F64))
    ring = MaternGP(RING, 50.0, 1.5, **F64)
    u = ring.sample()
    assert ring.at(u, Averages([330], [30]))[0] == pytest.approx((u[-1] + 2 * u[0] + u[1]) / 4)
    sea = MaternGP(COAST, 2.0, 1.5, **F64)
    u = sea.sample()
    assert sea.at(0 * u + 3, Averages([[0, 0]], [[5, 7]])) == pytest.approx(3)
    assert sea.at(u, Averages(weights=np.ones((1, 6, 8))))[0] == pytest.approx(u.nanmean())
    globe = MaternGP(Grid((91, 36), [(0, 90), (0, 350)], sphere=True), 9.0, 0.5, **F64)
    sines = torch.linspace(0, 90, 91, **F64).deg2rad().sin()[:, None].expand(-1, 36)
    assert globe.at(sines, Averages([[0, 0]], [[90, 360]])) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5])
def test_a_regression_on_averages_is_that_of_a_finer_grid(nu):
    """Windows from a fifth of a cell to six cells. The truth conditions 401 values exactly."""
    low, high = np.array([0, 6, 12.2, 14.5, 16]), np.array([6, 12, 12.4, 15.5, 19])
    fine = np.linspace(0, 20, 401)
    truth = MaternGP(Grid.from_coords(fine), 4.0, nu, **F64)
    covariance = covariance_of(truth)
    design = np.clip(np.minimum(fine - low[:, None], high[:, None] - fine) / 0.05 + 0.5, 0, 1)
    design /= design.sum(1, keepdims=True)
    y = design @ truth.sample().numpy() + 0.05 * np.random.randn(5)
    cross = (covariance @ design.T)[::20]
    gain = cross @ np.linalg.inv(design @ covariance @ design.T + 0.05**2 * np.eye(5))
    sd = np.sqrt(1 - (gain * cross).sum(1))

    gp = MaternGP(Grid((21,), [(0, 20)]), 4.0, nu, **F64)
    result = opflow.regress(gp, Averages(low, high), y, noise=0.05, seed=0, progress=False)
    draws = result.posterior["u"].values.reshape(-1, 21)
    assert np.square((draws.mean(0) - gain @ y) / sd).mean() ** 0.5 < 0.15
    assert np.square(np.log(draws.std(0) / sd)).mean() ** 0.5 < 0.1
    misses = (
        design - np.kron(gp.at(torch.eye(21, **F64), Averages(low, high)).T, np.eye(1, 20))[:, :401]
    )
    ratios = (
        gp.residual(Averages(low, high)).variance.numpy()
        / (misses @ covariance @ misses.T).diagonal()
    )
    assert ratios.min() > 0.6 and ratios.max() < 1.7
