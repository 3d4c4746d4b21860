"""The paper's architectures, its two algorithms, its metric and its MAP."""

from dataclasses import replace
from itertools import combinations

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
    gp_draws,
    randomise,
    readings_model,
    weighted,
)
from scipy.linalg import sqrtm
from scipy.optimize import minimize

import pyro_opflow as opflow
from pyro_opflow import PaperFlow, Sampler, parts
from pyro_opflow.flows.layers import Colour
from pyro_opflow.paper.blocks import blocks
from pyro_opflow.paper.edges import with_edges
from pyro_opflow.paper.partitions import MixChannels
from pyro_opflow.paper.soap import Soap
from pyro_opflow.paper.training import wasserstein_term

DATA = 5 + 3 * gp_draws(2000, HOURS.coords[0], 6.0)


@pytest.fixture
def paired(monkeypatch):
    randomise(monkeypatch)
    return opflow.fit(DATA / 5, HOURS, partition=PaperFlow("codomain", 2, 4, 3), **QUIET)


BRIEF = {"blocks": 4, "width": 8, "modes": 6, "warm_up": 125, "fine_tuning": 25, "rate": 0.02}


def test_the_codomain_partition_learns_how_channels_go_together():
    data = np.stack([DATA, 100 * (0.3 * DATA[::-1] - DATA)], 1)
    prior = opflow.fit(data, HOURS, partition=PaperFlow("codomain", **BRIEF), **QUIET)
    assert (prior.base_dist.nu, float(prior.base_dist.lengthscale)) == (
        1.5,
        pytest.approx(6, rel=0.2),
    )
    correlation = prior.sample((2000,))[:, :, 5].T.corrcoef()[0, 1]
    assert float(correlation) == pytest.approx(-(1.09**-0.5), abs=0.04)


def test_the_domain_partition_learns_a_process_that_is_not_the_latent():
    prior = opflow.fit(DATA, HOURS, partition=PaperFlow("domain", **BRIEF), **QUIET)
    start = opflow.MaternGP(HOURS, 1.1, 0.5, mean=5, variance=9)
    assert opflow.f2id(prior.sample((4000,)), DATA) < opflow.f2id(start, DATA) / 3
    assert start.log_prob(DATA).mean() + 3 < prior.report.flow < prior.report.gaussian + 1


def test_a_flow_whose_draws_blow_up_is_never_returned(monkeypatch):
    class Wild(torch.nn.Module):
        """Any step toward a higher likelihood sends the rare large latents far away."""

        def __init__(self, inputs, outputs):
            super().__init__()
            self.log_scale = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            rare = (x[:, :1].abs().amax(-1, keepdim=True) > 3.5).expand(-1, 1, 12)
            return torch.cat([1e4 * rare * self.log_scale.detach(), self.log_scale + 0 * rare], 1)

    data = np.random.default_rng(0).uniform(-1, 1, (300, 12))
    recipe = PaperFlow("domain", 2, operator=Wild, lengthscale=0.3, warm_up=50, fine_tuning=0)
    with pytest.warns(UserWarning, match="never improved"):
        assert opflow.fit(data, HOURS, partition=recipe, **QUIET).sample((5000,)).abs().max() < 5
    monkeypatch.setattr("pyro_opflow.paper.training.BLOW_UP", np.inf)
    assert opflow.fit(data, HOURS, partition=recipe, **QUIET).sample((5000,)).abs().max() > 50


def test_a_rate_that_overflows_ends_with_advice():
    recipe = PaperFlow("codomain", 2, 4, 2, rate=100.0, warm_up=25, fine_tuning=0)
    with pytest.warns(UserWarning, match="try a lower"):
        assert opflow.fit(DATA[:60], HOURS, partition=recipe, **QUIET).sample().isfinite().all()


def test_a_constant_channel_has_no_say_in_the_latent():
    recipe = PaperFlow("domain", 2, 4, 2, warm_up=0, fine_tuning=0)
    data = np.stack([np.ones((200, 12)), DATA[:200]], 1)
    latent = opflow.fit(data, HOURS, partition=recipe, **QUIET).base_dist
    assert float(latent.lengthscale) == pytest.approx(6, rel=0.2)


