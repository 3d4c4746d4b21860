import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, QUIET, assert_posterior, hat_functions, matern
from pyro.infer import MCMC

import pyro_opflow as opflow
from pyro_opflow import Sampler
from pyro_opflow.inference.minibatches import StochasticEnsemble
from pyro_opflow.inference.target import Target


def readings(count):
    x = 11 * torch.rand(count)
    return x, x.sin() + torch.randn(count)


def model(prior, x, y, size=64):
    u = pyro.sample("u", prior)
    with pyro.plate("readings", len(x), subsample_size=size) as batch:
        pyro.sample("y", dist.Normal(prior.at(u, x[batch]), 1.0), obs=y[batch])


def truth(x, y):
    design = hat_functions(x)
    covariance = np.linalg.inv(np.linalg.inv(matern(HOURS.coords[0], 4.0)) + design.T @ design)
    return covariance @ design.T @ y.numpy(), np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("count", [500, 30_001])
def test_sample_is_close_to_the_full_data_posterior(gp, count):
    x, y = readings(count)
    result = opflow.sample(model, gp, x, y, **QUIET)
    assert_posterior(result.posterior["u"], *truth(x, y), slack=0.04)
    assert hasattr(result, "log_likelihood") == (count == 500)


def test_resuming_notices_a_change_in_the_last_reading(gp):
    x, y = readings(500)
    first = opflow.sample(model, gp, x, y, **QUIET)
    assert opflow.sample(
        model, gp, x, y, sampler=Sampler(resume=first), **QUIET
    ).posterior.converged
    y[-1] += 5
    with pytest.raises(ValueError, match="other data"):
        opflow.sample(model, gp, x, y, sampler=Sampler(resume=first), **QUIET)


def test_the_kernel_is_close_to_the_full_data_posterior(gp):
    x, y = readings(5000)
    mcmc = MCMC(opflow.PSGLD(model), 600, 10, disable_progbar=True)
    mcmc.run(gp, x, y)
    assert_posterior(mcmc.get_samples(group_by_chain=True)["u"], *truth(x, y), slack=0.04)


def test_each_step_reads_one_fresh_minibatch_for_each_chain(gp):
    x, y = readings(1000)
    seen = []

    def spy():
        u = pyro.sample("u", gp)
        with pyro.plate("readings", len(x), subsample_size=50) as batch:
            seen.append(tuple(batch.tolist()))
            pyro.sample("y", dist.Normal(gp.at(u, x[batch]), 1.0), obs=y[batch])

    ensemble = StochasticEnsemble(Target(spy), 4, 16)
    ensemble.warm_up()
    seen.clear()
    for _ in range(3):
        ensemble.move()
    assert len(seen) == 2 * len(set(seen)) == 24 and {len(batch) for batch in seen} == {50}


def test_a_whole_pass_counts_each_reading_of_each_plate_once(gp):
    first, second = torch.randn(103), torch.randn(17, 2)

    def two_plates(sizes):
        a = pyro.sample("u", gp)[3]
        with pyro.plate("first", 103, subsample_size=sizes[0]) as batch:
            pyro.sample("y", dist.Normal(a, 1.0), obs=first[batch])
        with pyro.plate("second", 17, subsample_size=sizes[1], dim=-2), pyro.plate("pair", 2):
            pyro.sample("z", dist.Normal(a, 2.0), obs=pyro.subsample(second, event_dim=0))

    position = torch.randn(1, 2, 3, 12)
    parts = StochasticEnsemble(Target(lambda: two_plates((10, 4))), 2, 3).evaluate(position)
    whole = Target(lambda: two_plates((None, None)))(position.flatten(1, 2), {})
    torch.testing.assert_close(parts.excess.flatten(), whole.excess.flatten(), rtol=1e-5, atol=0)
    torch.testing.assert_close(
        parts.gradient.flatten(), whole.gradient.flatten(), rtol=1e-4, atol=1e-4
    )


def test_the_schedule_the_temperature_and_pointwise_terms_are_the_users(gp):
    x, y = readings(301)
    sampler = Sampler(
        step_size=lambda step: 0.3 / (1 + step / 500), temperature=0.25, pointwise=True
    )
    result = opflow.sample(model, gp, x, y, sampler=sampler, **QUIET)
    mean, sd = truth(x, y)
    assert_posterior(result.posterior["u"], mean, sd / 2, slack=0.04)
    sizes = result.sample_stats["step_size"].values.reshape(4 * 32, -1)[0]
    assert sizes[0] <= 0.3 and (np.diff(sizes) < 0).all()
    expected = dist.Normal(gp.at(result.posterior["u"].values, x), 1.0).log_prob(y)
    np.testing.assert_allclose(result.log_likelihood["y"], expected, rtol=1e-4)
    np.testing.assert_array_equal(result.observed_data["y"], y)


def test_a_nan_outside_the_first_minibatches_is_an_error(gp):
    x, y = readings(20_000)
    y[12_345] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        opflow.sample(model, gp, x, y, **QUIET)
