"""Whether readings are unlike anything that the prior knows.

If a function came from the prior, then the white noise behind a draw of its posterior, and that
draw's errors at the readings, are all standard normal. Their sum of squares, less the count of
unknown values, is the readings' *surprise*. Under a Gaussian prior, its mean over the draws is
the readings' Mahalanobis distance, and so a χ² variable with one degree for each reading.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.ppl.problems import Knowledge

DRAWS = 32
RARE = 3.7  # The normal score of one in ten thousand.
# For each reading of a function that is read all over. In their fine detail, real functions stray
# further than a prior's own draws.
SLACK = 2.0


class SurpriseWarning(UserWarning):
    """Readings are unlike anything that the prior knows, so their posterior may be too narrow."""


class Surprise(NamedTuple):
    """Each function's surprise (`size`), its Monte Carlo `error`, and its count of `readings`."""

    size: Tensor
    error: Tensor
    readings: Tensor
    slack: Tensor

    @classmethod
    def of(
        cls, prior: Any, draws: Tensor, misfit: Tensor, gaps: Any, readings: Tensor
    ) -> "Surprise":
        """From ``(draw, function, value)`` draws, and their sums of squared errors."""
        squares = torch.full_like(misfit, torch.nan)
        if not isinstance(prior, PairedOpFlow):  # Half of a pair has no white noise of its own.
            with torch.no_grad():
                white = prior.pull(draws.unflatten(-1, prior.packed_shape))[0]
            squares = white.flatten(2).square().sum(-1) + misfit - gaps
        readings, error = readings.to(squares), squares.std(0) / len(draws) ** 0.5
        slack = SLACK * readings * (readings / draws.shape[-1]).clamp(max=1).square()
        return cls(squares.mean(0), error, readings, slack)

    @classmethod
    def given(cls, prior: Any, knowledge: Knowledge, rows: Tensor, draws: Tensor) -> "Surprise":
        """For some functions of an archive, from their ``(function, chain, draw, value)`` draws."""
        draws, gaps = spread_out(draws.flatten(1, 2).transpose(0, 1)), knowledge.gaps[rows]
        readings = knowledge.rest.size - gaps + knowledge.rest.counts[rows]
        return cls.of(
            prior.take(rows), draws, knowledge.problems(rows).misfit(draws), gaps, readings
        )

    def chi_square(self, score: float) -> Tensor:
        """The quantile at that normal score, by Wilson and Hilferty."""
        spread = 2 / (9 * self.readings)
        return self.readings * (1 - spread + score * spread.sqrt()) ** 3

    @property
    def is_great(self) -> Tensor:
        return self.size - 2 * self.error > self.chi_square(RARE) + self.slack


def spread_out(draws: Tensor) -> Tensor:
    return draws[:: max(1, len(draws) // DRAWS)]