def test_soap_solves_an_ill_conditioned_problem_and_resumes():
    rotations = torch.linalg.qr(torch.randn(2, 6, 6)).Q
    left, right = rotations * torch.logspace(0, -1, 6) @ rotations.mT
    truth = torch.randn(6, 6)

    def errors(kind, resumes=False):
        weight = torch.zeros(6, 6, requires_grad=True)
        optimiser = kind([weight], 0.1, weight_decay=0.0)
        for step in range(300):
            if resumes and step == 50:
                state, optimiser = optimiser.state_dict(), kind([weight], 0.1, weight_decay=0.0)
                optimiser.load_state_dict(state)
            optimiser.zero_grad()
            (left @ (weight - truth) @ right).square().sum().backward()
            optimiser.step()
        return (weight - truth).detach()

    ours = errors(Soap)
    assert ours.norm() < errors(torch.optim.AdamW).norm() / 3
    assert torch.equal(ours, errors(Soap, resumes=True))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_mixing_channels_is_a_rotation_at_each_point(channels):
    layer, eye = MixChannels(channels), torch.eye(5 * channels)
    matrix = layer(eye)
    torch.testing.assert_close(matrix @ matrix.T, eye)
    torch.testing.assert_close(layer.inverse(matrix)[0], eye)
    torch.testing.assert_close(matrix, torch.kron(matrix[::5, ::5].clone(), torch.eye(5)))
    assert matrix[0].count_nonzero() == 2 and layer.inverse(eye)[1] == 0


def test_partitions_split_every_value_between_their_two_turns():
    for layer in blocks(opflow.PaperFlow("domain"), opflow.MaternGP(HOURS, 4.0, 1.5))[::2]:
        assert len(layer.source) and len(layer.target)
    assert parts.Checkerboard(2, False)((1, 6)).tolist() == [[0, 0, 1, 1, 0, 0]]
    assert parts.Checkerboard(1, True)((1, 2, 2)).tolist() == [[[1, 0], [0, 1]]]
    for turn in (lambda swap: parts.Checkerboard(2, swap)), parts.ChannelHalves:
        assert (turn(False)((3, 5, 4)) ^ turn(True)((3, 5, 4))).all()


def test_a_fourier_layer_is_one_operator_at_every_resolution():
    layer, outputs = parts.SpectralConvolution(1, 2, axes=2, modes=3), []
    for size in 8, 24:
        x, y = torch.meshgrid([torch.arange(size) * 2 * torch.pi / size] * 2, indexing="ij")
        outputs.append(layer((torch.sin(x - 2 * y) + torch.cos(2 * x + y))[None, ..., None]))
    assert outputs[0].abs().max() > 0.1
    torch.testing.assert_close(outputs[0], outputs[1][:, ::3, ::3])


def test_a_flow_from_parts_with_an_operator_of_ones_own(tmp_path, monkeypatch):
    def operator(inputs, outputs):
        return torch.nn.Conv1d(inputs, outputs, 3, padding=1)

    layers = [
        parts.operator_coupling(parts.Checkerboard(1, swap), operator(2, 2), (1, 12))
        for swap in (False, True)
    ]
    latent = opflow.MaternGP(HOURS, 2.0, 0.5)
    prior = opflow.OpFlow(latent, opflow.OpFlowTransform((12,), [*layers, parts.ActNorm(1)]))
    a = latent.sample()
    log_det = torch.autograd.functional.jacobian(prior.transform, a).slogdet()[1]
    torch.testing.assert_close(prior.log_prob(prior.transform(a)), latent.log_prob(a) - log_det)
    with pytest.raises(TypeError, match="Conv1d cannot be saved"):
        prior.save(tmp_path / "prior")
    randomise(monkeypatch)
    fitted = opflow.fit(DATA, HOURS, partition=PaperFlow("domain", 2, operator=operator), **QUIET)
    assert isinstance(fitted.transform.layers[0].conditioner.operator, torch.nn.Conv1d)


def test_the_papers_partitions_refuse_uneven_axes():
    with pytest.raises(ValueError, match="evenly spaced"):
        opflow.fit(DATA, opflow.Grid.from_coords(np.arange(12) ** 2), partition="domain")


def test_a_paired_prior_draws_one_function_and_names_its_density(paired, tmp_path):
    white = torch.randn(2, 12)
    pair = paired.flow.push(white)
    assert paired.sample((3,)).shape == (3, 12) and torch.equal(paired.from_white(white), pair[0])
    with pytest.raises(NotImplementedError, match="pair_log_prob"):
        paired.log_prob(pair[0])
    log_det = torch.autograd.functional.jacobian(paired.flow.push, white).view(24, 24).slogdet()[1]
    expected = dist.Normal(0, 1).log_prob(white).sum() - log_det
    paired.save(tmp_path / "prior")
    for twin in paired, opflow.load(tmp_path / "prior"), paired.to(torch.float32):
        torch.testing.assert_close(twin.pair_log_prob(*pair), expected, atol=1e-3, rtol=0)
    assert paired.on(opflow.Grid(7, [(0, 11)])).sample().shape == (7,)
    trace = pyro.poutine.trace(opflow.whiten(readings_model)).get_trace(paired)
    assert trace.nodes["u"]["value"].shape == (12,) and trace.log_prob_sum().isfinite()


