"""The Matérn correlation, and the one that best explains some data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
KERNEL_POINTS = 96


def matern(points: Tensor, lengthscale: Tensor, nu: float, others: Tensor | None = None) -> Tensor:
    """The correlation between `points`, ``(..., point, axis)``, and `others` or themselves.

    The argument is √(2ν)·r, with r the Euclidean distance in units of `lengthscale`, which is
    ``(..., axis)``. An infinite `nu` gives the squared exponential.
    """
    others = points if others is None else others
    lengthscale = lengthscale.to(points).expand(*lengthscale.shape[:-1], points.shape[-1])
    rates = (-1 / 2 if nu == math.inf else 2 * nu) / lengthscale.square()
    squared = points.new_full((), 1e-300)  # The root has no gradient at zero.
    # One axis at a time, as torch is slow on a short last dimension.
    for rate, own, other in zip(*(x.unbind(-1) for x in (rates, points, others)), strict=True):
        offsets = own[..., None] - other[..., None, :]
        squared = torch.addcmul(squared, rate[..., None, None], offsets.square())
    if nu == math.inf:
        return squared.exp()
    r = squared.sqrt()
    polynomial = 1 if nu == 0.5 else 1 + r if nu == 1.5 else 1 + r + r**2 / 3
    return polynomial * torch.exp(-r)


@dataclass(frozen=True)
class Kernel:
    """A Matérn correlation in the unit cube, plus white noise with `nugget` times its variance."""

    lengthscale: Tensor
    nu: float
    nugget: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        nugget, eye = self.nugget.to(points), torch.eye(points.shape[-2]).to(points)
        return (matern(points, self.lengthscale, self.nu) + nugget * eye) / (1 + nugget)

    @classmethod
    @torch.inference_mode(False)
    def fit(cls, values: Tensor, points: Tensor, noise: Tensor | float = 0.0) -> Kernel:
        """By maximum likelihood, for ``(function, point)`` values with white `noise` added."""
        # Points far apart show the range, and a patch of neighbours shows the smoothness.
        values, points = values[:: max(1, len(values) // 8000)], points.cpu()
        spread = torch.from_numpy(np.random.default_rng(0).permutation(len(points)))
        patch = (points - points.mean(0)).norm(dim=1).argsort()
        subset = torch.cat([spread[:KERNEL_POINTS], patch[:KERNEL_POINTS]]).unique()
        seen = torch.atleast_2d(values[:, subset].double().T.cov()).cpu()
        ridge = float(noise) ** 2 + 1e-24 * seen.trace() + 1e-150
        seen = seen + ridge * torch.eye(len(seen), device="cpu")
        seen = seen / seen.diagonal().outer(seen.diagonal()).sqrt()

        def loss(logs: Tensor, nu: float) -> Tensor:
            tril = torch.linalg.cholesky(cls(logs[:-1].exp(), nu, logs[-1].exp())(points[subset]))
            value = torch.cholesky_solve(seen, tril).trace() / 2 + tril.diagonal().log().sum()
            return value / len(seen)

        logs, nu = likeliest(loss, points.shape[1], [-6.0], [(-20.0, 5.0)])
        return cls(logs[:-1].exp(), nu, logs[-1].exp())


def likeliest(
    loss: Callable[[Tensor, float], Tensor],
    axes: int,
    start: list[float],
    bounds: list[tuple[float, float]],
) -> tuple[Tensor, float]:
    """The parameters and the smoothness ν that minimise `loss`.

    The parameters are a log length scale for each of the `axes`, and then the caller's own, which
    have this `start` and these `bounds`.
    """
    start, bounds = [math.log(0.2)] * axes + start, [(-8.0, 3.0)] * axes + bounds
    fits = {nu: minimise(loss, start, bounds, nu) for nu in SMOOTHNESSES}
    nu = min(fits, key=lambda nu: fits[nu][0])
    return fits[nu][1], nu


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
