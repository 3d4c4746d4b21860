import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import RIGHT_MODE, X, Y, assert_posterior, exact, readings_model, two_modes
from pyro.infer import MCMC

from pyro_opflow import PSGLD, ConvergenceWarning, Sampler

pytestmark = pytest.mark.filterwarnings("ignore:num_chains")


def mcmc(kernel, *args, num_samples=400, **options):
    runner = MCMC(kernel, num_samples, 20, disable_progbar=True, **options)
    runner.run(*args)
    return runner


def two_sites():
    pyro.sample("b", dist.Normal(-5.0, 1.0))
    pyro.sample("a", dist.Gamma(9.0, 3.0))


def broken():
    pyro.sample("visits", dist.Poisson(3.0))


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.slow
def test_chains_in_turn_forked_or_spawned(gp, context, request):
    if context:
        request.getfixturevalue("many_cores")
    runner = mcmc(PSGLD(readings_model), gp, num_chains=2, mp_context=context)
    chains = runner.get_samples(group_by_chain=True)["u"]
    assert_posterior(chains, *exact())
    assert (chains[0, 0] != chains[1, 0]).all()
    assert abs(np.corrcoef(chains[..., 0])[0, 1]) < 0.25


def test_an_error_in_a_worker_reaches_the_caller(many_cores):
    with pytest.raises(ValueError, match="'visits' is discrete"):
        mcmc(PSGLD(broken), num_chains=2, mp_context="fork")


def test_a_second_run_depends_only_on_its_own_data(gp):
    used = PSGLD(readings_model)
    mcmc(used, gp)
    draws = []
    for kernel in used, PSGLD(readings_model):
        pyro.set_rng_seed(1)
        draws.append(mcmc(kernel, gp, X[:2], -Y[:2]).get_samples()["u"])
    assert torch.equal(*draws)
    assert_posterior(draws[0][None], *exact(X[:2], -Y[:2]))


def test_saved_sites_keep_their_names_and_supports():
    draws = mcmc(PSGLD(two_sites), save_params=["b", "a"]).get_samples(group_by_chain=True)
    assert_posterior(draws["a"], 3, 1)
    assert_posterior(draws["b"], -5, 1)


def test_initial_params_reach_a_mode_that_no_prior_draw_would():
    def model():
        a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
        pyro.factor("needle", torch.logaddexp(a * 0, 100 - ((a - 900) / 0.5) ** 2 / 2))

    runner = mcmc(PSGLD(model), initial_params={"a": torch.tensor(900.1).log()})
    assert_posterior(runner.get_samples(group_by_chain=True)["a"], 900, 0.5)


def test_thinning_spaces_a_walkers_draws():
    def steps_taken(thin):
        steps = []
        sampler = Sampler(thin=thin, step_size=lambda step: steps.append(step) or 2.0)
        mcmc(PSGLD(two_sites, sampler), num_samples=10)
        return max(steps) + 1

    thinned = steps_taken(11)
    assert thinned % 11 == 0 and thinned > 3 * steps_taken(1)


def test_separate_modes_get_their_weights():
    draws = mcmc(PSGLD(two_modes), num_samples=1000).get_samples()["a"]
    assert (draws > 0).double().mean() == pytest.approx(RIGHT_MODE, abs=4 * 0.4 / 400**0.5)


def test_a_failure_to_converge_is_said_aloud():
    with pytest.warns(ConvergenceWarning, match="'a'"):
        runner = mcmc(PSGLD(two_modes, Sampler(walkers=4, steps=12)), num_samples=20)
    assert runner.diagnostics()["converged"] == {"chain 0": False}


def test_summary(capsys):
    mcmc(PSGLD(two_sites)).summary()
    assert "Number of divergences" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(az, "from_pyro"), reason="ArviZ 1 has no from_pyro")
def test_from_pyro(learned):
    data = az.from_pyro(mcmc(PSGLD(readings_model), learned, num_samples=100, num_chains=2))
    assert data.posterior["u"].shape == (2, 100, 12)
    assert data.sample_stats["diverging"].shape == (2, 100)
    expected = dist.Normal(learned.at(data.posterior["u"].values, X), 0.3).log_prob(Y)
    np.testing.assert_allclose(data.log_likelihood["y"], expected, rtol=1e-4, atol=1e-5)


def test_a_start_far_out_in_heavy_tails_strands_no_walker(gp):
    def model():
        u = pyro.sample("u", gp)
        pyro.sample("y", dist.StudentT(30.0, u[::4], 1e-2).to_event(1), obs=torch.ones(3))

    start = {"u": torch.zeros(12)}
    mcmc = MCMC(PSGLD(model), 6000, 0, initial_params=start, disable_progbar=True)
    mcmc.run()
    assert mcmc.diagnostics()["converged"]["chain 0"]
    errors = (mcmc.get_samples()["u"][:, ::4] - 1) / 1e-2
    assert errors.std() == pytest.approx((30 / 28) ** 0.5, rel=0.05)
