"""The least bulk ESS per CPU second of `sample`, beside NumPyro's, BlackJAX's and nutpie's NUTS.

OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/race.py DATA [case ...]

Needs numpyro, blackjax and nutpie. The two Gaussian processes need DATA/posteriordb.npz, with the
`x`, `y` and `k` of posteriordb's ``gp_pois_regr`` data.

Times include warm-up, and leave out imports. A rival is compiled ahead of its run, and the two are
timed apart. `sample` is timed whole, with its diagnostics. "Gap" checks that the posteriors agree:
it is the greatest distance of a rival's mean from that of `sample`, in standard deviations.

nutpie is badly handicapped: it calls JAX through Python for each gradient, so a step costs ten or
more times what BlackJAX's does. Its usual Numba or Stan model is native code, with a compile time
of its own. Its steps per effective draw, counted after warm-up, do not depend on the route.
"""

import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import twins
from nuts import RIVALS
from timing import QUIET, least_ess

import pyro_opflow as opflow


def cpu_timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def posteriordb(*names):
    with np.load(Path(sys.argv[1]) / "posteriordb.npz") as file:
        return [file[name] for name in names]


def pooled(sites):
    return np.hstack([site.reshape(site.shape[0] * site.shape[1], -1) for site in sites])


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def race(case, model, twin, names, float64):
    result, seconds = cpu_timed(partial(opflow.sample, model, **QUIET))
    ours = [result.posterior[name].values for name in names]
    ess, mean, sd = least_ess(*ours), pooled(ours).mean(0), pooled(ours).std(0)
    rate = f"{ess / seconds:,.0f}"
    row(f"`{case}`", "`sample`", f"{ess:,.0f}", "", f"{seconds:.2f}", rate, rate, "", "")

    jax.config.update("jax_enable_x64", float64)
    for rival, compile_run in RIVALS.items():
        jax.clear_caches()
        run, compiling = cpu_timed(partial(compile_run, twin))
        (draws, steps), seconds = cpu_timed(run)
        theirs = [draws[name] for name in names]
        ess, gap = least_ess(*theirs), max(abs(pooled(theirs).mean(0) - mean) / sd)
        times = f"{compiling:.2f}", f"{seconds:.2f}"
        rates = f"{ess / (compiling + seconds):,.0f}", f"{ess / seconds:,.0f}"
        row("", rival, f"{ess:,.0f}", *times, *rates, f"{steps.sum() / ess:.0f}", f"{gap:.2f}")


CASES = {
    "labels": twins.labels,
    "hierarchy": twins.hierarchy,
    "schools": twins.schools,
    "gp_regression": lambda: twins.gp_regression(*posteriordb("x", "y")),
    "gp_counts": lambda: twins.gp_counts(*posteriordb("x", "k")),
}
COLUMNS = (
    *("Case", "Sampler", "ESS", "Compiling (s)", "Running (s)", "ESS/s with compiling"),
    *("ESS/s without", "Steps per effective draw", "Gap"),
)

if __name__ == "__main__":
    numpyro.enable_validation(False)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Quicker on one core.
    # Both libraries load parts of themselves on first use.
    opflow.sample(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), **QUIET)
    jax.random.normal(jax.random.key(0))
    row(*COLUMNS)
    row(*["---"] * len(COLUMNS))
    for case in sys.argv[2:] or CASES:
        pyro.set_rng_seed(0)
        race(case, *CASES[case]())
