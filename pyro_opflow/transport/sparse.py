"""The transport map of one large function: a Gaussian posterior with a sparse precision.

The flow's Gaussian whitens each value by a few neighbours, so least squares over the unknown values
is a sparse problem. Its factorisation, on the CPU, maps white noise to them. For a Gaussian prior
that is exact. For any other, each innovation gets the middle and the sd that the couplings give it
around this very function.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.flows.flow import Flow
from pyro_opflow.transport.precision import Precision, gram
from pyro_opflow.transport.sketch import innovations_under

ROUNDS, DRAWS = 2, 8
UNDER = 0.7  # A reading on a floor stands for a score this far beyond it, give or take as much.


class SparseTransport:
    """Maps white noise, ``(walker, 1, unknown value)``, to functions near their posterior.

    :param known: The values that are held fixed, and NaN for the others.
    :param stencil: Of other readings, whose `values` then have standard normal errors. With
        `sides` it is as in `Problems`.
    """

    @torch.no_grad()
    def __init__(
        self, flow: Flow, known: Tensor, stencil: Stencil, values: Tensor, sides: Tensor
    ) -> None:
        from scipy.sparse import block_diag, vstack  # Slow to import.

        self.flow, self.colour, unknown = flow, flow.colour.in_float64(), known.isnan()
        self.loc = flow.units.loc.double().flatten()
        self.scale = flow.units.scale.double().flatten()
        self.unknown = flow.order[unknown[flow.order]]
        free = flow.free(known.double()).where(~unknown, self.loc)
        self.base, slopes = (free - self.loc) / self.scale, self._linearised(free)[1]
        self.constant = -(slopes.log() + math.log(2 * math.pi) / 2)[~unknown].sum()

        factor = self.colour.factor
        rank = np.arange(factor.size) if factor.rank is None else _numpy(factor.rank)
        whitening = block_diag([factor.whitening()[rank][:, rank]] * (len(known) // factor.size))
        design, wanted = self._readings(stencil, values, sides)
        self.rows = vstack([whitening, design], "csc")
        self.wanted = np.r_[np.zeros(len(known)), wanted] - self.rows @ _numpy(self.base)
        self.rows = self.rows[:, _numpy(self.unknown)].tocsr()
        self._factor(torch.zeros_like(free), torch.ones_like(free))
        for _ in range(ROUNDS if flow.levels else 0):
            self._factor(*self._sketch())

    @property
    def size(self) -> int:
        """The number of coordinates of its noise."""
        return len(self.unknown)

    def __call__(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Flat functions, and the log of the prior's density over the map's own there."""
        standard = self._standard(noise)
        white, total = self.colour.inverse(standard)
        white = white.to(noise) if self.flow.levels else white
        for level in reversed(self.flow.levels):
            white, log_det = level.inverse(white)
            total = total + log_det
        proposed, prior = (own.double().square().sum(-1) for own in (noise, white))
        total = total + self.constant + self.precision.log_det + (proposed - prior) / 2
        return nn.Sequential(*self.flow.output)((self.loc + self.scale * standard).to(noise)), total

    def take(self, problems: Tensor) -> SparseTransport:
        return self

    def _standard(self, noise: Tensor) -> Tensor:
        moves = self.mean + self.precision.colour(noise.double())
        return self.base.expand(*noise.shape[:-1], -1).index_add(-1, self.unknown, moves)

    @torch.enable_grad()
    def _linearised(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The function there, and its slope in each standardised value."""
        u = nn.Sequential(*self.flow.output)(leaf := free.clone().requires_grad_())
        return u.detach(), self.scale * torch.autograd.grad(u.sum(), leaf)[0]

    def _readings(self, stencil: Stencil, values: Tensor, sides: Tensor) -> tuple[Any, np.ndarray]:
        """The design and the targets for the standardised values.

        The output layers are linearised at what was read.
        """
        from scipy.sparse import csr_array

        corners, weights, _ = stencil
        present = weights.any(0)
        read = torch.full_like(self.base, torch.nan)
        read[stencil.nearest[present]] = (values / weights.sum(0))[present]
        free = self.flow.free(read).where(~read.isnan(), self.loc + self.scale * self.base)
        u, slopes = self._linearised(free)
        wanted = values - stencil(u - slopes * (free - self.loc) / self.scale)
        first, on_floor = corners[0], sides != 0
        wanted = torch.where(on_floor, sides - self.loc[first] / UNDER, wanted)
        weights = torch.where(
            on_floor, (weights != 0) * self.scale[first] / UNDER, weights * slopes[corners]
        )
        index = np.tile(np.arange(len(values)), len(corners)), _numpy(corners).ravel()
        return csr_array((_numpy(weights).ravel(), index), (len(values), len(u))), _numpy(wanted)

    def _factor(self, middle: Tensor, sd: Tensor) -> None:
        spare = 0, len(self.wanted) - len(sd)
        weights = np.pad(_numpy(1 / sd), spare, constant_values=1)
        rows = self.rows.multiply(weights[:, None]).tocsr()
        self.precision: Any = None  # Two would not fit in memory.
        self.precision = Precision(gram(rows))
        pull = rows.T @ (weights * (self.wanted + np.pad(_numpy(middle), spare)))
        self.mean = torch.from_numpy(self.precision.solve(pull)).to(self.base)

    def _sketch(self) -> tuple[Tensor, Tensor]:
        noise = torch.randn(DRAWS, 1, self.size).to(self.base)
        x = self.colour.inverse(self._standard(noise))[0].to(self.flow.units.loc)
        middle, sd = innovations_under(self.flow, x)
        variance = sd.square().mean(0) + middle.var(0)
        return middle.mean(0)[0].double(), variance[0].sqrt().double()


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
