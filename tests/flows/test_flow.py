import copy
import pickle

import numpy as np
import pyro
import pytest
import torch
from examples import QUIET, gp_draws, make_sparse, randomise, regimes
from torch.distributions import TransformedDistribution, biject_to

import pyro_opflow as opflow
from pyro_opflow.flows.bijections import Spline, parameter_count
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.limits import Confine, Saturate
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.transport.flow import FlowTransport, Knots

FLOWS = {
    "curve": ((40,), None, None),
    "two points": ((2,), None, None),
    "field": ((5, 4), None, None),
    "volume": ((2, 3, 3), None, None),
    "channels": ((7,), 3, None),
    "field with channels": ((3, 4), 2, None),
    "warp": ((6,), 2, None),
    "sparse": ((7, 5), 2, None),
    "domain": ((5, 4), None, (0, None)),
    "codomain": ((7,), 3, None),
    "floor": ((9,), None, (0, None)),
    "ceiling": ((9,), None, (None, 1)),
    "interval": ((9,), None, (0, 1)),
    "gates": ((20,), None, None),
    "covariates": ((7, 5), 2, (0, None)),
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture(params=FLOWS)
def flow(request, monkeypatch, device, made):
    """A prior with every level in place, and random weights. Each test gets a copy."""
    if request.param in ("sparse", "covariates"):
        make_sparse(monkeypatch, 16)
    if (request.param, device) not in made:
        randomise(monkeypatch)
        made[request.param, device] = random_flow(request.param, device)
    torch.manual_seed(1)
    return made[request.param, device].to(device)


def random_flow(name, device):
    shape, channels, limits = FLOWS[name]
    data = 0.3 + 0.4 * torch.rand(60, *[channels] * bool(channels), *shape, device=device)
    if name == "warp":
        data[:, 0] = (data[:, 0] - 0.5).clamp(min=0)
    if name in ("gates", "covariates"):
        data[::2] *= 0.1
    paper = "domain" in name and opflow.PaperFlow(name, 4, 4, 3)
    options = {"limits": limits, "dtype": torch.float64, "partition": paper or "levels"}
    if name == "covariates":
        facts = {
            "size": data.flatten(1).mean(1) + torch.randn(60, device=device),
            "map": torch.randn_like(data),
        }
        prior = opflow.fit(data, opflow.Grid(shape), covariates=facts, **options, **QUIET)
        return prior.given({key: own[0] for key, own in facts.items()})
    return opflow.fit(data, opflow.Grid(shape), **options, **QUIET)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def test_every_flow_inverts_and_has_autograds_log_determinant(flow, tmp_path):
    transform, latent = flow.transform, flow.base_dist.sample((2, 3))
    u = transform(latent)
    assert u.shape == (2, 3, *flow.event_shape)
    torch.testing.assert_close(transform.inv(u), latent)
    jacobian = torch.autograd.functional.jacobian(transform, latent[0, 0])
    log_det = jacobian.reshape(u[0, 0].numel(), -1).slogdet()[1]
    torch.testing.assert_close(transform.log_abs_det_jacobian(latent, u)[0, 0], log_det)
    torch.testing.assert_close(flow.log_prob(u), TransformedDistribution.log_prob(flow, u))
    torch.testing.assert_close(torch.vmap(flow.from_white)(latent), flow.from_white(latent))
    drawn, density = flow.scored(latent / 2)
    torch.testing.assert_close(drawn, flow.from_white(latent / 2))
    torch.testing.assert_close(density, flow.log_prob(drawn), atol=1e-5, rtol=1e-6)
    assert flow.support.check(biject_to(flow.support)(torch.randn_like(u))).all()

    flow.save(tmp_path / "prior")
    loaded = opflow.load(tmp_path / "prior").to(flow.device)
    torch.testing.assert_close(loaded.log_prob(u), flow.log_prob(u))
    torch.testing.assert_close(loaded.transform(latent), u)
    single = flow.to(torch.float32).log_prob(u)
    torch.testing.assert_close(single, flow.log_prob(u).float(), atol=0.01, rtol=1e-3)

    transform.requires_grad_(True)
    flow.log_prob(u).sum().backward()
    assert all(weight.grad.abs().max() > 0 for weight in transform.parameters())


@pytest.mark.parametrize("count", [1, 3], ids=["one noise", "knots"])
def test_every_transport_is_a_change_of_variables_with_the_right_weight(flow, count):
    if not isinstance(flow.flow, Flow):
        pytest.skip("the paper's architectures have no transport map")
    size, like = flow.event_shape.numel(), flow.sample()
    heights = torch.arange(count).to(like)[:, None].expand(-1, flow.channel_count)
    design = (heights[:, :1, None] / 2).exp() * (20 * torch.randn(3, size) / size**0.5).to(like)
    values = torch.stack([design @ like.flatten(), 0.1 * torch.randn_like(design[..., 0])])
    knots = Knots(heights, torch.ones_like(heights[:2])) if count > 1 else None
    scales, features = 0.5 + torch.rand(size).to(like), like.new_tensor([[1.0, 0.4]])
    transport, noise = FlowTransport(flow.flow, design, values, scales, knots), like[None].normal_()
    u, log_weight = transport(noise, features)
    jacobian = torch.autograd.functional.jacobian(lambda z: transport(z, features)[0], noise)
    own_density = white_log_prob(noise.flatten()) - jacobian.reshape(size, size).slogdet()[1]
    torch.testing.assert_close(log_weight, flow.log_prob(u) - own_density, atol=1e-5, rtol=0)
    white = transport.white(noise, features)
    torch.testing.assert_close(flow.from_white(white), u)
    back = transport.white(white, features, inverse=True)
    torch.testing.assert_close(back, noise, atol=1e-3, rtol=0)


def test_draws_near_the_limits_invert_with_autograds_log_determinant(monkeypatch):
    randomise(monkeypatch)
    data = torch.randn(80, 6).clamp(-0.5, 1)
    prior = opflow.fit(data, limits=(-0.5, 1), dtype=torch.float64, **QUIET)
    white = torch.randn(50, 6).double()
    u = prior.from_white(white)
    clear = ((u + 0.5).minimum(1 - u) > 1e-7).all(1)
    assert u.min() >= -0.5 and u.max() <= 1 and (u[clear].min() < -0.49)
    for z, value in zip(white[clear], u[clear], strict=True):
        back, log_det = prior.to_white(value)
        torch.testing.assert_close(back, z, atol=1e-5, rtol=0)
        truth = torch.autograd.functional.jacobian(prior.from_white, z).slogdet()[1]
        torch.testing.assert_close(log_det, -truth, atol=1e-5, rtol=0)
    assert prior.log_prob(data).isfinite().all()
    with pyro.validation_enabled(False):
        assert (prior.log_prob(data + 1.6) == -torch.inf).all()


@pytest.mark.parametrize("bins", [0, 1, 6])
def test_bijections_are_monotone_invertible_and_start_as_the_identity(bins):
    x = torch.linspace(-30, 30, 601).double().requires_grad_()
    start = Spline(torch.zeros(601, parameter_count(bins)).double())(x)
    near = x.abs() < (100 if bins else 4.5)  # With no bins there are tails, at first slight ones.
    torch.testing.assert_close(start[near], x[near], atol=1e-7, rtol=1e-7 if bins else 0.08)
    for parameters in 2 * torch.randn(20, 1, parameter_count(bins)).double().expand(-1, 601, -1):
        y = Spline(parameters)(x)
        back, log_slope = Spline(parameters).inverse(y)
        torch.testing.assert_close(back, x)
        torch.testing.assert_close(-log_slope, torch.autograd.grad(y.sum(), x)[0].log())


def test_a_glitch_costs_a_fine_level_few_nats():
    white, log_slope = Spline(torch.zeros(1, parameter_count(0))).inverse(torch.tensor([200.0]))
    assert white.square() / 2 - log_slope < 60  # A Gaussian would lose 20,000.


def test_each_loss_reflects_the_current_weights(learned):
    prior, data = copy.deepcopy(learned), torch.tensor(regimes(20, seed=5)).float() + 0.3
    optimiser = torch.optim.Adam(prior.transform.requires_grad_().parameters(), 1e-3)
    losses = []
    for _ in range(8):
        optimiser.zero_grad()
        losses.append(-prior.log_prob(data).mean())
        assert losses[-1] == -copy.deepcopy(prior).log_prob(data).mean()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]