@pytest.mark.slow
def test_a_paired_prior_regresses_one_function(paired):
    x, y = torch.tensor([2.0, 8.0]), torch.tensor([0.5, 1.4])
    draws = paired.sample((60_000,))
    truth = weighted(draws, dist.Normal(paired.at(draws, x), 0.5).log_prob(y).sum(1))
    result = opflow.regress(paired, x, y, noise=0.5, sampler=Sampler(walkers=32), **QUIET)
    assert_posterior(result.posterior["u"], *truth, slack=0.04)
    assert opflow.impute(paired, [(x, y)], noise=0.5, **QUIET).posterior["u"].shape[2:] == (1, 12)
    assert opflow.find_map(readings_model, paired, **QUIET)["u"].shape == (12,)


def test_the_wasserstein_term_is_the_papers_formula_without_its_bias():
    latent = opflow.MaternGP(HOURS, 3.0, 0.5, channels=2, dtype=torch.float64)
    kernel, batch = (
        latent.correlation(HOURS.points),
        torch.randn(7, 2, 12).double().requires_grad_(),
    )
    pairs = [
        (a.outer(a) - kernel, b.outer(b) - kernel)
        for f, g in combinations(batch, 2)
        for a, b in zip(f, g, strict=True)
    ]
    plain = sum((a * b).sum() for a, b in pairs) / 21 - 2 * kernel.square().sum()
    plain = plain + sum((f * g).sum() for f, g in combinations(batch, 2)) / 21
    ours = 12 * wasserstein_term(batch.flatten(1), Colour(latent.factor))
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(term, batch)[0] for term in (ours, plain)))


@pytest.mark.parametrize("count", [1000, 10_000])
def test_a_bound_is_found_where_examples_crowd_against_it_and_never_in_a_tail(count):
    rng, none = np.random.default_rng(0), np.tile([-np.inf, np.inf], (3, 1))
    for _ in range(20):
        normal, heavy = rng.normal(size=(count, 4)), rng.standard_t(3, size=(count, 4))
        values = np.hstack([normal, heavy, -abs(normal)])
        values[0, ::4] = np.nan
        expected = np.r_[none[:2], [[-np.inf, np.nanmax(values[:, 8:])]]]
        np.testing.assert_array_equal(with_edges(none, torch.tensor(values)), expected)
    assert np.isinf(with_edges(none, torch.tensor(values[:900]))).all()
    stated = np.tile([-np.inf, 99.0], (3, 1))
    np.testing.assert_array_equal(with_edges(stated, torch.tensor(values)), stated)


@pytest.mark.parametrize("partition", ["domain", "codomain"])
def test_the_draws_of_a_truncated_process_stay_within_its_bounds(partition):
    curves = gp_draws(3000, HOURS.coords[0], 6.0)
    curves = curves[abs(curves).max(1) < 1.2]
    prior = opflow.fit(
        curves, partition=opflow.PaperFlow(partition, 2, warm_up=0, fine_tuning=0), **QUIET
    )
    np.testing.assert_allclose(prior.limits, [[-1.2, 1.2]], atol=0.01)
    assert prior.sample((2000,)).abs().max() <= 1.2


def test_f2id_is_the_closed_form(gp):
    first, second = DATA[:40], np.random.default_rng(0).normal(size=(300, 12))
    (m1, k1), (m2, k2) = ((part.mean(0), np.cov(part.T)) for part in (first, second))
    shared = np.trace(sqrtm(sqrtm(k1) @ k2 @ sqrtm(k1))).real
    expected = (np.square(m1 - m2).sum() + np.trace(k1 + k2) - 2 * shared) / 12
    assert opflow.f2id(first, second) == pytest.approx(expected, rel=1e-6)
    wider = opflow.MaternGP(HOURS, 4.0, 1.5, mean=2, variance=9)
    assert opflow.f2id(gp, wider) == pytest.approx(2**2 + (3 - 1) ** 2, rel=1e-5)
    with pytest.raises(ValueError, match="different shapes"):
        opflow.f2id(first, second[:, :5])


def test_the_map_of_a_gaussian_process_is_its_posterior_mean(gp):
    found = opflow.find_map(readings_model, gp, **QUIET)
    np.testing.assert_allclose(found["u"], exact()[0], atol=5e-3)


def test_the_map_is_that_of_the_sites_own_values_on_all_the_readings():
    counts = torch.poisson(torch.full((50,), 0.2))

    def model():
        rate = pyro.sample("rate", dist.Gamma(3.0, 2.0))
        pyro.deterministic("twice", 2 * rate)
        with pyro.plate("counts", 50, subsample_size=8) as batch:
            pyro.sample("y", dist.Poisson(rate), obs=counts[batch])

    found = opflow.find_map(model, **QUIET)
    assert float(found["rate"]) == pytest.approx((2 + float(counts.sum())) / 52, rel=2e-3)
    assert found["twice"] == 2 * found["rate"]


