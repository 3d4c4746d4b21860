"""Learn what solar days look like, then recover an unseen one from six readings."""

import sys

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import norm

import pyro_opflow as opflow

HOURS, NOISE = np.array([7.5, 9.0, 10.5, 12.0, 14.0, 16.0]), 20.0
FIGURE = "solar_day.png"
rng = np.random.default_rng(0)
torch.manual_seed(0)

# Learn from 2019 to 2022. Any day of 2023 can be named on the command line.
days = opflow.datasets.solar()
past, unseen = days.sel(day=slice(None, "2022")), days.sel(day="2023")
day = unseen.sel(day=sys.argv[1] if len(sys.argv) > 1 else rng.choice(unseen.day))
prior = opflow.fit(past, limits=(0, None), seed=0)

readings = day.sel(hour=HOURS).values + rng.normal(0, NOISE, len(HOURS))
posterior = opflow.regress(prior, HOURS, readings, noise=NOISE, seed=0)
print(az.summary(posterior, coords={"hour": [8.0, 11.0, 13.0, 15.0, 17.0]}).to_string())
draws = posterior.posterior["u"].values.reshape(-1, len(day))

# The rival is a strong one: a Gaussian process with the past days' own mean and covariance.
seen, mean, covariance = np.isin(days.hour, HOURS), past.values.mean(0), np.cov(past.values.T)
gain = np.linalg.solve(covariance[seen][:, seen] + NOISE**2 * np.eye(len(HOURS)), covariance[seen])
gp_mean = mean + (readings - mean[seen]) @ gain
gp_sd = np.sqrt(np.diag(covariance - covariance[:, seen] @ gain))
gp_draws = gp_mean + gp_sd * rng.normal(size=draws.shape)  # The scores need only marginals.

date, scores = np.datetime_as_string(day.day.values, "D"), {}
print(f"\nError on {date}, in W/m² (lower is better; one day is an example, not a benchmark)")
for name, guesses in ("Learned prior", draws), ("Gaussian process", gp_draws):
    rmse = np.sqrt(np.mean((guesses.mean(0) - day.values) ** 2))
    crps = abs(guesses - day.values).mean() - abs(guesses - rng.permutation(guesses)).mean() / 2
    scores[name] = f"RMSE {rmse:.1f}, CRPS {crps:.1f}"
    print(f"  {name:<18}{scores[name]}")

figure, axes = plt.subplots(2, 2, figsize=(12, 7), sharex=True, sharey=True, layout="constrained")
(real, learned), (ours, theirs) = axes
examples = rng.permutation(past.values)[:25], prior.sample((25,))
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
    "25 real days",
    "25 draws from the learned prior",
    *(f"{n}: {s}" for n, s in scores.items()),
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
