"""What the benchmarks share. `verbs`, `scale` and `archives` take ``--cuda``, for a GPU."""

import resource
import sys
import time

import arviz as az
import numpy as np
import pyro
import torch

import pyro_opflow as opflow

QUIET = {"seed": 0, "progress": False}
DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"


def stopwatch(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def timed(label, function, *args, **kwargs):
    result, seconds = stopwatch(function, *args, **kwargs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if DEVICE == "cuda":
        peak = torch.cuda.max_memory_reserved() / 2**30
    print(f"{label}: {seconds:.3g} s, peak so far {peak:.2f} GiB", flush=True)
    return result


def least_ess(*sites):
    """The least bulk ESS over up to 128 values of each site's ``(chain, draw, ...)`` draws."""
    flat = [np.asarray(site, float).reshape(*site.shape[:2], -1) for site in sites]
    values = np.concatenate([f[..., :: -(-f.shape[2] // 128)] for f in flat], 2)
    return min(float(np.ravel(az.ess(chains))[0]) for chains in np.moveaxis(values, 2, 0))


def solar_prior(stride):
    """A prior from the days before 2023, and the later days."""
    days = opflow.datasets.solar()[:, ::stride]
    prior = opflow.fit(days.sel(day=slice(None, "2022")), **QUIET)
    return prior, torch.tensor(days.sel(day="2023").values)


def main(*cases):
    """Run the cases that the command line names, or all."""
    named = {case.__name__: case for case in cases}
    chosen = [name for name in sys.argv[1:] if name != "--cuda"]
    if unknown := set(chosen) - named.keys():
        sys.exit(f"no case is named {unknown.pop()}; choose from {', '.join(named)}")
    for name in chosen or named:
        pyro.set_rng_seed(0)
        named[name]()
