"""Users' own models, through `sample`."""

from functools import partial

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import (
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    assert_posterior,
    exact,
    gaussian_posterior,
    hat_functions,
    matern,
    readings_model,
    weighted,
)
from pyro import poutine
from scipy import stats
from scipy.linalg import block_diag

import pyro_opflow as opflow

COVARIANCE = matern(HOURS.coords[0], 4.0)


def test_every_continuous_support_gives_its_conjugate_posterior():
    def model():
        chance = pyro.sample("chance", dist.Beta(2.0, 3.0))
        pyro.sample("heads", dist.Binomial(10, chance), obs=torch.tensor(9.0))
        rate = pyro.sample("rate", dist.Gamma(1e-3, 1e-3))
        pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(40.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("votes", dist.Categorical(shares), obs=torch.tensor([0, 1, 1] + [2] * 6))
        level = pyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("gauge", dist.Normal(level, 0.01), obs=torch.tensor(30.0))
        top = pyro.sample("top", dist.Uniform(1.0, 2.0))
        pyro.sample("below", dist.Uniform(0.0, top))
        pyro.sample("root", dist.LKJCholesky(2, 1.0))

    result = opflow.sample(model, **QUIET)
    posterior, shares = result.posterior, stats.dirichlet([2, 3, 7])
    assert_posterior(result.posterior_predictive["votes"] == 2, 7 / 12, 35**0.5 / 12)
    assert_posterior(result.posterior_predictive["count"], 39.961, (39.961 + 39.921) ** 0.5)
    assert_posterior(posterior["chance"], stats.beta(11, 4).mean(), stats.beta(11, 4).std())
    assert_posterior(posterior["rate"], 40.001 / 1.001, 40.001**0.5 / 1.001)
    assert_posterior(posterior["shares"], shares.mean(), shares.var() ** 0.5)
    assert_posterior(posterior["level"], 30, 0.01)
    assert_posterior(posterior["below"], 0.75, (7 / 9 - 0.75**2) ** 0.5)
    assert_posterior(posterior["root"][..., 1, 0], 0, 3**-0.5)


def test_two_priors_a_factor_and_a_deterministic_site(gp):
    def model():
        u = pyro.sample("u", gp)
        drift = pyro.sample("drift", opflow.MaternGP(opflow.Grid(5, [(0, 11)], ["hour"]), 9.0, 0.5))
        total = pyro.deterministic("total", u.sum() + drift[2])
        pyro.factor("budget", -((total - 6) ** 2) / 2)

    result = opflow.sample(model, **QUIET)
    variance = COVARIANCE.sum() + 1
    assert_posterior(
        result.posterior["total"], 6 * variance / (variance + 1), (1 + 1 / variance) ** -0.5
    )
    assert_posterior(
        result.posterior["u"], *gaussian_posterior(COVARIANCE, np.ones((1, 12)), [6], 2)
    )
    assert result.posterior["drift"].dims[-1] == "drift_hour"
    assert not hasattr(result, "observed_data")


def test_latent_hyperparameters_of_a_matern_process():
    x, y = np.arange(0, 12, 2), torch.tensor([0.1, 0.9, 1.5, 1.2, 0.2, -0.9])

    def model():
        lengthscale = pyro.sample("lengthscale", dist.LogNormal(1.0, 0.6))
        variance = pyro.sample("variance", dist.LogNormal(0.0, 0.6))
        u = pyro.sample("u", opflow.MaternGP(HOURS, lengthscale, 1.5, variance=variance))
        pyro.sample("y", dist.Normal(u[x], NOISE).to_event(1), obs=y)

    draws = (torch.tensor([1.0, 0.0]) + 0.6 * torch.randn(20_000, 2)).exp()
    kernels = torch.tensor(np.stack([v * matern(x, scale) for scale, v in draws.tolist()])).float()
    evidence = dist.MultivariateNormal(0 * y, kernels + NOISE**2 * torch.eye(6)).log_prob(y)
    posterior = opflow.sample(model, **QUIET).posterior
    chains = np.log(np.stack([posterior["lengthscale"], posterior["variance"]], -1))
    assert_posterior(chains, *weighted(draws.log(), evidence), slack=0.03)


@pytest.mark.parametrize("by_handler", [True, False])
def test_masks_hide_gaps_and_scales_weigh_readings(gp, by_handler):
    x, y = torch.cat([X, X[:1] + 1]), torch.cat([Y, torch.tensor([torch.nan])])

    def model():
        fn, seen = dist.Normal(gp.at(pyro.sample("u", gp), x), NOISE), ~y.isnan()
        with (
            pyro.plate("readings", 4),
            poutine.scale(scale=4.0),
            poutine.mask(mask=seen | (not by_handler)),
        ):
            pyro.sample("y", fn if by_handler else fn.mask(seen), obs=y)

    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["u"], *exact(noise=NOISE / 2))
    np.testing.assert_array_equal(result.observed_data["y"], Y)


