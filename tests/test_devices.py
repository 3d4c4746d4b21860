"""Every verb on a stand-in for a GPU, which refuses tensors that were left on the CPU."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from accelerator import DEVICE, Misplaced, accelerator
from examples import (
    HOURS,
    NOISE,
    QUIET,
    X,
    Y,
    exact,
    gp_draws,
    make_sparse,
    rain,
    readings_model,
    regimes,
)
from matplotlib import pyplot
from pyro.infer import MCMC
from torch.utils.data import TensorDataset

import pyro_opflow as opflow
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.warp import Warp
from pyro_opflow.ppl.program import Program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning"),
]
Brief = partial(opflow.Sampler, chains=2, walkers=8, steps=4)
BRIEF = {"sampler": Brief(), **QUIET}
COARSE = opflow.Grid((4,), [(0, 11)])  # Few points make few layers.


def there(values):
    return torch.as_tensor(values, dtype=torch.float32).to(DEVICE)


def coarse(values):
    return values[:, [0, 4, 7, 11]]


def sample_under_vmap(model):
    assert not Program(model).loop_reason
    return opflow.sample(model, **BRIEF)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("pyro_opflow.mcmc.driver.WINDOWS", 1)
    monkeypatch.setattr("pyro_opflow.mcmc.cycle.MOVES", 1)
    monkeypatch.setattr("pyro_opflow.mcmc.cycle._count", lambda *_: 2)
    monkeypatch.setattr("pyro_opflow.mcmc.tempering.GROWTH", 10)
    monkeypatch.setattr("pyro_opflow.ppl.target.POOL", 2)
    monkeypatch.setattr("pyro_opflow.training.levels.MAX_STEPS", 2)


@pytest.fixture
def device():
    with accelerator():
        yield DEVICE


@pytest.fixture
def gp(device):
    return opflow.MaternGP(HOURS, 4.0, 1.5, device=device)


@pytest.fixture(scope="module")
def small():
    """A learned prior of few layers, on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyro_opflow.training.levels.MAX_STEPS", 25)
        prior = opflow.fit(coarse(regimes(1500)), COARSE, **QUIET)
    assert any(isinstance(layer, Coupling) for layer in prior.transform.layers)
    return prior


@pytest.fixture
def learned(small, device):
    return small.to(device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(3)[x > 0],
        lambda x: x.gather(0, torch.arange(3)),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.vmap(lambda scalar: scalar * x)(torch.ones(2)),
        lambda x: np.asarray(x),
    ],
)
def test_the_stand_in_refuses_what_cuda_does(device, mistake):
    with pytest.raises(Misplaced):
        mistake(there([1, 2, 3]))


def test_the_stand_in_allows_what_cuda_does(device):
    x = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    (slope,) = torch.autograd.grad((x[torch.tensor([0, 2])] ** 2 * torch.tensor(2.0)).sum(), x)
    assert slope.device == device and slope.tolist() == [4, 0, 12]


def test_a_tensor_that_the_library_misplaces_is_caught(gp, monkeypatch):
    monkeypatch.setattr("pyro_opflow.domains.grid.send", lambda tensor, _: tensor)
    with pytest.raises(Misplaced):
        opflow.regress(gp, X, Y, **BRIEF)


def test_a_prior_moves_there_and_back(small, learned, tmp_path):
    data = small.sample((5,)).numpy()
    learned.save(tmp_path / "prior")
    for moved in learned, learned.to("cpu"), opflow.load(tmp_path / "prior"):
        assert moved.log_prob(data).device == moved.device
        torch.testing.assert_close(moved.log_prob(data).cpu(), small.log_prob(data))
    for prior in learned.on(HOURS), learned.to(torch.float64):
        assert prior.log_prob(prior.sample((3,))).device == DEVICE
    assert learned.residual(X).sample().device == DEVICE
    assert learned.at(there(data), X, index=[0, 4, 2]).device == DEVICE


