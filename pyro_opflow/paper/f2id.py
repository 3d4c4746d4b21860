"""The distance between two distributions of functions."""

from typing import Any

import torch
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.domains.sizes import check_dense
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.priors.matern import MaternGP


@torch.no_grad()
def f2id(first: Any, second: Any) -> float:
    """The squared 2-Wasserstein distance between two Gaussian fits (F²ID, the paper's Eq. 3).

    ``(|m₁ - m₂|² + tr(K₁ + K₂ - 2 √(√K₁ K₂ √K₁))) / values``, in the square of the data's units.
    Sampling noise makes it positive even between draws of one distribution.

    :param first: Functions, ``(n, *event_shape)``; or a `MaternGP`, whose moments are exact.
    :param second: The same.
    """
    (mean, root), (other_mean, other_root) = _moments(first), _moments(second)
    if mean.shape != other_mean.shape:
        shapes = f"{tuple(mean.shape)} and {tuple(other_mean.shape)}"
        raise ValueError(f"the functions have different shapes: {shapes}")
    shared = torch.linalg.matrix_norm(root @ other_root.to(root).T, "nuc")
    spread = root.square().sum() + other_root.square().sum().to(root) - 2 * shared
    return max(float((mean - other_mean.to(mean)).square().sum() + spread), 0.0) / mean.numel()


def _moments(source: Any) -> tuple[Tensor, Tensor]:
    """The mean, and rows R whose ``R.T @ R`` is the covariance."""
    if isinstance(source, MaternGP):
        check_single(source)
        check_dense(size := source.event_shape.numel(), "f2id takes a MaternGP of", "values")
        flow = source.flow
        root = flow.colour(torch.eye(size).to(source.loc)) * flow.units.scale
        return source.pack(source.mean).double(), root.double()
    if isinstance(source, FunctionPrior):
        raise TypeError("f2id needs a learned prior's draws: pass prior.sample((n,))")
    draws = as_floats(source, "functions").double()
    if draws.ndim < 2 or len(draws) < 2 or not draws.isfinite().all():
        raise ValueError("f2id needs at least 2 functions, with no gaps, along the first dimension")
    root = (draws - draws.mean(0)).flatten(1) / (len(draws) - 1) ** 0.5
    return draws.mean(0), torch.linalg.qr(root, "r").R if len(root) > root.shape[1] else root
