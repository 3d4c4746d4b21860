"""The Matérn correlation."""

import math

import torch
from torch import Tensor

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)


def matern(points: Tensor, lengthscale: Tensor, nu: float) -> Tensor:
    """The correlation between all pairs of `points`, ``(point, axis)``.

    The argument is √(2ν)·r, with r the Euclidean distance in units of `lengthscale`, which is
    ``(..., axis)``. An infinite `nu` gives the squared exponential.
    """
    offsets = (points[:, None] - points).square()
    squared = torch.einsum("ija,...a->...ij", offsets, lengthscale.to(points) ** -2)
    if nu == math.inf:
        return torch.exp(-squared / 2)
    # The root has no gradient at zero.
    r = (2 * nu * squared).clamp(min=1e-300).sqrt()
    polynomial = 1 if nu == 0.5 else 1 + r if nu == 1.5 else 1 + r + r**2 / 3
    return polynomial * torch.exp(-r)