@pytest.mark.parametrize(
    "kind",
    ["whole", "gaps", "noise", "scattered", "limits", "rain", "sparse", "domain", "codomain"],
)
def test_fit(device, kind, monkeypatch):
    values = rain(60) if kind == "rain" else gp_draws(60, HOURS.coords[0], 4.0)
    data, options = there(values), {}
    if kind == "gaps":
        data = data.where(torch.rand_like(data) < 0.9, torch.nan)
    elif kind == "noise":
        data, options = data + 0.5 * torch.randn_like(data), {"noise": None}
    elif kind == "scattered":
        reader, points = opflow.MaternGP(HOURS, 4.0, 1.5), there(11 * torch.rand(60, 9))
        data = [(x, reader.at(u, x)) for u, x in zip(data, points, strict=True)]
    elif kind == "limits":
        data, options = data.clamp(min=-1), {"limits": (-1, None), "groups": np.arange(60) // 3}
    elif kind == "sparse":
        make_sparse(monkeypatch, 8)
    elif kind.endswith("domain"):
        options = {"partition": opflow.PaperFlow(kind, 2, 2, 2, warm_up=1, fine_tuning=1)}
    draws = opflow.fit(data, HOURS, **options, **QUIET).sample((3,))
    assert draws.device == device and draws.isfinite().all()


def test_covariates_and_gates(device, monkeypatch):
    monkeypatch.setattr("pyro_opflow.training.responding.MAX_STEPS", 2)
    monkeypatch.setattr("pyro_opflow.training.relevance.STEPS", 2)
    values = coarse(gp_draws(80, HOURS.coords[0], 4.0)) + 9 * (np.arange(80) % 2)[:, None]
    days = np.datetime64("2020-01-01") + np.arange(80)
    facts = {"day": days, "site": list("aabb") * 20, "heat": np.random.rand(80, 4)}
    values[0, 0] = facts["heat"][1] = facts["heat"][2, 0] = np.nan
    prior = opflow.fit(there(values), COARSE, covariates=facts, **QUIET)
    assert prior.transform.levels and prior.given(facts).sample().device == device
    assert np.isfinite(opflow.effect(prior, "site").error).all()


def test_a_fit_resumes_from_its_checkpoint(device, tmp_path):
    training, data = opflow.Training(checkpoint=tmp_path / "checkpoint"), there(regimes(60))
    first, again = (opflow.fit(data, HOURS, training=training, **QUIET) for _ in range(2))
    torch.testing.assert_close(first.log_prob(data).cpu(), again.log_prob(data).cpu())


def test_regress_gives_the_cpus_draws_and_resumes(gp):
    here, result = (
        opflow.regress(prior, X.tolist(), Y.numpy(), noise=NOISE, **BRIEF)
        for prior in (opflow.MaternGP(HOURS, 4.0, 1.5), gp)
    )
    np.testing.assert_allclose(result.posterior["u"], here.posterior["u"], atol=1e-3)
    again = Brief(resume=result, steps=8)
    longer = opflow.regress(gp, there(X), there(Y), noise=NOISE, sampler=again, **QUIET)
    assert longer.posterior.sizes["draw"] > result.posterior.sizes["draw"]


def test_regress_with_unknown_and_correlated_noise(gp):
    result = opflow.regress(gp, X, Y, correlation=opflow.MaternGP(HOURS, 1.0, 0.5), **BRIEF)
    assert result.posterior["noise"].min() > 0


def test_regress_on_a_learned_prior_and_its_plot(learned):
    result = opflow.regress(learned, X, Y, noise=NOISE, **BRIEF)
    for source in learned, result:
        pyplot.close(opflow.plot(source, truth=learned.sample()))


def test_regress_on_many_readings_of_a_warped_prior(device):
    prior = opflow.fit(there(coarse(rain(200))), COARSE, **QUIET)
    assert any(isinstance(layer, Warp) for layer in prior.transform.layers)
    opflow.regress(prior, X.repeat(6), Y.abs().repeat(6), noise=NOISE, **BRIEF)


def test_a_field_with_channels(device):
    grid = opflow.Grid((3, 2))
    process = opflow.MaternGP(grid, [0.5, 0.7], 1.5, channels=2, device=device)
    prior = opflow.fit(TensorDataset(process.sample((60,))), grid, **QUIET)
    y = torch.stack([Y, Y.where(Y > 0, torch.nan)])
    pyplot.close(opflow.plot(opflow.regress(prior, torch.rand(3, 2), y, noise=1.0, **BRIEF)))


@pytest.mark.parametrize("kind", ["coast", "stations"])
def test_other_domains(device, kind, untrained):
    grid = opflow.Grid((2, 3), periods=[None, 1.5], mask=[[0, 1, 1], [1, 1, 1]])
    grid = grid if kind == "coast" else opflow.Points(grid.points, sphere=True)
    data = opflow.MaternGP(grid, 0.5, 1.5, device=device).sample((60,))
    prior, x = opflow.fit(data, grid, **QUIET), np.array([[0.8, 0.3], [0.9, 0.7]])
    for own in x, opflow.Averages(x, x + 0.1):
        opflow.regress(prior, own, Y[:2], noise=NOISE, **BRIEF)
    gappy = data[:2].masked_fill(data[:2] > 0.5, torch.nan)
    assert (opflow.fill(prior, gappy, **QUIET).isnan() == data[:2].isnan()).all()
    assert prior.on(opflow.Points(x)).sample().device == device


def test_sparse_solvers(device, monkeypatch):
    make_sparse(monkeypatch, 4)
    for name in "ppl.problems.MANY", "ppl.problems.DENSE_HEAD", "ppl.pieces.LONG":
        monkeypatch.setattr(f"pyro_opflow.{name}", 0)
    for name in "gaps.MAX_DENSE", "sparse_gaps.HEAD", "sparse_gaps.PARTS":
        monkeypatch.setattr(f"pyro_opflow.training.{name}", 3)
    monkeypatch.setattr("pyro_opflow.ppl.windows.LENGTHS", [2])
    monkeypatch.setattr("pyro_opflow.ppl.windows.RETRY", 1)
    data = there(gp_draws(60, HOURS.coords[0], 4.0))
    data = data.where(torch.rand_like(data) < 0.9, torch.nan)
    prior = opflow.fit(data, HOURS, lags=1, **QUIET)
    assert np.isfinite(opflow.log_evidence(prior, data[:3], noise=0, **QUIET)).all()
    assert opflow.fill(prior, data[:3], noise=0, **QUIET).isfinite().all()


def test_regress_on_a_sparse_process(device, monkeypatch):
    make_sparse(monkeypatch, 2)
    opflow.regress(opflow.MaternGP(COARSE, 4.0, 1.5, device=device), X, Y, noise=NOISE, **BRIEF)


def test_the_papers_sampler(learned, monkeypatch):
    monkeypatch.setattr("pyro_opflow.ppl.sampling.find_mode", lambda own: (own.program.probe,))
    sampler = opflow.Sampler.algorithm_2(steps=4, burn_in=0, thin=1)
    opflow.regress(learned, X, Y, noise=NOISE, sampler=sampler, **QUIET)


@pytest.mark.parametrize("noise", [None, NOISE])
def test_impute(gp, learned, noise):
    prior = learned if noise else gp
    data = prior.sample((3,))
    gappy = data.where(torch.rand_like(data) < 0.5, torch.nan)
    assert np.isfinite(opflow.impute(prior, gappy, noise=noise, **QUIET).posterior["u"]).all()


def test_series_summaries_and_evidence(device, untrained, monkeypatch):
    monkeypatch.setattr("pyro_opflow.training.relevance.STEPS", 2)
    data = there(coarse(regimes(60)))
    prior = opflow.fit(data, COARSE, covariates={"turn": np.arange(60)}, lags=1, **QUIET)
    series = prior.series(2, {"turn": 3}, before=data[:1])
    assert series.log_prob(series.sample()).isfinite()
    gappy, options = (
        data[:2].masked_fill(data[:2] > 0.5, torch.nan),
        {"covariates": {"turn": 3}, "noise": 0, **QUIET},
    )
    assert np.isfinite(opflow.impute(prior, gappy, summaries=[0.5], **options).summary["u"]).all()
    assert opflow.fill(prior, gappy, **options).isfinite().all()
    assert np.isfinite(opflow.log_evidence(prior, gappy, **options)).all()


def test_check_and_f2id(gp):
    data = gp.sample((10,))
    pyplot.close(opflow.check(gp, data, readings=3, **QUIET).plot())
    expected = opflow.f2id(opflow.MaternGP(HOURS, 4.0, 1.5), data.cpu())
    for pair in (gp, data), (gp, data.cpu()), (data.cpu(), gp):
        assert opflow.f2id(*pair) == pytest.approx(expected, rel=1e-3)


def test_find_map(gp):
    mode = opflow.find_map(readings_model, gp, X, there(Y), **QUIET)["u"]
    assert mode.device == DEVICE
    np.testing.assert_allclose(mode.cpu(), exact()[0], atol=0.01)


def test_calibrate(gp):
    def model():
        noise = pyro.sample("noise", dist.LogNormal(1.0, 0.1))
        pyro.sample("y", dist.Normal(gp.at(pyro.sample("u", gp), X), noise), obs=there(Y))

    opflow.calibrate(model, simulations=2, **BRIEF)


def test_psgld(gp):
    mcmc = MCMC(opflow.PSGLD(readings_model, Brief()), 4, 0, disable_progbar=True)
    mcmc.run(gp, X, there(Y))
    assert mcmc.get_samples()["u"].device == DEVICE


@pytest.mark.parametrize("dense_values", [12, 8])
def test_a_latent_lengthscale(device, dense_values, monkeypatch):
    make_sparse(monkeypatch, dense_values)

    def model():
        lengthscale = pyro.sample("lengthscale", dist.LogNormal(1.0, 0.3))
        readings_model(opflow.MaternGP(HOURS, lengthscale, 1.5, device=device), y=there(Y))

    sample_under_vmap(model)


def test_a_plate_of_functions(learned):
    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("subject", 3):
            mean = learned.at(pyro.sample("u", learned), X) + shift
            pyro.sample("y", dist.Normal(mean, NOISE).to_event(1), obs=there(Y).expand(3, -1))

    sample_under_vmap(model)


@pytest.mark.parametrize("step_size", [None, 0.01])
def test_minibatches(gp, step_size):
    x, y = there(X.repeat(20)), there(Y.repeat(20))

    def model():
        u = pyro.sample("u", gp)
        with pyro.plate("readings", len(x), subsample_size=25) as rows:
            pyro.sample("y", dist.Normal(gp.at(u, x[rows]), 3.0), obs=y[rows])

    opflow.sample(model, sampler=Brief(step_size=step_size), **QUIET)


SCALARS = {
    dist.Normal: (0.0, 1.0),
    dist.LogNormal: (0.0, 1.0),
    dist.HalfNormal: (1.0,),
    dist.HalfCauchy: (1.0,),
    dist.Cauchy: (0.0, 1.0),
    dist.Laplace: (0.0, 1.0),
    dist.StudentT: (3.0, 0.0, 1.0),
    dist.Gamma: (2.0, 2.0),
    dist.InverseGamma: (3.0, 2.0),
    dist.Chi2: (3.0,),
    dist.Exponential: (1.0,),
    dist.Weibull: (1.0, 2.0),
    dist.Pareto: (1.0, 3.0),
    dist.Gumbel: (0.0, 1.0),
    dist.Beta: (2.0, 3.0),
    dist.Uniform: (0.0, 2.0),
}


ARRAYS = {
    "Dirichlet": lambda: dist.Dirichlet(there([1, 2, 3])),
    "MultivariateNormal": lambda: dist.MultivariateNormal(there(Y), there(torch.eye(3) + 0.5)),
    "MultivariateStudentT": lambda: dist.MultivariateStudentT(4.0, there(Y), there(torch.eye(3))),
    "LKJCholesky": lambda: dist.LKJCholesky(3, there(2.0)),
    "Beta": lambda: dist.Beta(there(X), 2.0).to_event(1),
    "Uniform": lambda: dist.Uniform(0.0, there(X)).to_event(1),
    "ImproperUniform": lambda: dist.ImproperUniform(dist.constraints.positive, (), (3,)),
    "mixture": lambda: dist.MixtureSameFamily(dist.Categorical(there(X)), dist.Normal(there(Y), 1)),
}


@pytest.mark.parametrize("family", SCALARS, ids=lambda family: family.__name__)
def test_a_scalar_site_may_have_plain_numbers_for_parameters(gp, family):
    def model():
        a = pyro.sample("a", family(*SCALARS[family]))
        pyro.sample("y", dist.Normal(gp.at(pyro.sample("u", gp), X), 3 + a.abs()), obs=there(Y))

    sample_under_vmap(model)


@pytest.mark.parametrize("name", ARRAYS)
def test_a_site_with_arrays_for_parameters(device, name):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("a", ARRAYS[name]()), 3.0), obs=there(Y))

    sample_under_vmap(model)


