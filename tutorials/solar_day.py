"""Learn solar days, then recover unseen ones from their dates and six readings."""

import sys

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import norm

import pyro_opflow as opflow

HOURS, NOISE = np.array([7.5, 9.0, 10.5, 12.0, 14.0, 16.0]), 20.0
FIGURE, DAYS = "solar_day.png", 60
NAMES = "Learned prior", "Gaussian process of the season", "Gaussian process of all days"
rng = np.random.default_rng(0)
torch.manual_seed(0)

# Learn from 2019 to 2022. Any day of 2023 can be named on the command line.
days = opflow.datasets.solar()
past, unseen = days.sel(day=slice(None, "2022")), days.sel(day="2023")
day = unseen.sel(day=sys.argv[1] if len(sys.argv) > 1 else rng.choice(unseen.day))
prior = opflow.fit(past, covariates={"day": past.day}, limits=(0, None), seed=0)
given, seen = prior.given(day=day.day), np.isin(days.hour, HOURS)

readings = day.sel(hour=HOURS).values + rng.normal(0, NOISE, len(HOURS))
posterior = opflow.regress(given, HOURS, readings, noise=NOISE, seed=0)
print(az.summary(posterior, coords={"hour": [8.0, 11.0, 13.0, 15.0, 17.0]}).to_string())


def season_of(day):
    """The past days within a month of this one's place in the year."""
    lags = (past.day.dt.dayofyear - day.day.dt.dayofyear + 182) % 365 - 182
    return past.values[abs(lags) <= 30]


def gaussian(examples, readings):
    """The posterior mean and sd of a Gaussian process with the examples' mean and covariance."""
    mean, covariance = examples.mean(0), np.cov(examples.T)
    gram = covariance[seen][:, seen] + NOISE**2 * np.eye(len(HOURS))
    gain = np.linalg.solve(gram, covariance[seen])
    variance = np.diag(covariance - covariance[:, seen] @ gain)
    return mean + (readings - mean[seen]) @ gain, np.sqrt(variance)


def errors(draws, day, readings):
    """The CRPS of the learned prior's draws, and of each rival's."""
    rivals = [
        rng.normal(*gaussian(own, readings), draws.shape) for own in (season_of(day), past.values)
    ]
    return [
        abs(own - day.values).mean() - abs(own - rng.permutation(own)).mean() / 2
        for own in (draws, *rivals)
    ]


others = unseen[:: len(unseen) // DAYS][:DAYS]
gappy = (others + rng.normal(0, NOISE, others.shape)).where(days.hour.isin(HOURS))
filled = opflow.impute(prior, gappy, covariates={"day": others.day}, noise=NOISE, seed=0)
all_draws = filled.posterior["u"].values.reshape(-1, *others.shape).swapaxes(0, 1)
typical = np.mean(list(map(errors, all_draws, others, gappy.values[:, seen])), 0)
today = errors(posterior.posterior["u"].values.reshape(-1, len(day)), day, readings)

date = np.datetime_as_string(day.day.values, "D")
print(f"\n{'CRPS in W/m² (lower is better)':<34}{date:>12}{f'mean of {DAYS} unseen days':>26}")
for name, one, mean in zip(NAMES, today, typical, strict=True):
    print(f"{name:<34}{one:12.1f}{mean:26.1f}")
gp_mean, gp_sd = gaussian(season_of(day), readings)

figure, axes = plt.subplots(2, 2, figsize=(12, 7), sharex=True, sharey=True, layout="constrained")
(real, learned), (ours, theirs) = axes
examples = rng.permutation(season_of(day))[:25], given.sample((25,))
for ax, curves, color in zip((real, learned), examples, ("#e09f3e", "#1f6fb2"), strict=True):
    ax.plot(days.hour, curves.T, color=color, lw=0.9, alpha=0.6)
opflow.plot(posterior, truth=day, ax=ours, draws=3)
for share, alpha in (0.9, 0.14), (0.5, 0.26):
    band = gp_mean + np.outer(norm.interval(share), gp_sd)
    theirs.fill_between(days.hour, *band, color="#4f5d75", alpha=alpha, lw=0)
theirs.plot(days.hour, gp_mean, color="#4f5d75", lw=2.2)
theirs.plot(days.hour, day, color="#d1495b", lw=1.6)
theirs.errorbar(HOURS, readings, NOISE, fmt="o", color="#1b2430", mec="white", ms=7)

titles = (
    "25 real days of this season",
    "25 draws from the learned prior, given the date",
    *(
        f"{NAMES[i]}\nCRPS {today[i]:.1f} here, and {typical[i]:.1f} over {DAYS} days"
        for i in (0, 1)
    ),
)
for ax, title in zip(axes.flat, titles, strict=True):
    ax.set(xlim=(4, 20), xlabel="hour", ylabel="irradiance (W/m²)")
    ax.set_title(title, loc="left")
    ax.spines[["top", "right"]].set_visible(False)
    ax.label_outer()
figure.suptitle(f"An unseen solar day ({date}) from six readings", fontweight="bold")
figure.supxlabel("Data: NREL PVDAQ", x=0.99, ha="right", fontsize="x-small", color="gray")
figure.savefig(FIGURE, dpi=120)
print(f"\nWrote {FIGURE}")
