"""What to tell a user whose run fell short, or whose posterior is cut off."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pyro_opflow.mcmc.diagnostics import max_rhat
from pyro_opflow.mcmc.driver import Outcome
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl.handlers import Batch, LogJoint
from pyro_opflow.ppl.minibatches import unstack
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.structure import ModelError, is_failure, replaying

CARRY_ON = (
    "For more time pass Sampler(seconds=...); sample and regress also take resume=result there."
)
# An edge is reported if this share of 1 sd steps cross it, as they do up to 3.3 sd from the mean.
NUDGES, CROSSING = 256, 0.01
GAPS = "observes NaN or infinite values: drop or mask them"


class ConvergenceWarning(UserWarning):
    """The draws fell short of the diagnostics, and may not stand for the posterior."""


def warn_of_shortfall(outcome: Outcome, sampler: Sampler) -> None:
    if not outcome.converged.all():
        warnings.warn(_complaint(outcome, sampler), ConvergenceWarning, stacklevel=6)


def warn_of_edge(potential: ModelPotential, position: Tensor) -> None:
    shape = 3, max(NUDGES, len(position))
    own, first, second = position[torch.randint(len(position), shape, device=position.device)]
    nudged = own + (first - second) / 2**0.5
    try:
        undefined = potential(nudged[None], gradient=False)[0][0].isnan()
    except Exception as error:  # Raising it now would lose the draws.
        warnings.warn(f"close to the posterior, the model raises {error!r}", stacklevel=6)
        return
    if (share := undefined.double().mean()) > CROSSING:
        warnings.warn(
            f"the posterior reaches an edge beyond which the model is undefined, and is cut off "
            f"there: {share:.1%} of steps from its draws cross it. At one such point, "
            f"{_cause(potential, nudged[undefined][:1])}",
            stacklevel=6,
        )


def check_readings(potential: ModelPotential) -> None:
    """Searching for a start would take many passes over all the minibatches to find a gap."""
    probe, is_subsampled = potential.program.probe, potential.structure.subsampled
    is_undefined = is_subsampled and potential(probe[None], gradient=False)[0].isnan()
    if is_undefined and (cause := _cause(potential, probe)).endswith(GAPS):
        raise ModelError(cause)


def no_start(potential: ModelPotential) -> str:
    cause = _cause(potential, potential.program.probe)
    return (
        f"the model has no finite log density at any point that was tried. At one of them, {cause}"
    )


def _complaint(outcome: Outcome, sampler: Sampler) -> str:
    target: Any = outcome.run.target
    figures, structure = outcome.diagnostics, target.potential.structure
    if figures is None:
        return f"sampling ended by {outcome.ending} with too few draws to check. {CARRY_ON}"
    tests = figures.shortfalls(sampler.ess, sampler.chains)
    shortfall = tests.worst[0].masked_fill(figures.undefined[0], torch.inf)
    failed = ", ".join(repr(n) for n, own in structure.split(shortfall).items() if (own > 1).any())
    worst = int(shortfall.argmax())
    label, at = structure.label(worst), (0, worst)
    if figures.undefined[at]:
        return f"{failed} cannot be checked, as some draws of {label} are NaN"
    if not sampler.precondition:
        advice = (
            "Steps with no preconditioner mix slowly, and blow up if they are too long: look at "
            "sample_stats['diverging'], and lower the step size if many do."
        )
    elif tests.bunching.max() > 1:
        advice = (
            f"Divergences bunch at one end of {structure.label(int(tests.bunching.argmax()))}, so "
            "that region may be under-sampled: give it a prior that keeps it from that extreme."
        )
    elif tests.drift[at] > 1:
        advice = "The walkers are still drifting, so the run needs more time."
    elif tests.mixing[at] > 1:
        advice = "The walkers cross the posterior slowly or not at all: it may have separate modes."
    else:
        advice = "The run needs more draws."
    position, has_time = outcome.run.state.position, outcome.ending is not Ending.INTERRUPT
    if has_time and not target(position, exact=False)[1].isfinite().all():
        advice += " The gradient is NaN at some draws: look for a root or log inside a `where`."
    rhat = max_rhat(sampler.ess, sampler.chains, len(shortfall))
    return (
        f"sampling ended by {outcome.ending} before {failed} converged: {label} has R-hat "
        f"{figures.rhat[at]:.3f} (wanted {rhat:.3f}), bulk ESS {figures.ess[at]:.0f} (wanted "
        f"{sampler.ess:.0f}) and {figures.between[at]:.0%} of its variance between walkers "
        f"(wanted a third at most). {advice} {CARRY_ON}"
    )


def _cause(potential: ModelPotential, position: Tensor) -> str:
    """Why one point has no density, found by running the model there alone."""
    program = potential.program
    point = tree_map(lambda part: part[0], potential.point(position)[0])

    def run(batch: Batch, validate: bool) -> tuple[LogJoint, str]:
        joint = LogJoint(program.structure, point, batch, designs=potential.designs)
        try:
            with replaying(validate), joint:
                program.model()
        except Exception as error:
            if not is_failure(error):
                raise
            return joint, f"{type(error).__name__}: {error}".split(", but found")[0][:300]
        return joint, ""

    for batch in unstack(program.batches):
        joint, error = run(batch, validate=False)
        for name in (name for name, term in joint.terms if not term.isfinite().all()):
            error, is_observed = run(batch, validate=True)[1], name in program.structure.observed
            if is_observed and not joint.values[name].isfinite().all():
                return f"site {name!r} {GAPS}"
            if is_observed and "Expected value" in error:
                return f"site {name!r} observes values outside its support"
            reason = f" ({error})" if error else ""
            return f"site {name!r} is the first whose log density is not finite{reason}"
        if error:
            return f"it raises {error}"
    return "a function overflows"
