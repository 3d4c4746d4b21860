"""What a prior remembers of its `fit`, and what it does in torch's and Pyro's other modes."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import HOURS, NOISE, QUIET, X, Y, gp_draws
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal

import pyro_opflow as opflow
from pyro_opflow.training import levels
from pyro_opflow.training.gating import Gating

ERROR = 0.5
TRUTH = gp_draws(340, HOURS.coords[0], 6.0)
READ = TRUTH + ERROR * np.random.default_rng(1).normal(size=TRUTH.shape)


@pytest.fixture(scope="module")
def noisy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels.Levels, "learn", lambda *_: None)
        patch.setattr(Gating, "best", lambda *_: None)
        return opflow.fit(READ[40:], HOURS, noise=ERROR, **QUIET)


def test_a_few_readings_have_the_noise_of_the_examples(noisy):
    few = np.where(np.arange(12) % 4, np.nan, READ[:20])
    result = opflow.impute(noisy, few, summaries=[0.05, 0.95], **QUIET)
    low, high = result.summary["u"].values
    assert float(result.constant_data["noise"]) == ERROR
    assert ((low < TRUTH[:20]) & (TRUTH[:20] < high)).mean() == pytest.approx(0.9, abs=0.08)
    sites = pyro.poutine.trace(opflow.regression_model).get_trace(noisy, X, Y).nodes
    assert float(sites["noise"]["fn"].icdf(torch.tensor(0.5))) == pytest.approx(ERROR)


def test_copies_of_a_prior_keep_its_noise(noisy, tmp_path):
    noisy.save(tmp_path / "prior")
    for own in opflow.load(tmp_path / "prior"), noisy.to(torch.float64), noisy.freeze():
        assert own.noise == (ERROR,)
    assert noisy.on(opflow.Grid(6, [(0, 11)])).noise == (ERROR,)


def test_exact_examples_between_grid_points_leave_later_readings_exact(untrained):
    prior = opflow.fit(
        [(HOURS.coords[0], y) for y in TRUTH[:30]], opflow.Grid(4, [(0, 11)]), **QUIET
    )
    result = opflow.impute(prior, prior.sample((3,)), **QUIET)
    assert prior.report.noise[0] > 0 and float(result.constant_data["noise"]) == 0


def test_check_allows_for_the_noise_in_the_hidden_readings(noisy):
    found = opflow.check(noisy, READ[:20], **QUIET)
    assert found.table.coverage.tolist() == pytest.approx([0.9] * 3, abs=0.08)


def test_inference_mode_changes_nothing(untrained, light, tmp_path):
    light.save(tmp_path / "prior")

    def made():
        gappy = torch.tensor(TRUTH[:20, :4]).fill_diagonal_(torch.nan)
        fitted = opflow.fit(gappy[4:], **QUIET)
        priors = [opflow.load(tmp_path / "prior").to(torch.float64), opflow.MaternGP(HOURS, 4, 1.5)]
        posterior = opflow.regress(priors[1], X.clone(), Y.clone(), noise=NOISE, **QUIET).posterior
        return [fitted, *priors], [opflow.fill(fitted, gappy[:2], **QUIET), posterior["u"].values]

    with torch.inference_mode():
        priors, found = made()
    torch.testing.assert_close(found, made()[1])
    for prior in priors:
        u = prior.sample().requires_grad_()
        assert torch.autograd.grad(prior.log_prob(u), u)[0].isfinite().all()


def test_a_models_arguments_may_be_made_in_inference_mode():
    def line(x, data):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x * data["gain"], 1.0), obs=torch.tensor(5.0))

    with torch.inference_mode():
        found = opflow.find_map(line, torch.tensor(4.0), {"gain": torch.tensor(0.5)}, **QUIET)
    assert float(found["slope"]) == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("text", ["{},5", "{}.5N", "{}N", "{}°31N", "{} m", "1,23{}.5", "\u2212{}"])
def test_a_coordinate_that_is_written_as_text_is_not_taken_for_labels(text):
    with pytest.raises((ValueError, TypeError), match=text.format(1)):
        opflow.Points(pd.DataFrame({"x": [0, 1, 2], "y": [text.format(1), None, text.format(2)]}))


@pytest.mark.parametrize("kind", [AutoNormal, AutoDelta])
def test_an_autoguide_scores_a_field_with_land_as_it_does_the_sea_alone(kind):
    coast = opflow.Grid((2, 3), mask=np.arange(6).reshape(2, 3) > 1)
    losses = []
    for domain in coast, opflow.Points(coast.points):
        pyro.clear_param_store()
        prior = opflow.MaternGP(domain, 0.5, 1.5)

        def model(prior=prior):
            pyro.sample("u", prior)

        guide = kind(model)
        guide()
        pyro.set_rng_seed(0)
        losses.append(Trace_ELBO().loss(model, guide))
    assert np.isfinite(losses[0]) and losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_plots_name_each_function(untrained, gp):
    days = pd.DataFrame(TRUTH[:30, :3], pd.date_range("2024-05-01", periods=30))
    series = opflow.fit(days, lags=1, **QUIET).series(2, before=days[-1:])
    labels = [ax.get_ylabel() for ax in opflow.plot(series).axes]
    assert labels == ["u (step 0)", "u (step 1)"]
    result = opflow.impute(gp, pd.DataFrame(TRUTH[:2], days.index[:2]), noise=0, **QUIET)
    assert opflow.plot(result).axes[1].get_ylabel() == "u (function 2024-05-02)"
