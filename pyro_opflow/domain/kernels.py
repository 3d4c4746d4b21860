"""The Matérn correlation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
KERNEL_POINTS = 96


def matern(points: Tensor, lengthscale: Tensor, nu: float) -> Tensor:
    """The correlation between all pairs of `points`, ``(..., point, axis)``.

    The argument is √(2ν)·r, with r the Euclidean distance in units of `lengthscale`, which is
    ``(..., axis)``. An infinite `nu` gives the squared exponential.
    """
    offsets = (points[..., None, :] - points[..., None, :, :]).square()
    squared = torch.einsum("...ija,...a->...ij", offsets, lengthscale.to(points) ** -2)
    if nu == math.inf:
        return torch.exp(-squared / 2)
    # The root has no gradient at zero.
    r = (2 * nu * squared).clamp(min=1e-300).sqrt()
    polynomial = 1 if nu == 0.5 else 1 + r if nu == 1.5 else 1 + r + r**2 / 3
    return polynomial * torch.exp(-r)


def likeliest_matern(correlation: Tensor, points: Tensor) -> Callable[[Tensor], Tensor]:
    """The kernel, with a nugget, that best explains `correlation`. `points` run coarse to fine."""
    # The coarsest points show the range, and a patch of neighbours shows the smoothness.
    patch = (points - points[0]).norm(dim=1).argsort()[:KERNEL_POINTS]
    subset = torch.cat([torch.arange(len(patch)).to(patch), patch]).unique()
    seen, near = correlation[subset][:, subset].cpu(), points[subset].cpu()

    def kernel(logs: Tensor, nu: float, points: Tensor) -> Tensor:
        nugget, eye = logs[-1].exp(), torch.eye(len(points)).to(points)
        return (matern(points, logs[:-1].exp(), nu) + nugget * eye) / (1 + nugget)

    def loss(logs: Tensor, nu: float) -> Tensor:
        tril = torch.linalg.cholesky(kernel(logs, nu, near))
        value = torch.cholesky_solve(seen, tril).trace() / 2 + tril.diagonal().log().sum()
        return value / len(seen)

    axes = points.shape[1]
    start, bounds = [math.log(0.2)] * axes + [-6.0], [(-8.0, 3.0)] * axes + [(-20.0, 5.0)]
    fits = {nu: minimise(loss, start, bounds, nu) for nu in SMOOTHNESSES}
    nu = min(fits, key=lambda nu: fits[nu][0])
    return partial(kernel, fits[nu][1].to(points), nu)


def minimise(
    loss: Callable[..., Tensor], start: list[float], bounds: list[tuple[float, float]], *args: Any
) -> tuple[float, Tensor]:
    """The least value of ``loss(settings, *args)``, and the few settings that give it."""
    from scipy.optimize import minimize  # Slow to import.

    @torch.enable_grad()
    def with_gradient(settings: np.ndarray) -> tuple[float, np.ndarray]:
        leaf = torch.from_numpy(settings.copy()).requires_grad_()
        value = loss(leaf, *args)
        return value.item(), torch.autograd.grad(value, leaf)[0].numpy()

    found = minimize(with_gradient, start, method="SLSQP", jac=True, bounds=bounds)
    return found.fun, torch.from_numpy(found.x)
