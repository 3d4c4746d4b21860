"""Effective draws per second beside Pyro's NUTS, and learning beside the paper's recipe.

python benchmarks/speed.py [labels] [hierarchy] [learned] [learning]

Times include warm-up. NUTS gets the whitened model, its best case. Needs numpyro.
`race.py` has the quicker rivals: NumPyro, BlackJAX and nutpie.
"""

import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
import twins
from pyro.infer import MCMC, NUTS, Predictive
from timing import QUIET, least_ess, main, solar_prior, stopwatch

import pyro_opflow as opflow
from pyro_opflow import parts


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


def beside_pyro(case):
    print(case.__name__)
    model, _, names, _ = case()
    own = rate("sample", partial(ours, model, names))
    print(f"  {own / rate('Pyro', partial(pyro_nuts, model, names)):.0f} x Pyro's NUTS")


def labels():
    beside_pyro(twins.labels)


def hierarchy():
    beside_pyro(twins.hierarchy)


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
    published = partial(parts.FourierOperator, axes=1, width=64, modes=32)
    untrained = opflow.PaperFlow("domain", 14, operator=published, warm_up=0, fine_tuning=0)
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
    main(labels, hierarchy, learned, learning)
