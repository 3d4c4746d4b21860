"""Mistakes are named, and real extremes pass."""

import numpy as np
import pandas as pd
import pytest
import torch
from examples import HOURS, QUIET, gp_draws, rain

import pyro_opflow as opflow

pytestmark = pytest.mark.usefixtures("untrained")

AXIS = HOURS.coords[0]
WARM = pd.DataFrame(
    15 + 3 * gp_draws(200, AXIS, 4.0), [f"day {i}" for i in range(200)], pd.Index(AXIS, name="hour")
)


def spoiled(value, table=WARM):
    table = table.copy()
    table.iloc[7, 3] = value
    return table


@pytest.mark.parametrize(
    "value", [-9999, -999.25, -99.9, 99.9, 9999, 32767, 9.96921e36, 4321, np.inf]
)
def test_every_verb_names_a_fill_value_and_its_place(value):
    prior, table = opflow.fit(WARM, **QUIET), spoiled(value)
    cause = f"reading of {value:.7g} in function day 7 at hour = 3 ".replace("+", r"\+")
    for data in table, table.stack(), table.stack().to_xarray():
        with pytest.raises(ValueError, match=cause):
            opflow.fit(data)
    for verb in opflow.impute, opflow.fill, opflow.check:
        with pytest.raises(ValueError, match=cause):
            verb(prior, table)
    with pytest.raises(ValueError, match=r"at hour = 3 |at reading 3"):
        opflow.regress(prior, AXIS, table.iloc[7])


@pytest.mark.parametrize("share", [0.02, 0.6])
def test_many_fill_values_of_two_kinds(share):
    chance = np.random.default_rng(0).random(WARM.shape)
    with pytest.raises(ValueError, match="-9999"):
        opflow.fit(WARM.mask(chance < share, -9999).mask(chance < share / 2, -8888))


def test_minus_one_among_amounts_is_a_fill_value():
    with pytest.raises(ValueError, match="reading of -1 "):
        opflow.fit(spoiled(-1, pd.DataFrame(rain(300))))


def test_a_negative_code_among_large_counts_is_a_fill_value():
    with pytest.raises(ValueError, match="reading of -99 "):
        opflow.fit(spoiled(-99, (40 * (WARM - 10)).clip(0).round()))


def test_limits_vouch_for_a_value_that_looks_like_a_fill_value():
    table = WARM.mask(np.random.default_rng(0).random(WARM.shape) < 0.05, 99.9)
    assert opflow.fit(table, limits=(0, 100), **QUIET).report.trained_on == 170


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "shape",
    [
        lambda z: np.expm1(2 * (z - 1).clip(0)).round(1),
        lambda z: np.exp(2 * z),
        lambda z: 1e22 * np.exp(2 * z),
        lambda z: np.sinh(2 * z),
        lambda z: (z > 0) * 1.0,
        lambda z: (90 + 9 * z).round().clip(max=99),
        lambda z: z * np.exp(z[::-1, :1]),
    ],
)
def test_heavy_tails_and_coarse_readings_pass(shape, seed):
    report = opflow.fit(shape(gp_draws(400, AXIS, 4.0, seed)), **QUIET).report
    assert report.trained_on + report.held_out == 400


def test_noise_explains_a_reading_near_the_limits_but_not_a_far_one():
    prior = opflow.fit((WARM - 12).clip(0), limits=(0, None), **QUIET)
    assert opflow.regress(prior, [3], [-0.8], noise=0.5, **QUIET).posterior["u"].min() >= 0
    for noise in 0.5, None:
        with pytest.raises(ValueError, match=r"-20 at hour = 3 is far outside .* \(0, inf\)"):
            opflow.regress(prior, [3], [-20], noise=noise)
        with pytest.raises(ValueError, match="-20 in function day 7 at hour = 3 is outside"):
            opflow.fit(spoiled(-20), limits=(0, None), noise=noise)


@pytest.mark.parametrize(
    ("table", "row", "cause"),
    [
        (WARM, WARM.sum(), "total of all"),
        (WARM - WARM.mean() + 0.01, WARM.sum() * 0 + 2, "total of all"),
        (WARM, WARM.iloc[0] + 273, "unlike all"),
    ],
)
def test_an_odd_row_is_named_and_changes_nothing(table, row, cause):
    with pytest.warns(UserWarning, match=rf"{cause} the others: \[odd\]"):
        prior = opflow.fit(pd.concat([table, row.to_frame("odd").T]), **QUIET)
    torch.testing.assert_close(prior.log_prob(table), opflow.fit(table, **QUIET).log_prob(table))


def test_a_column_with_no_reading_is_named():
    with pytest.warns(UserWarning, match="no example has a reading at hour = 3[.]"):
        opflow.fit(WARM.mask(np.tile(AXIS == 3, (200, 1))), **QUIET)
