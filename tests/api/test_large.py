"""The sparse methods for large functions, on small ones that can be solved densely."""

import numpy as np
import pytest
import torch
from examples import QUIET, assert_posterior, make_sparse, randomise
from scipy.sparse import csc_array, csr_array
from scipy.stats import multivariate_normal

import pyro_opflow as opflow
from pyro_opflow.api import check, noise
from pyro_opflow.api.archive import Archive
from pyro_opflow.ppl import problems
from pyro_opflow.ppl.regressions import Regressions
from pyro_opflow.training import gaps, kriging, sparse_gaps
from pyro_opflow.training.gating import Gating
from pyro_opflow.transport.precision import Precision

GRID = opflow.Grid((9, 9))
CLOUD = (GRID.points - 0.4).norm(dim=1).view(9, 9) < 0.3


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    make_sparse(monkeypatch, 16)
    monkeypatch.setattr(sparse_gaps, "HEAD", 16)
    monkeypatch.setattr(problems, "MANY", 8)
    monkeypatch.setattr(noise, "PATCH", 30)
    for module in problems, gaps:
        monkeypatch.setattr(module, "DENSE_HEAD", 16)
    for module in gaps, noise, check:
        monkeypatch.setattr(module, "MAX_DENSE", 32)
    monkeypatch.setattr("pyro_opflow.api.rivals.DENSE_HEAD", 16)


def process(**options):
    return opflow.MaternGP(GRID, 0.4, 1.5, dtype=torch.float64, **options)


def covariance_of(prior):
    size = prior.event_shape.numel()
    root = prior.from_white(torch.eye(size, dtype=prior.dtype).view(-1, *prior.white_shape))
    root = (root - prior.from_white(0 * root[0])).flatten(1).double().numpy()
    return root.T @ root


def cloudy(fields):
    return fields.masked_fill(process().sample(fields.shape[:1]) > 0.5, torch.nan)


def test_a_sparse_precision_colours_noise_with_its_inverse():
    rows = np.random.randn(12, 8) * (np.random.rand(12, 8) < 0.3)
    matrix = rows.T @ rows + np.eye(8)
    precision, eye = Precision(csc_array(matrix)), torch.eye(8, dtype=torch.float64)
    root = precision.colour(eye).numpy()
    np.testing.assert_allclose(root.T @ root, np.linalg.inv(matrix), atol=1e-12)
    assert precision.log_det == pytest.approx(-np.linalg.slogdet(matrix)[1] / 2)
    assert torch.autograd.gradcheck(precision.colour, eye[:2].clone().requires_grad_())


def test_kriging_solves_each_functions_least_squares(monkeypatch):
    monkeypatch.setattr(kriging, "TOLERANCE", 1e-14)
    factor, (start, white) = process().factor, np.random.randn(2, 81, 3)
    is_free, design = np.random.rand(81, 3) < 0.7, 5 * np.eye(243)[::7] + np.eye(243, k=3)[::7]
    readings = np.random.randn(len(design))
    solver = kriging.Kriging(factor.whitening(), factor.edges)
    found = solver.draw(start, is_free, csr_array(design), readings, white).ravel()
    whitening = factor.innovations(torch.eye(81, dtype=torch.float64)).T
    rows, free = np.r_[np.kron(whitening, np.eye(3)), design], is_free.ravel()
    wanted = np.r_[white.ravel(), readings] - rows[:, ~free] @ start.ravel()[~free]
    np.testing.assert_allclose(found[free], np.linalg.lstsq(rows[:, free], wanted)[0], atol=1e-5)
    assert (found[~free] == start.ravel()[~free]).all()


