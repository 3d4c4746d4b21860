"""Time demanding models, and compare each with its true posterior.

python benchmarks/models.py [million] [solver] [subjects] [learned_subjects] [calibration]
                            [hierarchy]
"""

import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC
from scipy.integrate import solve_ivp
from timing import QUIET, main, solar_prior, timed

import pyro_opflow as opflow


def compare(draws, mean, sd):
    draws = torch.as_tensor(np.asarray(draws)).double().reshape(-1, len(mean))
    error, spread = (draws.mean(0) - mean) / sd, draws.std(0) / sd
    print(
        f"  worst mean error {error.abs().max():.2f} sd; "
        f"sd ratio {spread.min():.2f} to {spread.max():.2f}"
    )


def subjects(learned=False, count=300, readings=5):
    """Each subject has a function of its own. The noise and a treatment effect are shared."""
    hourly = opflow.Grid(24, [(0, 23)])
    prior = solar_prior(4)[0] if learned else opflow.MaternGP(hourly, 4.0, 1.5, variance=200.0**2)
    who = torch.arange(count).repeat_interleave(readings)
    hours, treated = 23 * torch.rand(len(who)), who % 2

    def model(y):
        noise = pyro.sample("noise", dist.LogNormal(3.0, 1.0))
        effect = pyro.sample("effect", dist.Normal(0.0, 200.0))
        with pyro.plate("subjects", count):
            u = pyro.sample("u", prior)
        with pyro.plate("readings", len(who)):
            mean = prior.at(u, hours, index=who) + effect * treated
            return pyro.sample("y", dist.Normal(mean, noise), obs=y)

    truth = {"noise": torch.tensor(40.0), "effect": torch.tensor(60.0)}
    y, budget = pyro.condition(model, truth)(None), opflow.Sampler(seconds=300)
    result = timed(f"{count} subjects", opflow.sample, model, y, sampler=budget, **QUIET)
    print(f"  converged: {bool(result.posterior.converged)}; true noise 40, effect 60")
    print(az.summary(result, var_names=list(truth))[["mean", "sd", "ess_bulk", "r_hat"]])


def learned_subjects():
    subjects(learned=True)


def million(count=1_000_000, noise=50.0):
    """One function, read a million times, in minibatches of 1,000."""
    prior, days = solar_prior(1)
    hours = 23.75 * torch.rand(count)
    y = prior.at(days[100], hours) + noise * torch.randn(count)

    def model():
        u = pyro.sample("u", prior)
        with pyro.plate("readings", count, subsample_size=1000) as batch:
            pyro.sample("y", dist.Normal(prior.at(u, hours[batch]), noise), obs=y[batch])

    result = timed("a million readings, sample", opflow.sample, model, **QUIET)
    mcmc = MCMC(opflow.PSGLD(model), 1000, 100, disable_progbar=True)
    timed("a million readings, PSGLD", mcmc.run)

    # The likelihood is Gaussian in u, so its own draws, weighted by the prior, are the truth.
    gram, moment = torch.zeros(96, 96).double(), torch.zeros(96).double()
    for x, values in zip(hours.split(20_000), y.split(20_000), strict=True):
        design = prior.at(torch.eye(96).double(), x)
        gram, moment = gram + design @ design.T, moment + design @ values.double()
    fitted = torch.linalg.solve(gram, moment)
    draws = dist.MultivariateNormal(fitted, precision_matrix=gram / noise**2).sample((50_000,))
    weights = prior.log_prob(draws).double().softmax(0)
    mean = weights @ draws
    print(f"  reference's effective draws: {1 / weights.square().sum():.0f}")
    for ours in result.posterior["u"], mcmc.get_samples()["u"]:
        compare(ours, mean, (weights @ (draws - mean) ** 2).sqrt())


class Tank(torch.autograd.Function):
    """Levels of a leaking tank under an inflow, by SciPy, with their sensitivities."""

    TIMES = np.array([0.25, 0.5, 0.75, 1.0])

    @staticmethod
    def forward(context, inflow):
        values = inflow.detach().double().numpy()
        knots = np.linspace(0, 1, len(values))

        def rates(t, state):
            share = (1 - abs(t - knots) / knots[1]).clip(0)
            return np.r_[share @ values - 2 * state[0], share - 2 * state[1:]]

        solved = solve_ivp(rates, (0, 1), np.zeros(len(values) + 1), t_eval=Tank.TIMES, rtol=1e-5)
        context.jacobian = inflow.new_tensor(solved.y[1:])
        return inflow.new_tensor(solved.y[0])

    @staticmethod
    def backward(context, slope):
        return context.jacobian @ slope


def solver():
    """A SciPy solver, in stints of ten seconds. It is linear, so the truth is Gaussian."""
    prior, y = opflow.MaternGP(opflow.Grid(16), 0.3, 1.5), torch.tensor([0.1, 0.3, 0.2, -0.1])

    def model():
        levels = Tank.apply(pyro.sample("inflow", prior))
        pyro.sample("y", dist.Normal(levels, 0.02).to_event(1), obs=y)

    result = timed("solver, no budget", opflow.sample, model, **QUIET)
    design = torch.autograd.functional.jacobian(Tank.apply, torch.ones(16)).double()
    covariance = (
        prior.correlation(prior.grid.points).inverse() + design.T @ design / 0.02**2
    ).inverse()
    truth = covariance @ design.T @ y.double() / 0.02**2, covariance.diag().sqrt()
    compare(result.posterior["inflow"], *truth)
    result = None
    with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
        while not (hasattr(result, "posterior") and result.posterior.converged):
            sampler = opflow.Sampler(seconds=10, resume=result)
            result = timed("solver, a stint", opflow.sample, model, sampler=sampler, **QUIET)
    compare(result.posterior["inflow"], *truth)


def calibration():
    """Simulation-based calibration of the regression model on a learned prior."""
    model = opflow.regression_model, solar_prior(4)[0], [7.0, 9.5, 12.0, 14.5], np.zeros(4)
    options = {"noise": 40.0, "simulations": 30}
    print(timed("calibration", opflow.calibrate, *model, **options, **QUIET))


def hierarchy(count=10):
    """Calibration of a centred hierarchy. Its priors span both weak data and strong."""

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.5))
        with pyro.plate("group", count):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            with pyro.plate("reading", 3):
                pyro.sample("y", dist.Normal(effect, noise), obs=torch.zeros(3, count))

    print(timed("hierarchy", opflow.calibrate, model, simulations=200, **QUIET))


if __name__ == "__main__":
    main(million, solver, subjects, learned_subjects, calibration, hierarchy)