def test_a_scaled_function_prior_is_raised_to_that_power(gp):
    def model():
        with poutine.scale(scale=4.0):
            pyro.sample("u", gp)

    assert_posterior(opflow.sample(model, **QUIET).posterior["u"], 0, 0.5)


@pytest.mark.slow
def test_a_model_for_one_draw_is_not_confused_by_as_many_chains_as_observations(gp):
    design, index, y = torch.randn(4, 2), torch.tensor([0, 3, 5, 9]), torch.randn(4)

    def model(one_at_a_time):
        u, noise = pyro.sample("u", gp), pyro.sample("noise", dist.LogNormal(0.0, 0.3))
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1).to_event(1))
        if one_at_a_time:
            noise.item()
        with pyro.plate("data", 4):
            pyro.sample("y", dist.Normal(design @ beta + u[index], noise), obs=y)

    u, beta = gp.sample((100_000,)), torch.randn(100_000, 2)
    noise = dist.LogNormal(0.0, 0.3).sample((100_000, 1))
    log_weights = dist.Normal(beta @ design.T + u[:, index], noise).log_prob(y).sum(1)
    for one_at_a_time in False, True:
        result = opflow.sample(model, one_at_a_time, sampler=opflow.Sampler(ess=200), **QUIET)
        for name, draws in ("u", u), ("beta", beta), ("noise", noise):
            assert_posterior(result.posterior[name], *weighted(draws, log_weights), slack=0.03)
        assert az.loo(result, pointwise=True).pareto_k.shape == (4,)


def test_subjects_in_a_plate_give_the_exact_treatment_effect(gp):
    subjects, rng = 40, np.random.default_rng(0)
    who, times = np.repeat(np.arange(subjects), 3), rng.uniform(0, 11, 3 * subjects)
    treated = torch.tensor(who % 2).float()
    y = (
        gp.at(gp.sample((subjects,)), times, index=who)
        + 0.7 * treated
        + NOISE * torch.randn(len(who))
    )

    def model():
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("subjects", subjects):
            u = pyro.sample("u", gp)
        with pyro.plate("readings", len(y)):
            pyro.sample(
                "y", dist.Normal(gp.at(u, times, index=who) + effect * treated, NOISE), obs=y
            )

    own = (np.eye(subjects)[who][:, :, None] * hat_functions(times)[:, None]).reshape(len(y), -1)
    covariance = block_diag(1, *[COVARIANCE] * subjects)
    mean, sd = gaussian_posterior(covariance, np.c_[treated, own], y, NOISE**2 * np.eye(len(y)))
    posterior = opflow.sample(model, sampler=opflow.Sampler(walkers=32), **QUIET).posterior
    assert posterior["u"].dims == ("chain", "draw", "subjects", "hour")
    assert_posterior(posterior["effect"], mean[0], sd[0])
    assert_posterior(posterior["u"][:, :, :3], mean[1:37], sd[1:37])


def test_a_latent_position_is_kept_inside_the_domain_and_the_edge_is_reported(gp):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 3.0))
        pyro.factor("flat", 0 * gp.at(torch.arange(12.0), x[None]))

    truth = stats.truncnorm(0, 11 / 3, scale=3)
    with pytest.warns(UserWarning, match="cut off.*outside the domain: axis 'hour'"):
        result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["x"], truth.mean(), truth.std())


def test_an_edge_that_only_the_prior_reaches_is_not_reported(gp, recwarn):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 6.0))
        pyro.sample("y", dist.Normal(gp.at(torch.arange(12.0), x[None])[0], 0.1), obs=X[1])

    assert_posterior(opflow.sample(model, **QUIET).posterior["x"], 4.5, 0.1, slack=0.02)
    assert not [w for w in recwarn if "edge" in str(w.message)]


