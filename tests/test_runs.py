"""Budgets, interrupts, resuming, slow models and separate modes."""

import itertools
import time

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import QUIET, RIGHT_MODE, assert_posterior, exact, readings_model, two_modes
from scipy import stats
from scipy.optimize import brentq

import pyro_opflow as opflow
from pyro_opflow import ConvergenceWarning, Sampler
from pyro_opflow.inference import convergence, run, sizing
from pyro_opflow.inference.target import Target


class Root(torch.autograd.Function):
    """Solves r³ + r = a. SciPy's bracket holds no root once a is above 2."""

    @staticmethod
    def forward(context, a):
        context.root = brentq(lambda r: r**3 + r - a.item(), -10, 1)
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
    """A clock that gains a second each time the sampler looks at it."""
    clock = type("Clock", (), {"monotonic": staticmethod(itertools.count().__next__)})
    monkeypatch.setattr(run, "time", clock)


def test_a_scipy_solver_is_looped_over_and_its_failures_are_rejections():
    with pytest.warns(UserWarning, match="the model raised at .* different signs"):
        result = opflow.sample(solver_model, **QUIET)
    assert_posterior(result.posterior["a"], *solver_posterior())
    assert result.posterior["a"].max() <= 2


def test_the_population_is_sized_to_the_cost(gp):
    def slow():
        time.sleep(0.03)
        solver_model()

    def heavy():
        pyro.factor("f", (pyro.sample("u", gp)[0] * torch.ones(500_000)).sin().mean())

    assert sizing.walkers_per_chain(Target(lambda: readings_model(gp)), Sampler()) == 128
    assert sizing.walkers_per_chain(Target(heavy), Sampler()) == 8
    assert sizing.walkers_per_chain(Target(slow), Sampler(seconds=10)) == 2


def test_a_mistake_in_a_rare_branch_is_no_rejection():
    def model():
        if pyro.sample("a", dist.Normal(0.0, 1.0)) > 2.5:
            {}["missing"]

    with pytest.raises(KeyError):
        opflow.sample(model, sampler=Sampler(ess=3000), **QUIET)


@pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning", "ignore:the model raised")
def test_a_run_resumed_from_files_in_short_stints_gets_there(ticking, tmp_path):
    result, counts = None, []
    while len(counts) < 60 and not (counts and counts[-1] and result.posterior.converged):
        result = opflow.sample(
            solver_model, sampler=Sampler(seconds=250, walkers=8, resume=result), **QUIET
        )
        result.to_netcdf(path := tmp_path / f"{len(counts)}.nc")
        counts.append(result.posterior.sizes["draw"] if hasattr(result, "posterior") else 0)
        result = az.from_netcdf(path)
    assert counts[0] == 0 and 2 < len(counts) < 60
    assert_posterior(result.posterior["a"], *solver_posterior())


def test_a_spent_budget_names_the_site_and_resuming_keeps_the_draws(gp, ticking):
    with pytest.warns(ConvergenceWarning, match=r"time budget before 'u' converged.*resume="):
        first = opflow.sample(readings_model, gp, sampler=Sampler(seconds=60, ess=2e4), **QUIET)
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


def test_too_few_walkers_to_weigh_the_modes_is_said_aloud(monkeypatch):
    monkeypatch.setattr(run, "BUDGET", 200)
    monkeypatch.setattr(run, "PATIENCE", 0)
    with pytest.warns(ConvergenceWarning, match="before 'a' converged.*separate modes"):
        result = opflow.sample(two_modes, sampler=Sampler(walkers=4), **QUIET)
    assert not result.posterior.converged


def test_a_slow_run_settles_for_rough_draws_unless_more_was_asked(gp, monkeypatch):
    monkeypatch.setattr(convergence, "MAX_RHAT", 1.0001)
    monkeypatch.setattr(run, "PATIENCE", 0)
    monkeypatch.setattr(run, "BUDGET", 100)
    with pytest.warns(ConvergenceWarning, match="mixes slowly.*R-hat.*resume="):
        rough = opflow.sample(readings_model, gp, sampler=Sampler(walkers=4), **QUIET)
    assert not rough.posterior.converged and "rough" in rough.posterior.ended_by
    assert az.ess(rough)["u"].min() >= 200 and az.rhat(rough)["u"].max() <= 1.05
    assert_posterior(rough.posterior["u"], *exact())
    for sampler in Sampler(resume=rough), Sampler(walkers=4, ess=500):
        with pytest.warns(ConvergenceWarning, match="step budget"):
            opflow.sample(readings_model, gp, sampler=sampler, **QUIET)


def test_frozen_walkers_after_strides_start_the_run_again(gp, monkeypatch):
    def frozen(draws):
        figures = convergence.diagnose(draws)
        return figures._replace(frozen=figures.frozen + 1)

    monkeypatch.setattr(run, "diagnose", frozen)
    going = run.Run(Target(lambda: readings_model(gp)), Sampler())
    going.ensemble.strode = True
    going.complete()
    assert going.converged and not going.ensemble.strides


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


def test_calibration_passes_on_a_learned_prior(learned):
    sampler = Sampler(walkers=32, ess=100)
    calibration = opflow.calibrate(readings_model, learned, simulations=4, sampler=sampler, **QUIET)
    assert calibration.passed and calibration.ranks["u"].shape == (4, 12)


@pytest.mark.parametrize(("temperature", "right"), [(1, True), (25, False)])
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
