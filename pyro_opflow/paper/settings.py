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
    :param width: With `modes` and `depth`, the size of each coupling's Fourier operator. By default
        it keeps 8 modes along each axis, and up to 64 of a long curve: a quarter of its points.
    :param operator: Makes another operator for each coupling, given its counts of input and
        output channels. `parts.operator_coupling` says what it maps.
    :param lengthscale: Of the latent Matérn process, as a share of each axis. By default it is the
        likeliest for the data.
    :param nu: The latent's smoothness: by default 0.5. Couplings between channels cannot change a
        function's smoothness, so the codomain partition takes the likeliest, up to 1.5.
    :param warm_up: The most steps with the Wasserstein term, of weight `wasserstein`. By default
        1,600 for a curve, and otherwise 2,400, as a batch then holds fewer functions.
    :param fine_tuning: The most steps without it, at a tenth of the learning `rate`.
    :param batch: By default 32 functions, and down to 8 on large grids.
    :param noise: The sd of the latent draw that is added to each example, in the data's sd.
    """

    partition: str
    blocks: int | None = None
    width: int = 12
    modes: int | None = None
    operator: Callable[[int, int], nn.Module] | None = None
    lengthscale: float | None = None
    nu: float | None = None
    warm_up: int | None = None
    fine_tuning: int = 200
    batch: int | None = None
    rate: float = 5e-3
    wasserstein: float = 1.0
    noise: float = 5e-3
    depth: int = 2

    def __post_init__(self) -> None:
        if self.partition not in ("domain", "codomain"):
            raise ValueError(
                f"partition must be 'levels', 'domain' or 'codomain', not {self.partition!r}"
            )
        counts = {"blocks": 2, "width": 1, "modes": 1, "warm_up": 0, "fine_tuning": 0, "batch": 2}
        for name, least in (counts | {"depth": 1}).items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value}")
        for name in "lengthscale", "rate", "wasserstein", "noise":
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be finite and not negative; got {value}")
