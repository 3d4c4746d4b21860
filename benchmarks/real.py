"""Recover unseen real functions from a few readings, beside Gaussian rivals.

python benchmarks/real.py DATA_FOLDER [case ...]

docs/benchmarks.md describes the folder's files.
"""

import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from rivals import Clusters, crps, sparse_fpca
from timing import QUIET

import pyro_opflow as opflow

NOISE = 0.1


def split(name):
    """Values in units of each channel's sd, their groups and grid, and a mask of test functions."""
    with np.load(Path(sys.argv[1]) / f"{name}.npz") as file:
        values, groups, axes = file["values"].astype(float), file["group"], int(file["ndim"])
    values /= np.nanstd(values, (0, *range(-axes, 0)), keepdims=True)
    turns = np.random.default_rng(0).permutation(groups.max() + 1)
    return values, groups, opflow.Grid(values.shape[-axes:]), turns[groups] % 5 == 0


@cache
def learned(name):
    values, groups, grid, test = split(name)
    start = time.perf_counter()
    return opflow.fit(
        values[~test], grid, groups=groups[~test], **QUIET
    ), time.perf_counter() - start


def pose(functions, count, readings):
    """Flat truths, and copies that hold only a few noisy `readings`: a count, or positions."""
    rng = np.random.default_rng(1)
    truths = functions[np.resize(rng.permutation(len(functions)), count)].reshape(count, -1)
    turns = rng.random(truths.shape).argsort(1)
    shown = turns < readings if np.isscalar(readings) else np.isin(range(turns.shape[1]), readings)
    return truths, np.where(shown, truths + NOISE * rng.normal(size=truths.shape), np.nan)


def scores(draws, truths, gappy):
    return np.array(
        [crps(*row[:2])[np.isnan(row[2])].mean() for row in zip(draws, truths, gappy, strict=True)]
    )


def recover(name, readings, count):
    values, groups, _, test = split(name)
    (prior, fit_seconds), (truths, gappy) = learned(name), pose(values[test], count, readings)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
        result = opflow.impute(prior, gappy.reshape(-1, *values.shape[1:]), noise=NOISE, **QUIET)
    seconds = (time.perf_counter() - start) / count
    draws = result.posterior["u"].values.reshape(-1, *truths.shape).swapaxes(0, 1)
    low, high = np.quantile(draws, [0.05, 0.95], axis=1)
    covered = ((low - 0.01 <= truths) & (truths <= high + 0.01))[np.isnan(gappy)].mean()

    def rival_scores(rival, truths, gappy):
        return scores([rival.draw(row, NOISE, 200) for row in gappy], truths, gappy)

    data, tuning = values[~test].reshape((~test).sum(), -1), groups[~test] % 4 == 0
    trial = pose(data[tuning], 48, readings)
    shrinkages = [(0.02,), (0.5,), *((share, values.shape[1:]) for share in (0.1, 0.5, 0.95))]
    settings = [(k, *s) for k in (1, 4, 16) if 20 * k < len(data) for s in shrinkages]
    losses = {s: rival_scores(Clusters(data[~tuning], *s), *trial).mean() for s in settings}
    ours, cells = scores(draws, truths, gappy), []
    for choices in settings[: len(shrinkages)], settings:
        theirs = rival_scores(Clusters(data, *min(choices, key=losses.get)), truths, gappy)
        ratio = ours.mean() / theirs.mean()
        cells.append(
            f"{ratio:.2f} ± {(ours - ratio * theirs).std() / theirs.mean() / count**0.5:.2f}"
        )
    converged = float(result.sample_stats["converged"].mean())
    return (
        f"{' | '.join(cells)} | {covered:.0%} | {converged:.0%} | {fit_seconds:.0f} | {seconds:.2f}"
    )


def solar_gaps():
    """Whether gappy days teach as well as complete ones."""
    values, groups, grid, test = split("solar_gaps")
    whole, cells = ~np.isnan(values).any(1), []
    for rows in ~test, ~test & whole:
        prior = opflow.fit(values[rows], grid, groups=groups[rows], **QUIET)
        cells.append(
            f"from {rows.sum()} days:\n{opflow.check(prior, values[test & whole][::2], **QUIET)}"
        )
    return "\n".join(cells)


def cd4():
    """Predict each reading from its subject's others, by five-fold cross-validation of subjects."""
    values, _, grid, _ = split("cd4")
    rng, errors = np.random.default_rng(0), {"ours": [], "FPCA": []}
    folds = rng.permutation(len(values)) % 5
    for test in folds == np.arange(5)[:, None]:
        subject, month = np.nonzero(~np.isnan(values[test]))
        gappy, rows = values[test][subject], np.arange(len(month))
        truths, gappy[rows, month] = gappy[rows, month], np.nan
        prior = opflow.fit(values[~test], grid, noise=None, **QUIET)
        noise, (rival, rival_noise) = prior.report.noise[0], sparse_fpca(values[~test])
        ours = opflow.impute(prior, gappy, noise=noise, **QUIET).posterior["u"].values
        theirs = np.stack([rival.draw(row, rival_noise, 256) for row in gappy], 1)
        for name, draws, sd in ("ours", ours, noise), ("FPCA", theirs, rival_noise):
            draws = draws.reshape(256, *gappy.shape)[:, rows, month]
            predicted = draws + sd * rng.normal(size=draws.shape)
            errors[name].append([(draws.mean(0) - truths) ** 2, crps(predicted, truths)])
    means = {name: np.concatenate(parts, 1).mean(1) for name, parts in errors.items()}
    return "; ".join(f"{n}: RMSE {mse**0.5:.3f}, CRPS {c:.3f}" for n, (mse, c) in means.items())


CASES = {
    "solar": partial(recover, "solar", 6, 128),
    "forecast": partial(recover, "solar", range(0, 48, 4), 128),
    "bikes": partial(recover, "bikes", 3, 128),
    "electricity": partial(recover, "electricity", 6, 128),
    "elnino": partial(recover, "elnino", 3, 128),
    "italy_power": partial(recover, "italy_power", 3, 128),
    "fertility": partial(recover, "fertility", 3, 128),
    "darcy": partial(recover, "darcy", 8, 32),
    "quakes": partial(recover, "quakes", 60, 16),
    "rain": partial(recover, "rain", 32, 16),
    "solar_gaps": solar_gaps,
    "cd4": cd4,
}
if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        print(f"| `{case}` | {CASES[case]()} |", flush=True)
