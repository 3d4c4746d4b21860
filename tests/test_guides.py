"""Models whose learned priors are steered toward the readings, alone and in plates."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import NOISE, QUIET, X, Y, assert_posterior, readings_model, weighted

import pyro_opflow as opflow
from pyro_opflow import Sampler
from pyro_opflow.inference import convergence
from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.plates import Entangled, Plate
from pyro_opflow.inference.run import Run
from pyro_opflow.inference.target import Target
from pyro_opflow.verbs.results import resume

COUNT = 8
WHO = torch.arange(COUNT).repeat_interleave(2)
HOURS, READINGS = 11 * torch.linspace(0, 7, 2 * COUNT).frac(), torch.linspace(0, 1.5, 2 * COUNT)


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    """The tests' own tolerances follow the Monte Carlo error, so shorter runs serve."""
    monkeypatch.setattr(convergence, "MAX_RHAT", 1.03)


def finished(model):
    run = Run(Target(model), Sampler(walkers=64, ess=300))
    run.complete()
    return run, run.target.survey.unpack(run.history.records().flatten(1, 2))


def test_a_guide_follows_a_latent_noise_and_gain(learned):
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
    run, draws = finished(model)
    assert len(run.target.survey.guides["u"].leaders) == 2
    for name, values in ("u", u), ("noise", noise), ("gain", gain):
        assert_posterior(draws[name], *weighted(values, log_weights), slack=0.04)


def test_no_guide_hides_a_mode_of_the_likelihood(learned):
    def model():
        pyro.sample(
            "y", dist.Normal(pyro.sample("u", learned)[5] ** 2, 0.05), obs=torch.tensor(1.0)
        )

    u = learned.sample((400_000,))
    truth = weighted(u, dist.Normal(u[:, 5] ** 2, 0.05).log_prob(torch.tensor(1.0)))
    assert_posterior(finished(model)[1]["u"], *truth, slack=0.04)


def test_a_guided_run_resumes_in_its_own_coordinates(learned):
    def model():
        readings_model(learned, y=Y + pyro.sample("bias", dist.Normal(0.0, 0.2)))

    first = opflow.sample(model, sampler=Sampler(walkers=32, ess=100), **QUIET)
    resumed = Run(Target(model), Sampler())
    resume(resumed, first)
    last = first.posterior["u"].values.reshape(4, -1, len(resumed.history), 12)[:, :, -1]
    u = resumed.target.survey.unpack(resumed.ensemble.walkers.record[0])["u"]
    assert resumed.target.survey.guides
    np.testing.assert_allclose(u, last, atol=1e-4)


def test_a_prior_chosen_by_a_latent_value_is_not_taken_for_fixed(learned):
    other = learned.to(torch.float32)
    other.transform.layers[-1].loc += 100

    def model():
        pyro.sample("u", other if pyro.sample("p", dist.Uniform(0.0, 1.0)) > 0.99 else learned)

    target = Target(model)
    position = torch.zeros(1, 1, 13).index_fill(-1, torch.tensor(0), 8.0)
    assert target.survey.unpack(target(position).record)["u"].min() > 90


def subjects(prior, link=lambda u: 0.0):
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    with pyro.plate("subjects", COUNT):
        u = pyro.sample("u", prior)
    pyro.factor("link", link(u))
    with pyro.plate("readings", len(WHO)):
        pyro.sample("y", dist.Normal(prior.at(u, HOURS, index=WHO) + shift, NOISE), obs=READINGS)


def test_subjects_moved_one_by_one_have_the_posterior_found_by_quadrature(learned):
    u, shifts = learned.sample((60_000,)), torch.linspace(-1.0, 1.5, 41)
    fits = dist.Normal(learned.at(u, HOURS) + shifts[:, None, None], NOISE).log_prob(READINGS)
    fits = fits.unflatten(-1, (COUNT, 2)).sum(-1)
    log_weights = fits.logsumexp(1).sum(1) - shifts**2 / 2
    chances = log_weights.softmax(0)
    mean = chances @ shifts
    run, draws = finished(lambda: subjects(learned))
    assert run.plate and run.target.survey.guides
    assert_posterior(draws["shift"], mean, (chances @ (shifts - mean) ** 2).sqrt(), slack=0.02)
    for subject in 3, 6:
        truth = weighted(u, (chances @ fits[..., subject].softmax(1)).log())
        assert_posterior(draws["u"][:, :, subject], *truth, slack=0.05)


def test_terms_are_traced_to_their_subjects_and_links_between_them_are_found(learned):
    plate = Plate.of(Target(lambda: subjects(learned)))
    assert (
        torch.equal(plate.owners[-len(WHO) :], WHO) and (plate.owners[: -len(WHO)] == COUNT).all()
    )
    assert (
        Plate.of(Target(lambda: subjects(learned, lambda u: -((u[2] - u[7]) ** 2).sum()))) is None
    )


def test_a_link_that_prior_draws_never_show_still_binds(learned):
    def link(u):  # Only where the functions fit their readings, as no prior draw does.
        fits = (learned.at(u, HOURS, index=WHO) - READINGS).square().mean() < 0.3
        return torch.where(fits, -((u[2, 0] - u[7, 0]) ** 2), 0.0)

    run = Run(Target(lambda: subjects(learned, link)), Sampler(walkers=8))
    with pytest.raises(Entangled):
        run.ensemble.warm_up()
    run.untangle()
    assert type(run.ensemble) is Ensemble


def test_precise_readings_of_interpolated_values_are_met(learned):
    def model():
        pyro.sample("y", dist.Normal(learned.at(pyro.sample("u", learned), X), 1e-3), obs=Y)

    result = opflow.sample(model, **QUIET)
    errors = (learned.at(result.posterior["u"].values, X) - Y).numpy()
    assert_posterior(errors, 0, np.full(3, 1e-3), slack=0.02)
