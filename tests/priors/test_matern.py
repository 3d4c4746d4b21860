import math

import numpy as np
import pyro
import pytest
import torch
from examples import matern
from scipy.stats import multivariate_normal

from pyro_opflow import Grid, MaternGP


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("lengthscale", [0.4, [0.3, 1.1]])
def test_density_matches_scipy(nu, lengthscale):
    grid = Grid((4, 3), [(0, 1), (2, 5)])
    prior = MaternGP(grid, lengthscale, nu, mean=2, variance=3, channels=2, dtype=torch.float64)
    u = prior.sample((5,))
    truth = multivariate_normal(np.full(12, 2), 3 * matern(grid.points.numpy(), lengthscale, nu))
    np.testing.assert_allclose(prior.log_prob(u), truth.logpdf(u.flatten(2)).sum(1), rtol=1e-7)


def test_draws_have_the_covariance():
    grid = Grid(6)
    draws = MaternGP(grid, 0.5, 1.5).sample((40_000,))
    error = math.sqrt(2 / len(draws))
    np.testing.assert_allclose(draws.T.cov(), matern(grid.coords[0], 0.5), atol=4.5 * error)


@pytest.mark.parametrize("nu", [2.5, math.inf])
def test_smooth_kernels_work_in_float32(nu):
    prior = MaternGP(Grid(512), 0.5, nu)
    assert prior.log_prob(prior.sample((3,))).isfinite().all()


def test_gradients_reach_the_hyperparameters():
    u = torch.randn(5).double()

    def density(lengthscale, variance):
        return MaternGP(Grid(5), lengthscale, 1.5, variance=variance, dtype=u.dtype).log_prob(u)

    inputs = [torch.tensor(v, dtype=u.dtype, requires_grad=True) for v in (0.3, 2.0)]
    assert torch.autograd.gradcheck(density, inputs)


@pytest.mark.parametrize("channels", [None, 2])
def test_a_batch_of_length_scales_is_a_batch_of_processes(channels):
    scales = torch.tensor([0.1, 0.3, 0.9])
    batch = MaternGP(Grid(5), scales[:, None], 1.5, channels=channels)
    with pyro.plate("outer", 4, dim=-2), pyro.plate("inner", 3):
        u = pyro.sample("u", batch)
    assert u.shape == (4, 3, *batch.event_shape)
    each = [
        MaternGP(Grid(5), s, 1.5, channels=channels).log_prob(u[:, i]) for i, s in enumerate(scales)
    ]
    torch.testing.assert_close(batch.log_prob(u), torch.stack(each, 1))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lengthscale": -1}, "lengthscale must be finite and positive"),
        ({"lengthscale": [1, 2, 3]}, "one per axis"),
        ({"variance": 0}, "variance must"),
        ({"mean": np.nan}, "mean must be finite"),
        ({"mean": [0, 1]}, "must broadcast"),
        ({"nu": 2}, "nu must"),
        ({"grid": Grid((500, 500))}, "limit is 65,536"),
    ],
)
def test_bad_parameters_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        MaternGP(**{"grid": Grid(5), "lengthscale": 1, "nu": 0.5} | options)
