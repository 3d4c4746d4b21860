"""Priors that follow covariates, against processes whose dependence on them is known."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import (
    ARCH,
    HOURS,
    QUIET,
    assert_posterior,
    gp_draws,
    matern,
    trial,
    weighted,
)
from torch.utils.data import TensorDataset

import pyro_opflow as opflow
from pyro_opflow.data import stream
from pyro_opflow.flows import transform
from pyro_opflow.ppl.program import Program
from pyro_opflow.training import gating, levels, relevance, responding

AXIS = HOURS.coords[0]
ROWS = {"dose": [-1.0, 0.5, 1.2], "group": ["calm", "wild", "split"]}


@pytest.fixture(scope="module")
def prior():
    curves, facts = trial(1500)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels, "MAX_STEPS", 100)
        patch.setattr(gating, "COUNTS", (4,))
        patch.setattr(relevance, "ROWS_PER_STEP", 200)
        patch.setattr(responding, "MAX_STEPS", 200)
        return opflow.fit(curves, HOURS, covariates=facts, **QUIET)


def rms(values, truth=0.0):
    return float(np.sqrt(np.mean(np.square(np.asarray(values) - truth))))


def test_the_mean_the_spread_and_the_shape_follow_the_covariates(prior):
    draws = prior.given(ROWS, idle=0.0).sample((4000,)).numpy()
    assert draws.shape == (4000, 3, 12)
    left = draws - np.outer(ROWS["dose"], ARCH)
    assert rms(left.mean(0)) < 0.12
    np.testing.assert_allclose(left.std(0).mean(1), [0.3, 1.0, 1.04], rtol=0.2)
    # The last two have one spread, but the split group avoids its own mean.
    wild, split = (abs(left[:, 1:].mean(2)) < 0.4).mean(0)
    assert split < 0.2 and wild > 0.33


def test_the_report_names_what_mattered(prior):
    assert prior.covariates == ("dose", "group", "idle")
    assert prior.report.mattered == ["dose", "group"]
    assert "dose +" in str(prior.report) and "No clear gain from idle" in str(prior.report)


def test_rows_single_values_and_chunks_agree(prior, monkeypatch):
    given = prior.given(ROWS, idle=0.0)
    u = given.sample((5,))
    densities = given.log_prob(u)
    for row in range(3):
        one = prior.given(dose=ROWS["dose"][row], group=ROWS["group"][row], idle=0.0)
        assert one.batch_shape == ()
        torch.testing.assert_close(one.log_prob(u[:, row]), densities[:, row], rtol=1e-3, atol=1e-3)
    assert given.log_prob(u[0, 0]).shape == (3,) and given.expand((2, 3)).sample().shape == (
        2,
        3,
        12,
    )
    monkeypatch.setattr(transform, "VALUES_AT_ONCE", 4 * 12)
    torch.testing.assert_close(given.log_prob(u), densities, rtol=1e-3, atol=1e-3)


def test_a_prior_that_was_not_given_its_covariates_names_them(prior, learned):
    gappy = np.full((2, 12), 0.5)
    for call in (
        prior.sample,
        lambda: prior.log_prob(gappy),
        lambda: opflow.regress(prior, [1.0], [0.0], noise=1.0),
        lambda: opflow.impute(prior, gappy),
        lambda: opflow.check(prior, gappy),
        lambda: opflow.plot(prior),
    ):
        with pytest.raises(ValueError, match=r"\['dose', 'group', 'idle'\]"):
            call()
    with pytest.raises(ValueError, match="takes no covariates"):
        opflow.impute(learned, gappy, covariates={"dose": [1, 2]})


def test_a_missing_value_widens_the_prior_to_cover_what_it_might_be(prior):
    draws = prior.given(dose=None, group="calm", idle=0.0).sample((2000,))[:, 5]
    assert abs(draws.mean()) < 0.3 and 0.75 < draws.std() < 1.3  # The truth is 1.03, from 0.3.


def test_examples_that_lack_a_value_leave_both_spreads_right(untrained):
    doses = np.random.default_rng(0).normal(size=300)
    curves = 3 * np.outer(doses, ARCH) + 0.3 * gp_draws(300, AXIS, 3.0, seed=1)
    doses[:60] = np.nan
    prior = opflow.fit(curves, covariates={"dose": doses}, **QUIET)
    spreads = prior.given(dose=[None, 0]).sample((2000,))[..., 5].std(0)
    np.testing.assert_allclose(spreads, [3, 0.3], rtol=0.3)


@pytest.mark.slow
def test_a_plate_of_subjects_has_a_transport_map_and_the_right_posterior(prior):
    given, y = prior.given(ROWS, idle=0.0), torch.tensor([-0.8, 1.0, 0.4])

    def model():
        with pyro.plate("subjects", 3):
            pyro.sample("y", dist.Normal(pyro.sample("u", given)[..., 4], 0.3), obs=y)

    assert "u" in Program(model).flows
    draws = given.sample((40_000,))
    fits = dist.Normal(draws[..., 4], 0.3).log_prob(y)
    gappy = torch.full((3, 12), torch.nan).index_copy(1, torch.tensor([4]), y[:, None])
    results = (
        opflow.sample(model, **QUIET),
        opflow.impute(prior, gappy, covariates=ROWS | {"idle": 0.0}, noise=0.3, **QUIET),
    )
    for result in results:
        for row in range(3):
            truth = weighted(draws[:, row], fits[:, row])
            assert_posterior(result.posterior["u"][:, :, row], *truth, slack=0.05)


def test_a_covariate_may_be_latent(untrained):
    doses = np.random.default_rng(0).normal(size=2000)
    curves = np.outer(doses, ARCH) + 0.7 * gp_draws(2000, AXIS, 2.0)
    prior, seen = opflow.fit(curves, covariates={"dose": doses}, **QUIET), [2, 5, 9]
    y = torch.tensor([0.9, 1.1, 0.7])

    def model():
        u = pyro.sample("u", prior.given(dose=pyro.sample("dose", dist.Normal(0.0, 1.0))))
        pyro.sample("y", dist.Normal(u[seen], 0.2).to_event(1), obs=y)

    pull = np.linalg.solve(0.49 * matern(AXIS[seen], 2.0) + 0.04 * np.eye(3), ARCH[seen])
    variance = 1 / (1 + pull @ ARCH[seen])
    result = opflow.sample(model, **QUIET)
    assert_posterior(result.posterior["dose"], variance * pull @ y.numpy(), variance**0.5, 0.08)


def dated(days):
    years = (days - days[0]).days.to_numpy() / 365.25
    mean = np.outer(np.cos(2 * np.pi * years) + (days.day_of_week > 4), ARCH) + years[:, None]
    return mean + 0.3 * gp_draws(len(days), AXIS, 3.0), mean


def test_a_date_brings_season_and_weekday_and_its_trend_stays_level(untrained):
    days = pd.date_range("2020-01-01", "2023-12-31")
    curves, mean = dated(days)
    past = days.year < 2023
    prior = opflow.fit(curves[past], covariates={"day": days[past]}, **QUIET)
    guess = prior.given(day=days).sample((100,)).mean(0).numpy()
    assert rms((guess - mean)[past]) < 0.12
    level = mean[~past] - np.linspace(0, 1, 365)[:, None]  # As if the trend had stopped.
    assert rms(guess[~past] - level) < 0.35
    far = prior.given(day=days[~past] + pd.Timedelta(weeks=1461)).sample((100,)).mean(0).numpy()
    assert rms(far - level) < 0.35

    offset = torch.tensor(100.3, requires_grad=True)
    latent = prior.given(day=opflow.Times(offset, "D", origin="2021-01-01"))
    middle = latent.from_white(torch.zeros(12))[5]
    slope = -2 * np.pi / 365.25 * np.sin(2 * np.pi * 100.3 / 365.25) + 1 / 365.25
    assert float(torch.autograd.grad(middle, offset)[0]) == pytest.approx(slope, rel=0.4)


def test_useless_covariates_cost_little(untrained):
    curves, rng = gp_draws(700, AXIS, 3.0), np.random.default_rng(1)
    noise = pd.DataFrame(rng.normal(size=(700, 20))).add_prefix("c")
    prior = opflow.fit(curves[:500], covariates=noise[:500], **QUIET)
    given = prior.given(noise[500:])
    # A mean that is off by this much raises the CRPS by 1%.
    assert rms(given.from_white(torch.zeros(12))) < 0.14 and not prior.report.mattered


@pytest.mark.slow
def test_a_covariate_on_the_grid_acts_where_it_lies(untrained, monkeypatch):
    monkeypatch.setattr(responding, "MAX_STEPS", 400)
    wind = gp_draws(900, AXIS, 1.0, seed=3)
    curves = abs(wind) + 0.1 * gp_draws(900, AXIS, 3.0)
    prior = opflow.fit(curves[:800], covariates={"wind": wind[:800]}, **QUIET)
    assert rms(prior.given(wind=wind[800:]).sample((50,)).mean(0), abs(wind[800:])) < 0.2  # Of 0.6.


def test_doses_that_span_decades_are_told_apart(untrained):
    logs = np.random.default_rng(0).uniform(-3, 3, 600)
    curves = np.outer(np.sin(logs), ARCH) + 0.2 * gp_draws(600, AXIS, 3.0)
    prior = opflow.fit(curves, covariates={"dose": 100**logs}, **QUIET)
    middles = prior.given(dose=100.0 ** np.arange(-2, 3)).from_white(torch.zeros(12))
    assert rms(middles, np.outer(np.sin(np.arange(-2, 3)), ARCH)) < 0.1


def test_sparse_noisy_examples_keep_the_whole_effect(untrained):
    rng = np.random.default_rng(0)
    treated = rng.random(600) < 0.5
    curves = np.outer(treated, 1.5 * ARCH) + gp_draws(600, AXIS, 3.0)
    readings = np.where(rng.random((600, 12)) < 0.2, rng.normal(curves, 0.3), np.nan)
    kept = ~np.isnan(readings).all(1)
    prior = opflow.fit(readings[kept], covariates={"treated": treated[kept]}, noise=0.3, **QUIET)
    change = opflow.effect(prior, "treated").mean.sel(treated=1).values
    assert change @ ARCH / (ARCH @ ARCH) == pytest.approx(1.5, abs=0.25)


def test_an_effect_has_the_standard_error_of_a_difference_of_means(untrained):
    group = np.repeat(["control", "treated"], 100)
    curves = np.outer(group == "treated", ARCH) + 0.5 * gp_draws(200, AXIS, 3.0)
    facts = {"group": group, "odd": np.arange(200) % 2}
    prior = opflow.fit(curves, HOURS, covariates=facts, **QUIET)
    effect, none = (opflow.effect(prior, name) for name in facts)
    assert effect.mean.dims == ("group", "hour") and not effect.mean.sel(group="control").any()
    error = 0.5 * (2 / 100) ** 0.5
    np.testing.assert_allclose(effect.error.sel(group="treated"), error, rtol=0.25)
    assert abs(effect.mean.sel(group="treated") - ARCH).max() < 3.5 * error
    np.testing.assert_allclose(none.error[1], error, rtol=0.25)
    assert len(effect.plot().axes) == 1


def test_an_effects_standard_error_counts_the_examples_noise(untrained):
    treated, noise = np.arange(200) % 2, np.random.default_rng(1).normal(0, 0.5, (200, 12))
    curves = np.outer(treated, ARCH) + 0.5 * gp_draws(200, AXIS, 3.0) + noise
    prior = opflow.fit(curves, covariates={"treated": treated > 0}, noise=0.5, **QUIET)
    error = (2 * (0.5**2 + 0.5**2) / 100) ** 0.5
    np.testing.assert_allclose(opflow.effect(prior, "treated").error[1], error, rtol=0.2)


def test_the_effect_of_a_number_on_fields(untrained):
    doses, grid = np.random.default_rng(0).normal(size=200), opflow.Grid((4, 3))
    fields = (np.outer(doses, ARCH) + 0.2 * gp_draws(200, AXIS, 3.0)).reshape(-1, 4, 3)
    effect = opflow.effect(opflow.fit(fields, grid, covariates={"dose": doses}, **QUIET), "dose")
    steps = effect.mean["dose"].values - effect.mean["dose"].values[0]
    assert rms(effect.mean.values.reshape(3, 12) - np.outer(steps, ARCH)) < 0.08
    assert len(effect.plot().axes) == 8


def test_a_check_sets_the_prior_beside_three_rivals(prior, brief):
    curves, facts = trial(60, seed=5)
    found = opflow.check(prior, curves, covariates=facts, gaps=AXIS > 0, **QUIET)
    assert list(found.table.index[1:]) == [
        "Gaussian process",
        "Gaussian mixture",
        "prior without covariates",
    ]
    assert (found.table.ratio[1:] < 0.85).all() and abs(found.table.coverage - 0.9).max() < 0.1


def test_another_grid_keeps_the_response(prior):
    finer = prior.on(opflow.Grid((23,), bounds=[(0, 11)]))
    old, new = (own.given(ROWS, idle=0.0).sample((3000,)) for own in (prior, finer))
    also = prior.given(ROWS, idle=0.0).on(finer.grid).sample((3000,))
    for draws in new, also:
        torch.testing.assert_close(draws[..., ::2].mean(0), old.mean(0), atol=0.12, rtol=0)
        torch.testing.assert_close(draws[..., ::2].std(0), old.std(0), atol=0, rtol=0.1)


def test_a_prior_is_saved_with_or_without_its_covariates(prior, tmp_path):
    given = prior.given(ROWS, idle=0.0)
    u = given.sample()
    prior.save(tmp_path / "whole")
    given.save(tmp_path / "given")
    whole = opflow.load(tmp_path / "whole")
    assert whole.report == prior.report
    for loaded in whole.given(ROWS, idle=0.0), opflow.load(tmp_path / "given"):
        torch.testing.assert_close(loaded.log_prob(u), given.log_prob(u))


@pytest.mark.slow
def test_a_stream_keeps_each_function_with_its_row(monkeypatch, brief):
    monkeypatch.setattr(stream, "RESIDENT_VALUES", 400 * 12)
    curves, facts = trial(2000)
    curves[::7, 3] = np.nan
    prior = opflow.fit(TensorDataset(torch.tensor(curves)), covariates=facts, **QUIET)
    draws = prior.given(ROWS, idle=0.0).sample((1000,))
    assert rms(draws.mean(0), np.outer(ROWS["dose"], ARCH)) < 0.25
