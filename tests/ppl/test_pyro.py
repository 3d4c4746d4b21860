"""The priors under the rest of Pyro."""

import copy
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, NOISE, QUIET, X, Y, assert_posterior, exact, readings_model, regimes
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

import pyro_opflow as opflow


@pytest.mark.slow
def test_nuts_mixes_on_the_whitened_model(gp):
    model = opflow.whiten(readings_model)
    mcmc = MCMC(NUTS(model, max_tree_depth=4), 300, 100, disable_progbar=True)
    mcmc.run(gp)
    u = Predictive(model, mcmc.get_samples())(gp)["u"]
    assert_posterior(u.reshape(1, 300, 12), *exact())


@pytest.mark.slow
def test_svi_finds_the_posterior_of_the_whitened_model(gp):
    model = opflow.whiten(readings_model)
    guide = autoguide.AutoMultivariateNormal(model, init_scale=0.5)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.996}), Trace_ELBO())
    for _ in range(900):
        svi.step(gp)
    u = Predictive(model, guide=guide, num_samples=500, return_sites=["u"])(gp)["u"].reshape(-1, 12)
    mean, sd = map(torch.tensor, exact())
    assert ((u.mean(0) - mean) / sd).abs().max() < 0.35
    assert (u.std(0) / sd).log().abs().max() < 0.25


@pytest.mark.parametrize("wrap", [opflow.whiten, lambda model: model])
@pytest.mark.parametrize(
    "guide", [autoguide.AutoNormal, autoguide.AutoDelta, autoguide.AutoDiagonalNormal]
)
def test_autoguides_descend_on_a_learned_prior(learned, guide, wrap):
    model = wrap(partial(readings_model, learned))
    svi = SVI(model, guide(model), pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    losses = torch.tensor([svi.step() for _ in range(40)])
    assert losses.isfinite().all() and losses[-10:].mean() < losses[:10].mean()


def test_whitening_keeps_plates_and_starting_values(learned):
    def model():
        with pyro.plate("days", 3):
            pyro.sample("u", learned)

    start = learned.sample((3,))
    guide = autoguide.AutoDelta(
        opflow.whiten(model), init_loc_fn=autoguide.init_to_value(values={"u": start})
    )
    torch.testing.assert_close(learned.from_white(guide()["u_white"]), start, atol=1e-3, rtol=0)


def test_whitening_keeps_a_masked_priors_density(learned):
    seen = torch.tensor([True, False, True])

    def model():
        with pyro.plate("days", 3):
            pyro.sample("u", learned.expand([3]).mask(seen))

    trace = poutine.trace(opflow.whiten(model)).get_trace()
    white, u = (trace.nodes[name]["value"] for name in ("u_white", "u"))
    torch.testing.assert_close(learned.from_white(white), u)
    log_dets = dist.Normal(0, 1).log_prob(white).sum() - learned.log_prob(u).sum()
    expected = learned.log_prob(u)[seen].sum() + log_dets
    torch.testing.assert_close(trace.log_prob_sum(), expected, atol=1e-3, rtol=0)


def test_predictive_follows_the_posterior_at_new_points(gp):
    u = opflow.sample(readings_model, gp, **QUIET).posterior["u"].values.reshape(-1, 12)[::20]
    new = torch.tensor([1.0, 9.0])
    y = Predictive(readings_model, {"u": torch.tensor(u)})(gp, new, None)["y"]
    mean, sd = exact()
    assert y.shape == (len(u), 2)
    assert_posterior(y[None], mean[[1, 9]], (sd[[1, 9]] ** 2 + NOISE**2) ** 0.5)


def test_condition_scores_the_function(learned):
    u = learned.sample()
    trace = poutine.trace(poutine.condition(readings_model, {"u": u})).get_trace(learned)
    expected = learned.log_prob(u) + dist.Normal(learned.at(u, X), NOISE).log_prob(Y).sum()
    torch.testing.assert_close(trace.log_prob_sum(), expected)


def test_svi_trains_the_flows_weights_inside_a_larger_model(learned):
    prior = copy.deepcopy(learned)
    prior.transform.requires_grad_()
    calm = torch.tensor(regimes(400, seed=3)).float()
    calm = calm[calm.diff(2).std(1) < 0.2]

    def model():
        pyro.module("flow", prior.transform)
        offset = pyro.param("offset", torch.tensor(0.0))
        with pyro.plate("days", len(calm)):
            pyro.sample("u", prior, obs=calm - offset)

    svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 3e-3}), Trace_ELBO())
    for _ in range(40):
        svi.step()
    assert prior.log_prob(calm - pyro.param("offset")).mean() > learned.log_prob(calm).mean() + 0.3
    assert prior.grid == HOURS
