"""Effective draws per second beside NUTS, and learning beside the paper's recipe.

python benchmarks/speed.py [labels] [hierarchy] [learned] [learning]

Times include warm-up and compilation. NUTS gets the whitened model, its best case. Needs numpyro.
"""

import warnings
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.infer
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, Predictive
from timing import QUIET, least_ess, main, solar_prior, stopwatch

import pyro_opflow as opflow


def rate(label, run):
    sites, seconds = stopwatch(run)
    ess = least_ess(*sites)
    print(f"  {label}: least ESS {ess:.0f} in {seconds:.1f} s", flush=True)
    return ess / seconds


def ours(model, names, **options):
    posterior = opflow.sample(model, **options, **QUIET).posterior
    return [posterior[name].values for name in names]


def pyro_nuts(model, names, draws=300, warm_up=200):
    mcmc = MCMC(NUTS(opflow.whiten(model)), draws, warm_up, disable_progbar=True)
    mcmc.run()
    sites = Predictive(opflow.whiten(model), mcmc.get_samples(), return_sites=names)()
    return [sites[name][None].detach() for name in names]


def numpyro_nuts(model, names):
    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(
        kernel, num_warmup=500, num_samples=2000, num_chains=2, progress_bar=False
    )
    mcmc.run(jax.random.PRNGKey(0))
    return [np.asarray(mcmc.get_samples(group_by_chain=True)[name]) for name in names]


def race(title, model, twin, names):
    print(title)
    own = rate("sample", partial(ours, model, names))
    theirs = rate("NumPyro", partial(numpyro_nuts, twin, names))
    slowest = rate("Pyro", partial(pyro_nuts, model, names))
    print(f"  {own / theirs:.1f} x NumPyro's NUTS, {own / slowest:.0f} x Pyro's")


def white_function(name, prior, *batch):
    """The NumPyro twin of ``pyro.sample(name, prior)``, flattened."""
    root = prior.factor.tril.numpy()
    noise = numpyro.distributions.Normal().expand([*batch, len(root)]).to_event()
    return numpyro.deterministic(name, numpyro.sample(f"{name}_white", noise) @ root.T)


def labels():
    """A field of log odds, from a yes or a no at each point."""
    prior = opflow.MaternGP(opflow.Grid((16, 16)), 0.3, 2.5)
    y = torch.bernoulli((3 * prior.sample()).sigmoid())

    def model():
        pyro.sample("y", dist.Bernoulli(logits=3 * pyro.sample("u", prior)).to_event(2), obs=y)

    def twin():
        odds = numpyro.distributions.Bernoulli(logits=3 * white_function("u", prior))
        numpyro.sample("y", odds, obs=y.flatten().numpy())

    race("labels", model, twin, ["u"])


def hierarchy(count=12, readings=6):
    """Subjects' curves around a common one, with an unknown spread and noise."""
    prior = opflow.MaternGP(opflow.Grid(24), 0.3, 1.5)
    who = torch.arange(count).repeat_interleave(readings)
    when = torch.randint(24, who.shape)
    y = (prior.sample() + 0.5 * prior.sample((count,)))[who, when] + 0.2 * torch.randn(len(who))

    def model():
        spread = pyro.sample("spread", dist.LogNormal(-1.0, 0.5))
        noise, common = (
            pyro.sample("noise", dist.LogNormal(-1.5, 0.5)),
            pyro.sample("common", prior),
        )
        with pyro.plate("subjects", count):
            own = pyro.sample("own", prior)
        with pyro.plate("readings", len(y)):
            pyro.sample("y", dist.Normal((common + spread * own)[who, when], noise), obs=y)

    def twin():
        spread = numpyro.sample("spread", numpyro.distributions.LogNormal(-1.0, 0.5))
        noise = numpyro.sample("noise", numpyro.distributions.LogNormal(-1.5, 0.5))
        curves = white_function("common", prior) + spread * white_function("own", prior, count)
        mean = curves[who.numpy(), when.numpy()]
        numpyro.sample("y", numpyro.distributions.Normal(mean, noise), obs=y.numpy())

    race("hierarchy", model, twin, ["spread", "noise", "common", "own"])


def learned():
    """An unseen solar day, hourly, from four readings."""
    (prior, days), read = solar_prior(4), torch.tensor([8, 10, 13, 16])
    y = days[100, read].float() + 35 * torch.randn(4)

    def model(prior=prior):
        pyro.sample("y", dist.Normal(pyro.sample("u", prior)[read], 35.0).to_event(1), obs=y)

    def kernel():
        mcmc = MCMC(opflow.PSGLD(model), 1000, 500, disable_progbar=True)
        mcmc.run()
        return [mcmc.get_samples(group_by_chain=True)["u"]]

    print("learned")
    own, through_mcmc = rate("sample", partial(ours, model, ["u"])), rate("PSGLD", kernel)
    nuts = rate("Pyro", partial(pyro_nuts, model, ["u"], 100, 100))
    with warnings.catch_warnings(action="ignore"):  # Both are cut short on purpose.
        data, limit = opflow.datasets.solar()[:, ::4], opflow.Training(seconds=30)
        paper = opflow.fit(data, partition="domain", training=limit, **QUIET)
        sampler = opflow.Sampler.algorithm_2(steps=1500, burn_in=100)
        published = rate(
            "Algorithm 2", partial(ours, partial(model, paper), ["u"], sampler=sampler)
        )
    print(f"  sample: {own / nuts:.0f} x Pyro's NUTS, {own / published:.0f} x Algorithm 2")
    print(f"  PSGLD: {through_mcmc / nuts:.0f} x Pyro's NUTS")


def learning():
    """The paper's 30,000 curves of 128 points. A step of its recipe is timed, and multiplied."""
    draws = opflow.MaternGP(opflow.Grid(128), 0.5, 1.5).sample((100_000,))
    untrained = opflow.PaperFlow("domain", 14, 64, 32, warm_up=0, fine_tuning=0)
    paper = opflow.fit(draws[:50], partition=untrained, **QUIET)
    optimiser = torch.optim.Adam(paper.transform.requires_grad_().parameters())

    def step():
        optimiser.zero_grad()
        paper.log_prob(draws[:512]).mean().neg().backward()
        optimiser.step()

    seconds = min(stopwatch(step)[1] for _ in range(2))
    for name, data, steps in ("GP", draws, 2900), ("TGP", draws[draws.abs().amax(1) < 1.2], 2320):
        own = stopwatch(opflow.fit, data[:30_000], **QUIET)[1]
        print(f"{name}: {own:.0f} s; {steps} x {seconds:.1f} s: {steps * seconds / own:.0f} x")


if __name__ == "__main__":
    numpyro.set_host_device_count(2)
    main(labels, hierarchy, learned, learning)
