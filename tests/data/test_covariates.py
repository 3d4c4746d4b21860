"""Covariates in every container give the same prior, or an error that names the cause."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import ARCH, HOURS, QUIET, gp_draws

import pyro_opflow as opflow
from pyro_opflow.training import levels, recipe, relevance

AXIS, COUNT, RNG = HOURS.coords[0], 60, np.random.default_rng(0)
NAMES = pd.Index([f"s{number:02}" for number in range(COUNT)], name="subject")
FACTS = pd.DataFrame(
    {
        "dose": RNG.normal(size=COUNT),
        "sick": RNG.random(COUNT) < 0.5,
        "site": RNG.choice(["north", "south"], COUNT),
        "day": pd.date_range("2020-01-01", periods=COUNT, freq="5D"),
    },
    NAMES,
)
HEAT = pd.DataFrame(gp_draws(COUNT, AXIS, 3.0, seed=1), NAMES, pd.Index(AXIS, name="hour"))
CURVES = HEAT + np.outer(FACTS.dose + FACTS.sick + (FACTS.site == "north"), ARCH)
CURVES += 0.3 * gp_draws(COUNT, AXIS, 3.0)
ROW = {"dose": 0.3, "sick": True, "site": "north", "day": "2020-03-01"}


def fitted(data, covariates):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels.Levels, "learn", lambda *_: None)
        patch.setattr(recipe.Gating, "best", lambda *_: None)
        patch.setattr("pyro_opflow.training.responding.MAX_STEPS", 1)
        patch.setattr(relevance, "STEPS", 10)
        patch.setattr("pyro_opflow.domains.kernels.SMOOTHNESSES", (1.5,))
        return opflow.fit(data, covariates=covariates, **QUIET)


@pytest.fixture(scope="module")
def prior():
    return fitted(CURVES, FACTS)


@pytest.fixture(scope="module")
def heated():
    return fitted(CURVES, {"heat": HEAT})


def assert_same(first, second):
    assert first.batch_shape == second.batch_shape
    white = torch.linspace(-1, 1, 12)
    torch.testing.assert_close(first.from_white(white), second.from_white(white), atol=2e-3, rtol=0)


LONG = (
    CURVES.stack()
    .rename("u")
    .reset_index()
    .merge(FACTS.reset_index())
    .sample(frac=1, random_state=0)
)
LONG = LONG.set_index(["subject", "hour"])
FORMS = {
    "shuffled rows": (CURVES, FACTS.sample(frac=1, random_state=0)),
    "more rows": (
        CURVES,
        pd.concat([FACTS[:5].rename(index=str.upper).assign(dose=99.0, site="west"), FACTS]),
    ),
    "lists": (CURVES, FACTS.to_dict("list")),
    "series in their own orders": (CURVES, dict(FACTS) | {"site": FACTS.site[::-1]}),
    "dataset": (xr.DataArray(CURVES), FACTS[::-1].to_xarray()),
    "text and categories": (
        CURVES,
        FACTS.astype({"site": "category", "day": str, "sick": "boolean"}),
    ),
    "zoned": (CURVES, FACTS.assign(day=FACTS.day.dt.tz_localize("Australia/Sydney"))),
    "decimals": (CURVES, FACTS.assign(dose=FACTS.dose.map(Decimal))),
    "numbers as text": (CURVES, FACTS.astype({"dose": str})),
    "a list of tensors": (CURVES, dict(FACTS) | {"dose": list(torch.tensor(FACTS.dose.values))}),
    "a long table's columns": (LONG.u, LONG[list(FACTS)]),
    "beside a long table": (LONG.u, FACTS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_the_same_prior(prior, form):
    assert_same(fitted(*FORMS[form]).given(**ROW), prior.given(**ROW))


def test_rows_that_were_filtered_out_of_the_data_are_passed_over():
    facts = FACTS.reset_index(drop=True)
    facts.loc[:4, ["site", "dose"]] = "west", np.inf
    curves = CURVES.reset_index(drop=True)[5:]
    assert_same(fitted(curves, facts).given(ROW), fitted(curves, facts[5:]).given(ROW))


def test_a_time_counts_by_the_examples_clock():
    prior = fitted(CURVES, FACTS.assign(day=FACTS.day.dt.tz_localize("dateutil/Asia/Tokyo")))
    assert_same(prior.given(ROW, day="2020-02-29T15:00+00:00"), prior.given(ROW))


def test_cells_may_hold_curves_or_nothing(heated):
    cells = pd.Series([HEAT.values[0], None], NAMES[:2])
    expected = heated.given(heat=np.stack([HEAT.values[0], np.full(12, np.nan)]))
    for heat in cells, list(cells):
        assert_same(heated.given(heat=heat), expected)
    column = pd.Series(list(HEAT.values), NAMES)[::-1]
    assert_same(fitted(CURVES, {"heat": column}).given(heat=cells), expected)


def test_units_do_not_matter(prior):
    other = fitted(CURVES, FACTS.assign(dose=1e9 + 50 * FACTS.dose))
    assert_same(other.given(ROW, dose=1e9 + 15), prior.given(ROW))


def test_rows_are_given_in_any_form(prior):
    expected = prior.given(FACTS[:3])
    assert expected.batch_shape == (3,)
    for rows in FACTS[:3].to_dict("list"), FACTS[:3].set_index("day"), FACTS[:3].to_xarray():
        assert_same(prior.given(rows), expected)
    assert_same(prior.given(FACTS[:3].assign(other=1).iloc[:, ::-1]), expected)
    assert_same(prior.given(FACTS.iloc[1]), prior.given(**FACTS.iloc[1]))
    assert_same(prior.given(FACTS[:3], sick=0), prior.given(FACTS[:3].assign(sick=False)))


def test_a_curve_is_matched_by_its_labels(heated):
    expected = heated.given(heat=HEAT.values[:2])
    for heat in HEAT.iloc[:2, ::-1], xr.DataArray(HEAT[:2]).T:
        assert_same(heated.given(heat=heat), expected)
    assert_same(fitted(CURVES, {"heat": HEAT.iloc[::-1, ::-1]}).given(heat=HEAT[:2]), expected)
    assert heated.given(heat=HEAT.iloc[0]).batch_shape == ()
    with pytest.raises(ValueError, match="'heat' has the labels"):
        heated.given(heat=HEAT.set_axis(AXIS + 1, axis=1))
    with pytest.raises(ValueError, match=r"'heat' has shape \(12,\)"):
        heated.given(heat=np.zeros(11))


def test_a_gap_in_a_curve_is_guessed_from_the_rest(heated):
    gappy = HEAT[:5].copy()
    gappy.iloc[:, 6] = np.nan
    middles = [heated.given(heat=own).from_white(torch.zeros(12)) for own in (gappy, HEAT[:5])]
    assert (middles[0] - middles[1]).abs().mean() < 0.1


def test_any_value_may_be_missing():
    facts = FACTS.astype({"sick": object}).mask(RNG.random(FACTS.shape) < 0.2)
    heat = HEAT.mask(RNG.random(HEAT.shape) < 0.1)
    heat.iloc[0] = np.nan
    prior = fitted(CURVES, dict(facts) | {"heat": heat})
    assert prior.given(facts, heat=heat).sample().isfinite().all()
    nothing = prior.given(dict.fromkeys(prior.covariates)).sample((500,))
    assert nothing.std(0).mean() > prior.given(ROW, heat=HEAT.iloc[1]).sample((500,)).std(0).mean()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"site": "east"}, r"'site' has no category \[east\]"),
        ({"day": 18_000}, "'day' holds dates"),
        ({"dose": "high"}, "'dose' must be real"),
        ({"dose": np.inf}, "'dose' is infinite"),
        ({"does": 1.0}, r"no covariates named \['does'\]"),
        ({"dose": [1, 2], "sick": [0, 1, 0]}, "different counts of rows"),
    ],
)
def test_bad_values_are_refused_by_name(prior, change, cause):
    with pytest.raises(ValueError, match=cause):
        prior.given(ROW, **change)


def test_a_missing_column_is_named_and_a_far_value_gets_a_warning(prior):
    with pytest.raises(ValueError, match=r"lack \['site'\]"):
        prior.given(FACTS.drop(columns="site"))
    with pytest.warns(UserWarning, match="'dose' is 300, far outside"):
        assert prior.given(ROW, dose=300).sample((100,)).abs().max() < 50


@pytest.mark.parametrize(
    ("data", "covariates", "cause"),
    [
        (CURVES, FACTS[1:], r"lacks \[s00\]"),
        (CURVES.values, {"dose": FACTS.dose.values[1:]}, "each of 60 examples, not 59"),
        (CURVES, {"dose": 1.0}, "a value for each example"),
        (CURVES, {"dose": np.full(COUNT, np.nan)}, "'dose' has no value"),
        (CURVES, {}, "empty"),
        (CURVES, {"dose": [*FACTS.dose[1:], "n/a"]}, r"but also \[n/a\]"),
        (LONG.u, LONG[["u"]], "more than one row"),
    ],
)
def test_rows_that_do_not_match_the_data_are_refused(data, covariates, cause):
    with pytest.raises(ValueError, match=cause):
        opflow.fit(data, covariates=covariates)


def test_fill_matches_rows_by_label(prior):
    gappy = CURVES[:4].copy()
    gappy.iloc[1:, 1:] = np.nan
    full = opflow.fill(prior, gappy, covariates=FACTS[::-1], noise=50.0, **QUIET)
    expected = prior.given(FACTS[1:4]).sample((2000,))
    assert (
        abs(full.values[1:, 1:] - expected.mean(0)[:, 1:].numpy())
        < 0.35 * expected.std(0)[:, 1:].numpy()
    ).all()
