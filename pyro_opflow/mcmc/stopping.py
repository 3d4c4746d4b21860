"""The one rule that says when a run has converged, and what to do if it has not."""

from enum import StrEnum
from typing import NamedTuple

from pyro_opflow.mcmc.diagnostics import Shortfalls

FAR = 4.0  # A run that needs this many times its draws is worth tuning again.


class Ending(StrEnum):
    CONVERGENCE = "converging"
    EXACT = "drawing from the exact posterior"
    STEPS = "its step budget"
    TIME = "its time budget"
    INTERRUPT = "an interrupt"
    FLAW = "a fault that more draws cannot mend"


class Stop(NamedTuple):
    ending: Ending


class Restart(NamedTuple):
    """Take the draws so far for warm-up, and tune again, thoroughly."""


class Extend(NamedTuple):
    """Make `growth` times as many draws. Paths that mix slowly also lose their start."""

    growth: float
    burn: bool


def decide(
    shortfalls: Shortfalls, thorough: bool, grown: float, affordable: float
) -> Stop | Restart | Extend:
    """For problems that have not converged. With several, the median one counts.

    :param grown: How many times as long as at first the paths are.
    :param affordable: How many times the present draws the budget still allows.
    """
    ess, rhat, mixing, drift, bunching = (float(test.amax(1).median()) for test in shortfalls)
    needed = max(ess, rhat, mixing)
    growth = min(max(1.2 * needed, 1.4), 3.0)
    if affordable <= 0:
        return Stop(Ending.STEPS)
    is_slow = mixing > 1 and max(mixing, grown) > FAR
    if drift > 1 or (not thorough and (bunching > 1 or is_slow)):
        return Restart()
    if bunching > 1 and needed <= 1:
        return Stop(Ending.FLAW)
    if mixing > max(FAR * affordable, FAR):
        return Stop(Ending.STEPS)
    return Extend(growth, burn=mixing > 1)
