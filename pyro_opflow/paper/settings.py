"""The sizes of the paper's architectures, and the settings of its Algorithm 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

from torch import nn


@dataclass(frozen=True)
class PaperFlow:
    """One of the paper's two architectures, with its Algorithm 1. The default sizes suit a CPU.

    :param partition: ``"domain"`` for checkerboards, or ``"codomain"`` for halves of the channels.
    :param blocks: Pairs of an actnorm and a coupling. By default 14 for the domain partition of a
        curve, and 10 otherwise. Checkerboards halve their squares after every two, down to 1 point.
    :param width: With `modes`, the size of each coupling's Fourier operator.
    :param operator: Makes another operator for each coupling, given its counts of input and
        output channels. `parts.operator_coupling` says what it maps.
    :param lengthscale: Of the latent Matérn process, as a share of each axis; with `nu`. By default
        0.1 and 0.5. Couplings between channels can hardly change a function's smoothness, so the
        codomain partition takes the likeliest for the data.
    :param warm_up: Steps with the Wasserstein term, of weight `wasserstein`.
    :param fine_tuning: Steps without it, at a tenth of the learning `rate`.
    :param noise: The sd of the latent draw that is added to each example, in the data's sd.
    """

    partition: str
    blocks: int | None = None
    width: int = 16
    modes: int = 12
    operator: Callable[[int, int], nn.Module] | None = None
    lengthscale: float | None = None
    nu: float | None = None
    warm_up: int = 1000
    fine_tuning: int = 200
    batch: int = 32
    rate: float = 3e-3
    wasserstein: float = 1.0
    noise: float = 1e-3

    def __post_init__(self) -> None:
        if self.partition not in ("domain", "codomain"):
            raise ValueError(
                f"partition must be 'levels', 'domain' or 'codomain', not {self.partition!r}"
            )
        counts = {"blocks": 2, "width": 1, "modes": 1, "warm_up": 0, "fine_tuning": 0, "batch": 2}
        for name, least in counts.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value}")
        for name in "lengthscale", "rate", "wasserstein", "noise":
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be finite and not negative; got {value}")
