"""Posteriors that samplers get wrong in silence, against closed forms and quadrature."""

import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, QUIET, assert_posterior, matern, two_modes, weighted
from pyro.distributions.transforms import AffineTransform
from pyro.infer import MCMC
from scipy import stats
from scipy.special import softmax

import pyro_opflow as opflow
from pyro_opflow import ConvergenceWarning, Sampler


def moments(points, log_weights):
    weights = softmax(log_weights)
    mean = weights @ points
    return mean, np.sqrt(weights @ (points - mean) ** 2)


def mixed(log_weights, means, variances):
    """The mean and sd of a mixture, whose components lie along the first axis."""
    mean, spread = moments(means, log_weights)
    return mean, np.sqrt(spread**2 + softmax(log_weights) @ variances)


def assert_quantiles(chains, quantile, levels=(0.02, 0.25, 0.5, 0.75, 0.98)):
    """For tails that moments would not see, or that have none."""
    for level in levels:
        below = np.asarray(chains < quantile(level), float)
        error = float(np.ravel(az.mcse(below, method="mean"))[0])
        assert abs(below.mean() - level) < 4.5 * error < 0.9 * min(level, 1 - level)


def quantiles_of(points, log_weights):
    weights = softmax(log_weights)
    return lambda level: np.interp(level, weights.cumsum() - weights / 2, points)


@pytest.mark.parametrize("error", [4.0, 0.02], ids=["weak", "strong"])
def test_a_centred_hierarchy(error):
    y = np.array([1.9, -0.4, 0.3, 2.6, 0.8, -1.2, 1.1, 0.2, 3.1, 0.9])

    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, 3.0))
        spread = pyro.sample("spread", dist.HalfCauchy(2.0))
        with pyro.plate("farms", len(y)):
            level = pyro.sample("level", dist.Normal(centre, spread))
            pyro.sample("y", dist.Normal(level, error), obs=torch.tensor(y).float())

    logs = np.linspace(-10, 4, 500)
    log_weights, means, variances = stats.halfcauchy(0, 2).logpdf(np.exp(logs)) + logs, [], []
    for number, spread in enumerate(np.exp(logs)):
        prior = 9 + np.diag([0] + [spread**2] * len(y))  # Of the centre and the levels.
        seen = prior[1:, 1:] + error**2 * np.eye(len(y))
        log_weights[number] += stats.multivariate_normal(cov=seen).logpdf(y)
        gain = np.linalg.solve(seen, prior[1:])
        means.append(y @ gain)
        variances.append(np.diag(prior - prior[:, 1:] @ gain))
    mean, sd = mixed(log_weights, np.array(means), np.array(variances))
    posterior = opflow.sample(model, sampler=Sampler(ess=1500), **QUIET).posterior
    assert_quantiles(np.log(posterior["spread"]), quantiles_of(logs, log_weights))
    assert_posterior(posterior["centre"], mean[0], sd[0])
    assert_posterior(posterior["level"], mean[1:], sd[1:])


def test_a_funnel_is_sampled_to_the_end_of_its_neck():
    def model():
        width = pyro.sample("width", dist.LogNormal(0.0, 2.0))
        pyro.sample("x", dist.Laplace(torch.zeros(6), width).to_event(1))

    posterior = opflow.sample(model, sampler=Sampler(ess=1500), **QUIET).posterior
    assert_quantiles(np.log(posterior["width"]), stats.norm(0, 2).ppf)
    assert_posterior(posterior["x"] / posterior["width"], 0, 2**0.5)


def test_heavy_tails_are_not_cut_short():
    def model():
        pyro.sample("shift", dist.Cauchy(3.0, 0.5))
        pyro.sample("size", dist.Pareto(1.0, 0.8))
        pulled = pyro.sample("pulled", dist.StudentT(1.5, 0.0, 1.0))
        pyro.sample("y", dist.Cauchy(pulled, 30.0), obs=torch.tensor(10.0))

    posterior = opflow.sample(model, sampler=Sampler(ess=4000), **QUIET).posterior
    levels, angles = (0.02, 0.1, 0.5, 0.9, 0.98), np.linspace(-9, 9, 4001)
    points = np.sinh(angles)
    fits = stats.t(1.5).logpdf(points) + stats.cauchy(10, 30).logpdf(points)
    assert_quantiles(posterior["shift"], stats.cauchy(3, 0.5).ppf, levels)
    assert_quantiles(posterior["size"], stats.pareto(0.8).ppf, levels)
    pulled = quantiles_of(points, fits + np.log(np.cosh(angles)))
    assert_quantiles(posterior["pulled"], pulled, levels)


