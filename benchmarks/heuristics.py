"""Switch off each of the sampler's heuristics in turn, on the posterior that needs it most.

python benchmarks/heuristics.py [a heuristic] ...
python benchmarks/heuristics.py all       # Every posterior, with nothing switched off.
"""

import math
import signal
import sys
import time
import warnings
from functools import cache
from unittest.mock import patch

import numpy as np
import posteriors
import pyro
import torch

SEEDS, LIMIT = 3, 40  # A run that takes more seconds is cut short, and ends its case.


def through_a_line(spline, reading, error):
    low, high = (spline(torch.full_like(reading, end)) for end in (-1, 1))
    slope = (high - low) / 2
    variance = 1 / (1 + (slope / error) ** 2)
    return variance * slope * (reading - (low + high) / 2) / error**2, variance.sqrt()


# For each heuristic: what is replaced, by what, and the posterior.
SWITCHES = {
    "sinh": ("ppl.tracing.HEAVY", math.inf, "tails"),
    "gaussian-map": ("ppl.transports.MAX_DENSE_WORK", 0, "lengthscale"),
    "flow-map": ("ppl.transports.MAX_NUMBERS", 0, "day"),
    "following": ("ppl.transports.MAX_LEADERS", 0, "noise"),
    "refitting": ("ppl.target.ModelTarget.refit", lambda *_: None, "counted_groups"),
    "noise-levels": ("transport.fitting.MAX_KNOTS", 1, "noisy_day"),
    "scales": ("transport.fitting.ROUNDS", 0, "wild_field"),
    "splines": ("transport.level._through_spline", through_a_line, "dense_day"),
    "warp": ("transport.fitting.unwarped", lambda flow, *readings: readings, "rain"),
    "blocks": ("ppl.target.DENSE_SIZE", math.inf, "slopes"),
    "step-limit": ("mcmc.cycle.MAX_STEP", 2.0, "modes"),
    "local-steps": ("mcmc.hmc.CALM_FORCE", math.inf, "rain"),
    "wall-length": ("mcmc.cycle.BLOCKED", 2.0, "ordered"),
    "wall-metric": ("mcmc.cycle.gaussian_score", lambda position: -position, "rising"),
    "pcn-alone": ("mcmc.cycle.WIDE", math.inf, "day"),
    "jumps": ("mcmc.cycle.JUMPS", 0, "modes"),
    "gibbs": ("ppl.plates.MIN_ELEMENTS", math.inf, "learned_subjects"),
    "growth": ("mcmc.tempering.GROWTH", 1.0, "counted_groups"),
    "pool": ("ppl.target.POOL", 2, "ordered"),
}


class TooSlow(BaseException):
    pass


def give_up(*_):
    raise TooSlow


@cache
def case(name):
    pyro.set_rng_seed(0)
    return getattr(posteriors, name)()


def measure(name):
    run, rows = case(name), []
    for seed in range(SEEDS):
        start = time.perf_counter()
        signal.alarm(LIMIT)
        try:
            rows.append((*run(seed), time.perf_counter() - start))
        except TooSlow:
            return f"over {LIMIT} s"
        except ValueError as error:
            return f"refused: {error}"
        finally:
            signal.alarm(0)
    converged, errors, seconds = np.transpose(rows)
    return f"{seconds.mean():.2g} s, {converged.mean():.0%} converged, error {errors.max():.1f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, give_up)
    usual = cache(measure)
    for heuristic in sys.argv[1:] or SWITCHES:
        if heuristic == "all":
            for own in posteriors.CASES:
                print(f"{own.__name__}: {usual(own.__name__)}", flush=True)
            continue
        target, replacement, name = SWITCHES[heuristic]
        with_it = usual(name)
        with patch(f"pyro_opflow.{target}", replacement):
            print(f"{heuristic}, on {name}: {with_it}; without it, {measure(name)}", flush=True)
