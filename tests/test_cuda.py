"""Everything on a GPU, against the same truths as on the CPU."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import (
    ARCH,
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    assert_posterior,
    between_points,
    exact,
    gp_draws,
    make_sparse,
    rain,
    readings_model,
    regimes,
    trial,
    weighted,
)
from pyro.infer import MCMC

import pyro_opflow as opflow
from pyro_opflow.api.regression import Regression
from pyro_opflow.mcmc.driver import advance
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
ON_GRID = torch.tensor([1.0, 4.0, 9.0])


def cuda(values):
    return torch.as_tensor(values, dtype=torch.float32, device="cuda")


@pytest.fixture(scope="module")
def gp():
    return opflow.MaternGP(HOURS, 4.0, 1.5, device="cuda")


@pytest.fixture(scope="module")
def learned():
    return opflow.fit(cuda(regimes(1500)), HOURS, **QUIET)


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def truth(prior, likelihood=lambda u: dist.Normal(u, NOISE), y=Y):
    draws = prior.sample((3_000_000,))
    log_weights = likelihood(prior.at(draws, ON_GRID)).log_prob(y.cuda()).sum(-1)
    return weighted(draws.cpu(), log_weights.cpu())


def test_a_prior_is_learned_there_and_moves_back(learned, tmp_path):
    unseen = regimes(500, seed=9)
    assert learned.device.type == "cuda"
    gaussian = dist.MultivariateNormal(cuda(unseen.mean(0)), cuda(np.cov(unseen.T)))
    density = learned.log_prob(unseen)
    assert density.mean() > gaussian.log_prob(cuda(unseen)).mean() + 3
    learned.save(tmp_path / "prior")
    for moved in learned.to("cpu"), opflow.load(tmp_path / "prior"):
        torch.testing.assert_close(moved.log_prob(unseen), density.cpu(), atol=0.02, rtol=1e-3)
    finer = opflow.Grid((23,), [(0, 11)])
    draws = learned.on(finer).sample((9,))
    densities = [p.on(finer).log_prob(draws).cpu() for p in (learned, learned.to("cpu"))]
    assert all(density.isfinite().all() for density in densities)


@pytest.mark.parametrize("kind", ["gaps", "noise", "scattered", "limits", "rain", "paper"])
def test_every_kind_of_data_gives_a_prior_with_its_moments(kind):
    values = rain(600) if kind == "rain" else gp_draws(600, HOURS.coords[0], 4.0)
    values = values.clip(-1) if kind == "limits" else values
    data, options = cuda(values), {}
    if kind == "gaps":
        data = data.where(torch.rand_like(data) < 0.7, torch.nan)
    elif kind == "noise":
        data, options = data + 0.5 * torch.randn_like(data), {"noise": None}
    elif kind == "scattered":
        reader = opflow.MaternGP(HOURS, 4.0, 1.5)
        data = [
            (x, reader.at(u, x)) for u, x in zip(data, cuda(11 * torch.rand(600, 9)), strict=True)
        ]
    elif kind == "limits":
        options = {"limits": (-1, None), "groups": np.arange(600) // 3}
    elif kind == "paper":
        options = {"partition": opflow.PaperFlow("codomain", 4, 4, 3, warm_up=50, fine_tuning=50)}
    draws = opflow.fit(data, HOURS, **options, **QUIET).sample((20_000,))
    assert draws.is_cuda
    quartiles = [np.quantile(v, [0.25, 0.75, 0.9]) for v in (draws.cpu(), values)]
    np.testing.assert_allclose(*quartiles, atol=0.25 * values.std())


def test_a_fit_resumes_from_its_checkpoint(tmp_path):
    training, data = opflow.Training(checkpoint=tmp_path / "checkpoint"), cuda(regimes(200))
    first, again = (opflow.fit(data, HOURS, training=training, **QUIET) for _ in range(2))
    torch.testing.assert_close(first.log_prob(data), again.log_prob(data), atol=1e-3, rtol=1e-3)


def test_regressions_on_a_gaussian_process_are_exact(gp):
    result = opflow.regress(gp, X.tolist(), Y.numpy(), noise=NOISE, **QUIET)
    assert_posterior(result.posterior["u"], *between_points())
    again = opflow.Sampler(resume=result, ess=3000)
    result = opflow.regress(gp, X.cuda(), Y.cuda(), noise=NOISE, sampler=again, **QUIET)
    assert_posterior(result.posterior["u"], *between_points())
    inferred = opflow.regress(gp, X, Y, correlation=opflow.MaternGP(HOURS, 1.0, 0.5), **QUIET)
    assert inferred.posterior["noise"].min() > 0 and inferred.posterior.converged


def test_a_large_gaussian_process_gets_a_transport_map(monkeypatch):
    make_sparse(monkeypatch, 8)
    monkeypatch.setattr("pyro_opflow.ppl.transports.LARGE_PROCESS", 8)
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, device="cuda")
    result = opflow.sample(opflow.regression_model, prior, ON_GRID, Y, noise=NOISE, **QUIET)
    assert_posterior(result.posterior["u"], *exact(ON_GRID))


def test_every_verb_gives_the_posterior_of_a_learned_prior(learned):
    gappy = torch.full((40, 12), torch.nan).index_copy(1, ON_GRID.long(), Y.expand(40, -1))
    mcmc = MCMC(opflow.PSGLD(readings_model), 4000, 0, disable_progbar=True)
    mcmc.run(learned, ON_GRID, Y.cuda())
    filled = opflow.impute(learned, gappy, noise=NOISE, **QUIET).posterior["u"].values
    for chains in (
        opflow.regress(learned, ON_GRID, Y, noise=NOISE, **QUIET).posterior["u"],
        mcmc.get_samples()["u"].view(4, -1, 12).cpu(),
        filled.transpose(2, 0, 1, 3).reshape(40, -1, 12),
    ):
        assert_posterior(chains, *truth(learned), slack=0.02)


def test_exact_gaps_their_evidence_and_a_series_agree_with_the_cpu():
    prior, gappy = opflow.fit(cuda(regimes(400)), HOURS, lags=1, **QUIET), regimes(5, seed=9)
    gappy[1, 9:] = gappy[2, :2] = gappy[4, 5] = np.nan
    priors, gaps = (prior, prior.to("cpu")), np.isnan(gappy)
    ours, theirs = (
        opflow.impute(own, gappy, **QUIET).posterior["u"].values[:, :, gaps] for own in priors
    )
    assert_posterior(ours, theirs.mean((0, 1)), theirs.std((0, 1)), slack=0.3)
    np.testing.assert_allclose(
        *(opflow.log_evidence(own, gappy, **QUIET) for own in priors), atol=0.3
    )
    series = prior.series(3, before=gappy[0])
    assert series.log_prob(series.sample((5,))).isfinite().all()


def test_a_model_of_ones_own_with_torchs_default_device(learned):
    def model():
        u = pyro.sample("u", learned)
        pyro.sample("y", dist.StudentT(3.0, learned.at(u, ON_GRID), NOISE), obs=Y.cuda())

    with torch.device("cuda"):
        result = opflow.sample(model, **QUIET)
        prior = opflow.fit(regimes(100), HOURS, **QUIET)
        assert opflow.regress(prior, X, Y, **QUIET).posterior.converged
    expected = truth(learned, lambda u: dist.StudentT(3.0, u, NOISE))
    assert_posterior(result.posterior["u"], *expected, slack=0.02)


def test_scalar_sites_may_have_plain_numbers_for_parameters(gp):
    def model():
        gain = pyro.sample("gain", dist.LogNormal(0.0, 1e-3))
        gain = gain * pyro.sample("drift", dist.Gamma(1e4, 1e4))
        gain = gain * 2 * pyro.sample("share", dist.Beta(1e4, 1e4))
        pyro.sample("y", dist.Normal(gain * gp.at(pyro.sample("u", gp), X), NOISE), obs=Y.cuda())

    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["u"], *exact(), slack=0.03)
    assert hasattr(result, "log_likelihood")


def test_a_latent_lengthscale():
    def model():
        lengthscale = pyro.sample("lengthscale", dist.LogNormal(cuda(np.log(4)), 1e-3))
        readings_model(opflow.MaternGP(HOURS, lengthscale, 1.5), y=Y.cuda())

    assert_posterior(opflow.sample(model, **QUIET).posterior["u"], *exact(), slack=0.01)


def test_a_plate_of_functions(learned):
    def model():
        shift = pyro.sample("shift", dist.Normal(cuda(0), 1e-3))
        with pyro.plate("subject", 8):
            u = pyro.sample("u", learned)
            pyro.sample("y", dist.Normal(learned.at(u, ON_GRID) + shift, NOISE).to_event(1), obs=y)

    y = Y.cuda().expand(8, -1)
    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["u"][:, :, 5], *truth(learned), slack=0.02)


def test_minibatches(gp):
    x, y = X.cuda().repeat(2000), Y.cuda().repeat(2000)

    def model():
        u = pyro.sample("u", gp)
        with pyro.plate("readings", len(x), subsample_size=200) as rows:
            pyro.sample("y", dist.Normal(gp.at(u, x[rows]), NOISE * 2000**0.5), obs=y[rows])

    assert_posterior(opflow.sample(model, **QUIET).posterior["u"], *exact(), slack=0.05)


def test_the_mode_and_the_checks(gp):
    model = partial(readings_model, gp, X, Y.cuda())
    np.testing.assert_allclose(opflow.find_map(model, **QUIET)["u"].cpu(), exact()[0], atol=0.01)
    data = gp.sample((200,))
    report = opflow.check(gp, data, readings=3, **QUIET)
    assert abs(report.ratio - 1) < 0.03 and abs(report.coverage - 0.9) < 0.04
    report.plot()
    opflow.plot(gp)
    noisy = (data + 0.3 * torch.randn_like(data)).where(torch.rand_like(data) < 0.8, torch.nan)
    assert abs(opflow.impute(gp, noisy, **QUIET).constant_data["noise"] - 0.3) < 0.03
    assert opflow.f2id(data, data) == pytest.approx(0, abs=1e-6)


def test_covariates(brief):
    curves, facts = trial(600)
    curves[::9, 3] = np.nan
    facts["heat"] = gp_draws(600, HOURS.coords[0], 3.0, seed=7)
    prior = opflow.fit(torch.tensor(curves).cuda(), HOURS, covariates=facts, **QUIET)
    row = {"dose": 1.0, "group": "calm", "idle": None, "heat": facts["heat"][0]}
    draws = prior.given(row).sample((2000,))
    assert draws.is_cuda and abs(draws.mean(0).cpu().numpy() - ARCH).max() < 0.25
    there = prior.to("cpu").given(row).log_prob(draws[:5].cpu())
    torch.testing.assert_close(prior.given(row).log_prob(draws[:5]).cpu(), there, atol=0.02, rtol=0)
    effect = opflow.effect(prior, "dose", [0, 1])
    assert abs(effect.mean[1] - ARCH).max() < 0.25
    some = {name: values[:40] for name, values in facts.items()}
    assert opflow.check(prior, curves[:40], covariates=some, readings=1, **QUIET).ratio < 0.9
    assert prior.on(opflow.Grid((23,), [(0, 11)])).given(row).sample().is_cuda

    def model():
        u = pyro.sample("u", prior.given(row, dose=pyro.sample("dose", dist.Normal(cuda(0.0), 1))))
        pyro.sample("y", dist.Normal(u[5], 0.1), obs=cuda(1.0))

    assert abs(opflow.sample(model, **QUIET).posterior["dose"].mean() - 0.91) < 0.2


@pytest.mark.parametrize("kind", ["regress", "at"])
def test_sampling_never_waits_for_the_gpu(learned, kind):
    y, noise = Y.cuda(), cuda(NOISE)

    def model():
        pyro.sample("y", dist.Normal(learned.at(pyro.sample("u", learned), X), noise), obs=y)

    chosen = model if kind == "at" else Regression(learned, X, Y, None, None).model
    sampling = Sampling(chosen, opflow.Sampler())
    run = sampling.finish(sampling.start()).run._replace(draws=())
    with no_waiting():
        for _ in range(12):
            run = advance(run, sampling.sampler)
    assert len(run.draws) == 12 and run.paths()[0].isfinite().all()


def test_training_waits_for_the_gpu_only_between_rounds(monkeypatch):
    rounds, take_round = [], loop._Descent.take_round

    def watched(descent, share_of_time):
        if descent.step != loop.ROUND:
            return take_round(descent, share_of_time)
        with monkeypatch.context() as patch, no_waiting():
            patch.setattr(descent, "_score", lambda: 0.0)
            rounds.append(take_round(descent, share_of_time))
        return rounds[-1]

    monkeypatch.setattr(loop._Descent, "take_round", watched)
    monkeypatch.setattr("pyro_opflow.training.levels.MAX_STEPS", 50)
    opflow.fit(cuda(regimes(100)), HOURS, **QUIET)
    assert len(rounds) > 3
