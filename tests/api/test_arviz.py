"""Results under ArviZ, 0.x and 1.x alike, and under `plot`."""

import io

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import (
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    assert_posterior,
    exact,
    hat_functions,
    missed,
)
from scipy.stats import norm

import pyro_opflow as opflow


@pytest.fixture(scope="module")
def result(gp):
    return opflow.regress(gp, X, Y, noise=NOISE, **QUIET)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_summary_and_sample_statistics(result):
    summary = az.summary(result)
    np.testing.assert_allclose(summary["mean"].astype(float), exact()[0], atol=0.05)
    assert summary["r_hat"].astype(float).max() <= 1.01
    assert set(result.sample_stats.data_vars) == {"acceptance_rate", "diverging", "lp", "step_size"}
    assert result.sample_stats["diverging"].dtype == bool


def test_pointwise_terms_and_predictions_are_right(result):
    predicted = result.posterior["u"].values @ hat_functions(X).T
    sd = np.sqrt(NOISE**2 + np.diag(missed(X)).clip(0))  # One point is between grid points.
    expected = norm(predicted, sd).logpdf(Y.numpy())
    np.testing.assert_allclose(result.log_likelihood["y"], expected, atol=1e-4)
    assert_posterior(result.posterior_predictive["y"].values - predicted, 0, sd)
    np.testing.assert_array_equal(result.observed_data["y"], Y)


def test_loo_matches_the_closed_form_and_compare_prefers_the_right_model(gp):
    x = np.linspace(0, 11, 25)
    y = np.sin(x / 2) + NOISE * np.random.default_rng(0).normal(size=25)
    right, wrong = (opflow.regress(gp, x, y, noise=noise, **QUIET) for noise in (NOISE, 2.0))
    design = hat_functions(x)
    precision = np.linalg.inv(
        design @ gp.correlation(HOURS.points).numpy() @ design.T + NOISE**2 * np.eye(25)
    )
    truth = norm(0, np.diag(precision) ** -0.5).logpdf(precision @ y / np.diag(precision)).sum()
    loo = az.loo(right)
    assert getattr(loo, "elpd_loo" if az.__version__ < "1" else "elpd") == pytest.approx(
        truth, abs=0.5
    )
    assert az.compare({"wrong": wrong, "right": right}).index[0] == "right"


@pytest.mark.parametrize("name", ["plot_trace", "plot_rank", "plot_ppc"])
def test_arviz_plots(result, name):
    few = result.isel(draw=slice(50)) if az.__version__ < "1" else result
    plotter = getattr(az, name, None) or getattr(az, f"{name}_dist")
    plotter(few, **({} if name == "plot_ppc" else {"coords": {"hour": [1.0, 5.0]}}))
    assert any(ax.has_data() for ax in plt.gcf().axes)


def test_netcdf_round_trip_with_times_and_channels(tmp_path):
    times = pd.date_range("2024-01-01", periods=5, freq="h")
    prior = opflow.MaternGP(
        opflow.Grid.from_coords(times, names=["time"]), "2h", 1.5, channels=["a", "b"]
    )
    result = opflow.regress(prior, times[[1, 3]], [[1, np.nan], [0, 2]], noise=0.1, **QUIET)
    result.to_netcdf(tmp_path / "result.nc")
    loaded = az.from_netcdf(tmp_path / "result.nc")
    for group, name in ("posterior", "u"), ("log_likelihood", "y"), ("sample_stats", "diverging"):
        assert loaded[group][name].equals(result[group][name])
    assert loaded.posterior["u"].sel(time=times[3], channel="b").mean() == pytest.approx(2, abs=0.1)
    assert [len(ax.containers[0][0].get_xdata()) for ax in opflow.plot(loaded).axes] == [1, 2]


def test_plot_shows_the_mean_the_truth_and_the_readings(result):
    (ax,) = opflow.plot(result, truth=np.arange(12)).axes
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_allclose(lines["mean"].get_ydata(), exact()[0], atol=0.05)
    np.testing.assert_array_equal(lines["truth"].get_ydata(), np.arange(12))
    np.testing.assert_array_equal(ax.containers[0][0].get_data(), [X, Y])


@pytest.mark.parametrize(
    ("shape", "channels", "panels"), [((6,), 2, 2), ((4, 5), None, 4), ((3, 4, 5), 2, 8)]
)
def test_plot_of_a_prior_has_a_row_for_each_channel(shape, channels, panels):
    figure = opflow.plot(opflow.MaternGP(opflow.Grid(shape), 0.5, 1.5, channels=channels))
    assert sum(ax.get_label() != "<colorbar>" for ax in figure.axes) == panels


def test_plot_of_a_field_marks_its_readings():
    prior = opflow.MaternGP(opflow.Grid((4, 5)), 0.5, 1.5)
    figure = opflow.plot(opflow.regress(prior, [[0.2, 0.9]], [1.0], noise=0.1, **QUIET))
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), [[0.9, 0.2]])


def test_plot_picks_from_a_plate_and_leaves_labels_as_text():
    prior = opflow.MaternGP(opflow.Grid(4, names=[r"$\nonsense$"]), 0.5, 1.5)

    def model():
        with pyro.plate("days", 13):
            pyro.sample("f", prior)

    result = opflow.sample(model, **QUIET)
    with pytest.raises(ValueError, match=r"choose from \['f'\]"):
        opflow.plot(result)
    with pytest.raises(ValueError, match="select="):
        opflow.plot(result, "f")
    figure = opflow.plot(result, "f", select={"days": 3})
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_xlabel() == r"$\nonsense$"


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda a: dist.StudentT(9.0, a, 1.0),
        lambda a: dist.Laplace(a, 1.0),
        lambda a: dist.Binomial(10, logits=a),
        lambda a: dist.Beta(a.exp(), 2.0),
        lambda a: dist.ZeroInflatedPoisson(a.exp(), gate=torch.tensor(0.3)),
    ],
)
def test_each_prediction_has_its_own_noise(likelihood):
    observed = likelihood(torch.zeros(2)).sample()

    def model():
        pyro.sample("y", likelihood(pyro.sample("a", dist.Normal(0.0, 0.3))), obs=observed)

    result = opflow.sample(model, sampler=opflow.Sampler(walkers=32), **QUIET)
    given = likelihood(torch.tensor(result.posterior["a"].values)[..., None])
    assert_posterior(
        (torch.tensor(result.posterior_predictive["y"].values) - given.mean)
        / given.variance.sqrt(),
        0,
        1,
    )
