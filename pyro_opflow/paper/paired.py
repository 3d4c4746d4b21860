"""The prior that the codomain partition gives for one channel."""

from typing import Any

import torch
from torch import Tensor

from pyro_opflow.flows.support import Everywhere
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.opflow import OpFlow


class PairedOpFlow(OpFlow):
    """The first of two functions that a flow makes together, as the codomain partition needs two.

    Draws and posteriors are of one function. Only the pair has a density: `pair_log_prob`. So
    `from_white` takes noise for both, ``(2, *grid.shape)``, and there is no `to_white`.
    """

    tag = "paired"

    def __init__(self, latent: MaternGP, *args: Any) -> None:
        super().__init__(latent, *args)
        self._event_shape, self.channels = torch.Size(self.grid.shape), None

    @property
    def packed_support(self) -> Everywhere:
        return Everywhere(super().packed_support.base_constraint, self.grid.ndim)

    @property
    def white_shape(self) -> torch.Size:
        return self.base_dist.event_shape

    def push(self, white: Tensor) -> Tensor:
        return super().push(white).select(-self.grid.ndim - 1, 0)

    def pull(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(
            "a codomain flow of one channel has the density of a pair of functions only: call "
            "pair_log_prob(u, partner). For Pyro's NUTS and SVI, use opflow.whiten(model)"
        )

    def pair_log_prob(self, first: Any, second: Any) -> Tensor:
        """The exact joint log density of two functions."""
        pair = torch.broadcast_tensors(self._function(first), self._function(second))
        pair = torch.stack(pair, -self.grid.ndim - 1).to(self.device, self.dtype)
        return self._density(*self.flow.pull(pair))

    def scored(self, white: Tensor) -> tuple[Tensor, Tensor]:
        pair, density = super().scored(white)
        return pair.select(-self.grid.ndim - 1, 0), density
