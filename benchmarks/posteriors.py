"""Posteriors that are hard in different ways. Each case makes its data, and returns a run of it.

A run takes a seed, and gives the share that converged and its error in Monte Carlo errors. The
error is that of one site's quantiles where the truth is known, and otherwise zero.
"""

from functools import cache, partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from timing import QUIET, solar_prior

import pyro_opflow as opflow

LEVELS, ESS = np.array([0.05, 0.25, 0.5, 0.75, 0.95]), 400
LINE = torch.linspace(-12, 12, 6001, dtype=torch.float64)
HOURLY = opflow.Grid(24, [(0, 23)])
solar = cache(solar_prior)


def runs(verb, *args, read=None, log_density=None, **options):
    """`read` takes draws from a posterior, and `log_density` is theirs on `LINE`."""

    def run(seed):
        posterior = verb(*args, seed=seed, progress=False, **options).posterior
        if read is None:
            return posterior.converged, 0.0
        quantiles = np.interp(LEVELS, log_density.softmax(0).cumsum(0), LINE)
        below = (np.ravel(read(posterior))[:, None] < quantiles).mean(0)
        return posterior.converged, max(abs(below - LEVELS) / (LEVELS * (1 - LEVELS) / ESS) ** 0.5)

    return run


sampled, regressed = partial(runs, opflow.sample), partial(runs, opflow.regress)


def imputed(prior, functions, readings, noise):
    unread = torch.rand_like(functions).flatten(1).argsort().view_as(functions) >= readings
    data = (functions + noise * torch.randn_like(functions)).masked_fill(unread, torch.nan)

    def run(seed):
        result = opflow.impute(prior, data, noise=noise, seed=seed, progress=False)
        return float(result.sample_stats["converged"].mean()), 0.0

    return run


def groups(error=1.0, count=20):
    """A centred hierarchy with weak data."""
    y = torch.randn(count) * (0.5**2 + error**2) ** 0.5

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
        spread = pyro.sample("spread", dist.LogNormal(-1.0, 2.0))
        with pyro.plate("group", count):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            pyro.sample("y", dist.Normal(effect, error), obs=y)

    covariances = 9 + ((2 * LINE).exp() + error**2)[:, None, None] * torch.eye(count)
    fits = dist.MultivariateNormal(torch.zeros(count).double(), covariances).log_prob(y.double())
    truth = fits + dist.Normal(-1, 2).log_prob(LINE)
    return sampled(model, read=lambda p: np.log(p["spread"]), log_density=truth)


def precise_groups():
    return groups(error=0.002)


def counted_groups(count=200):
    """Many rates, from counts whose exposures span four decades."""
    exposure = 10 ** (4 * torch.rand(count) - 1)
    y = torch.poisson(exposure * (0.7 * torch.randn(count)).exp())

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        with pyro.plate("group", count):
            rate = pyro.sample("rate", dist.LogNormal(mean, spread))
            pyro.sample("y", dist.Poisson(rate * exposure), obs=y)

    return sampled(model)


def slopes(count=600):
    """A line for each subject, read far from the origin, so that its two sites are correlated."""
    x = 5 + torch.rand(count, 8)
    y = torch.randn(count, 1) + torch.randn(count, 1) * x + 0.3 * torch.randn_like(x)

    def model():
        with pyro.plate("subject", count):
            intercept, slope = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
            line = intercept[:, None] + slope[:, None] * x
            pyro.sample("y", dist.Normal(line, 0.3).to_event(1), obs=y)

    return sampled(model)


def funnel():
    """It lies within one site, where no reparameterization can see it."""
    wide = dist.Normal(torch.zeros(5), 10.0).to_event(1)

    def model():
        x = pyro.sample("x", wide)
        neck = dist.Normal(0.0, x[0].exp()).log_prob(x[1:]).sum() - x[0] ** 2 / 2
        pyro.factor("neck", neck - wide.log_prob(x))

    return sampled(model, read=lambda p: p["x"][..., 0], log_density=-(LINE**2) / 2)


def tails():
    def model():
        pyro.sample("x", dist.StudentT(torch.ones(5), 0.0, 1.0).to_event(1))

    truth = -LINE.cosh().log()
    return sampled(model, read=lambda p: np.arcsinh(p["x"][..., 0]), log_density=truth)


def modes():
    """Two modes in 30 dimensions, which no single coordinate tells apart."""
    shares, centres = dist.Categorical(torch.tensor([0.8, 0.2])), torch.tensor([1.0, 1.6])
    bumps = dist.Normal(centres[:, None].expand(2, 30), 0.3).to_event(1)
    prior = dist.Normal(torch.zeros(30), 3.0).to_event(1)

    def model():
        x = pyro.sample("x", prior)
        pyro.factor("bumps", dist.MixtureSameFamily(shares, bumps).log_prob(x) - prior.log_prob(x))

    truth = dist.MixtureSameFamily(shares, dist.Normal(centres, 0.3 / 30**0.5)).log_prob(LINE)
    return sampled(model, read=lambda p: p["x"].mean("x_dim_0"), log_density=truth)


def ordered(count=7):
    """A hard constraint that one prior draw in 5,040 meets."""

    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(count), 1.0).to_event(1))
        pyro.factor("ordered", torch.where((x.diff() > 0).all(), 0.0, -torch.inf))

    truth = (count - 1) * torch.special.log_ndtr(LINE) - LINE**2 / 2
    return sampled(model, read=lambda p: p["x"][..., -1], log_density=truth)