@pytest.mark.filterwarnings("ignore:the posterior reaches an edge")
@pytest.mark.parametrize(
    ("invalid", "log_likelihood"),
    [
        (lambda a: observe(dist.Poisson(a), 0.0), lambda a: -a),
        (lambda a: observe(dist.Bernoulli(a / 9), 0.0), lambda a: np.log1p(-a / 9)),
        (lambda a: observe(dist.Beta(a, 1.0), 0.9), lambda a: np.log(a) + a * np.log(0.9)),
        (lambda a: pyro.sample("b", dist.Normal(0.0, a)), np.zeros_like),
        (lambda a: pyro.sample("b", dist.Uniform(0.0, a)), np.zeros_like),
        (lambda a: pyro.sample("b", dist.Gamma(2.0, a)), np.zeros_like),
        (lambda a: pyro.sample("b", opflow.MaternGP(opflow.Grid(3), a, 1.5)), np.zeros_like),
    ],
    ids=["rate", "chance", "shape", "scale", "bounds", "latent's rate", "length scale"],
)
def test_invalid_parameters_have_zero_density_though_the_formula_is_finite(invalid, log_likelihood):
    result = opflow.sample(lambda: invalid(normal()), **QUIET)
    a = np.linspace(1e-6, 6, 6000)
    weights = np.exp(log_likelihood(a) - a**2 / 2)
    mean = np.average(a, weights=weights)
    assert result.posterior["a"].min() > 0
    assert_posterior(
        result.posterior["a"], mean, np.average((a - mean) ** 2, weights=weights) ** 0.5
    )


def test_a_nan_among_the_draws_is_never_called_converged():
    with pytest.warns(opflow.ConvergenceWarning, match="'root'.*NaN"):
        result = opflow.sample(lambda: pyro.deterministic("root", (normal() + 2).sqrt()), **QUIET)
    assert not result.posterior.converged
    assert_posterior(result.posterior["a"], 0, 1)


def test_sites_may_have_names_that_xarray_cannot_hold(tmp_path):
    def model():
        for shift, name in enumerate(["chain", "draw", "farm/soil", "farm.soil"]):
            level = pyro.sample(name, dist.Normal(10.0 * shift, 1.0))
        with pyro.plate("farm/plots", 2):
            pyro.sample("farm/y", dist.Normal(level, 1.0), obs=torch.full((2,), 33.0))

    opflow.sample(model, **QUIET).to_netcdf(tmp_path / "result.nc")
    result = az.from_netcdf(tmp_path / "result.nc")
    result = opflow.sample(model, sampler=opflow.Sampler(resume=result), **QUIET)
    for name, mean in ("chain_", 0), ("draw_", 10), ("farm.soil_", 20):
        assert_posterior(result.posterior[name], mean, 1)
    assert_posterior(result.posterior["farm.soil"], 32, 3**-0.5)
    assert result.log_likelihood["farm.y"].dims == ("chain", "draw", "farm.plots")


def test_a_likelihood_that_masks_its_own_gaps(gp):
    x, y = torch.cat([X[:1] + 1, X]), torch.cat([torch.tensor([torch.nan]), Y])

    def model():
        fn = dist.NanMaskedNormal(gp.at(pyro.sample("u", gp), x), NOISE)
        pyro.sample("y", fn.to_event(1), obs=y)

    assert_posterior(opflow.sample(model, **QUIET).posterior["u"], *exact())


@pytest.mark.parametrize("scale", [0.25, 3.0])
def test_a_scale_around_obs_mask_weighs_only_what_was_observed(scale):
    def model():
        precision = pyro.sample("precision", dist.Gamma(4.0, 4.0))
        with pyro.plate("data", 3), poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(0.0, precision**-0.5), obs=Y, obs_mask=Y.isfinite())

    truth = stats.gamma(4 + 1.5 * scale, scale=1 / (4 + scale * float(Y @ Y) / 2))
    draws = opflow.sample(model, **QUIET).posterior["precision"]
    assert_posterior(draws, truth.mean(), truth.std())


def test_a_site_that_is_only_named_like_obs_masks_keeps_its_mask():
    def model():
        a = normal()
        with pyro.plate("data", 2), poutine.mask(mask=torch.tensor([True, False])):
            pyro.sample("y_unobserved", dist.Normal(a, 1.0), obs=torch.tensor([2.0, -50.0]))
        with poutine.mask(mask=torch.tensor(False)):
            flat = pyro.sample("flat_unobserved", dist.Normal(0.0, 1.0))
        pyro.sample("gauge", dist.Normal(flat, 1.0), obs=torch.tensor(3.0))

    posterior = opflow.sample(model, **QUIET).posterior
    assert_posterior(posterior["a"], 1, 0.5**0.5)
    assert_posterior(posterior["flat_unobserved"], 3, 1)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_improper_prior_takes_the_precision_of_its_model(shape):
    def model():
        level = pyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), shape))
        total = torch.ones(1, level.numel()).double() @ level.reshape(-1)
        pyro.deterministic("total", total)
        observe(dist.Normal(level, 0.5).to_event(len(shape)), torch.full(shape, 7.0).double())

    draws = opflow.sample(model, **QUIET).posterior["level"]
    assert draws.dtype == np.float64
    assert_posterior(draws, 7, 0.5)