def test_an_unknown_noise_that_few_readings_leave_free_to_vanish(gp):
    read, y = np.array([0, 2, 5, 6, 9, 11]), np.array([0.2, 0.9, 1.1, 0.8, -0.4, -0.9])
    prior, logs = matern(HOURS.coords[0], 4.0), np.linspace(-11, 2, 500)
    log_weights, means, variances = stats.norm(np.log(0.1), 1.5).logpdf(logs), [], []
    for number, noise in enumerate(np.exp(logs)):
        seen = prior[read][:, read] + noise**2 * np.eye(len(y))
        log_weights[number] += stats.multivariate_normal(cov=seen).logpdf(y)
        gain = np.linalg.solve(seen, prior[read])
        means.append(y @ gain)
        variances.append(np.diag(prior - prior[:, read] @ gain))
    means, variances = np.array(means), np.array(variances)
    posterior = opflow.regress(gp, read, y, sampler=Sampler(ess=1500), **QUIET).posterior
    assert_quantiles(np.log(posterior["noise"]), quantiles_of(logs, log_weights))
    assert_posterior(posterior["u"], *mixed(log_weights, means, variances))
    # Where it is read, the band is far from Gaussian, so its middle is checked too.
    points = y[2] + np.sinh(np.linspace(-7, 7, 2001)) / 200
    cdf = stats.norm(means[:, 5], variances[:, 5] ** 0.5).cdf(points[:, None]) @ softmax(
        log_weights
    )
    assert_quantiles(posterior["u"][..., 5], lambda level: np.interp(level, cdf, points))


@pytest.mark.slow
def test_an_unknown_noise_under_a_learned_prior(learned):
    read, y = [2, 8], torch.tensor([0.9, 1.0])
    u, logs = learned.sample((400_000,)), torch.linspace(-9, 2.5, 47)
    typical = 0.1 * float(learned.detail.sd)
    # Below 0.03 the noise hardly matters to the weights, which would only grow uneven.
    fits = dist.Normal(u[:, None, read], logs.exp()[:, None].clamp(min=0.03)).log_prob(y).sum(-1)
    fits += dist.Normal(np.log(typical), 1.5).log_prob(logs)
    posterior = opflow.regress(learned, read, y, sampler=Sampler(ess=1000), **QUIET).posterior
    truth = moments(logs.numpy(), fits.logsumexp(0).numpy())
    assert_posterior(np.log(posterior["noise"]), *truth, slack=0.03)
    assert_posterior(posterior["u"], *weighted(u, fits.logsumexp(1)), slack=0.05)


@pytest.mark.slow
def test_a_hard_constraint_that_the_prior_meets_once_in_five_thousand_draws():
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(7), 1.0).to_event(1))
        pyro.factor("rising", torch.where((x.diff() > 0).all(), 0.0, -torch.inf))

    truth = torch.randn(400_000, 7).sort().values
    draws = opflow.sample(model, **QUIET).posterior["x"].values
    assert (np.diff(draws) > 0).all()
    assert_posterior(draws, truth.mean(0), truth.std(0), slack=0.01)


@pytest.mark.parametrize("narrow", [0.05, 0.005])
def test_modes_of_uneven_width_get_their_weights_or_a_warning(narrow):
    def model():
        a = pyro.sample("a", dist.Uniform(-6.0, 6.0))
        bumps = dist.Normal(torch.tensor([-2.0, 3.0]), torch.tensor([0.5, narrow]))
        pyro.factor("bumps", (bumps.log_prob(a) + torch.tensor([0.4, 0.6]).log()).logsumexp(0))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        posterior = opflow.sample(model, **QUIET).posterior
    assert posterior.converged != any(w.category is ConvergenceWarning for w in caught)
    if posterior.converged:
        assert_quantiles(posterior["a"], lambda _: 1.5, [0.4])


def test_a_finite_density_is_sampled_where_its_gradient_is_nan():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(torch.where(a > 0, a.sqrt(), 0), 0.5), obs=torch.tensor(0.6))

    a = np.linspace(-7, 7, 20_001)
    fits = stats.norm.logpdf(a) + stats.norm(0.6, 0.5).logpdf(a.clip(0) ** 0.5)
    draws = opflow.sample(model, sampler=Sampler(ess=1500), **QUIET).posterior["a"]
    assert_quantiles(draws, quantiles_of(a, fits))


def stuck():
    """Modes so far apart, for their width, that these few steps cannot weigh them."""
    two_modes(width=0.002)


FEW_STEPS = Sampler(walkers=64, steps=12)


def test_arviz_promises_nothing_of_walkers_that_are_stuck():
    with pytest.warns(ConvergenceWarning, match="separate modes"):
        result = opflow.sample(stuck, sampler=FEW_STEPS, **QUIET)
    sides = result.posterior["a"].values.reshape(256, -1) > 0
    assert sides.any() and (sides == sides[:, :1]).all()
    (summary,) = az.summary(result).astype(float).itertuples()
    assert summary.r_hat > 1.01 and summary.ess_bulk < len(sides)


