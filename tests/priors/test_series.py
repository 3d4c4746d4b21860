import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import QUIET, assert_posterior, randomise, weighted
from scipy.signal import lfilter

import pyro_opflow as opflow
from pyro_opflow.data.sequence import Links
from pyro_opflow.ppl import pieces
from pyro_opflow.ppl.pieces import pieces_of
from pyro_opflow.training import responding
from pyro_opflow.training.gating import Gating
from pyro_opflow.training.levels import Levels

RHO, POINTS = 0.9, 4


def days(count, seed=0):
    """One autoregression, cut into curves."""
    noise = np.random.default_rng(seed).normal(size=count * POINTS)
    return lfilter([(1 - RHO**2) ** 0.5], [1, -RHO], noise).reshape(count, POINTS)


def gaussian(data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Levels, "learn", lambda *_: None)
        patch.setattr(Gating, "best", lambda *_: None)
        patch.setattr(responding, "MAX_STEPS", 25)
        return opflow.fit(data, **options, **QUIET)


@pytest.fixture(scope="module")
def chain():
    return gaussian(days(3000), lags=1)


@pytest.fixture(scope="module")
def bent():
    """Two lags, a covariate, and random couplings."""
    with pytest.MonkeyPatch.context() as patch:
        randomise(patch)
        patch.setattr(Gating, "best", lambda *_: None)
        dose = np.random.default_rng(1).normal(size=150)
        data = days(150) + dose[:, None]
        return opflow.fit(data, covariates={"dose": dose}, lags=2, dtype=torch.float64, **QUIET)


def moments(series):
    """Of a linear one, flattened."""
    size = series.event_shape.numel()
    mean = series.from_white(torch.zeros(series.event_shape)).flatten()
    root = series.from_white(torch.eye(size).view(size, *series.event_shape)).flatten(1) - mean
    return mean.double().numpy(), (root.T @ root).double().numpy()


def test_a_series_has_the_covariance_of_the_process_across_its_seams(chain):
    steps = np.arange(3 * POINTS)
    truth = RHO ** np.abs(steps - steps[:, None])
    np.testing.assert_allclose(moments(chain.series(3))[1], truth, atol=0.1)
    mean, covariance = moments(chain.series(3, before=[0, 0, 0, 2]))
    np.testing.assert_allclose(mean, 2 * RHO ** (steps + 1), atol=0.15)
    assert covariance[0, 0] == pytest.approx(1 - RHO**2, rel=0.1)


@pytest.mark.parametrize("before", [None, days(1), days(6).reshape(2, 3, POINTS)])
def test_the_density_is_that_of_the_draws(bent, before):
    series = bent.series(4, {"dose": [0.5, -1, 0, 1]}, before)
    white = torch.randn(*series.batch_shape, 4, POINTS, dtype=torch.float64)
    size, u = white.numel(), series.from_white(white)
    jacobian = torch.autograd.functional.jacobian(series.from_white, white).view(size, size)
    truth = dist.Normal(0, 1).log_prob(white).sum() - jacobian.slogdet()[1]
    assert series.log_prob(u).sum() == pytest.approx(float(truth), abs=1e-5)
    assert series.log_prob(series.sample((5,))).shape == (5, *series.batch_shape)


def test_the_next_function_alone_is_an_ordinary_prior(bent):
    own, series = bent.after(days(2), {"dose": 0.3}), bent.series(1, {"dose": 0.3}, days(2))
    u = own.sample((3,))
    torch.testing.assert_close(own.log_prob(u), series.log_prob(u[:, None]))


def test_labelled_functions_before_go_by_their_times_and_sensors(chain):
    table = pd.DataFrame(
        days(6), pd.MultiIndex.from_product([list("ab"), pd.date_range("2024", periods=3)])
    )
    for before, rows in (table.iloc[[2, 0, 5, 1, 4]], [[2], [5]]), (table.loc["b"][::-1], [5]):
        assert torch.equal(
            chain.series(1, before=before).before, torch.tensor(days(6)[rows]).float()
        )


