"""Budgets, interrupts, resuming, slow models and separate modes."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import (
    QUIET,
    RIGHT_MODE,
    SAVED,
    Y,
    assert_posterior,
    exact,
    gaussian_posterior,
    matern,
    readings_model,
    two_modes,
)
from scipy import stats
from scipy.optimize import brentq

import pyro_opflow as opflow
from pyro_opflow import ConvergenceWarning, Sampler


class Root(torch.autograd.Function):
    """Solves r³ + r = a. SciPy's bracket holds no root once a is above 2."""

    @staticmethod
    def forward(context, a):
        try:
            context.root = brentq(lambda r: r**3 + r - a.item(), -10, 1)
        except ValueError as error:
            raise ArithmeticError(error) from None
        return a.new_tensor(context.root)

    @staticmethod
    def backward(context, slope):
        return slope / (3 * context.root**2 + 1)


def solver_model():
    root = Root.apply(pyro.sample("a", dist.Normal(0.0, 1.5)))
    pyro.sample("y", dist.Normal(root, 0.4), obs=torch.tensor(0.6))


def solver_posterior():
    root = np.linspace(-3, 1, 4000)
    a = root**3 + root
    weights = stats.norm(0, 1.5).pdf(a) * stats.norm(0.6, 0.4).pdf(root) * (3 * root**2 + 1)
    mean = np.average(a, weights=weights)
    return mean, np.average((a - mean) ** 2, weights=weights) ** 0.5


