"""Priors that follow covariates: on a later year, on GEFCom2014, and from 100,000 examples.

python benchmarks/covariates.py DATA_FOLDER [case ...]

docs/benchmarks.md describes the folder's files.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from rivals import crps
from scipy.spatial.distance import pdist
from timing import QUIET, stopwatch, timed

import pyro_opflow as opflow

SCENARIOS = 100


def read(name):
    with np.load(Path(sys.argv[1]) / f"{name}.npz") as file:
        return dict(file)


def rows(facts, mask):
    return {name: values[mask] for name, values in facts.items()}


def later_year(name):
    """Scenarios for the last 365 days, beside the earlier days of the same month and kind."""
    file = read(name)
    values, days = file["values"].astype(float), pd.DatetimeIndex(file["day"])
    facts = {"day": days}
    if name == "electricity":
        values, facts = values[:, 0], facts | {"holiday": file["holiday"], "heat": values[:, 1]}
    values, test = values / values.std(), days > days.max() - pd.Timedelta(days=365)
    prior, seconds = stopwatch(opflow.fit, values[~test], covariates=rows(facts, ~test), **QUIET)
    draws, truths = prior.given(rows(facts, test)).sample((200,)).numpy(), values[test]
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    covered = ((low - 0.01 <= truths) & (truths <= high + 0.01)).mean()
    kind = (2 * days.month + (days.day_of_week > 4)).to_numpy()
    calendar = [crps(values[~test & (kind == kind[i])], values[i]) for i in np.flatnonzero(test)]
    plain = [crps(values[~test][::4], truth) for truth in truths]
    ours = crps(draws.reshape(200, -1), truths.ravel())
    scores = " | ".join(f"{np.mean(own):.3f}" for own in (ours, calendar, plain))
    return f"{scores} | {covered:.0%} | {seconds:.0f}"


def published(values, facts, test, limits):
    """The CRPS and the energy score in percent, as Dumas et al. (2022) compute them."""
    options = {"covariates": rows(facts, ~test), "limits": limits, **QUIET}
    prior, seconds = stopwatch(opflow.fit, values[~test], **options)
    draws = prior.given(rows(facts, test)).sample((SCENARIOS,)).double().numpy()
    scores = []
    for own, truth in zip(draws.swapaxes(0, 1), values[test], strict=True):
        errors, pairs = own - truth, SCENARIOS**2
        pointwise = (abs(errors).sum() / SCENARIOS - pdist(own, "cityblock").sum() / pairs) / 24
        scores.append([pointwise, np.linalg.norm(errors, axis=1).mean() - pdist(own).sum() / pairs])
    return "{:.2f} | {:.2f} | {:.0f}".format(*100 * np.mean(scores, 0), seconds)


def load():
    file = read("load")
    values, facts = file["load_mw"] / file["load_mw"].max(), {"heat": file["temperature_f"]}
    return published(values, facts, np.isin(range(len(values)), file["test"]), None)


def wind():
    file = read("wind")
    farms, days, hours = file["power"].shape
    values = pd.DataFrame(file["power"].reshape(farms, -1)).ffill(axis=1).values.reshape(-1, hours)
    forecast = file["nwp_cm_s"].reshape(-1, 4, hours).astype(float)
    speed = np.hypot(forecast[:, ::2], forecast[:, 1::2])
    facts = {"farm": np.arange(farms).repeat(days).astype(str), "wind": forecast, "speed": speed}
    return published(values, facts, np.tile(np.isin(range(days), file["test"]), farms), (0, 1))


def many(count=100_000):
    """Curves of 48 points, with a date, a category, a number and a curve."""
    grid, rng = opflow.Grid((48,)), np.random.default_rng(0)
    heat, rest = opflow.MaternGP(grid, 0.3, 1.5).sample((2, count)).numpy()
    days = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3650, size=count), "D")
    site, size = rng.integers(50, size=count), rng.lognormal(0, 0.4, count)
    level = np.cos(days.day_of_year.to_numpy() / 58) + np.sin(site)
    curves = abs(heat) + level[:, None] + 0.3 * size[:, None] * rest
    facts = {"day": days, "site": pd.Categorical(site), "size": size, "heat": heat}
    prior = timed("fit", opflow.fit, curves, covariates=facts, **QUIET)
    given = timed("given, all rows", prior.given, facts)
    draws = given.take(torch.arange(500)).sample((100,)).numpy().reshape(100, -1)
    best = 0.3 * size[:500].mean() / np.pi**0.5
    return f"CRPS over the true process's: {crps(draws, curves[:500].ravel()).mean() / best:.2f}"


CASES = {name: partial(later_year, name) for name in ("solar", "bikes", "electricity")}
CASES |= {"load": load, "wind": wind, "many": many}
if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        torch.manual_seed(0)
        print(f"| `{case}` | {CASES[case]()} |", flush=True)
