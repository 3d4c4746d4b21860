import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from examples import HOURS, QUIET, gaussian_posterior, gp_draws, hat_functions, matern
from scipy.stats import norm

import pyro_opflow as opflow

AXIS = HOURS.coords[0]
GAPPY = gp_draws(4, AXIS, 4.0).round(2)
GAPPY[0, [2, 3]] = GAPPY[2, 11] = GAPPY[3, :5] = np.nan
WIDE = pd.DataFrame(GAPPY, pd.Index(list("dbca"), name="id"), pd.Index(AXIS, name="hour"))
TURN = [5, 0, 11, 3, 8, 1, 10, 2, 7, 4, 9, 6]


def truth(row):
    seen = ~np.isnan(row)
    return gaussian_posterior(
        matern(AXIS, 4.0), np.eye(12)[seen], row[seen], 0.01 * np.eye(seen.sum())
    )


MEAN, SD = np.moveaxis(np.array(list(map(truth, GAPPY))), 1, 0)


def assert_filled(values, quantile=0.5):
    gaps = np.isnan(GAPPY)
    np.testing.assert_allclose(np.asarray(values, float)[~gaps], GAPPY[~gaps], rtol=1e-7)
    errors = (np.asarray(values, float) - MEAN) / SD - norm.ppf(quantile)
    assert np.abs(errors[gaps]).max() < 4.5 * 1.8 / 16  # A quantile's error, from 256 draws.


@pytest.mark.parametrize(
    ("data", "as_array"),
    [
        (GAPPY, np.asarray),
        (GAPPY.tolist(), np.asarray),
        (torch.tensor(GAPPY, dtype=torch.float32), np.asarray),
        (np.ma.masked_invalid(GAPPY), lambda own: own.filled(np.nan)),
        (WIDE.iloc[:, TURN], lambda own: own[AXIS]),
        (
            WIDE.astype("Float64").set_axis(AXIS.astype(str), axis=1).iloc[:, TURN],
            lambda own: own[AXIS.astype(str)],
        ),
        (WIDE.stack().sample(frac=1, random_state=0), lambda own: own.unstack().loc[WIDE.index]),
        (xr.DataArray(WIDE)[:, TURN].T, lambda own: own.T.sortby("hour")),
        (
            [(AXIS[TURN], row[TURN]) for row in GAPPY],
            lambda own: [y[np.argsort(x)] for x, y in own],
        ),
    ],
)
def test_a_container_comes_back_as_it_was_with_its_gaps_filled(gp, data, as_array):
    filled = opflow.fill(gp, data, noise=0.1, **QUIET)
    assert type(filled) is type(data) and getattr(filled, "dtype", None) == getattr(
        data, "dtype", None
    )
    assert_filled(as_array(filled))
    assert pd.isna(np.asarray(as_array(data))).sum() == 8
    if isinstance(data, pd.DataFrame | pd.Series):
        assert filled.where(data.notna()).equals(data)
    if isinstance(data, xr.DataArray):
        assert filled.where(data.notnull()).identical(data)


def test_quantiles_and_draws_come_from_one_run(gp):
    low, high, *draws = opflow.fill(gp, GAPPY, [0.1, 0.9] + ["draw"] * 200, noise=0.1, **QUIET)
    assert_filled(low, 0.1)
    assert_filled(high, 0.9)
    far = np.array(draws)[:, 3, :2]
    np.testing.assert_allclose(far.std(0), SD[3, :2], rtol=0.25)
    assert np.corrcoef(far.T)[0, 1] > 0.8
    with pytest.raises(ValueError, match="value must be"):
        opflow.fill(gp, GAPPY, 50)


def test_notes_whole_columns_and_blank_lines_stay_as_they_are(gp):
    table = WIDE.assign(note=list("wxyz")).reindex([*WIDE.index, np.nan])
    with pytest.warns(UserWarning, match="'note'"):
        filled = opflow.fill(gp, table, noise=0.1, **QUIET)
    assert_filled(filled.iloc[:4, :12])
    assert filled.note.equals(table.note) and filled.iloc[4].isna().all()
    whole = WIDE.fillna(0).astype(int)
    assert opflow.fill(gp, whole, **QUIET).equals(whole)


def test_channels_come_back_in_their_own_order():
    prior = opflow.MaternGP(HOURS, 4.0, 1.5, channels=["a", "b"], mean={"a": 0, "b": 50})
    data = xr.Dataset({"b": xr.DataArray(WIDE) + 50, "a": xr.DataArray(WIDE).T}, attrs={"by": "us"})
    filled = opflow.fill(prior, data, noise=0.1, **QUIET)
    assert list(filled) == ["b", "a"] and filled.attrs == data.attrs
    long = opflow.fill(prior, data.to_dataframe(), noise=0.1, **QUIET)
    for own in filled.b - 50, filled.a.T, long.b.unstack().loc[WIDE.index] - 50:
        assert_filled(np.where(np.isnan(GAPPY), own, np.round(own, 2)))


def test_a_gap_between_grid_points_is_read_off_the_function(gp):
    [(_, y)] = opflow.fill(gp, [([*AXIS, 4.5], [*GAPPY[1], None])], noise=0.1, **QUIET)
    assert y[-1] == pytest.approx(hat_functions([4.5])[0] @ MEAN[1], abs=0.03)