def test_nor_does_pyro(capsys):
    runner = MCMC(opflow.PSGLD(stuck, FEW_STEPS), 3000, 0, disable_progbar=True)
    with pytest.warns(ConvergenceWarning, match="separate modes"):
        runner.run()
    runner.summary()
    header, row = (line.split() for line in capsys.readouterr().out.strip().splitlines()[:2])
    # Each walker gives one draw of which mode it is in, so its path counts for no more.
    assert float(row[1 + header.index("n_eff")]) < 1.5 * 256
    assert runner.diagnostics()["converged"] == {"chain 0": False}


@pytest.mark.parametrize("seed", [0, 4])
def test_no_walker_is_lost_where_rounding_makes_a_density_huge(seed):
    """In float32, the log density of a gamma with a shape of 1e24 can come out as +1e20."""
    exposure = torch.logspace(-1, 2, 12)
    counts = torch.tensor([0.0, 1, 5, 0, 17, 22, 31, 101, 263, 358, 565, 858])

    def model():
        shape = pyro.sample("shape", dist.LogNormal(1.5, 1.0))
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("group", 12):
            own = pyro.sample("own", dist.Gamma(shape, rate))
            pyro.sample("counts", dist.Poisson(own * exposure), obs=counts)

    logs = torch.cartesian_prod(*[torch.linspace(-5, 7, 400).double()] * 2)
    shape, rate = logs.exp().T[..., None]
    fits = dist.GammaPoisson(shape, rate / exposure).log_prob(counts).sum(1)
    truth = weighted(logs[:, 0], fits - (logs - torch.tensor([1.5, 0])).square().sum(1) / 2, 100)
    result = opflow.sample(model, seed=seed, progress=False)
    assert_posterior(np.log(result.posterior["shape"]), *truth)


LINE = np.linspace(-8, 8, 16_001)


def shifted_exponential():
    shift = pyro.sample("x", dist.Normal(0.0, 1.0))
    late = dist.TransformedDistribution(dist.Exponential(1.0), AffineTransform(shift, 1.0))
    pyro.sample("y", late.expand([3]).to_event(1), obs=torch.tensor([0.5, 1.0, 2.0]))


def stretched_beta():
    x = pyro.sample("x", dist.TransformedDistribution(dist.Beta(1.0, 3.0), AffineTransform(0, 10)))
    pyro.sample("y", dist.Normal(x, 1.0), obs=torch.tensor(0.0))


def mixture_of(components, y):
    share = pyro.sample("x", dist.Beta(1.0, 1.0))
    weights = dist.Categorical(torch.stack([share, 1 - share]))
    with pyro.plate("reading", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, components), obs=torch.tensor(y))


def paretos():
    mixture_of(dist.Pareto(torch.tensor([1.0, 5.0]), 2.0), [1.5, 2.0, 3.0])


def binomials():
    mixture_of(dist.Binomial(20, torch.tensor([0.02, 0.98])), [0.0, 1.0, 20.0, 19.0, 20.0])


def beside_a_huge_value():
    level = pyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
    pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(level, 1000.0), obs=torch.tensor(3e4))


def changed_in_place():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    x += 5
    pyro.sample("y", dist.Normal(x, 1.0), obs=torch.tensor(5.0))


@pytest.mark.parametrize(
    ("model", "log_density"),
    [
        (shifted_exponential, np.where(LINE < 0.5, 3 * LINE - LINE**2 / 2, -np.inf)),
        (stretched_beta, stats.beta.logpdf(LINE / 10, 1, 3) - LINE**2 / 2),
        (paretos, stats.beta.logpdf(LINE, 4, 1)),
        (binomials, stats.beta.logpdf(LINE, 3, 4)),
        (beside_a_huge_value, -(LINE**2) / 2),
        (changed_in_place, -(LINE**2)),
    ],
    ids=lambda part: getattr(part, "__name__", ""),
)
def test_a_model_has_the_density_that_it_was_written_with(model, log_density):
    assert_posterior(opflow.sample(model, **QUIET).posterior["x"], *moments(LINE, log_density))


@pytest.mark.slow
def test_sparse_priors_keep_the_mass_that_rounds_to_their_ends():
    def model():
        pyro.sample("share", dist.Beta(0.1, 0.1))
        pyro.sample("shares", dist.Dirichlet(torch.tensor([0.1, 0.2, 0.3])))
        pyro.sample("rate", dist.Gamma(0.02, 0.5))
        pyro.sample("variance", dist.InverseGamma(6.0, 2.0))

    posterior = opflow.sample(model, sampler=Sampler(ess=10_000), **QUIET).posterior
    assert_posterior(posterior["share"], 0.5, stats.beta.std(0.1, 0.1))
    shares = stats.dirichlet([0.1, 0.2, 0.3])
    assert_posterior(posterior["shares"], shares.mean(), shares.var() ** 0.5)
    assert_posterior(1 / posterior["variance"], 3, 6**0.5 / 2)
    tiny = stats.gamma.cdf(1e-20, 0.02, scale=2)
    assert (posterior["rate"] < 1e-20).mean() == pytest.approx(tiny, abs=0.02)
