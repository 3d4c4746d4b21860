"""Fill archives whose readings are exact, and whose gaps come in runs.

python benchmarks/archives.py DATA_FOLDER [case ...] [--cuda]

docs/benchmarks.md describes the folder's files.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from real import learned, pose, split
from rivals import Clusters, crps
from timing import DEVICE, QUIET, timed

import pyro_opflow as opflow

SCORED = 300


def spoiled(functions, count, share):
    """Copies of `functions`, of which a share lose a run of up to a quarter of their values."""
    rng, size = np.random.default_rng(0), functions.shape[1]
    truths = functions.astype("f4")[rng.integers(len(functions), size=count)]
    lengths = ((size / 4 + 1) ** rng.random(count)).astype(int) * (rng.random(count) < share)
    starts, places = rng.integers(size // 4, 3 * size // 4 - lengths + 1), np.arange(size)
    lost = (places >= starts[:, None]) & (places < (starts + lengths)[:, None])
    return truths, np.where(lost, np.nan, truths)


def filled(name, count, share=0.3, summaries=None):
    values, _, _, test = split(name)
    prior, (truths, gappy) = learned(name)[0].to(DEVICE), spoiled(values[test], count, share)
    result = timed(
        f"{count:,} of {name}", opflow.impute, prior, gappy, summaries=summaries, **QUIET
    )
    print(f"  flagged: {int((~result.sample_stats['converged']).sum())}")
    if summaries is None:
        rows = np.flatnonzero(np.isnan(gappy).any(1))[:SCORED]
        draws = result.posterior["u"].values[:, :, rows].reshape(256, len(rows), -1)
        rivals = [Clusters(values[~test], count, 0.02) for count in (1, 4, 16)]
        theirs = [np.stack([own.draw(gappy[i], 0.01, 256) for i in rows], 1) for own in rivals]
        compare(draws, theirs, truths[rows], np.isnan(gappy[rows]))


def compare(draws, rivals, truths, lost):
    def score(own):
        return np.mean([crps(own[:, i], truths[i])[lost[i]].mean() for i in range(len(lost))])

    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    covered = ((low - 0.01 <= truths) & (truths <= high + 0.01))[lost].mean()
    ratio = score(draws) / min(map(score, rivals))
    print(f"  CRPS to the best rival's: {ratio:.2f}; 90% intervals cover {covered:.0%}")


def dated(name):
    with np.load(Path(sys.argv[1]) / f"{name}.npz") as file:
        values = file["values"].reshape(len(file["day"]), -1, file["values"].shape[-1])[:, 0]
        return pd.DataFrame(values / values.std(), pd.DatetimeIndex(file["day"]))


def midnight():
    """Every third night of the last 180 is lost, from 21:00 to 03:00."""
    days = dated("electricity")
    past, truths, gappy = days[:-180].values, days[-180:].values, days[-180:].copy()
    prior = timed("fit", opflow.fit, days[:-180], lags=1, **QUIET)
    gappy.iloc[::3, 42:] = gappy.iloc[1::3, :6] = np.nan
    draws = timed("60 outages", opflow.impute, prior, gappy, **QUIET).posterior["u"].values
    draws, truths, gappy = (
        own.reshape(*own.shape[:-2], 60, -1)[..., :96] for own in (draws, truths, gappy.values)
    )
    rival = Clusters(np.hstack([past[:-1], past[1:]]), 1, 0.0)
    theirs = np.stack([rival.draw(row, 0.01, 256) for row in gappy], 1)
    compare(draws.reshape(256, 60, 96), [theirs], truths, np.isnan(gappy))
    year = timed("100 forecasts of a year", prior.series(365, before=past[-1]).sample, (100,))
    print(f"  from {year.min():.1f} to {year.max():.1f}; data {past.min():.1f} to {past.max():.1f}")


def decade():
    """An hourly log of bicycles, which has its own missing days, loses runs on 30% of its days."""
    days = dated("bikes")[-3650:]
    hours = days.index.values[:, None] + np.arange(24) * np.timedelta64(1, "h")
    lost = np.isnan(spoiled(days.values, len(days), 0.3)[1])
    log = opflow.Log(pd.Series(np.where(lost, np.nan, days).ravel(), hours.ravel()))
    prior = timed("fit", opflow.fit, log, lags=1, **QUIET)
    timed("fill", opflow.fill, prior, log, **QUIET)


def shifted(count=100):
    """How often a solar day is marked as surprising, on time and two hours late."""
    values, _, _, test = split("solar")
    for shift in 0, 8:
        days = np.roll(values[test], shift, 1)
        cases = {"one gap": (spoiled(days, count, 1)[1], 0)}
        cases |= {f"{n} readings": (pose(days, count, n)[1], 0.1) for n in (6, 24)}
        for name, (gappy, noise) in cases.items():
            result = opflow.impute(learned("solar")[0], gappy, noise=noise, seconds=30, **QUIET)
            stats = result.sample_stats.sel(function=result.sample_stats["ess"].notnull())
            print(f"shift {shift}, {name}: {stats['surprising'].mean():.0%} of {len(stats['ess'])}")


BANDS = ["mean", "sd", 0.05, 0.95]
CASES = {
    "solar": partial(filled, "solar", 1000),
    "bikes": partial(filled, "bikes", 10_000),
    "more_solar": partial(filled, "solar", 10_000, summaries=BANDS),
    "more_bikes": partial(filled, "bikes", 100_000, summaries=BANDS),
    "million": partial(filled, "solar", 1_000_000, 3e-4, BANDS),
    "midnight": midnight,
    "decade": decade,
    "shifted": shifted,
}
if __name__ == "__main__":
    warnings.simplefilter("ignore", opflow.SurpriseWarning)
    warnings.simplefilter("ignore", opflow.ConvergenceWarning)
    for case in [name for name in sys.argv[2:] if name != "--cuda"] or CASES:
        CASES[case]()
