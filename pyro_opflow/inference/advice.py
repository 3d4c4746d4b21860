"""What to tell a user whose run fell short."""

from pyro_opflow.inference.convergence import FROZEN, MAX_DRIFT, MAX_RHAT, Diagnostics
from pyro_opflow.inference.sites import Survey

CARRY_ON = (
    "For more time pass Sampler(seconds=...); sample and regress also take resume=result there."
)


class ConvergenceWarning(UserWarning):
    """The draws fell short of the diagnostics, and may not stand for the posterior."""


def complaint(
    ended_by: str, figures: Diagnostics | None, survey: Survey, ess: float, tuned: bool
) -> str:
    if figures is None:
        return f"sampling ended by {ended_by} with too few draws to check. {CARRY_ON}"
    shortfall = figures.shortfall(ess)
    failed = [repr(name) for name, part in survey.split(shortfall).items() if (part > 1).any()]
    worst = int(shortfall.argmax())
    if not tuned:
        advice = (
            "Steps with no preconditioner mix slowly, and blow up if they are too long: look at "
            "sample_stats['diverging'], and lower the step size if many do."
        )
    elif figures.drift[worst] > MAX_DRIFT:
        advice = "The walkers are still drifting, so the run needs more time."
    elif figures.frozen[worst] > FROZEN:
        advice = (
            "The walkers cross the posterior slowly or not at all: it may have separate modes. "
            "A new run with more, as in Sampler(walkers=512), weighs modes better."
        )
    else:
        advice = "If more time does not help, tighten its prior or write it non-centred."
    return (
        f"sampling ended by {ended_by} before {', '.join(failed)} converged: "
        f"{_worst_value(figures, survey, ess)}. {advice} {CARRY_ON}"
    )


def caveat(figures: Diagnostics, survey: Survey, ess: float) -> str:
    return (
        "this posterior mixes slowly, so sampling ended once the draws were good for means and "
        f"central intervals, but not yet for tails: {_worst_value(figures, survey, ess)}. "
        f"{CARRY_ON}"
    )


def _worst_value(figures: Diagnostics, survey: Survey, ess: float) -> str:
    worst = int(figures.shortfall(ess).argmax())
    name, place = survey.locate(worst)
    return (
        f"{name}{list(place) or ''} has R-hat {figures.rhat[worst]:.3f} (wanted {MAX_RHAT}) "
        f"and bulk ESS {figures.ess[worst]:.0f} (wanted {ess:.0f})"
    )