@pytest.mark.parametrize("sd", [0, 0.2])
def test_a_gaussian_has_its_exact_posterior_and_evidence(sd):
    gp = process(mean=3.0, variance=4.0, channels=2)
    data = gp.sample((1,)) + sd * torch.randn(2, 9, 9)
    data[0, 0, CLOUD] = torch.nan
    covariance, y = covariance_of(gp), data.flatten().numpy() - 3
    seen = ~np.isnan(y)
    errors = covariance[seen][:, seen] + sd**2 * np.eye(seen.sum())
    gain, open_ = np.linalg.solve(errors, covariance[seen]), ~seen | (sd > 0)
    spread = np.diag(covariance - covariance[:, seen] @ gain)[open_] ** 0.5
    result = opflow.impute(gp, data, noise=sd, **QUIET)
    draws = result.posterior["u"].values.reshape(4, 64, -1)[..., open_]
    assert_posterior(draws, (3 + y[seen] @ gain)[open_], spread)
    truth = multivariate_normal(cov=errors).logpdf(y[seen])
    assert opflow.log_evidence(gp, data, noise=sd, **QUIET)[0] == pytest.approx(truth, abs=1e-4)


def test_a_bent_flow_has_its_own_density_under_the_sparse_map(monkeypatch):
    randomise(monkeypatch)
    monkeypatch.setattr(Gating, "best", lambda *_: None)
    examples = process().sample((100,)).exp()
    prior = opflow.fit(examples, GRID, limits=(0, None), dtype=torch.float64, **QUIET)
    data = examples[:1].masked_fill(CLOUD, torch.nan)
    knowledge = Archive.read(prior, data, None).knowledge(torch.zeros(1).double())
    target = Regressions.of(prior, knowledge.problems(torch.tensor([0])), np.inf)
    white = torch.randn(int(CLOUD.sum()), dtype=torch.float64)
    u, weight = target.evaluate(white[None, None])
    slopes = torch.autograd.functional.jacobian(
        lambda own: target.evaluate(own[None, None])[0][0, 0, CLOUD.flatten()], white
    )
    proposal = torch.distributions.Normal(0, 1).log_prob(white).sum() - slopes.slogdet()[1]
    assert target.problems.is_sparse
    assert float(weight) == pytest.approx(float(prior.log_prob(u.view(9, 9)) - proposal), abs=1e-4)
    monkeypatch.setattr("pyro_opflow.mcmc.importance.MAX_PARETO_K", -np.inf)
    with pytest.warns(opflow.ConvergenceWarning, match="Gaussian approximation"):
        result = opflow.impute(prior, data, noise=0, **QUIET)
    assert len(np.unique(result.posterior["u"][:, :, 0, 3, 3])) > 200


@pytest.mark.parametrize("given, sd", [(0, 0), (0.2, 0.2), (None, 0.2)])
def test_cloudy_examples_give_the_covariance_of_clear_ones(untrained, monkeypatch, given, sd):
    monkeypatch.setattr(sparse_gaps, "PARTS", 2)
    clear = process().sample((400,))
    prior = opflow.fit(cloudy(clear + sd * torch.randn_like(clear)), GRID, noise=given, **QUIET)
    ours, truth = covariance_of(prior), np.cov(clear.flatten(1).T)
    assert abs(ours - truth).mean() < 0.03
    steps = np.diff(np.eye(81).reshape(9, 9, 81), axis=0).reshape(-1, 81)
    assert np.trace(steps @ ours @ steps.T) / np.trace(steps @ truth @ steps.T) == pytest.approx(
        1, abs=0.15
    )
    assert prior.report.noise == pytest.approx([sd], abs=0.03)


def test_noise_is_judged_on_a_patch():
    data = cloudy(process().sample((12,)) + 0.3 * torch.randn(12, 9, 9))
    result = opflow.impute(process(), data, **QUIET)
    assert float(result.constant_data["noise"]) == pytest.approx(0.3, rel=0.2)


def test_check_has_a_sparse_gaussian_for_a_rival(monkeypatch):
    monkeypatch.setattr(check, "MAX_EXAMPLES", 500)
    found = opflow.check(process(), process().sample((10,)), gaps=CLOUD, **QUIET)
    assert found.ratio == pytest.approx(1, abs=0.08) and 0.8 < found.coverage < 0.97