def rising():
    """A Matérn curve that must rise at each of its 20 points."""
    prior = opflow.MaternGP(opflow.Grid(20), 0.3, 2.5)

    def model():
        u = pyro.sample("u", prior)
        pyro.factor("rising", torch.where((u.diff() > 0).all(), 0.0, -torch.inf))

    return sampled(model)


def noise():
    """A Matérn curve read at every point, with an unknown noise."""
    prior = opflow.MaternGP(opflow.Grid(48), 0.2, 1.5)
    x, y = prior.grid.points, prior.sample() + 0.03 * torch.randn(48)
    covariances = prior.correlation(x) + (2 * LINE).exp()[:, None, None] * torch.eye(48)
    fits = dist.MultivariateNormal(torch.zeros(48).double(), covariances).log_prob(y.double())
    truth = fits + dist.Normal(np.log(0.1), 1.5).log_prob(LINE)
    return regressed(prior, x, y, read=lambda p: np.log(p["noise"]), log_density=truth)


def lengthscale():
    """A latent length scale, with precise readings."""
    grid = opflow.Grid(24)
    y = opflow.MaternGP(grid, 0.3, 1.5).sample() + 0.01 * torch.randn(24)

    def model():
        length = pyro.sample("length", dist.LogNormal(-1.0, 1.0))
        u = pyro.sample("u", opflow.MaternGP(grid, length, 1.5))
        pyro.sample("y", dist.Normal(u, 0.01).to_event(1), obs=y)

    r = 3**0.5 * torch.cdist(*[grid.points.double()] * 2) / LINE.exp()[:, None, None]
    covariances = (1 + r) * (-r).exp() + 0.01**2 * torch.eye(24)
    fits = dist.MultivariateNormal(torch.zeros(24).double(), covariances).log_prob(y.double())
    truth = fits + dist.Normal(-1, 1).log_prob(LINE)
    return sampled(model, read=lambda p: np.log(p["length"]), log_density=truth)


def counts():
    """A Matérn field of 24 x 24, from a count at each point."""
    prior = opflow.MaternGP(opflow.Grid((24, 24)), 0.25, 1.5)
    y = torch.poisson(4 * prior.sample().exp())

    def model():
        pyro.sample("y", dist.Poisson(4 * pyro.sample("u", prior).exp()).to_event(2), obs=y)

    return sampled(model)


def day(noise=20.0, readings=8):
    """A solar day of 96 points, under a learned prior."""
    prior, days = solar(1)
    hours = 6 + 12 * torch.rand(readings)
    y = prior.at(days[150], hours) + 20 * torch.randn(readings)
    return regressed(prior, hours, y, noise=noise)


def dense_day():
    return day(readings=40)


def noisy_day():
    return day(noise=None, readings=20)


def robust_day():
    prior, days = solar(1)
    hours = 6 + 12 * torch.rand(12)
    y = prior.at(days[200], hours) + 20 * dist.StudentT(3.0).sample((12,))

    def model():
        mean = prior.at(pyro.sample("u", prior), hours)
        pyro.sample("y", dist.StudentT(3.0, mean, 20.0).to_event(1), obs=y)

    return sampled(model)


def gappy_days():
    prior, days = solar(1)
    return imputed(prior, days[::18][:16], readings=12, noise=25.0)


def rain():
    """Curves of 32 points that are dry for two thirds of the time, so that the prior has a warp."""
    process = opflow.MaternGP(opflow.Grid(32), 0.2, 1.5)
    curves = (1.5 * (process.sample((1508,)) - 0.4).relu()).expm1()
    return imputed(opflow.fit(curves[8:], **QUIET), curves[:8], readings=8, noise=0.1)


def wild_field():
    """Fields of 24 x 24 whose amplitudes span a factor of five, read at 60 points."""
    grid = opflow.Grid((24, 24))
    fields = opflow.MaternGP(grid, 0.2, 1.5).sample((1001,)) * (0.4 * torch.randn(1001, 1, 1)).exp()
    read, wildest = torch.randperm(grid.size)[:60], fields.std((1, 2)).argsort()[950]
    y = fields[wildest].flatten()[read] + 0.1 * torch.randn(60)
    prior = opflow.fit(fields[torch.arange(1001) != wildest], grid, **QUIET)
    return regressed(prior, grid.points[read], y, noise=0.1)


def subjects(prior=None, count=40, noise=None):
    """Each has a Matérn function and five readings. They share an unknown noise."""
    prior = prior or opflow.MaternGP(HOURLY, 4.0, 1.5, variance=200.0**2)
    who = torch.arange(count).repeat_interleave(5)
    hours = 6 + 12 * torch.rand(len(who))
    y = prior.at(prior.sample((count,)), hours, index=who) + 40 * torch.randn(len(who))

    def model():
        sd = noise or pyro.sample("noise", dist.LogNormal(3.0, 1.0))
        with pyro.plate("subjects", count):
            u = pyro.sample("u", prior)
        with pyro.plate("readings", len(who)):
            pyro.sample("y", dist.Normal(prior.at(u, hours, index=who), sd), obs=y)

    return sampled(model)


def learned_subjects():
    """With a known noise."""
    return subjects(solar(4)[0], count=16, noise=80.0)


CASES = (
    *(groups, precise_groups, counted_groups, slopes, funnel, tails, modes, ordered, rising),
    *(
        noise,
        lengthscale,
        counts,
        day,
        dense_day,
        noisy_day,
        robust_day,
        gappy_days,
        rain,
        wild_field,
    ),
    *(subjects, learned_subjects),
)
