"""A table gives one result, however it is spelled, ordered or padded."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from examples import QUIET, gp_draws

import pyro_opflow as opflow

pytestmark = pytest.mark.usefixtures("untrained")

VALUES = gp_draws(40, np.arange(6), 2.0).round(3)
CLOCK = pd.to_timedelta([0, 1.5, 9, 12, 13, 23], "h")
DATES = pd.to_datetime(
    ["2023-12-30", "2024-01-02", "2024-01-13", "2024-02-01", "2024-02-02", "2024-11-05"]
)


def assert_same(first, second):
    assert first.grid.shape == second.grid.shape
    np.testing.assert_array_equal(first.grid.coords[0], second.grid.coords[0])
    torch.testing.assert_close(first.log_prob(VALUES), second.log_prob(VALUES))


def spelled(axis, layout):
    stamps = axis if axis.dtype.kind == "M" else pd.Timestamp(0) + axis
    return axis.astype(str) if layout is None else stamps.strftime(layout)


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize(
    ("axis", "layout"),
    [(CLOCK, own) for own in ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M%p", "%H%M", None)]
    + [
        (DATES, own)
        for own in (
            "%F",
            "%FT%T",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y %H:%M",
            "%d %b %Y",
            "%B %d, %Y",
            "%d-%b-%Y",
            "%m/%d/%Y %I:%M %p",
        )
    ],
)
def test_spelling_order_and_empty_rows_change_nothing(axis, layout, case):
    clean = opflow.fit(VALUES, opflow.Grid.from_coords(axis), **QUIET)
    labels = pd.Index(spelled(axis, layout).map(case), name="when")
    wide = pd.DataFrame(VALUES, [f"id {i}" for i in range(40)], labels)
    mixed = wide.sample(frac=1, random_state=0).iloc[:, [2, 0, 4, 1, 5, 3]]
    read = pd.read_csv(io.StringIO(mixed.to_csv() + ",,,,,,\n"), index_col=0)
    with pytest.warns(UserWarning, match="1 example with no value"):
        assert_same(opflow.fit(read, **QUIET), clean)
    torch.testing.assert_close(
        clean.log_prob(mixed.sort_index(key=wide.index.get_indexer)), clean.log_prob(VALUES)
    )
    text = wide.stack().sample(frac=1, random_state=0).to_csv() + ",,\n"
    long = pd.read_csv(io.StringIO(text), dtype={"when": str}).set_index(["Unnamed: 0", "when"])
    assert_same(opflow.fit(long, **QUIET), clean)


def test_dates_that_may_be_read_in_two_ways_are_refused():
    table = pd.DataFrame(VALUES, columns=[f"0{day}/02/2024" for day in range(1, 7)])
    for data in table, table.stack():
        with pytest.raises(ValueError, match=r"'01/02/2024' may have the day or the month first"):
            opflow.fit(data)


@pytest.mark.parametrize(
    "axis",
    [
        np.logspace(-2, 6, 6),
        pd.CategoricalIndex([3, 6, 9, 12, 15, 18]),
        pd.Index(range(6), "Int64"),
    ],
)
def test_a_long_table_keeps_its_points(axis):
    long = pd.DataFrame(VALUES, columns=axis).stack()
    assert_same(
        opflow.fit(long, **QUIET), opflow.fit(VALUES, opflow.Grid.from_coords(list(axis)), **QUIET)
    )


def test_rows_that_an_export_repeated_change_nothing():
    long = pd.DataFrame(VALUES, columns=CLOCK).stack()
    assert_same(opflow.fit(pd.concat([long, long[:9]]), **QUIET), opflow.fit(long, **QUIET))


def test_a_repeated_reading_counts_as_the_mean_in_its_own_cell():
    long = pd.DataFrame(VALUES, columns=CLOCK).stack()
    twice = pd.concat([long[1:], long[:1] - 0.5, long[:1] + 0.5])
    prior, clean = opflow.fit(twice, **QUIET), opflow.fit(long, **QUIET)
    assert_same(prior, clean)
    both = opflow.impute(prior, twice.loc[[0]], noise=0.01, **QUIET).posterior["u"][..., 0, 0]
    assert float(both.mean()) == pytest.approx(VALUES[0, 0], abs=0.003)
    assert float(both.std()) == pytest.approx(0.01 / 2**0.5, rel=0.2)


@pytest.mark.parametrize("odd", ["stamp", "gap"])
def test_one_odd_cell_leaves_rough_curves_as_rough_as_they_are(odd):
    rng = np.random.default_rng(0)
    long = pd.DataFrame(
        rng.normal(size=(300, 1)) + rng.normal(size=(300, 8)), columns=np.arange(8.0)
    ).stack()
    extra = pd.Series([1.0], pd.MultiIndex.from_tuples([(5, 2.4)]))
    prior = opflow.fit(pd.concat([long, extra]) if odd == "stamp" else long[1:], **QUIET)
    assert prior.grid.shape == (8,) and prior.report.noise == [0]
    assert float(prior.sample((4000,)).diff().std()) == pytest.approx(2**0.5, rel=0.05)


def test_a_reading_with_no_point_is_refused():
    long = (
        pd.DataFrame(
            VALUES,
        )
        .stack()
        .rename({5: np.nan}, level=1)
    )
    with pytest.raises(ValueError, match="row 5 of the table does not name"):
        opflow.fit(long)


def test_a_fill_value_among_the_points_is_refused():
    index = pd.MultiIndex.from_arrays([np.arange(240) // 6, np.r_[-9999, np.arange(239) % 6]])
    with pytest.raises(ValueError, match="lie at -9999"):
        opflow.fit(pd.Series(VALUES.ravel(), index))


def test_trailing_commas_in_a_long_table_change_nothing():
    long = pd.DataFrame(VALUES, columns=CLOCK).stack().to_frame("y")
    padded = long.assign(**{"Unnamed: 3": np.nan})
    assert_same(prior := opflow.fit(padded, **QUIET), opflow.fit(long, **QUIET))
    assert opflow.fill(prior, padded, noise=0.1).equals(padded)
