"""Models written twice: in Pyro as a user would, and in NumPyro in the form that suits NUTS."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as twin_dist
import pyro
import pyro.distributions as dist
import torch

import pyro_opflow as opflow


class Twins(NamedTuple):
    model: Callable
    twin: Callable
    sites: list[str]  # Those that are scored.
    float64: bool = False  # Whether the twin needs it. JAX is quicker without.


def white_function(name, root, *batch):
    """A flat Gaussian process with the covariance ``root @ root.T``, made from white noise."""
    noise = twin_dist.Normal().expand([*batch, len(root)]).to_event()
    return numpyro.deterministic(name, numpyro.sample(f"{name}_white", noise) @ root.T)


def labels():
    """A field of log odds, from a yes or a no at each point."""
    prior = opflow.MaternGP(opflow.Grid((16, 16)), 0.3, 2.5)
    root, y = prior.factor.tril.numpy(), torch.bernoulli((3 * prior.sample()).sigmoid())

    def model():
        pyro.sample("y", dist.Bernoulli(logits=3 * pyro.sample("u", prior)).to_event(2), obs=y)

    def twin():
        odds = twin_dist.Bernoulli(logits=3 * white_function("u", root))
        numpyro.sample("y", odds, obs=y.flatten().numpy())

    return Twins(model, twin, ["u"])


def hierarchy(count=12, readings=6):
    """Subjects' curves around a common one, with an unknown spread and noise."""
    prior = opflow.MaternGP(opflow.Grid(24), 0.3, 1.5)
    root, who = prior.factor.tril.numpy(), torch.arange(count).repeat_interleave(readings)
    when = torch.randint(24, who.shape)
    y = (prior.sample() + 0.5 * prior.sample((count,)))[who, when] + 0.2 * torch.randn(len(who))

    def model():
        spread = pyro.sample("spread", dist.LogNormal(-1.0, 0.5))
        noise = pyro.sample("noise", dist.LogNormal(-1.5, 0.5))
        common = pyro.sample("common", prior)
        with pyro.plate("subjects", count):
            own = pyro.sample("own", prior)
        with pyro.plate("readings", len(y)):
            pyro.sample("y", dist.Normal((common + spread * own)[who, when], noise), obs=y)

    def twin():
        spread = numpyro.sample("spread", twin_dist.LogNormal(-1.0, 0.5))
        noise = numpyro.sample("noise", twin_dist.LogNormal(-1.5, 0.5))
        curves = white_function("common", root) + spread * white_function("own", root, count)
        mean = curves[who.numpy(), when.numpy()]
        numpyro.sample("y", twin_dist.Normal(mean, noise), obs=y.numpy())

    return Twins(model, twin, ["spread", "noise", "common", "own"])


def schools():
    """posteriordb's eight schools: the model is centred, and the twin is not."""
    y, error = np.float32([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfCauchy(5.0))
        with pyro.plate("school", len(y)):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            pyro.sample("y", dist.Normal(effect, torch.from_numpy(error)), obs=torch.from_numpy(y))

    def twin():
        mean = numpyro.sample("mean", twin_dist.Normal(0.0, 5.0))
        spread = numpyro.sample("spread", twin_dist.HalfCauchy(5.0))
        white = numpyro.sample("white", twin_dist.Normal().expand(y.shape))
        effect = numpyro.deterministic("effect", mean + spread * white)
        numpyro.sample("y", twin_dist.Normal(effect, error), obs=y)

    return Twins(model, twin, ["mean", "spread", "effect"])


def smooth_process(x):
    """The prior of posteriordb's two processes, on evenly spaced `x`: a draw, and its twin."""
    grid, gaps = opflow.Grid(len(x), [(float(x[0]), float(x[-1]))]), x[:, None] - x

    def curve():
        length = pyro.sample("length", dist.Gamma(25.0, 4.0))
        height = pyro.sample("height", dist.HalfNormal(2.0))
        return pyro.sample("u", opflow.MaternGP(grid, length, math.inf, variance=height**2))

    def covariance(diagonal):
        length = numpyro.sample("length", twin_dist.Gamma(25.0, 4.0))
        height = numpyro.sample("height", twin_dist.HalfNormal(2.0))
        return height**2 * jnp.exp(-((gaps / length) ** 2) / 2) + diagonal * np.eye(len(x))

    return curve, covariance


def gp_regression(x, y):
    """posteriordb's ``gp_regr``: the model samples the curve, and the twin integrates it out."""
    (curve, covariance), observed = smooth_process(x), torch.tensor(y).float()

    def model():
        noise = pyro.sample("variance", dist.HalfNormal(1.0)).sqrt()
        pyro.sample("y", dist.Normal(curve(), noise).to_event(1), obs=observed)

    def twin():
        variance = numpyro.sample("variance", twin_dist.HalfNormal(1.0))
        numpyro.sample("y", twin_dist.MultivariateNormal(0.0, covariance(variance)), obs=y)

    return Twins(model, twin, ["length", "height", "variance"])


def gp_counts(x, k):
    """posteriordb's ``gp_pois_regr``."""
    (curve, covariance), observed = smooth_process(x), torch.tensor(k).float()

    def model():
        pyro.sample("k", dist.Poisson(curve().exp()).to_event(1), obs=observed)

    def twin():
        u = white_function("u", jnp.linalg.cholesky(covariance(1e-10)))
        numpyro.sample("k", twin_dist.Poisson(jnp.exp(u)), obs=k)

    return Twins(model, twin, ["length", "height", "u"], float64=True)
