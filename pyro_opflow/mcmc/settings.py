"""What a user may say about a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Settings for `sample`, `regress` and `PSGLD`. None is needed for a right answer.

    :param chains: Independent groups of walkers: at least 2, for R-hat.
    :param walkers: Walkers in each chain; by default 8 to 128, by the model's cost.
    :param ess: The bulk effective sample size that every value must reach.
    :param seconds: A time budget for the run. Without one, the budget is a count of steps.
    :param resume: An earlier result for the same model and data, to carry on from.
    :param thin: Keep one step in this many, at most.
    :param step_size: The Langevin step h of ``y + h/2 ∇log p + √h ξ`` in preconditioned
        coordinates, or a function from the count of steps since warm-up to it. By default it
        is adapted.
    :param temperature: Sample the latent posterior raised to ``1 / temperature``.
    :param start: ``"prior"`` tempers from the prior. ``"map"`` puts all walkers at the mode, so
        other modes are missed.
    :param precondition: Without it nothing is tuned or corrected: each move is one step of
        `step_size`, in which a learned prior moves by its latent function's values.
    :param burn_in: Moves to discard after warm-up.
    :param steps: Make this many moves, `burn_in` included, whatever the diagnostics say.
    :param pointwise: Whether results hold pointwise log likelihoods and posterior predictive
        draws; by default, if they are small and there is time left for them.
    """

    chains: int = 4
    walkers: int | None = None
    ess: float = 400
    seconds: float | None = None
    resume: Any = field(default=None, repr=False)
    thin: int = 1
    step_size: float | Callable[[int], float] | None = None
    temperature: float = 1.0
    start: str = "prior"
    precondition: bool = True
    burn_in: int = 0
    steps: int | None = None
    pointwise: bool | None = None

    def __post_init__(self) -> None:
        counts = {"chains": 2, "walkers": 1 + self.precondition, "thin": 1, "burn_in": 0}
        for name, least in (counts | {"steps": 1}).items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value}")
        for name in "ess", "seconds", "temperature":
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite; got {value}")
        if self.steps and self.steps < self.burn_in + 4 * self.thin:
            raise ValueError(
                "steps must leave 4 draws after burn_in and thin: raise it, or lower those"
            )
        if self.start not in ("prior", "map"):
            raise ValueError(f"start must be 'prior' or 'map', not {self.start!r}")
        if self.step_size is not None:
            self.angle(0)
        elif not self.precondition:
            raise ValueError("precondition=False needs a step_size")

    @classmethod
    def algorithm_2(
        cls,
        steps: int = 40_000,
        burn_in: int = 2000,
        thin: int = 10,
        rates: tuple[float, float] = (1e-2, 8e-3),
        temperature: float = 1.0,
    ) -> "Sampler":
        """The paper's sampler, on the right target, and by default with its settings for curves.

        :param rates: The first and the last step size, between which it falls exponentially. The
            authors' code steps by twice the rate that it is given, so their 5e-3 is 1e-2 here.
        """
        return cls(
            walkers=1,
            start="map",
            precondition=False,
            step_size=partial(_decay, temperature * rates[0], (rates[1] / rates[0]) ** (1 / steps)),
            temperature=temperature,
            burn_in=burn_in,
            thin=thin,
            steps=steps,
        )

    def angle(self, step: int) -> float:
        """The integrator's step for the user's `step_size`."""
        size = self.step_size(step) if callable(self.step_size) else self.step_size
        if size is None or not 0 < size < math.inf:
            raise ValueError(f"step_size must be positive and finite; got {size} at step {step}")
        return math.sqrt(size)


def _decay(first: float, factor: float, step: int) -> float:
    return first * factor**step
