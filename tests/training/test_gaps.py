"""Learning from gappy, noisy and scattered examples."""

import numpy as np
import pandas as pd
import pytest
import torch
from examples import HOURS, QUIET, gp_draws, hat_functions, matern, regimes
from scipy.stats import multivariate_normal

import pyro_opflow as opflow
from pyro_opflow.data.functions import read_functions
from pyro_opflow.training import levels, marginal

AXIS = HOURS.coords[0]
TRUTH = matern(AXIS, 4.0)


pytestmark = pytest.mark.usefixtures("brief")


def with_gaps(data, share):
    return np.where(np.random.default_rng(5).random(data.shape) < share, np.nan, data)


def lost_nats(prior):
    unseen = gp_draws(4000, AXIS, 4.0, seed=9)
    return multivariate_normal(cov=TRUTH).logpdf(unseen).mean() - prior.log_prob(unseen).mean()


@pytest.mark.parametrize(
    "points", [[2, 7], [0, 1, 3, 4, 5, 6, 8, 9, 11], [0.5, 3.3], np.linspace(0, 11, 30)]
)
def test_each_form_of_the_density_is_the_gaussians_and_conditions_rightly(points):
    y = np.sin(points)
    readings = read_functions([(points, y), (points[1:], y[1:])], HOURS).readings(torch.arange(2))
    covariance, noise = torch.tensor(TRUTH), torch.full((12,), 0.04).double()
    ours = marginal.log_density(readings, 0.3 + 0 * noise, covariance, noise)
    design = hat_functions(points)
    gram = design @ TRUTH @ design.T + 0.04 * np.eye(len(y))
    for skip in 0, 1:
        truth = multivariate_normal(cov=gram[skip:, skip:]).logpdf(y[skip:] - 0.3)
        assert ours[skip] == pytest.approx(truth + len(y[skip:]) * np.log(2 * np.pi) / 2)
    many = readings.take(torch.zeros(4000, dtype=torch.long))
    draws = marginal.condition(many, torch.tensor(gp_draws(4000, AXIS, 4.0)), covariance, noise)
    gain = np.linalg.solve(gram, design @ TRUTH)
    sd = np.sqrt(np.diag(TRUTH - TRUTH @ design.T @ gain))
    assert np.abs((draws.mean(0).numpy() - y @ gain) / sd).max() < 4.5 / 4000**0.5
    np.testing.assert_allclose(draws.std(0), sd, rtol=4.5 / 8000**0.5)


@pytest.mark.parametrize("share", [0.1, 0.75])
def test_gappy_examples_give_the_process(share):
    data = with_gaps(gp_draws(1000, AXIS, 4.0), share)
    prior = opflow.fit(data[~np.isnan(data).all(1)], HOURS, **QUIET)
    assert lost_nats(prior) < 0.25
    assert prior.report.trained_on + prior.report.held_out == (~np.isnan(data).all(1)).sum()


@pytest.mark.parametrize("noise", [0.3, None])
def test_measurement_error_is_left_out(noise):
    data = gp_draws(1500, AXIS, 4.0) + 0.3 * np.random.default_rng(1).normal(size=(1500, 12))
    prior = opflow.fit(with_gaps(data, 0.3), HOURS, noise=noise, **QUIET)
    assert prior.report.noise == [pytest.approx(0.3, rel=0.1)]
    bends = np.diff(prior.sample((4000,)), 2).std()
    assert bends == pytest.approx(np.diff(gp_draws(4000, AXIS, 4.0), 2).std(), rel=0.25)


def test_functions_on_their_own_points_give_the_process():
    places = np.random.default_rng(0).uniform(0, 11, (800, 6))
    pairs = [
        (x, hat_functions(x) @ u) for x, u in zip(places, gp_draws(800, AXIS, 4.0), strict=True)
    ]
    assert lost_nats(opflow.fit(pairs, HOURS, **QUIET)) < 0.5


@pytest.mark.slow
def test_the_flow_still_learns_regimes_through_gaps(monkeypatch):
    monkeypatch.setattr(levels, "MAX_STEPS", 100)
    prior, unseen = opflow.fit(with_gaps(regimes(1500), 0.1), HOURS, **QUIET), regimes(2000, 10)
    gaussian = multivariate_normal(unseen.mean(0), np.cov(unseen.T)).logpdf(unseen).mean()
    assert prior.log_prob(unseen).mean() > gaussian + 3


def test_pairs_long_tables_and_gaps_are_read_alike():
    data = with_gaps(regimes(60), 0.3)
    wide = pd.DataFrame(data, columns=pd.Index(AXIS, name="hour"))
    long = wide.stack().dropna().sample(frac=1, random_state=0)
    rounded = [AXIS * 0.1 * 10, AXIS.astype("f4")]
    pairs = [(rounded[i % 2][::-1], list(row[::-1])) for i, row in enumerate(data)]
    for held in long, long.to_frame("value"), pairs, np.ma.masked_invalid(data):
        examples = read_functions(held, HOURS if hasattr(held, "mask") and held.ndim == 2 else None)
        np.testing.assert_allclose(examples.values, data)
        np.testing.assert_allclose(examples.grid.coords[0], AXIS)
        assert not len(examples.owners)


def test_a_long_table_brings_times_and_channels():
    times = pd.date_range("2024-03-01", periods=12, freq="h", tz="Europe/Paris")
    index = pd.MultiIndex.from_product(
        [[f"s{i:02}" for i in range(40)], times], names=["id", "time"]
    )
    table = pd.DataFrame({"a": regimes(40).ravel(), "b": 1e6 * regimes(40, 7).ravel()}, index)
    prior = opflow.fit(table.sample(frac=0.8, random_state=0), **QUIET)
    assert (prior.channels, prior.grid) == (
        ("a", "b"),
        opflow.Grid.from_coords(times, names=["time"]),
    )
    np.testing.assert_allclose(prior.sample((2000,)).std((0, 2)), table.std(), rtol=0.25)
    late = table.iloc[::5].assign(a=1.0)
    late.index = late.index.set_levels(times + pd.Timedelta("1min"), level=1)
    shifted = pd.concat([table, late[late.index.get_level_values(1) < times[-1]]])
    assert (
        read_functions(shifted[["b", "a"]], prior.grid, prior.channels).nearest[:, :12].max() < 10
    )


def test_cells_that_are_always_missing_follow_their_neighbours_if_the_mask_keeps_them():
    grid = opflow.Grid((6, 5), mask=np.ones((6, 5), bool))
    data = 280 + gp_draws(300, grid.points.numpy(), 0.7).reshape(-1, 6, 5)
    data[:, :2, :2] = np.nan
    with pytest.warns(
        UserWarning, match="no example has a reading at x0 = 0, x1 = 0, or at 3 more"
    ):
        prior = opflow.fit(data, grid, **QUIET)
    draws = prior.sample((4000,)).flatten(1).numpy()
    assert prior.report.never_seen == 4 and "never seen" in str(prior.report)
    assert np.abs(np.cov(draws.T) - matern(grid.points.numpy(), 0.7)).max() < 0.3
