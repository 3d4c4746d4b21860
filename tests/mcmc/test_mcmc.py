"""The kernels, on densities that need no Pyro model.

Walkers start as exact draws of a target, so after any number of moves they must still be.
"""

import pytest
import torch
from scipy import stats

from pyro_opflow.mcmc.hmc import hmc, sgld
from pyro_opflow.mcmc.jump import Modes, jump
from pyro_opflow.mcmc.metric import Metric
from pyro_opflow.mcmc.pcn import pcn
from pyro_opflow.mcmc.redraw import Redraw
from pyro_opflow.mcmc.state import State
from pyro_opflow.mcmc.tempering import next_increment, resample

WALKERS = 20_000
LOG_GAMMA = stats.loggamma(2)


def potential_of(log_density):
    def log_likelihood(z):
        return log_density(z) + z.square().sum(-1) / 2

    def potential(position, gradient=True, **_):
        slope = torch.func.grad(lambda z: log_likelihood(z).sum())(position) if gradient else None
        return log_likelihood(position), slope, position

    return potential


def state_at(potential, position, beta=(1.0,)):
    return State.at(potential, position.double(), torch.tensor(beta).double()[:, None])


def metric_of(sd, problems=1, size=1):
    white = torch.randn(problems, 50, size).double()
    return Metric.fit(sd * white, -white / sd)


def assert_follows(draws, cdf):
    assert stats.kstest(draws.flatten().numpy(), cdf).pvalue > 1e-4


def moved(before, after):
    return (before.position != after.position).any(-1).double().mean()


def skewed_and_normal(size=1):
    """Two problems: the log of a Gamma(2, 1), and, as its beta is 0, the standard normal."""
    potential = potential_of(lambda z: (2 * z - z.exp()).sum(-1))
    skewed = torch.distributions.Gamma(2.0, 1.0).sample((WALKERS, size)).log()
    return potential, state_at(potential, torch.stack([skewed, torch.randn_like(skewed)]), (1, 0))


@pytest.mark.parametrize(("steps", "jitter"), [(1, False), (3, False), (2, True)])
def test_hmc_keeps_each_problems_target_under_a_poor_metric(steps, jitter):
    potential, start = skewed_and_normal()
    state, metric, size = start, metric_of(1.4, 2), torch.full((2, 1), 0.8).double()
    for _ in range(15):
        state = hmc(potential, state, metric, size, steps, jitter)[0]
    assert moved(start, state) > 0.9
    assert_follows(state.position[0], LOG_GAMMA.cdf)
    assert_follows(state.position[1], "norm")


@pytest.mark.parametrize("angle", [0.4, torch.pi / 2])
def test_redraws_keep_each_problems_target(angle):
    (potential, start), kernel = skewed_and_normal(2), Redraw()
    state, tuning = (
        start,
        kernel.init(potential, start._replace(position=0.8 * start.position + 0.3)),
    )
    for move in range(5):
        state = kernel.step(potential, state, tuning._replace(angle=0 * state.beta + angle), move)[
            0
        ]
    assert moved(start, state) > 0.9
    assert_follows(state.position[0], LOG_GAMMA.cdf)
    assert_follows(state.position[1], "norm")


def test_hmc_keeps_a_funnel_though_its_steps_shorten_in_the_neck():
    potential = potential_of(
        lambda z: -(z[..., 0] ** 2) / 8 - z[..., 0] - (z[..., 1] / z[..., 0].exp()) ** 2 / 2
    )
    log_scale = 2 * torch.randn(1, WALKERS)
    position = torch.stack([log_scale, log_scale.exp() * torch.randn(1, WALKERS)], -1)
    state = start = state_at(potential, position)
    metric, size = metric_of(1.0, size=2), torch.full((1, 1), 0.7).double()
    for _ in range(30):
        state = hmc(potential, state, metric, size, 2)[0]
    assert moved(start, state) > 0.9
    assert_follows(state.position[..., 0] / 2, "norm")
    assert_follows(state.position[..., 1] / state.position[..., 0].exp(), "norm")


@pytest.mark.parametrize("beyond", [-torch.inf, torch.nan])
def test_hmc_keeps_a_target_with_a_wall_and_no_gradient_on_part_of_it(beyond):
    def potential(position, **_):
        z = position[..., 0]
        slope = torch.where(position > 1, torch.nan, -torch.ones_like(position))
        return torch.where(z > 0, -z, beyond), slope, position

    truth = stats.truncnorm(1, torch.inf, loc=-1)
    state = start = state_at(potential, torch.tensor(truth.rvs((1, WALKERS, 1))))
    metric, size = metric_of(1.0), torch.full((1, 1), 0.5).double()
    for _ in range(20):
        state = hmc(potential, state, metric, size, 2)[0]
    assert moved(start, state) > 0.9
    assert_follows(state.position, truth.cdf)


