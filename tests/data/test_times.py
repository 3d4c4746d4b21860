"""A number on a time axis needs a unit."""

import datetime

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import QUIET, assert_posterior

import pyro_opflow as opflow
from pyro_opflow import Grid, MaternGP, Times

CLOCK = Grid.from_coords([f"{hour}:00" for hour in range(6, 19)], names=["time"])
DAYS = Grid.from_coords(pd.date_range("2024-01-01", periods=13), names=["day"])
RAMP = torch.arange(6.0, 19.0)


@pytest.mark.parametrize(
    "x", [torch.tensor([13.0]), [13], np.array([13.0]), pd.Series([13]), 13, ["13"]]
)
@pytest.mark.parametrize("grid", [CLOCK, DAYS])
def test_bare_numbers_are_refused(grid, x):
    prior = MaternGP(grid, "3h", 0.5)
    for call in (
        lambda: prior.at(RAMP, x),
        lambda: prior.residual(x),
        lambda: opflow.regress(prior, x, [1]),
    ):
        with pytest.raises(ValueError, match="Numbers need a unit"):
            call()
    with pytest.raises(ValueError, match="must be a duration"):
        MaternGP(grid, x, 0.5)


def test_times_count_their_unit_from_their_origin():
    clock, days = MaternGP(CLOCK, "3h", 0.5), MaternGP(DAYS, "3D", 0.5)
    assert clock.at(RAMP, Times([13, 6.5], "h")).tolist() == [13, 6.5]
    assert clock.at(RAMP, Times(2, "15min", origin="12:00")) == 12.5
    assert days.at(RAMP, Times([0.5], "D", origin="2024-01-03")) == 8.5
    with pytest.raises(ValueError, match="needs an origin"):
        days.at(RAMP, Times([1], "D"))
    with pytest.raises(ValueError, match="must hold numbers"):
        MaternGP(Grid(13), 1, 0.5).at(RAMP, Times([1], "s"))


@pytest.mark.parametrize(
    "length",
    [
        "5D",
        pd.Timedelta("120h"),
        datetime.timedelta(5),
        np.timedelta64(5, "D"),
        Times(5, "D"),
        {"day": "5D"},
    ],
)
def test_a_length_scale_is_a_duration(length):
    root = MaternGP(DAYS, length, 0.5).from_white(torch.eye(13))
    assert float((root.T @ root)[0, 5]) == pytest.approx(np.exp(-1), abs=1e-5)


def test_time_and_space_together():
    grid = Grid.from_coords(CLOCK.coords[0], [0, 10], names=["time", "depth"])
    prior = MaternGP(grid, {"depth": 5, "time": "2h"}, 1.5)
    u = RAMP[:, None] + torch.tensor([0, 100])
    assert prior.lengthscale.tolist() == [7200, 5]
    for x in (
        {"depth": [5], "time": Times([7], "h")},
        [["07:00", 5]],
        pd.DataFrame({"depth": [5], "time": ["7 am"]}),
    ):
        assert prior.at(u, x) == 57
    for cause, length in ("must be a duration", 5), ("must be a number", "2h"):
        with pytest.raises(ValueError, match=cause):
            MaternGP(grid, length, 1.5)
    with pytest.raises(ValueError, match="axes of the prior's kinds"):
        opflow.regress(prior, [["07:00", 5]], [1], correlation=MaternGP(Grid((2, 2)), 1, 0.5))


def test_a_time_and_a_length_scale_may_be_latent():
    def model():
        hour = pyro.sample("hour", dist.Normal(12.0, 0.5))
        scale = pyro.sample("scale", dist.LogNormal(1.0, 0.2))
        prior = MaternGP(CLOCK, Times(scale, "h"), 0.5)
        pyro.sample("u", prior)
        pyro.sample(
            "y", dist.Normal(prior.at(RAMP, Times(hour, "h"))[0], 0.5), obs=torch.tensor(13.0)
        )

    posterior = opflow.sample(model, **QUIET).posterior
    assert_posterior(posterior["hour"], 12.5, 0.5 / 2**0.5)
    assert_posterior(np.log(posterior["scale"]), 1.0, 0.2)
