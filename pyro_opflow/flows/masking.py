"""Between a masked grid's arrays, which hold NaN, and the values that exist."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import ComposeTransform, Transform, biject_to, constraints, transform_to

from pyro_opflow.domains.domain import Domain
from pyro_opflow.flows.support import Everywhere


class Unmasked(constraints.Constraint):
    """Functions whose values in the cells that exist meet the constraint `flat`."""

    def __init__(self, flat: Everywhere, grid: Domain) -> None:
        self.flat, self.grid = flat, grid
        self.event_dim = flat.event_dim - 1 + len(grid.shape)

    def check(self, value: Tensor) -> Tensor:
        return self.flat.check(self.grid.flatten(value))


class Unflatten(Transform):
    """Puts each value in its cell.

    :param flat: The set that functions lie in before that.
    """

    bijective = True

    def __init__(self, flat: Any, grid: Domain) -> None:
        super().__init__()
        self.domain, self.codomain, self.grid = flat, Unmasked(flat, grid), grid

    def _call(self, x: Tensor) -> Tensor:
        return self.grid.unflatten(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.grid.flatten(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: -self.domain.event_dim])

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size((*shape[:-1], *self.grid.shape))

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size((*shape[: -len(self.grid.shape)], self.grid.size))


class Zeroed(Unflatten):
    """With zero in masked cells. An autoguide's `Delta` compares values, which NaN would fail."""

    def _call(self, x: Tensor) -> Tensor:
        assert self.grid.mask is not None
        absent = torch.from_numpy(~self.grid.mask).to(x.device)
        return super()._call(x).masked_fill(absent, 0)


@biject_to.register(Unmasked)
@transform_to.register(Unmasked)
def _to_unmasked(support: Unmasked) -> Transform:
    return ComposeTransform([biject_to(support.flat), Zeroed(support.flat, support.grid)])
