"""Posteriors beside the truth, and the bias of the published target."""

import warnings
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.optimize import minimize

import pyro_opflow as opflow
from experiments.generation import ROUGH, SHORT, SMOOTH
from experiments.lab import QUIET
from experiments.processes import NOISE, Matern, Waveforms
from pyro_opflow.api.check import score
from pyro_opflow.domains.kernels import matern
from pyro_opflow.mcmc.diagnostics import diagnose

REFERENCE_DRAWS = 20_000
WAVEFORMS = 32


def posteriors(lab, process, read, y, partition, latent, rate, steps):
    """Each method's draws, ``(chain, draw, *shape)``. `rate` and `steps` are the authors'."""
    # The four chains share the steps of the authors' one, whose step is twice its rate.
    steps = steps if lab.full else steps // 4
    published = opflow.Sampler.algorithm_2(steps, steps // 10, 10, (2 * rate, 1.6 * rate))
    paper = lab.paper(process, partition, latent)
    methods = {
        "default": (lab.default(process), None),
        f"{partition}, our sampler": (paper, None),
        f"{partition}, Algorithm 2": (paper, published),
    }
    x, options = paper.grid.points[read], {"noise": NOISE, **QUIET}
    with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
        results = {
            n: opflow.regress(p, x, y, sampler=s, **options) for n, (p, s) in methods.items()
        }
    return {name: torch.tensor(result.posterior["u"].values) for name, result in results.items()}


def least_ess(chains):
    return float(
        diagnose(
            chains.flatten(2)[None], chains.flatten(2)[None, ..., 0].isnan(), len(chains)
        ).ess.min()
    )


def errors(chains, mean, sd):
    draws = chains.flatten(0, 1).double()
    return {
        "mean error, in sd": float(((draws.mean(0) - mean) / sd).square().mean().sqrt()),
        "sd ratio": float((draws.std(0) / sd).log().mean().exp()),
        "least ESS": least_ess(chains),
    }


def picture(draws, read, y, truth=None):
    field = next(iter(draws.values())).ndim == 4
    figure, axes = plt.subplots(
        1 + field,
        len(draws),
        figsize=(4 * len(draws), 3.5 * (1 + field)),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for column, (name, chains) in zip(axes.T, draws.items(), strict=True):
        values = chains.flatten(0, 1)
        mean, sd = values.mean(0), values.std(0)
        column[0].set_title(name)
        if field:
            for ax, image in zip(column, (mean, sd), strict=True):
                figure.colorbar(ax.imshow(image))
                ax.plot(read % mean.shape[1], read // mean.shape[1], "w.", ms=3)
            continue
        column[0].fill_between(range(len(mean)), mean - 2 * sd, mean + 2 * sd, alpha=0.2)
        column[0].plot(values[:: max(len(values) // 4, 1)].T, "C0", lw=0.5)
        column[0].plot(mean, "C0", read, y, "k.")
        if truth is not None:
            column[0].plot(truth, "C3", lw=0.7)
    return figure


def against_the_truth(
    process, choose, lab, partition="domain", latent=ROUGH, rate=5e-3, steps=40_000
):
    function = process.sample(1).flatten()
    read = choose(len(function))
    y = function[read] + NOISE * torch.randn(len(read))
    truth = process.posterior(read, y, REFERENCE_DRAWS)
    steps //= len(process.shape)
    draws = posteriors(lab, process, read, y, partition, latent, rate, steps)
    if process.bound < np.inf:
        draws["a GP with no bounds"] = (
            Matern(process.shape).posterior(read, y, 4000).unflatten(0, (4, -1))
        )
    rows = {name: errors(chains, truth.mean(0), truth.std(0)) for name, chains in draws.items()}
    return rows, picture({"truth": truth[None]} | draws, read, y)


def scattered(count, size):
    return torch.randperm(size)[:count]


def strips(size):
    return torch.arange(size).view(32, 32)[torch.randperm(32)[:4]].flatten()


def likeliest_process(size, read, y):
    """Posterior draws of the Matérn process that makes the readings likeliest."""
    points = torch.linspace(0, 1, size).double()[:, None]

    def depth(logs, nu):
        lengthscale, variance = torch.tensor(logs).exp()
        gram = variance * matern(points[read], lengthscale[None], nu) + NOISE**2 * torch.eye(len(y))
        return -float(dist.MultivariateNormal(0 * gram[0], gram).log_prob(y.double()))

    fits = [
        (minimize(depth, [start, 0.0], (nu,), "Nelder-Mead", bounds=[(-8, 2), (-6, 6)]), nu)
        for nu in (0.5, 1.5, 2.5)
        for start in (-6.0, -3.0)
    ]
    found, nu = min(fits, key=lambda fit: fit[0].fun)
    lengthscale, variance = np.exp(found.x)
    prior = opflow.MaternGP(opflow.Grid(size), lengthscale, nu, variance=variance)
    return torch.tensor(
        opflow.regress(prior, points[read], y, noise=NOISE, **QUIET).posterior["u"].values
    )


def seismic(lab):
    """Unseen waveforms, each from a tenth of its values. The picture is of the first."""
    process = Waveforms(lab.waveforms)
    waveforms = process.sample(WAVEFORMS)
    size = waveforms.shape[1]
    reads = torch.rand_like(waveforms).argsort(1)[:, : size // 10]
    ys = waveforms.gather(1, reads) + NOISE * torch.randn(reads.shape)
    gappy = torch.full_like(waveforms, torch.nan).scatter(1, reads, ys)
    priors = {"default": lab.default(process), "domain": lab.paper(process, "domain", SHORT)}
    draws, rows, converged = {}, {}, {}
    for name, prior in priors.items():
        with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
            result = opflow.impute(prior, gappy, noise=NOISE, seconds=lab.seconds, **QUIET)
        draws[name] = torch.tensor(result.posterior["u"].values).flatten(0, 1)
        converged[name] = float(result.sample_stats["converged"].mean())
    processes = map(partial(likeliest_process, size), reads, ys)
    draws["the likeliest GP"] = torch.stack([own.flatten(0, 1)[:400] for own in processes], 1)
    scores = {
        name: torch.tensor(
            [score((own[:, n] - waveforms[n])[:, gappy[n].isnan()]) for n in range(WAVEFORMS)]
        )
        for name, own in draws.items()
    }
    for name, own in scores.items():
        gap = own[:, 0] - scores["the likeliest GP"][:, 0]
        rows[name] = {
            "CRPS": float(own[:, 0].mean()),
            "less the GP's": float(gap.mean()),
            "its standard error": float(gap.std() / WAVEFORMS**0.5),
            "90% intervals cover": float(own[:, 1].mean()),
            "converged": converged.get(name, 1.0),
            "largest value": float(draws[name].abs().max() / waveforms.abs().max()),
        }
    first = {name: own[None, :, 0] for name, own in draws.items()}
    return rows, picture(first, reads[0], ys[0], waveforms[0])


def bias(lab):
    """One sampler and one learned prior, with and without the flow's log-determinant."""
    days = opflow.datasets.solar()[:, 28:72:4]
    prior = opflow.fit(days, **QUIET)
    read, y = torch.tensor([1, 4, 7]), torch.tensor([310.0, 640.0, 420.0])

    def model(published):
        u = pyro.sample("u", prior)
        pyro.sample("y", dist.Normal(u[read], 80.0).to_event(1), obs=y)
        if published:
            pyro.factor("determinant", prior.to_white(u)[1])

    paths = prior.sample((400_000,)).double()
    weights = dist.Normal(paths[:, read], 80.0).log_prob(y).sum(1).softmax(0)
    mean, draws = weights @ paths, {}
    for name, published in ("our target", False), ("the published target", True):
        limit = opflow.Sampler(seconds=lab.seconds / 6)
        result = opflow.sample(model, published, sampler=limit, **QUIET)
        draws[name] = torch.tensor(result.posterior["u"].values)
    sd = (weights @ (paths - mean) ** 2).sqrt()
    truth = paths[torch.multinomial(weights, 4000, replacement=True)][None]
    return {n: errors(d, mean, sd) for n, d in draws.items()}, picture(
        {"truth": truth} | draws, read, y
    )


CURVE, FIELD = Matern((128,)), Matern((32, 32))
EXPERIMENTS = {
    "regression/gp": partial(against_the_truth, CURVE, partial(scattered, 6)),
    "regression/tgp": partial(against_the_truth, Matern((128,), bound=1.2), partial(scattered, 4)),
    "regression/grf": partial(against_the_truth, FIELD, partial(scattered, 32)),
    "regression/strips": partial(against_the_truth, FIELD, strips),
    "regression/codomain-gp": partial(
        against_the_truth,
        CURVE,
        partial(scattered, 6),
        partition="codomain",
        latent=SMOOTH,
        rate=5e-5,
    ),
    "regression/seismic": seismic,
    "bias": bias,
}