def test_sites_that_a_model_keeps_on_the_cpu(gp):
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3))).to(DEVICE)
        u = pyro.sample("u", opflow.MaternGP(HOURS, 4.0, 1.5)).to(DEVICE)
        pyro.sample("y", dist.Normal(shares + gp.at(u, X), 3.0), obs=there(Y))
        pyro.sample("z", dist.StudentT(3.0), obs=torch.tensor(0.5))

    sample_under_vmap(model)


def test_a_hierarchy_with_masks_and_a_wall(device):
    def model():
        mu, tau = pyro.sample("mu", dist.Normal(0, 5)), pyro.sample("tau", dist.HalfCauchy(2))
        pyro.factor("wall", torch.where(mu > 1, 0, -torch.inf))
        with pyro.plate("school", 3):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            rate = pyro.deterministic("rate", theta.exp())
            pyro.sample("y", dist.Normal(theta, 1.0), obs=there(Y), obs_mask=there(Y) > 0)
            pyro.sample("n", dist.Poisson(rate).mask(there(Y) > 0), obs=there([1, 2, torch.nan]))

    sample_under_vmap(model)


def test_a_model_that_branches(device):
    def model():
        a = pyro.sample("a", dist.Beta(2.0, 2.0))
        pyro.sample("y", dist.Normal(a, 1.0 if a > 0.5 else 2.0), obs=there(Y))

    opflow.sample(model, sampler=Brief(walkers=2), **QUIET)


