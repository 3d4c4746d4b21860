"""Switch off each of the sampler's heuristics in turn, on the posteriors that it is meant for.

python benchmarks/heuristics.py [all] [a heuristic's name] ...
"""

import math
import sys
import time
import warnings
from functools import cache
from unittest.mock import patch

import numpy as np
import posteriors
import pyro

SEEDS = 3

# For each heuristic: what is replaced, by what, and the cases.
SWITCHES = {
    "non-centring": ("ppl.reparam._location_and_root", None, ""),
    "sinh": ("ppl.tracing.HEAVY", math.inf, "tails"),
    "gaussian maps": ("ppl.transports.MAX_DENSE_WORK", 0, "precise_groups noise lengthscale"),
    "flow map": ("transport.flow.FlowTransport.suits", lambda flow: False, "day"),
    "knots": ("transport.fitting.MAX_KNOTS", 1, "noisy_day subjects"),
    "scales": ("transport.fitting.ROUNDS", 0, "wild_field dense_day noisy_day"),
    "unwarp": ("transport.fitting._unwarped", lambda flow, *readings: readings, "rain"),
    "spline": ("transport.flow._through_spline", None, "day dense_day"),
    "pcn": ("mcmc.cycle.Cycle._redraw", None, "day dense_day"),
    "jumps": ("mcmc.cycle.JUMPS", 0, "modes"),
    "short steps": ("mcmc.cycle.MAX_STEP", 2.0, "modes"),
    "local steps": ("mcmc.hmc.CALM_FORCE", math.inf, "day dense_day robust_day tails"),
    "outliers": ("mcmc.metric.OUTLIER", 1e30, "day dense_day robust_day"),
    "walls": ("mcmc.cycle.BLOCKED", 2.0, "ordered"),
    "blocks": ("ppl.target.DENSE_SIZE", math.inf, "counted_groups subjects"),
    "gibbs": ("ppl.plates.MIN_ELEMENTS", math.inf, "learned_subjects"),
    "growth": ("mcmc.tempering.GROWTH", 1.0, "counts counted_groups"),
    "pool": ("ppl.target.POOL", 1, "day robust_day modes"),
}


@cache
def case(name):
    pyro.set_rng_seed(0)
    return getattr(posteriors, name)()


def measure(name):
    """The mean seconds, the share that converged, and the worst error."""
    run, start = case(name), time.process_time()
    converged, errors = np.transpose([run(seed) for seed in range(SEEDS)])
    seconds = (time.process_time() - start) / SEEDS
    return f"{seconds:.2g} s, {converged.mean():.0%} converged, error {errors.max():.1f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    usual = cache(measure)
    for heuristic in sys.argv[1:] or SWITCHES:
        if heuristic == "all":
            for name in (case.__name__ for case in posteriors.CASES):
                print(f"{name}: {usual(name)}", flush=True)
            continue
        target, replacement, names = SWITCHES[heuristic]
        for name in names.split():
            with_it = usual(name)
            with patch(f"pyro_opflow.{target}", replacement):
                print(f"{heuristic}, {name}: {with_it}; without it {measure(name)}", flush=True)