@pytest.fixture
def ticking(monkeypatch):
    """Makes a model take `seconds` a run, on a clock that otherwise stands still."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def timed(model, seconds=1.0):
        def run(*args):
            now[0] += seconds
            model(*args)

        return run

    return timed


def test_a_scipy_solver_is_looped_over_and_its_failures_are_rejections():
    with pytest.warns(UserWarning, match="cut off.*ArithmeticError.*different signs"):
        result = opflow.sample(solver_model, sampler=Sampler(ess=200), **QUIET)
    assert_posterior(result.posterior["a"], *solver_posterior())
    assert result.posterior["a"].max() <= 2


@pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning", "ignore:the posterior")
def test_the_population_is_sized_to_the_cost(gp, ticking):
    def heavy():
        pyro.factor("f", (pyro.sample("u", gp)[0] * torch.ones(500_000)).sin().mean())

    def walkers(model, *args):
        result = opflow.sample(ticking(model), *args, sampler=Sampler(seconds=1), **QUIET)
        return result.sampler_state["position"].shape[1] // 4

    assert [walkers(readings_model, gp), walkers(heavy), walkers(solver_model)] == [128, 8, 2]


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: {}["missing"], KeyError),
        (lambda: torch.ones(2, 3) @ torch.ones(2), RuntimeError),
        (lambda: brentq(np.exp, 0, 1), ValueError),
    ],
)
def test_a_mistake_in_a_rare_branch_is_no_rejection(mistake, kind):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        if a > 3.5:  # Only the data lead there.
            mistake()
        pyro.sample("y", dist.Normal(a, 0.5), obs=torch.tensor(4.0))

    with pytest.raises(kind) as raised:
        opflow.sample(model, **QUIET)
    assert type(raised.value) is kind


@pytest.mark.parametrize(
    "failure",
    [
        lambda: 1 / 0,
        lambda: torch.linalg.cholesky(-torch.eye(2)),
        lambda: np.linalg.inv(np.zeros((2, 2))),
        lambda: dist.Normal(0.0, -1.0, validate_args=True),
    ],
    ids=["arithmetic", "torch", "numpy", "validation"],
)
def test_a_numerical_failure_rejects_the_point_and_is_reported(failure):
    def model():
        if pyro.sample("a", dist.Normal(0.0, 1.0)) > 0.5:
            failure()

    with pytest.warns(UserWarning, match="cut off.*raises"):
        result = opflow.sample(model, sampler=Sampler(walkers=4, ess=100), **QUIET)
    truth = stats.truncnorm(-np.inf, 0.5)
    assert_posterior(result.posterior["a"], truth.mean(), truth.std())


@pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning", "ignore:the posterior")
@pytest.mark.slow
def test_a_run_resumed_from_files_in_short_stints_gets_there(ticking, tmp_path):
    result, counts = None, []
    while len(counts) < 60 and not (counts and counts[-1] and result.posterior.converged):
        sampler = Sampler(seconds=250, walkers=8, ess=200, resume=result)
        result = opflow.sample(ticking(solver_model), sampler=sampler, **QUIET)
        result.to_netcdf(path := tmp_path / f"{len(counts)}.nc")
        counts.append(result.posterior.sizes["draw"] if hasattr(result, "posterior") else 0)
        result = az.from_netcdf(path)
    assert counts[0] == 0 and 2 < len(counts) < 60
    assert_posterior(result.posterior["a"], *solver_posterior())


def test_a_spent_budget_names_the_site_and_resuming_keeps_the_draws(gp, ticking):
    with pytest.warns(ConvergenceWarning, match=r"time budget before 'u' converged.*resume="):
        first = opflow.sample(
            ticking(readings_model), gp, sampler=Sampler(seconds=60, ess=2e4), **QUIET
        )
    second = opflow.sample(readings_model, gp, sampler=Sampler(ess=2e4, resume=first), **QUIET)
    early, late = (r.posterior["u"].values.reshape(4, 128, -1, 12) for r in (first, second))
    assert not first.posterior.converged and second.posterior.converged
    np.testing.assert_array_equal(late[:, :, : early.shape[2]], early)
    assert_posterior(second.posterior["u"], *exact())
    with pytest.raises(ValueError, match="another model"):
        opflow.sample(two_modes, sampler=Sampler(resume=first))
    with pytest.raises(ValueError, match="other data"):
        opflow.sample(readings_model, gp, y=torch.ones(3), sampler=Sampler(resume=second))


def test_an_interrupt_keeps_the_draws_so_far(gp):
    def model(calls, last):
        if next(calls) == last:
            raise KeyboardInterrupt
        readings_model(gp)

    with pytest.warns(ConvergenceWarning, match="an interrupt"):
        result = opflow.sample(model, itertools.count(), 75, sampler=Sampler(ess=1e5), **QUIET)
    assert_posterior(result.posterior["u"], *exact())
    with pytest.raises(KeyboardInterrupt):
        opflow.sample(model, itertools.count(), 12, **QUIET)
    assert dist.is_validation_enabled()


@pytest.mark.parametrize("seed", range(3))
def test_separate_modes_get_their_weights(seed):
    draws = opflow.sample(two_modes, seed=seed, progress=False).posterior["a"].values
    assert (draws > 0).mean() == pytest.approx(RIGHT_MODE, abs=4 * 0.4 / 400**0.5)
    assert draws[draws > 0].std() == pytest.approx(0.02, rel=0.15)


def test_too_few_steps_to_weigh_the_modes_is_said_aloud():
    with pytest.warns(ConvergenceWarning, match="before 'a' converged.*separate modes"):
        result = opflow.sample(two_modes, sampler=Sampler(walkers=4, steps=12), **QUIET)
    assert not result.posterior.converged


def test_a_result_of_version_1_opens_whole_but_is_not_resumed():
    old = az.from_netcdf(SAVED / "version_1_result.nc")
    prior = opflow.MaternGP(opflow.Grid(3), 0.5, 1.5)
    with pytest.raises(ValueError, match="sampler state of version 1"):
        opflow.regress(prior, [0.0, 1.0], [1.0, -1.0], noise=0.1, sampler=Sampler(resume=old))
    covariance = matern([0, 0.5, 1], 0.5)
    truth = gaussian_posterior(covariance, np.eye(3)[::2], [1, -1], 0.01 * np.eye(2))
    assert_posterior(old.posterior["u"], *truth)
    (ax,) = opflow.plot(old).axes
    np.testing.assert_array_equal(ax.containers[0][0].get_data(), [[0, 1], [1, -1]])


def test_a_result_of_version_2_opens_whole_and_is_resumed():
    old = az.from_netcdf(SAVED / "version_2_result.nc")
    prior, sampler = opflow.MaternGP(opflow.Grid(3), 0.5, 1.5), Sampler(resume=old)
    new = opflow.regress(prior, [0.0, 1.0], [1.0, -1.0], noise=0.1, sampler=sampler, **QUIET)
    np.testing.assert_array_equal(
        np.sort(new.posterior["u"], None), np.sort(old.posterior["u"], None)
    )
    covariance = matern([0, 0.5, 1], 0.5)
    truth = gaussian_posterior(covariance, np.eye(3)[::2], [1, -1], 0.01 * np.eye(2))
    assert_posterior(old.posterior["u"], *truth)


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_a_failure_while_the_result_is_built_keeps_the_draws(fault):
    class Fragile(dist.Normal):
        def expand(self, *_):
            return self

        def sample(self, *_):
            raise fault

    def model():
        pyro.sample("y", Fragile(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0), obs=torch.ones(()))

    with pytest.warns(UserWarning, match=f"lacks log likelihoods.*{fault.__name__}"):
        result = opflow.sample(model, **QUIET)
    assert result.posterior.converged and hasattr(result, "sampler_state")
    assert_posterior(result.posterior["a"], 0.5, 0.5**0.5)


@pytest.mark.slow
def test_threads_get_what_they_would_one_after_another(gp):
    def job(seed):
        result = opflow.sample(readings_model, gp, y=seed * Y, seed=seed, progress=False)
        return result.posterior["u"].values

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(job, range(3)))
    for seed, draws in enumerate(together):
        np.testing.assert_array_equal(draws, job(seed))
    assert dist.is_validation_enabled()


def test_temperature_widens_the_posterior(gp):
    mean, sd = exact()
    result = opflow.sample(readings_model, gp, sampler=Sampler(temperature=4), **QUIET)
    assert_posterior(result.posterior["u"], mean, 2 * sd)


@pytest.mark.parametrize(
    "setting", ["chains", "walkers", "thin", "ess", "seconds", "step_size", "temperature"]
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=setting):
        Sampler(**{setting: 0})


@pytest.mark.slow
def test_calibration_passes_on_a_learned_prior(learned):
    sampler = Sampler(walkers=32, ess=100)
    calibration = opflow.calibrate(readings_model, learned, simulations=4, sampler=sampler, **QUIET)
    assert calibration.passed and calibration.ranks["u"].shape == (4, 12)


@pytest.mark.parametrize(("temperature", "right"), [(1, True), (25, False)])
@pytest.mark.slow
def test_calibration_tells_a_right_sampler_from_a_wrong_one(temperature, right):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(a, 1.0), obs=torch.zeros(3))

    sampler = Sampler(walkers=32, temperature=temperature)
    calibration = opflow.calibrate(model, simulations=30, sampler=sampler, **QUIET)
    assert calibration.passed == right and calibration.converged.all()


def test_modes_get_their_weights_beside_many_measured_latents():
    def model():
        two_modes(width=0.25)
        others = pyro.sample("others", dist.Normal(torch.zeros(60), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(others, 0.5).to_event(1), obs=torch.zeros(60))

    right = opflow.sample(model, **QUIET).posterior["a"] > 0
    assert float(right.mean()) == pytest.approx(RIGHT_MODE, abs=4 * 0.4 / 400**0.5)


@pytest.mark.parametrize("last", [8.0, 3.1])
def test_a_run_is_not_resumed_on_data_that_differ_only_in_what_they_rule_out(last):
    def model(y):
        top = pyro.sample("top", dist.Uniform(0.0, 10.0))
        pyro.sample("y", dist.Uniform(0.0, top).expand([3]).to_event(1), obs=torch.tensor(y))

    first = opflow.sample(model, [1.0, 2.0, 3.0], **QUIET)
    with pytest.raises(ValueError, match="other data"):
        opflow.sample(model, [1.0, 2.0, last], sampler=Sampler(resume=first), **QUIET)