def test_the_device_may_be_torchs_default(small, device):
    data = coarse(regimes(60))
    with torch.device(device):
        assert small.to(device).on(HOURS).sample().device == device
        opflow.fit(data, COARSE, **QUIET)
        opflow.regress(opflow.MaternGP(HOURS, 4.0, 1.5), X, Y, **BRIEF)


def scalar_model(y):
    pyro.sample("y", dist.Normal(pyro.sample("a", dist.Gamma(2.0, 2.0)), 1.0), obs=y)


ENTRIES = {
    "MaternGP": lambda _: opflow.MaternGP(HOURS, 4.0, 1.5, device=DEVICE),
    "a parameter": lambda _: opflow.MaternGP(HOURS, there(4.0), 1.5),
    "to": lambda prior: prior.to(DEVICE),
    "to, from float64": lambda prior: prior.to(torch.float64).to(DEVICE),
    "at": lambda prior: prior.at(there(prior.sample()), X),
    "log_prob": lambda prior: prior.log_prob(there(prior.sample())),
    "fit": lambda _: opflow.fit(there(regimes(60))),
    "fit, integers": lambda _: opflow.fit(there(regimes(60)).long()),
    "fit, pairs": lambda _: opflow.fit([(X, there(Y))] * 60),
    "fit, a Dataset": lambda _: opflow.fit(TensorDataset(there(regimes(60)))),
    "regress": lambda prior: opflow.regress(prior, X, there(Y), **BRIEF),
    "impute": lambda prior: opflow.impute(prior, there(prior.sample((2,)))),
    "check": lambda prior: opflow.check(prior, there(prior.sample((2,)))),
    "f2id": lambda _: opflow.f2id(there(regimes(9)), regimes(9)),
    "sample": lambda _: opflow.sample(scalar_model, there(Y), **BRIEF),
    "find_map": lambda _: opflow.find_map(scalar_model, there(Y)),
    "calibrate": lambda _: opflow.calibrate(scalar_model, there(Y), simulations=2, **BRIEF),
    "PSGLD": lambda _: MCMC(opflow.PSGLD(scalar_model), 4).run(there(Y)),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_device_without_float64_is_refused_by_name(small, entry):
    with accelerator(float64=False), pytest.raises(ValueError, match="'lazy' has no float64"):
        ENTRIES[entry](small)