def test_dry_readings_do_not_join_pieces():
    gappy, earlier = torch.arange(6) % 4 == 1, torch.arange(6) - 1
    assert pieces_of(gappy, gappy, earlier, 1) == [[1], [5]]
    assert (
        pieces_of(gappy, gappy | True, earlier, 1)
        == pieces_of(gappy, gappy, earlier, 2)
        == [[1, 2], [5]]
    )


def test_forecasts_from_a_growing_series_stay_bounded():
    growing = days(120) + 1.03 ** np.arange(120)[:, None]
    series = gaussian(growing, lags=1).series(365, before=growing[-1])
    assert series.sample((20,)).abs().max() < 3 * growing.max()


@pytest.mark.parametrize("noise, long", [(0, 48), (0.3, 48), (0, 0)])
def test_impute_gives_the_joint_posterior(chain, noise, long, monkeypatch):
    monkeypatch.setattr(pieces, "LONG", long)
    table = days(7, 3)
    table[0, 0] = table[1, 2:] = table[2] = table[3, :1] = table[5, 1] = table[6, 1:] = np.nan
    table = table[: 4 if noise else 7]
    (mean, covariance), seen = moments(chain.series(len(table))), ~np.isnan(table.ravel())
    errors = covariance[seen][:, seen] + noise**2 * np.eye(seen.sum())
    gain = np.linalg.solve(errors, covariance[seen])
    mean = mean + (table.ravel() - mean)[seen] @ gain
    covariance = covariance - covariance[:, seen] @ gain
    # Each open value, the step at a seam, and the total.
    eye = np.eye(table.size)
    views = np.vstack([eye[~seen | (noise > 0)], eye[8] - eye[7], eye.sum(0)])
    labels = pd.MultiIndex.from_product([list("abc"), range(len(table))])
    result = opflow.impute(
        chain, pd.DataFrame(np.tile(table, (3, 1)), labels), noise=noise, **QUIET
    )
    draws = result.posterior["u"].values.reshape(4, 64, 3, -1).swapaxes(1, 2).reshape(4, 192, -1)
    assert_posterior(draws @ views.T, views @ mean, np.diag(views @ covariance @ views.T) ** 0.5)


@pytest.mark.parametrize("long", [48, 0], ids=["particles", "windows"])
def test_impute_with_two_lags_and_a_bent_flow_agrees_with_weighted_draws(bent, long, monkeypatch):
    monkeypatch.setattr(pieces, "LONG", long)
    table, dose = days(5, 4), {"dose": [0.5, -1, 0, 1, 0]}
    table[0, 3] = table[2, 0] = np.nan
    axis = torch.linspace(-5, 5, 81).double()
    tried = torch.tensor(table).repeat(len(axis) ** 2, 1, 1)
    tried[:, np.isnan(table)] = values = torch.cartesian_prod(axis, axis)
    truth = weighted(values, bent.series(5, dose).log_prob(tried), least=20)
    u = opflow.impute(bent, table, covariates=dose, noise=0, **QUIET).posterior["u"].values
    assert_posterior(u[:, :, np.isnan(table)], *truth)


def test_windows_fill_a_single_gap(chain, monkeypatch):
    monkeypatch.setattr(pieces, "LONG", 0)
    table = days(2)
    table[0, 2] = np.nan
    mean, covariance = moments(chain.series(2))
    precision = np.linalg.inv(covariance)[2]
    truth = mean[2] - precision @ np.nan_to_num(table.ravel() - mean) / precision[2]
    u = opflow.impute(chain, table, noise=0, **QUIET).posterior["u"].values
    assert_posterior(u[:, :, 0, 2:3], np.array([truth]), precision[2:3] ** -0.5)