def test_float64_and_outer_handlers(gp):
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, dtype=torch.float64)
    with poutine.trace() as outer, torch.no_grad():
        result = opflow.sample(readings_model, prior, **QUIET)
    assert result.posterior["u"].dtype == np.float64 and not outer.trace.nodes
    assert_posterior(result.posterior["u"], *exact())


def test_obs_mask_imputes_the_missing_entries():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 2):
            seen = torch.tensor([False, True])
            pyro.sample("y", dist.Normal(a, 1.0), obs=torch.tensor([0.0, 2.0]), obs_mask=seen)

    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["a"], 1, 0.5**0.5)
    assert_posterior(result.posterior["y"][..., 0], 1, 1.5**0.5)
    assert result.log_likelihood["y_observed"]["y_observed_dim_0"].values.tolist() == [1]


def test_mixture_priors_bare_likelihoods_and_lists_of_latents():
    class Bare(dist.TorchDistribution):
        def __init__(self, loc):
            self.loc = loc
            super().__init__(validate_args=False)

        def log_prob(self, value):
            return -((value - self.loc) ** 2) / 2

    plane = opflow.MaternGP(opflow.Grid((2, 2), [(-9, 9)] * 2), 1.0, 0.5)

    def model():
        bumps = dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
        a = pyro.sample("a", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), bumps))
        same = plane.at([[-9, 9], [-9, 9]], [[0.5, a]])[0]
        pyro.sample("y", Bare(same), obs=torch.tensor(0.0))
        pyro.sample("flat", dist.Uniform(-0.5, 0.5), obs=torch.tensor(0.0))

    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["a"], 0, 0.75**0.5)
    assert result.log_likelihood["flat"].shape == result.posterior["a"].shape


@pytest.mark.slow
def test_a_model_may_differentiate_its_own_function(gp):
    def model():
        u, x = pyro.sample("u", gp), torch.tensor([4.5], requires_grad=True)
        (slope,) = torch.autograd.grad(gp.at(u, x).sum(), x, create_graph=True)
        pyro.sample("y", dist.Normal(slope[0], 0.1), obs=torch.tensor(0.5))

    truth = gaussian_posterior(COVARIANCE, np.diff(np.eye(12), axis=0)[[4]], [0.5], 0.01)
    result = opflow.sample(model, sampler=opflow.Sampler(walkers=4, ess=150), **QUIET)
    assert_posterior(result.posterior["u"], *truth)


def normal(name="a"):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def observe(fn, value):
    pyro.sample("y", fn, obs=torch.as_tensor(value))


def local_latent():
    with pyro.plate("data", 100, subsample_size=10):
        normal()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: pyro.sample("visits", dist.Poisson(3.0)), "'visits' is discrete"),
        (lambda: pyro.sample("kind", dist.Categorical(torch.ones(3))), "'kind' is discrete"),
        (lambda: None, "no latent site"),
        (lambda: normal() + normal(), "two sites named 'a'"),
        (lambda: normal("b") if normal() > 0 else None, "'b' must appear in every run"),
        (lambda: observe(dist.Normal(normal(), 1), [1, np.nan]), "'y' observes NaN"),
        (lambda: observe(dist.Poisson(normal().exp()), -1.0), "site 'y'.*support"),
        (
            lambda: observe(dist.Normal(normal() * torch.ones(3), 1), torch.ones(3, 1)),
            "each with each",
        ),
        (lambda: pyro.factor("wall", normal() - torch.inf), "site 'wall'"),
        (lambda: observe(dist.Normal(normal() + torch.randn(()), 1), 0.0), "random"),
        (lambda: pyro.factor("f", normal() * np.random.default_rng().random()), "random"),
        (local_latent, "'a' lies in the subsampled plate"),
    ],
)
def test_models_that_cannot_be_sampled_are_refused_by_name(model, cause):
    with pytest.raises(ValueError, match=cause):
        opflow.sample(model, **QUIET)


def test_clashing_arguments_are_refused_unless_bound():
    def model(seed):
        pyro.sample("a", dist.Normal(seed, 1.0))

    with pytest.raises(TypeError, match="'seed' clashes"):
        opflow.sample(model, seed=3)
    assert_posterior(opflow.sample(partial(model, seed=3.0), **QUIET).posterior["a"], 3, 1)
