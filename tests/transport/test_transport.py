"""Transport maps, and models whose learned priors they steer, alone and in plates."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import NOISE, QUIET, X, Y, assert_posterior, readings_model, weighted

import pyro_opflow as opflow
from pyro_opflow import Sampler
from pyro_opflow.api.results import resume
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.transport.gaussian import Dense, Diagonal

COUNT = 8
WHO = torch.arange(COUNT).repeat_interleave(2)
HOURS, READINGS = 11 * torch.linspace(0, 7, 2 * COUNT).frac(), torch.linspace(0, 1.5, 2 * COUNT)


@pytest.mark.parametrize("dense", [False, True])
def test_a_gaussian_map_inverts_and_takes_noise_to_the_exact_posterior(dense):
    loc, noise, values = torch.randn(3, 5).double()
    root, design = torch.rand(5).double().diag() + 0.2 * torch.eye(5), torch.eye(5).double()
    precision = torch.tensor([1e4, 1e-4, 2, 30, 1]).double()
    transport = Diagonal(loc, root.diag(), values, precision)
    if dense:
        root, design = root + torch.randn(5, 5).tril(-1), torch.randn(3, 5).double()
        values, precision = values[:3], precision[:3]
        transport = Dense(loc, root, design, values, precision)
    jacobian = torch.autograd.functional.jacobian(transport, noise)
    torch.testing.assert_close(transport.log_det.sum(), jacobian.slogdet()[1])
    torch.testing.assert_close(transport.inverse(transport(noise)), noise)
    rows = design @ root
    covariance = (torch.eye(5) + rows.T * precision @ rows).inverse()
    torch.testing.assert_close(jacobian @ jacobian.T, covariance)
    mean = covariance @ rows.T @ (precision * (values - design @ loc))
    torch.testing.assert_close(transport(0 * noise), mean)


def posterior_of(model, *args):
    return opflow.sample(model, *args, sampler=Sampler(walkers=64, ess=300), **QUIET).posterior


@pytest.mark.slow
def test_a_map_follows_a_latent_noise_and_gain(learned):
    def model():
        noise, gain = (
            pyro.sample("noise", dist.LogNormal(-1.5, 0.4)),
            pyro.sample("gain", dist.LogNormal(0.0, 0.2)),
        )
        pyro.sample(
            "y",
            dist.Normal(gain * learned.at(pyro.sample("u", learned), X), noise).to_event(1),
            obs=Y,
        )

    u, (noise, gain) = learned.sample((600_000,)), torch.randn(2, 600_000, 1)
    noise, gain = (0.4 * noise - 1.5).exp(), (0.2 * gain).exp()
    log_weights = dist.Normal(gain * learned.at(u, X), noise).log_prob(Y).sum(1)
    draws = posterior_of(model)
    for name, values in ("u", u), ("noise", noise), ("gain", gain):
        assert_posterior(draws[name], *weighted(values, log_weights), slack=0.04)


@pytest.mark.slow
def test_no_map_hides_a_mode_of_the_likelihood(light):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("u", light)[5] ** 2, 0.05), obs=torch.tensor(1.0))

    u = light.sample((400_000,))
    truth = weighted(u, dist.Normal(u[:, 5] ** 2, 0.05).log_prob(torch.tensor(1.0)))
    assert_posterior(posterior_of(model)["u"], *truth, slack=0.04)


@pytest.mark.slow
def test_a_steered_run_resumes_in_its_own_coordinates(learned):
    def model():
        readings_model(learned, y=Y + pyro.sample("bias", dist.Normal(0.0, 0.2)))

    first = opflow.sample(model, sampler=Sampler(walkers=32, ess=100), **QUIET)
    sampling = Sampling(model, Sampler())
    run = resume(sampling, first)
    last = first.posterior["u"].values.reshape(128, -1, 12)[:, -1]
    assert run.target.potential.maps
    np.testing.assert_allclose(sampling.structure.unpack(run.state.values[0])["u"], last, atol=1e-4)


@pytest.mark.slow
def test_a_prior_chosen_by_a_latent_value_is_not_taken_for_fixed(learned):
    other = learned.to(torch.float32)
    other.transform.layers[-1].loc += 100

    def model():
        p = pyro.sample("p", dist.Normal(0.0, 1.0))
        pyro.sample("u", other if p > 3 else learned)
        pyro.sample("y", dist.Normal(p, 0.3), obs=torch.tensor(6.0))

    with pytest.warns(opflow.ConvergenceWarning):
        result = opflow.sample(model, sampler=Sampler(chains=2, walkers=2, steps=4), **QUIET)
    assert result.posterior["p"].min() > 3 and result.posterior["u"].min() > 90


def subjects(prior, link=lambda u: 0.0):
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    with pyro.plate("subjects", COUNT):
        u = pyro.sample("u", prior)
    pyro.factor("link", link(u))
    with pyro.plate("readings", len(WHO)):
        pyro.sample("y", dist.Normal(prior.at(u, HOURS, index=WHO) + shift, NOISE), obs=READINGS)


def test_subjects_moved_one_by_one_have_the_posterior_found_by_quadrature(light):
    u, shifts = light.sample((60_000,)), torch.linspace(-1.0, 1.5, 41)
    fits = dist.Normal(light.at(u, HOURS) + shifts[:, None, None], NOISE).log_prob(READINGS)
    fits = fits.unflatten(-1, (COUNT, 2)).sum(-1)
    log_weights = fits.logsumexp(1).sum(1) - shifts**2 / 2
    chances = log_weights.softmax(0)
    mean = chances @ shifts
    draws = posterior_of(subjects, light)
    assert_posterior(draws["shift"], mean, (chances @ (shifts - mean) ** 2).sqrt(), slack=0.02)
    for subject in 3, 6:
        truth = weighted(u, (chances @ fits[..., subject].softmax(1)).log())
        assert_posterior(draws["u"][:, :, subject], *truth, slack=0.05)


@pytest.mark.parametrize("hidden", [False, True], ids=["plain", "never seen in prior draws"])
@pytest.mark.slow
def test_a_link_between_subjects_binds(light, hidden):
    def link(u):
        gate = pyro.sample("gate", dist.Normal(0.0, 1.0))
        pyro.sample("gauge", dist.Normal(gate, 0.3), obs=torch.tensor(8.0))
        return torch.where((gate > 5) | (not hidden), -((u[2, 0] - u[7, 0]) ** 2) / 0.02, 0.0)

    with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
        result = opflow.sample(
            subjects, light, link, sampler=Sampler(walkers=16, steps=12), **QUIET
        )
    u = result.posterior["u"].values
    assert np.median(abs(u[..., 2, 0] - u[..., 7, 0])) == pytest.approx(0.0674, rel=0.4)


def test_precise_readings_of_interpolated_values_are_met(learned):
    def model():
        pyro.sample("y", dist.Normal(learned.at(pyro.sample("u", learned), X), 1e-3), obs=Y)

    result = opflow.sample(model, **QUIET)
    errors = (learned.at(result.posterior["u"].values, X) - Y).numpy()
    assert_posterior(errors, 0, np.full(3, 1e-3), slack=0.02)