def test_foreign_curves_have_one_finite_density_alone_or_in_a_batch(learned):
    curves = np.stack([np.zeros(12), np.full(12, 1e3), np.arange(12) % 2, *regimes(3, seed=9)])
    together = learned.log_prob(curves)
    assert together.shape == (6,) and together.isfinite().all()
    alone = torch.stack([learned.log_prob(curve) for curve in curves])
    torch.testing.assert_close(alone, together, rtol=1e-4, atol=1e-3)


def test_copies_agree_even_after_pyro_module(learned, tmp_path):
    prior, u = copy.deepcopy(learned), learned.sample((4,))
    pyro.module("flow", prior.transform.requires_grad_())
    prior.transform.inv(u)
    prior.save(tmp_path / "prior")
    for twin in (
        copy.deepcopy(prior),
        pickle.loads(pickle.dumps(prior)),
        opflow.load(tmp_path / "prior"),
    ):
        assert torch.equal(twin.log_prob(u), learned.log_prob(u))


@pytest.mark.parametrize("size", [2, 3, 10])
def test_every_flow_keeps_its_shape_and_inverse_on_other_grids(flow, size):
    grid = opflow.Grid([size + axis for axis in range(flow.grid.ndim)])
    moved = flow.on(grid)
    assert moved.device == flow.device
    latent = moved.base_dist.sample((2,))
    u = moved.transform(latent)
    assert u.shape == (2, *flow.event_shape[: -grid.ndim], *grid.shape)
    torch.testing.assert_close(moved.transform.inv(u), latent, atol=1e-4, rtol=0)


