"""Processes and references with known answers."""

from pathlib import Path

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.spatial.distance import cdist

import pyro_opflow as opflow
from pyro_opflow.ppl import regressions, transports
from pyro_opflow.priors import matern as matern_module
from pyro_opflow.training import standard
from pyro_opflow.training.levels import Levels
from pyro_opflow.training.loop import Trainer
from pyro_opflow.transport import fitting, flow

HOURS = opflow.Grid((12,), bounds=[(0, 11)], names=["hour"])
X, Y, NOISE = torch.tensor([1.0, 4.5, 9.0]), torch.tensor([0.5, 1.4, -0.3]), 0.3
QUIET = {"seed": 0, "progress": False}
RIGHT_MODE = 0.2
ARCH = np.sin(np.pi * np.arange(12) / 11)
SAVED = Path(__file__).parent / "saved"


def matern(points, lengthscale, nu=1.5):
    points = np.reshape(points, (len(points), -1)) / lengthscale
    r = np.sqrt(2 * nu) * cdist(points, points)
    return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * np.exp(-r)


def gp_draws(count, points, lengthscale, seed=0):
    tril = np.linalg.cholesky(matern(points, lengthscale))
    return np.random.default_rng(seed).normal(size=(count, len(tril))) @ tril.T


def regimes(count, seed=0):
    """Calm arches and rough noise, on `HOURS`."""
    hours = HOURS.coords[0]
    calm = 1.5 * np.sin(np.pi * hours / 11) + 0.3 * gp_draws(count, hours, 6.0, seed)
    rough = 0.8 * gp_draws(count, hours, 1.5, seed + 1)
    return np.where(np.random.default_rng(seed + 2).random((count, 1)) < 0.5, calm, rough)


def rain(count, seed=0):
    """Dry for two thirds of `HOURS`, and otherwise of very uneven strength."""
    return np.expm1(1.5 * (gp_draws(count, HOURS.coords[0], 4.0, seed) - 0.4).clip(0))


def trial(count, seed=0):
    """Curves whose mean follows a dose, and whose spread and shape follow a group."""
    rng = np.random.default_rng(seed + 1)
    dose, idle, sign = rng.normal(size=(3, count))
    group = rng.choice(["calm", "wild", "split"], count)
    spread = np.where(group == "wild", 1, 0.3)[:, None] * gp_draws(
        count, HOURS.coords[0], 3.0, seed
    )
    curves = np.outer(dose, ARCH) + spread + (np.sign(sign) * (group == "split"))[:, None]
    return curves, {"dose": dose, "group": group, "idle": idle}


def hat_functions(x, axis=HOURS.coords[0]):
    """The matrix of linear interpolation."""
    return np.stack([np.interp(np.asarray(x), axis, unit) for unit in np.eye(len(axis))], 1)


def gaussian_posterior(covariance, design, y, noise_covariance):
    gain = np.linalg.solve(design @ covariance @ design.T + noise_covariance, design @ covariance)
    return np.asarray(y) @ gain, np.sqrt(np.diag(covariance - covariance @ design.T @ gain))


def exact(x=X, y=Y, noise=NOISE):
    """The posterior mean and sd under the `gp` fixture."""
    noise = np.diag(np.broadcast_to(np.square(noise), len(x)))
    return gaussian_posterior(matern(HOURS.coords[0], 4.0), hat_functions(x), y, noise)


def between_points(x=X, y=Y, noise=NOISE, lengthscale=4.0):
    """The same as `exact`, with what interpolation misses added to the noise."""
    noise = np.diag(np.broadcast_to(np.square(noise), len(x))) + missed(x, lengthscale)
    return gaussian_posterior(matern(HOURS.coords[0], lengthscale), hat_functions(x), y, noise)


def missed(x, lengthscale=4.0, nu=1.5):
    """The covariance of a Matérn process at `x`, less its interpolation from `HOURS`."""
    difference = np.hstack([-hat_functions(x), np.eye(len(x))])
    return difference @ matern(np.r_[HOURS.coords[0], x], lengthscale, nu) @ difference.T


def randomise(monkeypatch):
    """`fit` gives every coupling random weights, in place of training."""

    def shake(module):
        for weight in module.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        return module

    def shaken(own, level, *_):
        return own._joined(level, shake(own._network(level)))

    monkeypatch.setattr(Levels, "learn", lambda *arguments: (shaken(*arguments), 1))
    monkeypatch.setattr(Levels, "relearn", shaken)
    monkeypatch.setattr(Trainer, "minimise", lambda _, module, objective: shake(module) and 1)


def make_sparse(monkeypatch, head):
    """Small grids are treated as large ones, of which `head` values are dense."""
    monkeypatch.setattr(standard, "DENSE_HEAD", head)
    for module in flow, fitting, transports, regressions:
        monkeypatch.setattr(module, "MAX_HEAD", head)
    monkeypatch.setattr(matern_module, "DENSE_HEAD", head)
    monkeypatch.setattr(matern_module, "MAX_DENSE", head)


def readings_model(prior, x=X, y=Y):
    u = pyro.sample("u", prior)
    with pyro.plate("readings", len(x)):
        pyro.sample("y", dist.Normal(prior.at(u, x), NOISE), obs=y)


def weighted(draws, log_weights, least=2000):
    weights, draws = log_weights.double().softmax(0), draws.double()
    assert 1 / weights.square().sum() > least
    mean = torch.tensordot(weights, draws, 1)
    return mean.numpy(), torch.tensordot(weights, (draws - mean) ** 2, 1).sqrt().numpy()


def assert_posterior(chains, mean, sd, slack=0.0):
    """`chains`, (chain, draw, ...), has these moments within 4.5 Monte Carlo errors.

    `slack`, in sd, allows for the reference's own error.
    """
    chains = np.asarray(chains, float).reshape(*np.shape(chains)[:2], -1)
    mean, sd = (np.broadcast_to(np.ravel(moment), chains.shape[2:]) for moment in (mean, sd))
    standard = (chains - mean) / sd
    for moment in standard, (standard**2 - 1) / 2:
        for values in np.moveaxis(moment, 2, 0):
            error = float(np.ravel(az.mcse(values, method="mean"))[0])
            assert error < 0.15
            assert abs(values.mean()) < 4.5 * error + slack


def two_modes(width=0.02):
    """Modes at -2 and 2, a hundred sd apart. The second holds `RIGHT_MODE` of the mass."""
    a = pyro.sample("a", dist.Normal(0.0, 2.0))
    shares = dist.Categorical(torch.tensor([1 - RIGHT_MODE, RIGHT_MODE]))
    bumps = dist.MixtureSameFamily(shares, dist.Normal(torch.tensor([-2.0, 2.0]), width))
    pyro.factor("bumps", bumps.log_prob(a))
