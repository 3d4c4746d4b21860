import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, QUIET, assert_posterior, hat_functions, matern
from pyro.infer import MCMC

import pyro_opflow as opflow
from pyro_opflow import Sampler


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
def test_sample_gives_the_full_data_posterior(gp, count):
    x, y = readings(count)
    result = opflow.sample(model, gp, x, y, **QUIET)
    assert_posterior(result.posterior["u"], *truth(x, y))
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


def test_the_kernel_gives_the_full_data_posterior(gp):
    x, y = readings(5000)
    mcmc = MCMC(opflow.PSGLD(model), 600, 10, disable_progbar=True)
    mcmc.run(gp, x, y)
    assert_posterior(mcmc.get_samples(group_by_chain=True)["u"], *truth(x, y))


def test_each_step_of_the_users_own_size_reads_a_fresh_minibatch_and_no_more(gp):
    x, y = readings(1000)
    seen = []

    def spy():
        u = pyro.sample("u", gp)
        with pyro.plate("readings", len(x), subsample_size=50) as batch:
            seen.append(batch)
            pyro.sample("y", dist.Normal(gp.at(u, x[batch]), 1.0), obs=y[batch])

    marks = {}

    def schedule(step):
        marks[step] = len(seen)
        return 0.3

    sampler = Sampler(walkers=8, step_size=schedule, steps=6)
    with pytest.warns(opflow.ConvergenceWarning):
        opflow.sample(spy, sampler=sampler, **QUIET)
    batches = [tuple(batch.tolist()) for batch in seen[marks[1] : marks[5]]]
    assert {len(batch) for batch in batches} == {50}
    assert len(set(batches)) >= 4 and len(batches) <= 2 * len(set(batches)) < 1000 / 50


def test_each_reading_of_each_plate_counts_once():
    first, second = torch.randn(103), 3 + torch.randn(17, 2)
    first[-1], second[-1] = 30, -40  # They lie in minibatches with places to spare.

    def two_plates():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("first", 103, subsample_size=10) as batch:
            pyro.sample("y", dist.Normal(a, 1.0), obs=first[batch])
        with pyro.plate("second", 17, subsample_size=4, dim=-2), pyro.plate("pair", 2):
            pyro.sample("z", dist.Normal(a, 2.0), obs=pyro.subsample(second, event_dim=0))

    precision = 1 + 103 + 34 / 4
    mean = (first.sum() + second.sum() / 4) / precision
    assert_posterior(opflow.sample(two_plates, **QUIET).posterior["a"], mean, precision**-0.5)


def test_minibatches_that_miss_the_telling_readings_bias_nothing():
    counts = torch.zeros(2000)
    counts[[7, 1500]] = 1

    def rare():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        with pyro.plate("days", len(counts), subsample_size=100) as batch:
            pyro.sample("y", dist.Poisson(rate), obs=counts[batch])

    assert_posterior(opflow.sample(rare, **QUIET).posterior["rate"], 3 / 2001, 3**0.5 / 2001)


def test_the_schedule_the_temperature_and_pointwise_terms_are_the_users(gp):
    x, y = readings(301)
    sampler = Sampler(
        step_size=lambda step: 0.3 / (1 + step / 500), temperature=0.25, pointwise=True
    )
    result = opflow.sample(model, gp, x, y, sampler=sampler, **QUIET)
    mean, sd = truth(x, y)
    assert_posterior(result.posterior["u"], mean, sd / 2, slack=0.04)
    sizes = result.sample_stats["step_size"].values[0, :4]
    assert sizes[0] <= 0.3 and (np.diff(sizes) < 0).all()
    expected = dist.Normal(gp.at(result.posterior["u"].values, x), 1.0).log_prob(y)
    np.testing.assert_allclose(result.log_likelihood["y"], expected, rtol=1e-4)
    np.testing.assert_array_equal(result.observed_data["y"], y)


def test_a_nan_outside_the_first_minibatches_is_an_error(gp):
    x, y = readings(20_000)
    y[12_345] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        opflow.sample(model, gp, x, y, **QUIET)


def test_a_minibatch_that_is_scored_outside_its_plate_is_refused():
    y = torch.randn(110)

    def by_hand():
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("readings", 110, subsample_size=100) as rows:
            terms = dist.Normal(mean, 1.0).log_prob(y[rows])
        pyro.factor("total", 1.1 * terms.sum())

    with pytest.raises(ValueError, match="outside its subsampled plate"):
        opflow.sample(by_hand, **QUIET)