def test_a_finer_grid_keeps_the_trained_points_and_a_coarser_one_is_close(learned):
    draws = learned.sample((40_000,))
    for size, ours, theirs, slack in (
        (23, slice(0, 23, 2), slice(12), 0),
        (2, slice(2), [0, 11], 0.1),
    ):
        moved = learned.on(opflow.Grid(size, [(0, 11)])).sample((40_000,))[:, ours]
        for statistic in (lambda u: u), (lambda u: u.diff().abs()):
            expected = statistic(draws[:, theirs])
            gap = (statistic(moved).mean(0) - expected.mean(0)) / expected.std(0)
            assert gap.abs().max() < 4.5 * (2 / 40_000) ** 0.5 + slack
    with pytest.raises(ValueError, match="must span the domain"):
        learned.on(opflow.Grid(23))


def test_a_gaussian_process_on_a_finer_grid_is_close_to_that_process(untrained):
    prior = opflow.fit(gp_draws(5000, np.linspace(0, 1, 20), 0.3), **QUIET).on(opflow.Grid(51))
    truth = opflow.MaternGP(prior.grid, 0.3, 1.5)
    u = truth.sample((2000,))
    assert 0 < (truth.log_prob(u) - prior.log_prob(u)).mean() / 51 < 0.06


def test_data_on_either_limit_have_the_density_of_a_point_just_inside():
    confine = Confine([(0.0, 100.0)], torch.linspace(0.01, 2, 500))
    for limit in 0.0, 100.0:
        on = torch.full((500,), limit)
        inside = on + 0.05 * confine.softness * (-1 if limit else 1)
        torch.testing.assert_close(confine.inverse(on), confine.inverse(inside))
    assert confine.inverse(torch.full((500,), 1e-7))[1].isfinite()


@pytest.mark.parametrize("kind", [Confine, Saturate])
def test_limits_of_each_channel_invert_with_autograds_slopes(kind):
    layer = kind(
        [(0.0, None), (None, 1.0), (-1.0, 1.0), (None, None)], torch.rand(400).double() + 0.2
    )
    x = torch.randn(3, 400).double().requires_grad_()
    y = layer(x)
    back, log_det = layer.inverse(y)
    torch.testing.assert_close(back, x)
    torch.testing.assert_close(log_det, -torch.autograd.grad(y.sum(), x)[0].log().sum(1))
    far = layer(torch.full((400,), -20.0).double()).view(4, -1)
    assert far[0].min() >= -0.2 * (kind is Saturate) and (far[3] == -20).all()


def test_a_flow_refuses_another_latent_process(learned, gp):
    with pytest.raises(ValueError, match="this very latent"):
        opflow.OpFlow(gp, learned.transform)
    with pytest.raises(ValueError, match="mean 0 and variance 1"):
        opflow.OpFlow(opflow.MaternGP(gp.grid, 1, 0.5, mean=1), learned.transform)


def test_a_fitted_flow_can_be_extended(learned, tmp_path):
    layers = [*learned.transform.layers, opflow.parts.ActNorm(1)]
    longer = opflow.OpFlow(learned.base_dist, opflow.OpFlowTransform((12,), layers))
    longer.save(tmp_path / "prior")
    appended, u = learned.freeze(), learned.sample((5,))
    appended.transform.layers.append(layers[-1])
    for prior in longer.to(torch.float64), opflow.load(tmp_path / "prior"), appended:
        torch.testing.assert_close(
            prior.log_prob(u).float(), learned.log_prob(u), atol=1e-3, rtol=0
        )


def test_the_residual_follows_the_weights_and_reading_it_changes_nothing(learned):
    prior = learned.freeze()
    for weight in prior.transform.parameters():
        weight += 0.05
    before = dict(vars(prior))
    changed = prior.residual([2.5]).stddev
    assert all(vars(prior)[name] is value for name, value in before.items())
    assert changed == prior.freeze().residual([2.5]).stddev != learned.residual([2.5]).stddev
