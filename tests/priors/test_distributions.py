"""The priors, used as any torch distribution or transform may be."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, QUIET, X, hat_functions, make_sparse, matern, rain, randomise, regimes
from scipy.stats import multivariate_normal

import pyro_opflow as opflow


def paper(partition):
    return opflow.fit(regimes(60), HOURS, partition=opflow.PaperFlow(partition, 2, 2, 2), **FIT)


FIT = {"dtype": torch.float64, **QUIET}
KINDS = {
    "matern": lambda: opflow.MaternGP(HOURS, 4.0, 1.5, dtype=torch.float64),
    "sparse matern": lambda: opflow.MaternGP(HOURS, 4.0, 1.5, dtype=torch.float64),
    "channels": lambda: opflow.MaternGP(HOURS, 4.0, 1.5, channels=2, dtype=torch.float64),
    "levels": lambda: opflow.fit(regimes(60), HOURS, **FIT),
    "sparse levels": lambda: opflow.fit(regimes(60), HOURS, **FIT),
    "warped": lambda: opflow.fit(rain(200), HOURS, **FIT),
    "limits": lambda: opflow.fit(regimes(60).clip(-1, 2), HOURS, limits=(-1, 2), **FIT),
    "domain": lambda: paper("domain"),
    "paired": lambda: paper("codomain"),
}
FLOWS = [kind for kind in KINDS if "matern" not in kind and kind != "channels"]


@pytest.fixture(scope="module", params=KINDS)
def prior(request):
    with pytest.MonkeyPatch.context() as patch:
        randomise(patch)
        if request.param.startswith("sparse"):
            make_sparse(patch, 8)
        return KINDS[request.param]()


def density(prior):
    if isinstance(prior, opflow.PairedOpFlow):
        return lambda u: prior.pair_log_prob(u, u.flip(-1))
    return prior.log_prob


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_an_empty_batch_gives_empty_results(prior, shape):
    for u in prior.sample(shape), prior.expand(shape).rsample():
        assert u.shape == (*shape, *prior.event_shape) and u.dtype == prior.dtype
    log_prob = density(prior)(u.requires_grad_())
    assert log_prob.shape == shape and log_prob.dtype == prior.dtype
    assert torch.autograd.grad(log_prob.sum(), u)[0].shape == u.shape
    assert prior.support.check(u).shape == shape
    assert prior.at(u, X).shape == (*u.shape[:-1], len(X))
    assert prior.at(u.numpy(force=True), X).shape == (*u.shape[:-1], len(X))
    assert prior.expand(shape).to_event(len(shape)).sample().shape == u.shape


def test_no_points_give_no_readings(prior):
    u = prior.sample((2,))
    assert prior.at(u, []).shape == (*u.shape[:-1], 0)
    assert prior.at(u[:0], [], index=[]).shape == (*u.shape[1:-1], 0)


def test_an_empty_batch_of_parameters():
    prior = opflow.MaternGP(HOURS, torch.ones(0, 1), 1.5)
    assert prior.sample((2,)).shape == (2, 0, 12)
    assert prior.log_prob(torch.zeros(12)).shape == (0,)


def test_vmap_gives_what_a_batch_does(prior):
    u, log_prob = prior.sample((2, 3)).requires_grad_(), density(prior)
    expected = log_prob(u)
    for mapped in torch.vmap(log_prob), torch.vmap(torch.vmap(log_prob)):
        torch.testing.assert_close(mapped(u), expected)
    slopes = torch.vmap(torch.func.grad(log_prob))(u[0])
    torch.testing.assert_close(slopes, torch.autograd.grad(expected.sum(), u)[0][0])
    readings = torch.vmap(lambda u: prior.at(u, X))(u.detach())
    np.testing.assert_allclose(readings, u.detach().numpy() @ hat_functions(X).T, atol=1e-12)
    draws = torch.vmap(lambda _: prior.sample(), randomness="different")(torch.zeros(2))
    assert draws.shape == (2, *prior.event_shape) and not torch.equal(*draws)


def test_vmap_over_values_and_parameters_gives_the_gaussian_density():
    def log_prob(lengthscale, u):
        return opflow.MaternGP(HOURS, lengthscale, 1.5, dtype=torch.float64).log_prob(u)

    lengthscales, u = torch.tensor([1.0, 2.0, 4.0]), torch.from_numpy(regimes(3))
    expected = [
        multivariate_normal(cov=matern(HOURS.coords[0], lengthscale)).logpdf(values)
        for lengthscale, values in zip(lengthscales.tolist(), u, strict=True)
    ]
    np.testing.assert_allclose(torch.vmap(log_prob)(lengthscales, u), expected, rtol=1e-6)


@pytest.mark.parametrize("prior", ["limits"], indirect=True)
def test_under_vmap_a_bad_function_spoils_only_its_own_density(prior):
    u = prior.sample((3,))
    u[0, 4], u[1, 4] = 5, torch.nan
    outside, gappy, fine = torch.vmap(prior.log_prob)(u)
    assert outside == -torch.inf and gappy.isnan()
    torch.testing.assert_close(fine, prior.log_prob(u[2]))
    for bad, message in (u[0], "support"), (u[1], "impute"):
        with pytest.raises(ValueError, match=message):
            prior.log_prob(bad)


def test_has_rsample_is_set_for_one_copy_alone(prior):
    detached = prior.expand((2,))
    assert detached.has_rsample_(False) is detached
    assert prior.has_rsample
    assert not any(d.has_rsample for d in (detached.expand((3, 2)), detached.to_event(1)))
    assert detached.has_rsample_(True).has_rsample


@pytest.mark.parametrize("has_rsample", [True, False])
def test_has_rsample_decides_whether_gradients_pass_through_a_draw(has_rsample, monkeypatch):
    randomise(monkeypatch)
    flow = opflow.fit(regimes(60), HOURS, **FIT)
    flow.transform.requires_grad_()
    for prior in flow, opflow.MaternGP(HOURS, torch.tensor(4.0, requires_grad=True), 1.5):
        assert pyro.sample("u", prior.has_rsample_(has_rsample)).requires_grad == has_rsample


@pytest.mark.parametrize("prior", FLOWS, indirect=True)
def test_a_cached_transform_remembers_its_last_pair(prior):
    plain, x = prior.transform, prior.base_dist.sample((2,))
    cached = plain.with_cache()
    y = cached(x)
    assert torch.equal(y, plain(x)) and cached.inv(y) is x and plain.inv(y) is not x
    assert cached.with_cache() is cached and cached.with_cache(0).inv(y) is not x
    assert all(a is b for a, b in zip(cached.parameters(), plain.parameters(), strict=True))
    torch.testing.assert_close(plain.inv.with_cache()(y), plain.inv(y))
    assert cached(x[:0]).shape == cached.inv(y[:0]).shape == x[:0].shape
    assert cached.log_abs_det_jacobian(x[:0], y[:0]).shape == (0,)


@pytest.mark.parametrize("prior", ["levels", "domain"], indirect=True)
def test_a_cached_transform_gives_the_density_of_its_jacobian(prior):
    cached = dist.transforms.ComposeTransform([prior.transform], cache_size=1)
    x = prior.base_dist.sample()
    jacobian = torch.autograd.functional.jacobian(prior.transform, x)
    torch.testing.assert_close(
        dist.TransformedDistribution(prior.base_dist, cached).log_prob(cached(x)),
        prior.base_dist.log_prob(x) - jacobian.slogdet().logabsdet,
    )