def test_the_map_of_a_flow_counts_its_determinant(monkeypatch):
    randomise(monkeypatch)
    recipe = PaperFlow("domain", 2, 4, 3)
    prior = opflow.fit(DATA / 5, HOURS, partition=recipe, dtype=torch.float64, **QUIET)

    def depth(values):
        u = torch.tensor(values, requires_grad=True)
        value = -prior.log_prob(u) - dist.Normal(prior.at(u, X), NOISE).log_prob(Y).sum()
        return value.item(), torch.autograd.grad(value, u)[0].numpy()

    found = opflow.find_map(readings_model, prior, **QUIET)["u"]
    np.testing.assert_allclose(found, minimize(depth, np.ones(12), jac=True).x, atol=1e-3)


def test_a_density_with_no_mode_is_said_to_have_none():
    def funnel():
        pyro.sample("z", dist.Normal(0.0, pyro.sample("scale", dist.HalfNormal(1.0))))

    with pytest.warns(opflow.ConvergenceWarning, match="no mode"):
        opflow.find_map(funnel, **QUIET)


def test_a_plain_step_is_the_papers_update_of_the_latent_function(learned):
    prior, paths = learned.to(torch.float64), []
    for size in 1e-10, 4e-10:
        sampler = Sampler(precondition=False, step_size=size, steps=4, walkers=100)
        with pytest.warns(opflow.ConvergenceWarning):
            u = opflow.sample(readings_model, prior, sampler=sampler, **QUIET).posterior["u"]
        own = prior.transform.inv(torch.tensor(u.values).view(400, 4, 12))
        paths.append(own[own[:, 0, 0].argsort()])  # Each result lists its walkers in its own order.
    # The seed gives both runs one noise, so a step is h/2 slope + √h noise with two values of h.
    short, long = (a[:, 1] - a[:, 0] for a in paths)
    a = paths[0][:, 0].requires_grad_()
    fit = dist.Normal(prior.at(prior.transform(a), X), NOISE).log_prob(Y).sum()
    slope = torch.autograd.grad(prior.base_dist.log_prob(a).sum() + fit, a)[0]
    errors = ((long - 2 * short) / 1e-10 - slope).norm(dim=1) / slope.norm(dim=1)
    assert errors.quantile(0.9) < 0.01
    assert_posterior(short.view(4, 100, 12) / 1e-5, 0, 1)


@pytest.mark.parametrize("temperature", [1, 4])
def test_algorithm_2_samples_the_posterior_at_its_temperature(temperature):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0), obs=Y[1])

    sampler = Sampler.algorithm_2(1300, 100, 4, rates=(0.4, 0.3), temperature=temperature)
    result = opflow.sample(model, sampler=replace(sampler, ess=100), **QUIET)
    assert result.posterior["a"].shape == (4, 300)
    sizes = result.sample_stats["step_size"][0, [0, -1]] / temperature
    np.testing.assert_allclose(sizes, [0.4 * 0.75 ** (103 / 1300), 0.3], rtol=1e-3)
    assert_posterior(result.posterior["a"], 0.7, (temperature / 2) ** 0.5, slack=0.1)


def test_a_run_of_fixed_length_starts_at_the_map_and_says_if_it_fell_short(gp):
    sampler = Sampler.algorithm_2(steps=8, burn_in=0, thin=1, rates=(1e-9, 1e-9))
    with pytest.warns(opflow.ConvergenceWarning, match="step budget"):
        result = opflow.sample(readings_model, gp, sampler=sampler, **QUIET)
    np.testing.assert_allclose(result.posterior["u"][2, 5], exact()[0], atol=5e-3)


def test_the_residual_follows_the_weights(every_smoothness):
    layer, latent = parts.ActNorm(1), opflow.MaternGP(HOURS, 4.0, 0.5)
    prior = opflow.OpFlow(latent, opflow.OpFlowTransform((12,), [layer]))
    truth = latent.residual([2.5]).stddev
    torch.testing.assert_close(prior.residual([2.5]).stddev, truth, rtol=0.1, atol=0)
    layer.log_scale.data -= 2
    torch.testing.assert_close(prior.residual([2.5]).stddev, truth / np.e**2, rtol=0.1, atol=0)
    with pytest.raises(ValueError, match="ActNorm is not made for"):
        opflow.OpFlow(latent, opflow.OpFlowTransform((12,), [parts.ActNorm(2)]))