def test_hmc_calls_a_trajectory_divergent_only_if_it_blows_up():
    potential = potential_of(lambda z: -(100 * z).square().sum(-1) / 2)
    start = state_at(potential, torch.randn(2, 500, 1) / 100, (1, 1))
    sizes = torch.tensor([[0.002], [0.5]]).double()
    state, info = hmc(potential, start, metric_of(1.0, 2), sizes, 5, False)[:2]
    assert not info.diverging[0].any() and info.diverging[1].all()
    assert torch.equal(state.position[1], start.position[1])


def test_pcn_keeps_each_problems_target_and_leaves_other_coordinates_alone():
    potential, start = skewed_and_normal(size=4)
    state, places = start, torch.tensor([0, 1 / 3, 2 / 3, torch.nan])
    for _ in range(25):
        state = pcn(potential, state, places, torch.full((2, 1), 0.4))[0]
    assert (state.position != start.position)[..., :3].double().mean() > 0.9
    assert torch.equal(state.position[..., 3], start.position[..., 3])
    assert_follows(state.position[0], LOG_GAMMA.cdf)
    assert_follows(state.position[1], "norm")


def test_jumps_keep_the_weights_and_shapes_of_uneven_modes():
    centres, widths = torch.tensor([[-2.0, 0.0], [2.0, 1.0]]), torch.tensor([[0.3], [0.03]])
    shares = torch.distributions.Categorical(torch.tensor([0.8, 0.2]))
    bumps = torch.distributions.Independent(torch.distributions.Normal(centres, widths), 1)
    mixture = torch.distributions.MixtureSameFamily(shares, bumps)
    potential, metric = potential_of(mixture.log_prob), metric_of(1.5, size=2)
    # The paths give the modes the wrong weights, and only roughly their places and widths.
    paths = bumps.sample((1, 10, 8)).movedim(-2, 1).flatten(1, 2).double()
    state = start = state_at(potential, mixture.sample((1, WALKERS)))
    for _ in range(15):
        state = jump(potential, state, metric, Modes.fit(paths, metric))[0]
    mode = (state.position[0, :, 0] > 0).long()
    assert (mode != (start.position[0, :, 0] > 0)).double().mean() > 0.25
    assert mode.double().mean() == pytest.approx(0.2, abs=4.5 * 0.4 / WALKERS**0.5)
    for number in 0, 1:
        own = state.position[0, mode == number]
        assert_follows((own - centres[number]) / widths[number], "norm")


def test_one_unadjusted_step_is_preconditioned_sgld():
    potential, h = potential_of(lambda z: (3 * z - z**2 / 2).sum(-1)), 1e-2
    start = state_at(potential, torch.ones(1, 400_000, 1))
    state = sgld(potential, start, metric_of(2.0), torch.full((1, 1), h**0.5))[0]
    assert (state.position - 1).mean() == pytest.approx(h / 2 * 4 * (3 - 1), rel=0.04)
    assert state.position.var() == pytest.approx(4 * h, rel=0.02)


@pytest.mark.parametrize("size", [6, 400])
def test_the_metric_has_a_gaussians_covariance_from_any_points(size):
    design = torch.randn(4, size).double() * torch.tensor([[1e3], [30], [1], [1]]) / size**0.5
    precision, mean = torch.eye(size) + design.T @ design, design.T @ torch.randn(4).double() / 1e3
    x = mean + torch.randn(1, 300, size).double() @ torch.linalg.cholesky(precision).inverse() * 2
    fitted = Metric.fit(x, (mean - x) @ precision)
    torch.testing.assert_close(fitted.centre, x.mean(1, keepdim=True))
    pulled = fitted.pull_gradient((fitted.centre - x) @ precision)
    torch.testing.assert_close(pulled, -fitted.to_standard(x), atol=0.05, rtol=0.05)


def test_blocks_and_shared_coordinates_compose_into_one_consistent_map():
    blocks = [torch.arange(2, 302).reshape(100, 3)]
    x = torch.randn(1, 200, 302).double()
    fitted = Metric.fit(x, -x * torch.rand(302) * 9 + x[..., :1], blocks)
    y, slope = torch.randn(2, 1, 5, 302).double()
    torch.testing.assert_close(fitted.to_standard(fitted.from_standard(y)), y)
    truth = torch.func.grad(lambda y: (fitted.from_standard(y) * slope).sum())(y)
    torch.testing.assert_close(fitted.pull_gradient(slope), truth)


def test_tempering_keeps_the_effective_walkers_asked_for():
    fits = torch.randn(2, 2000).double() * torch.tensor([[1e6], [0.1]])
    rise = next_increment(fits, torch.ones(2, 1).double(), 4, 0.5)
    weights = (rise[0] * fits[0]).view(4, -1).softmax(-1)
    assert (1 / weights.square().sum(-1)).mean() == pytest.approx(250, rel=0.02)
    assert rise[1] == 1


def test_resampling_is_proportional_within_one_and_keeps_chains_apart():
    weights = torch.tensor([0.0, 0.5, 0.123, 0.377, 0.0]).double()
    chosen = resample(torch.cat([weights.log(), weights.log() - 50])[None], 2, 200)
    assert ((chosen[0].bincount(minlength=10) - 100 * weights.repeat(2)).abs() < 1).all()
