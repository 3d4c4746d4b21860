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
from pyro_opflow.ppl.handlers import LogJoint
from pyro_opflow.ppl.minibatches import unstack
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.structure import is_failure, replaying

CARRY_ON = (
    "For more time pass Sampler(seconds=...); sample and regress also take resume=result there."
)
NUDGE, NUDGES = 0.25, 128  # How far, in posterior sd, and how many walkers look for an edge.


class ConvergenceWarning(UserWarning):
    """The draws fell short of the diagnostics, and may not stand for the posterior."""


def warn(outcome: Outcome, sampler: Sampler) -> None:
    if not outcome.converged.all():
        warnings.warn(_complaint(outcome, sampler), ConvergenceWarning, stacklevel=5)
    if outcome.run.draws and outcome.ending is not Ending.INTERRUPT:
        potential, position = outcome.run.target.potential, outcome.run.state.position[0]  # type: ignore[attr-defined]
        own, first, second = position[torch.randint(len(position), (3, max(NUDGES, len(position))))]
        nudged = own + NUDGE * (first - second) / 2**0.5
        undefined = potential(nudged[None], gradient=False)[0][0].isnan()
        if undefined.any():
            warnings.warn(
                f"the posterior reaches an edge beyond which the model is undefined, and is cut "
                f"off there: {undefined.double().mean():.1%} of short steps from its draws cross "
                f"it. At one such point, {_cause(potential, nudged[undefined][:1])}",
                stacklevel=5,
            )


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
    has_time, position = outcome.ending is not Ending.INTERRUPT, outcome.run.state.position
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
    """Why one point has no density, found by running the model there with validation on."""
    program, designs = potential.program, {n: s.design for n, s in potential.surrogates.items()}
    point = tree_map(lambda part: part[0], potential.point(position)[0])
    for batch in unstack(program.batches):
        joint, error = LogJoint(program.structure, point, batch, designs=designs), None
        try:
            with replaying(validate=True), joint:
                program.model()
        except Exception as raised:
            if not is_failure(error := raised):
                raise
        names = [name for name, term in joint.terms if not term.isfinite().all()]
        if "Expected value" in str(error):
            names += list(joint.values)[-1:]
        if names and names[0] in program.structure.observed:
            if not joint.values[names[0]].isfinite().all():
                return f"site {names[0]!r} observes NaN or infinite values: drop or mask them"
            if "Expected value" in str(error):
                return f"site {names[0]!r} observes values outside its support"
        if error:
            return f"it raises {type(error).__name__}: {(str(error).splitlines() or [''])[0]:.300}"
        if names:
            return f"site {names[0]!r} is the first whose log density is not finite"
    return "a function overflows"
