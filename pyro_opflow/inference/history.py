"""The draws that a run has kept."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_opflow.inference.langevin import Outcome


@dataclass
class History:
    """One move in `spacing`: each walker's record, and the outcome of the move."""

    draws: list[tuple[Tensor, Outcome]] = field(default_factory=list)
    spacing: int = 1

    def __len__(self) -> int:
        return len(self.draws)

    def records(self) -> Tensor:
        """``(chain, walker, step, value)``."""
        return torch.stack([record for record, _ in self.draws], 3)[0]

    def outcomes(self) -> Outcome:
        """Each field as ``(chain, walker, step)``."""
        fields = zip(*(outcome for _, outcome in self.draws), strict=True)
        return Outcome(*(torch.stack(steps, 3)[0] for steps in fields))

    @classmethod
    def of(cls, records: Tensor, outcomes: Outcome, spacing: int) -> History:
        """The inverse of `records` and `outcomes`."""
        steps = zip(*(part[None].unbind(3) for part in (records, *outcomes)), strict=True)
        return cls([(record, Outcome(*outcome)) for record, *outcome in steps], spacing)

    def thinned(self) -> History:
        return History(self.draws[(len(self) + 1) % 2 :: 2], 2 * self.spacing)

    def beside(self, other: History) -> History:
        """With the walkers of `other` added to each chain."""
        pairs = zip(self.outcomes(), other.outcomes(), strict=True)
        outcomes = Outcome(*(torch.cat(pair, 1) for pair in pairs))
        return History.of(torch.cat([self.records(), other.records()], 1), outcomes, self.spacing)
