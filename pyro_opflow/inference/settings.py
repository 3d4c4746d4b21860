"""What a user may say about a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Settings for `sample`, `regress` and `PSGLD`. None is needed for a right answer.

    :param chains: Independent populations of walkers.
    :param walkers: Walkers in each chain; by default 8 to 128, by the model's cost.
    :param ess: The bulk effective sample size that every value must reach.
    :param seconds: A time budget for the run. Without one, the budget is a count of steps.
    :param resume: An earlier result for the same model and data, to carry on from.
    :param thin: Keep one step in this many, at most.
    :param step_size: The Langevin step h of ``y + h/2 ∇log p + √h ξ`` in preconditioned
        coordinates, or a function from the count of steps since warm-up to it. By default it
        is adapted.
    :param temperature: Sample the latent posterior raised to ``1 / temperature``.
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
    pointwise: bool | None = None

    def __post_init__(self) -> None:
        for name, least in ("chains", 2), ("walkers", 2), ("thin", 1):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value}")
        for name in "ess", "seconds", "temperature":
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite; got {value}")
        self.angle(0)

    def angle(self, step: int) -> float | None:
        """The integrator's step for the user's `step_size`, if there is one."""
        size = self.step_size(step) if callable(self.step_size) else self.step_size
        if size is not None and not 0 < size < math.inf:
            raise ValueError(f"step_size must be positive and finite; got {size} at step {step}")
        return None if size is None else math.sqrt(size)