def test_a_long_outage_is_left_to_particles(chain, monkeypatch):
    monkeypatch.setattr(pieces, "LONG", 0)
    monkeypatch.setattr(pieces, "OUTAGE", 1)
    monkeypatch.delattr(pieces.Windows, "__call__")
    table = np.r_[days(1), np.full((2, POINTS), np.nan)]
    assert opflow.impute(chain, table, noise=0, **QUIET).posterior.converged


def test_a_series_is_sampled_in_a_model(chain):
    series = chain.series(2, before=days(1))

    def model():
        u = pyro.sample("u", series)
        pyro.sample("total", dist.Normal(u.sum(), 1.0), obs=torch.tensor(4.0))

    mean, covariance = moments(series)
    gain = covariance.sum(0) / (covariance.sum() + 1)
    sd = (covariance.diagonal() - gain * covariance.sum(0)) ** 0.5
    u = opflow.sample(model, **QUIET).posterior["u"]
    assert_posterior(u, mean + gain * (4 - mean.sum()), sd)


def test_lags_survive_a_file_and_a_copy(bent, tmp_path):
    bent.save(tmp_path / "prior")
    arguments = 3, {"dose": 0.0}, days(2)
    u = bent.series(*arguments).sample()
    for other in opflow.load(tmp_path / "prior"), bent.freeze(), bent.to(torch.float32):
        found = other.series(*arguments).log_prob(u)
        assert found == pytest.approx(float(bent.series(*arguments).log_prob(u)), abs=1e-3)


def test_rows_with_times_may_come_in_any_order():
    table = pd.DataFrame(days(60), pd.date_range("2024", periods=60)).drop("2024-01-20")
    first, second = (gaussian(own, lags=1) for own in (table, table.sample(frac=1, random_state=0)))
    assert np.array_equal(moments(first.series(2))[1], moments(second.series(2))[1])


@pytest.mark.parametrize(
    ("labels", "earlier"),
    [
        (pd.RangeIndex(3), [-1, 0, 1]),
        (pd.Index(list("zab")), [-1, 0, 1]),
        (pd.Index([2003, 2000, 2001]), [-1, -1, 1]),
        (pd.Index(["2024-03-01", "2024-01-01", "2024-02-01", "2024-05-01"]), [2, -1, 1, -1]),
        (pd.date_range("2024-03-30", periods=3, tz="Europe/Rome"), [-1, 0, 1]),
        (
            pd.MultiIndex.from_product([pd.date_range("2024", periods=2), list("ab")]),
            [-1, -1, 0, 1],
        ),
    ],
)
def test_each_function_follows_the_one_just_before_it(labels, earlier):
    assert Links.of(labels, [], None).earlier.tolist() == earlier


def test_the_examples_step_decides_what_is_consecutive():
    mondays = pd.date_range("2024", periods=3, freq="7D")
    assert Links.of(mondays, [], None, {"seconds": 86400.0}).earlier.tolist() == [-1] * 3


def test_mistakes_are_named(chain, bent, gp):
    for call, cause in [
        (lambda: chain.series(0), "whole number"),
        (lambda: chain.series(2, before=[0, np.nan, 0, 0]), "no gaps"),
        (lambda: chain.series(2, {"dose": 1}), "takes no covariates"),
        (lambda: bent.series(2), "dose"),
        (lambda: bent.series(2, {"dose": [1, 2, 3]}), "needs 2 rows"),
        (lambda: bent.given(dose=0).series(2), "has no lags"),
        (lambda: Links.of(pd.MultiIndex.from_product([[1, 2]] * 2), [], None), "counts the time"),
        (lambda: opflow.fit(days(20), lags=-1), "lags must be"),
        (lambda: opflow.fit(pd.DataFrame(days(20), [1, *range(1, 20)]), lags=1), "stand twice"),
        (lambda: opflow.fit(pd.DataFrame(days(20), 2 ** np.arange(20)), lags=1), "follow another"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(TypeError, match="one OpFlow"):
        opflow.regress(chain.series(2), [0.5], [0.0])
