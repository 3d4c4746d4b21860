"""The paths for large grids, on small ones, against the dense paths."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import QUIET, assert_posterior, gaussian_posterior, gp_draws, make_sparse, matern

import pyro_opflow as opflow
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.flows.sparse import SparseFactor
from pyro_opflow.ppl import transports
from pyro_opflow.training import warping
from pyro_opflow.training.levels import Levels


def covariance_of(prior):
    size = prior.event_shape.numel()
    noises = torch.cat([torch.zeros(1, size), torch.eye(size)]).to(prior.dtype)
    values = prior.from_white(noises.view(-1, *prior.event_shape)).flatten(1).double()
    return ((values[1:] - values[0]).T @ (values[1:] - values[0])).numpy()


@pytest.mark.parametrize(("shape", "channels"), [((37,), 1), ((9, 14), 3), ((5, 2, 7), 2)])
def test_stages_hold_each_value_once(shape, channels):
    grid = opflow.Grid(shape)
    ordering = Ordering(grid, channels)
    first = ordering.coarse_to_fine(10)
    order, edges = ordering.staged(first)
    assert sorted(order.tolist()) == list(range(grid.size * channels))
    assert torch.equal(order[:10], first) and (edges[0], edges[-1]) == (10, len(order))


@pytest.mark.parametrize(
    ("shape", "lengthscale", "nu"),
    [
        ((301,), 0.2, 1.5),
        ((128, 4), 0.2, 1.5),
        ((24, 21), [0.05, 1.0], 1.5),
        ((24, 21), [0.2, 0.5], 1.5),
        ((24, 21), 0.2, 0.5),
        ((8, 9, 7), 0.4, 2.5),
    ],
)
def test_a_sparse_matern_process_is_close_to_the_dense_one(monkeypatch, shape, lengthscale, nu):
    arguments = opflow.Grid(shape), lengthscale, nu
    dense = opflow.MaternGP(*arguments, dtype=torch.float64)
    make_sparse(monkeypatch, 64)
    sparse = opflow.MaternGP(*arguments, dtype=torch.float64)
    assert isinstance(sparse.factor, SparseFactor)
    np.testing.assert_allclose(covariance_of(sparse), covariance_of(dense), atol=0.04)
    u = dense.sample((300,))
    assert (
        abs((dense.log_prob(u) - sparse.log_prob(u)).mean()) < 0.012 * len(shape) * dense.grid.size
    )
    mapped = torch.func.vjp(torch.vmap(sparse.from_white), u[:3])
    torch.testing.assert_close(mapped[0], sparse.from_white(u[:3]))
    slopes = sparse.factor.transposed(u[3:6].flatten(1))
    torch.testing.assert_close(mapped[1](u[3:6])[0].flatten(1), slopes)


def test_a_sparse_process_takes_batches_and_gradients_of_length_scales(monkeypatch):
    make_sparse(monkeypatch, 8)
    u, scales = torch.randn(2, 30).double(), torch.tensor([[0.1], [0.3]]).double()

    def density(lengthscale):
        return opflow.MaternGP(
            opflow.Grid(30), lengthscale, 0.5, channels=2, dtype=u.dtype
        ).log_prob(u)

    each = torch.stack([density(scale) for scale in scales])
    torch.testing.assert_close(density(scales), each)
    torch.testing.assert_close(torch.vmap(density)(scales), each)
    assert torch.autograd.gradcheck(density, scales[0].requires_grad_())


@pytest.fixture(scope="module")
def field():
    with pytest.MonkeyPatch.context() as patch:
        make_sparse(patch, 32)
        patch.setattr(Levels, "learn", lambda *_: None)
        grid = opflow.Grid((13, 13))
        return opflow.fit(gp_draws(3000, grid.points, 0.4).reshape(-1, 13, 13), grid, **QUIET)


def test_a_sparse_fit_finds_the_gaussian(field):
    assert isinstance(field.flow.layers[0].factor, SparseFactor)
    truth = opflow.MaternGP(field.grid, 0.4, 1.5)
    u = truth.sample((500,))
    assert 0 < (truth.log_prob(u) - field.log_prob(u)).mean() < 0.02 * 169
    np.testing.assert_allclose(covariance_of(field), covariance_of(truth), atol=0.1)


def test_a_sparse_prior_keeps_its_distribution_on_a_finer_grid(field):
    finer = covariance_of(field.on(opflow.Grid((25, 25)))).reshape(25, 25, 25, 25)
    shared = finer[::2, ::2, ::2, ::2].reshape(169, 169)
    np.testing.assert_allclose(shared, covariance_of(field), atol=1e-4)


@pytest.mark.parametrize("shape", [(20, 17), (7, 8), (6, 30)])
def test_and_is_close_to_the_process_on_other_grids(field, shape):
    moved = field.on(opflow.Grid(shape))
    truth = opflow.MaternGP(moved.grid, 0.4, 1.5)
    np.testing.assert_allclose(covariance_of(moved), covariance_of(truth), atol=0.12)
    u = truth.sample((300,))
    assert (truth.log_prob(u) - moved.log_prob(u)).mean() < 0.08 * moved.grid.size


@pytest.mark.filterwarnings("ignore::pyro_opflow.SurpriseWarning")
@pytest.mark.parametrize("walkers", [None, 128])
def test_regression_on_sparse_priors_is_exact(field, monkeypatch, walkers):
    make_sparse(monkeypatch, 32)
    monkeypatch.setattr(transports, "LARGE_PROCESS", 32)
    read, y = np.arange(5, 169, 9), np.sin(np.arange(19))
    for prior in field, opflow.MaternGP(field.grid, 0.4, 1.5, mean=1.0):
        centre = prior.from_white(torch.zeros(13, 13)).flatten().numpy()
        mean, sd = gaussian_posterior(
            covariance_of(prior), np.eye(169)[read], y - centre[read], 1e-4 * np.eye(19)
        )
        sampler = opflow.Sampler(walkers=walkers)
        result = opflow.regress(
            prior, field.grid.points[read], y, noise=0.01, sampler=sampler, **QUIET
        )
        if walkers:  # It was sampled through a transport map.
            assert (19, 169) in [part.shape for part in result.sampler_state.data_vars.values()]
        else:
            assert "exact" in result.posterior.ended_by
        assert_posterior(
            result.posterior["u"].values.reshape(4, -1, 169)[..., ::7],
            (centre + mean)[::7],
            sd[::7],
        )


def test_a_large_process_made_anew_in_the_model_keeps_its_latent_mean(monkeypatch):
    monkeypatch.setattr(transports, "LARGE_PROCESS", 4)

    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        u = pyro.sample("u", opflow.MaternGP(opflow.Grid(6), 0.3, 0.5, mean=level))
        pyro.sample("y", dist.Normal(u[0], 1.0), obs=torch.tensor(3.0))

    assert_posterior(opflow.sample(model, **QUIET).posterior["level"], 1, (2 / 3) ** 0.5)


def test_dry_values_are_drawn_tile_by_tile(monkeypatch):
    monkeypatch.setattr(warping, "TILE", 16)
    grid = opflow.Grid((8, 6))
    hidden = gp_draws(600, grid.points, 0.5)
    values = torch.tensor(hidden.clip(0))
    layout = values, grid, torch.ones(grid.size, dtype=torch.bool)
    scores = warping.scores_of(warping.warp_for(*layout, torch.float32, 2), *layout)
    assert (scores[values == 0] <= 1e-6).all()
    neighbours = np.diag(np.corrcoef(scores.T), 6)  # Some lie in different tiles.
    np.testing.assert_allclose(neighbours, matern([0, 1 / 7], 0.5)[0, 1], atol=0.1)
