"""The best Gaussian for a set of functions, from which the flow starts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.sparse import conditionals
from pyro_opflow.training.validation import shuffled

SHRINKAGES = (0.0, 0.003, 0.03, 0.1, 0.3, 0.6, 0.85, 1.0)
FOLDS, ENOUGH_VALIDATION = 5, 200_000  # Folds stop once they have scored this many values.
LOCAL_EXAMPLES = 4000
TELLING, FAINT, COHERENT = 12, 1e-3, 0.15


def covariance_of(values: Tensor) -> Tensor:
    mean = values.mean(0, dtype=torch.float64)
    return sum((b - mean).T @ (b - mean) for b in values.split(2048)) / (len(values) - 1)  # type: ignore[return-value]


def telling_first(values: Tensor, candidates: Tensor) -> Tensor:
    """The columns, after the few `candidates` that each explain most of what earlier ones leave."""
    order = torch.arange(values.shape[1], device=values.device)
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


def smooth_covariance(values: Tensor, sites: Tensor, noise: Tensor) -> Callable[[Tensor], Tensor]:
    """Independent channels with the data's variances and the likeliest Matérn correlation.

    :return: A map from indices, ``(..., k)``, to matrices.
    """
    channel, points = sites[:, 0], sites[:, 1:]
    scale = (values.var(0).double() + noise.double().square()).sqrt()
    kernels = {
        number: Kernel.fit(
            values[:, channel == number], points[channel == number], noise[channel == number].max()
        )
        for number in channel.unique().tolist()
    }

    def covariance(index: Tensor) -> Tensor:
        own = (
            (scale[index] * (channel[index] == number), kernel)
            for number, kernel in kernels.items()
        )
        return sum(sd[..., None] * kernel(points[index]) * sd[..., None, :] for sd, kernel in own)  # type: ignore[return-value]

    return covariance


def best_factor(values: Tensor, sites: Tensor, noise: Tensor, kinds: Tensor) -> Tensor:
    """The Cholesky factor for `values` plus white `noise`; columns are in coarse-to-fine order.

    Each level's distribution given the coarser ones comes from the sample covariance, shrunk
    toward a smooth one by cross-validation. Few examples settle the coarse levels, while the
    fine ones, with many more coefficients, lean on the kernel.
    """
    size, ridge = values.shape[1], noise.double().square().diag()
    covariance = covariance_of(values) + ridge
    smooth = smooth_covariance(values, sites, noise)(torch.arange(size, device=values.device))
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


def local_covariances(
    values: Tensor, sites: Tensor, noise: Tensor, kinds: Tensor
) -> Callable[[Tensor], Tensor]:
    """For a sparse factor: those of rows of indices, shrunk so as to predict each row's last."""
    smooth, turns = smooth_covariance(values, sites, noise), shuffled(kinds)
    some = torch.randperm(len(values), device=values.device)[:LOCAL_EXAMPLES]
    centred, unseen = values[some] - values.mean(0), turns[some] % FOLDS == 0
    halves, share = (
        [centred[rows].T.contiguous() for rows in (~unseen, unseen)],
        unseen.double().mean(),
    )

    def covariances(index: Tensor) -> Tensor:
        ridge, target = noise[index].double().square().diag_embed(), smooth(index)
        near = (half[index].double() for half in halves)
        own, other = (part @ part.mT / part.shape[-1] + ridge for part in near)
        weights, sd = conditionals(torch.stack([own.lerp(target, s) for s in SHRINKAGES]))
        error = torch.cat([-weights, torch.ones_like(sd)[..., None]], -1) / sd[..., None]
        losses = torch.einsum("sri,rij,srj->sr", error, other, error) / 2 + sd.log()
        shrinkage = SHRINKAGES[int(losses.sum(1).nan_to_num(torch.inf).argmin())]
        return own.lerp(other, share).lerp(target, shrinkage)

    return covariances
