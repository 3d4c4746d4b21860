"""The best Gaussian for a set of functions, from which the flow starts."""

import math

import torch
from torch import Tensor

from pyro_opflow.domain.kernels import likeliest_matern
from pyro_opflow.domain.ordering import levels
from pyro_opflow.training.validation import shuffled

SHRINKAGES = (0.0, 0.003, 0.03, 0.1, 0.3, 0.6, 0.85, 1.0)
FOLDS, ENOUGH_VALIDATION = 5, 200_000  # Folds stop once they have scored this many values.
TELLING, FAINT, COHERENT = 12, 1e-3, 0.15


def covariance_of(values: Tensor) -> Tensor:
    mean = values.mean(0, dtype=torch.float64)
    return sum((b - mean).T @ (b - mean) for b in values.split(2048)) / (len(values) - 1)  # type: ignore[return-value]


def telling_first(values: Tensor, order: Tensor, candidates: Tensor) -> Tensor:
    """`order`, after the few `candidates` that each explain most of what the earlier ones leave."""
    covariance = covariance_of(values[:: max(1, len(values) // 4000)])
    first: list[int] = []
    for _ in range(min(TELLING, len(order) // 2)):
        explained = covariance.square().sum(0) / (covariance.diagonal() + FAINT) * candidates
        if not first and explained.max() < COHERENT * covariance.trace():
            return order  # No value says much of the whole, so an even spread serves better.
        first.append(place := int(explained.float().argmax()))
        row = covariance[place]
        covariance = covariance - row.outer(row) / (row[place] + 1e-12)
    return order.new_tensor(list(dict.fromkeys(first + order.tolist())))


def smooth_covariance(covariance: Tensor, sites: Tensor) -> Tensor:
    """Independent channels with the data's variances and the likeliest Matérn correlation."""
    smooth, scale = torch.zeros_like(covariance), covariance.diagonal().sqrt()
    for channel in sites[:, 0].unique():
        index = (sites[:, 0] == channel).nonzero()[:, 0]
        block, scales = (index[:, None], index), scale[index, None] * scale[index]
        points = sites[index, 1:]
        smooth[block] = scales * likeliest_matern(covariance[block] / scales, points)(points)
    return smooth


def best_factor(values: Tensor, sites: Tensor, noise: Tensor, kinds: Tensor) -> Tensor:
    """The Cholesky factor for `values` plus white `noise`; columns are in coarse-to-fine order.

    Each level's distribution given the coarser ones comes from the sample covariance, shrunk
    toward a smooth one by cross-validation. Few examples settle the coarse levels, while the
    fine ones, with many more coefficients, lean on the kernel.
    """
    size, ridge = values.shape[1], noise.double().square().diag()
    covariance = covariance_of(values) + ridge
    smooth = smooth_covariance(covariance, sites)
    losses = covariance.new_zeros(len(SHRINKAGES), size)
    fold = shuffled(kinds) % FOLDS
    for number in range(
        min(int(fold.max()) + 1, math.ceil(ENOUGH_VALIDATION * FOLDS / values.numel()))
    ):
        learning, unseen = values[fold != number], values[fold == number][:4000]
        own = covariance_of(learning) + ridge
        unseen = unseen.double() - learning.mean(0) + noise * torch.randn_like(unseen)
        for row, shrinkage in zip(losses, SHRINKAGES, strict=True):
            tril = torch.linalg.cholesky(own.lerp(smooth, shrinkage))
            white = torch.linalg.solve_triangular(tril, unseen.T, upper=False)
            row += white.square().mean(1) / 2 + tril.diagonal().log()

    # Row i of the inverse factor is the conditional distribution of value i.
    inverse, eye = torch.zeros_like(covariance), torch.eye(size).to(covariance)
    for level in levels(size):
        shrinkage, seen = SHRINKAGES[int(losses[:, level].sum(1).argmin())], slice(level.stop)
        tril = torch.linalg.cholesky(covariance[seen, seen].lerp(smooth[seen, seen], shrinkage))
        inverse[level, seen] = torch.linalg.solve_triangular(
            tril, eye[level, seen], upper=False, left=False
        )
    return torch.linalg.solve_triangular(inverse, eye, upper=False)
