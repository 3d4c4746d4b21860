"""Draws beside the truth: at the trained resolution, at twice that, and without the W2 term."""

import math
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import torch

import pyro_opflow as opflow
from experiments.processes import Matern, Waveforms

ROUGH, SMOOTH, SHORT = (0.1, 0.5), (0.2, 1.5), (0.05, 0.5)
# A process, and the paper's latent for each partition that it is learned with there.
CASES = {
    "gp": (Matern((256,)), {"domain": SHORT}),
    "tgp": (Matern((256,), bound=1.2), {"domain": ROUGH}),
    "grf": (Matern((64, 64)), {"domain": ROUGH}),
    "tgrf": (Matern((64, 64), bound=2.0), {"codomain": SMOOTH}),
    "codomain-gp": (Matern((256,), nu=0.5), {"codomain": ROUGH}),
    "seismic": (None, {"domain": SHORT, "codomain": SHORT}),
}
BINS = 40


def statistics(draws, reach):
    """Each along the last axis. The histogram's end bins take in all beyond ±`reach`."""
    size, rows = draws.shape[-1], draws.double().nan_to_num(reach, reach, -reach).flatten(0, -2)
    centred = rows - rows.mean()
    power = torch.fft.rfft(centred, 2 * size).abs().square().mean(0)
    windowed = torch.fft.rfft(rows * torch.hann_window(size), norm="forward")
    return {
        "autocovariance": (torch.fft.irfft(power)[:size] / torch.arange(size, 0, -1))[: size // 2],
        "histogram": rows.clamp(-reach, reach).histc(BINS, -reach, reach) / rows.numel(),
        "spectrum": windowed.abs().mean(0)[1:],
    }


def errors(ours, truth):
    """As a share of the variance; as total variation; and as the rms of the log ratio."""
    gap = (ours["autocovariance"] - truth["autocovariance"]) / truth["autocovariance"][0]
    return {
        "autocovariance": float(gap.square().mean().sqrt()),
        "histogram": float((ours["histogram"] - truth["histogram"]).abs().sum() / 2),
        "spectrum": float((ours["spectrum"] / truth["spectrum"]).log().square().mean().sqrt()),
    }


def compare(lab, process, models):
    size = torch.Size(process.shape).numel()
    count = 5000 if lab.full else min(2000, 2**21 // size)
    reference = process.sample(4 * count)
    draws = {name: model.sample((count,)) for name, model in models.items()}
    if isinstance(process, Matern):  # Its errors are those of sampling alone.
        draws["more of the truth"] = process.sample(count)
    reach = 3 * float(reference.std())
    truth, own = statistics(reference, reach), {n: statistics(d, reach) for n, d in draws.items()}

    shown = {"truth": reference} | {name: draws[name] for name in models}
    figure = plt.figure(figsize=(13, 6), layout="constrained")
    top, bottom = figure.subfigures(2)
    for ax, (name, values) in zip(
        top.subplots(1, len(shown), sharey=True), shown.items(), strict=True
    ):
        if values.ndim == 2:
            ax.plot(values[:5].T, lw=0.7)
        else:
            ax.imshow(values[0], vmin=-reach, vmax=reach)
        ax.set_title(name)
    for ax, statistic in zip(bottom.subplots(1, 3), truth, strict=True):
        ax.plot(truth[statistic], "k", lw=3, label="truth")
        for name in models:
            ax.plot(own[name][statistic], label=name)
        ax.set(title=statistic, yscale="log" if statistic == "spectrum" else "linear")
    ax.legend()
    rows = {name: errors(values, truth) for name, values in own.items()}
    for name, values in draws.items():
        rows[name]["largest value"] = float(values.abs().max() / reference.abs().max())
        if (bound := getattr(process, "bound", math.inf)) < math.inf:
            rows[name]["out of bounds"] = float((values.abs() > bound).double().mean())
    return rows, figure


def flows(lab, case):
    process, latents = CASES[case]
    process = lab.sized(process or Waveforms(lab.waveforms))
    papers = {name: lab.paper(process, name, latent) for name, latent in latents.items()}
    return process, {"default": lab.default(process)} | papers


def generation(case, lab):
    process, models = flows(lab, case)
    rivals = {"GANO": lab.gano(process)} if "domain" in models else {}
    return compare(lab, process, models | rivals)


def resolution(case, lab):
    process, models = flows(lab, case)
    finer = replace(process, shape=tuple(2 * n for n in process.shape))
    return compare(lab, finer, {n: m.on(opflow.Grid(finer.shape)) for n, m in models.items()})


def ablation(lab):
    process, latent = lab.sized(CASES["gp"][0]), SHORT
    weights = {"with the term": 1.0, "without": 0.0}
    return compare(
        lab, process, {n: lab.paper(process, "domain", latent, w) for n, w in weights.items()}
    )


EXPERIMENTS = (
    {f"generation/{case}": partial(generation, case) for case in CASES}
    | {f"resolution/{case}": partial(resolution, case) for case in CASES if case != "seismic"}
    | {"ablation": ablation}
)
