"""The best Gaussian for a set of functions, from which the flow starts."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.factor import DenseFactor, Factor
from pyro_opflow.flows.sparse import SparseFactor, conditionals, neighbour_count
from pyro_opflow.training.validation import shuffled

SHRINKAGES = (0.0, 0.003, 0.03, 0.1, 0.3, 0.6, 0.85, 1.0)
FOLDS, ENOUGH_VALIDATION = 5, 200_000  # Folds stop once they have scored this many values.
LOCAL_EXAMPLES = 4000
FIRST_LOCAL, LOCAL_GAIN = 16, 0.02  # A turn in the order; and nats for each value.
PIVOTS, FAINT, COHERENT = 12, 1e-3, 0.15


def covariance_of(values: Tensor) -> Tensor:
    mean = values.mean(0, dtype=torch.float64)
    return sum((b - mean).T @ (b - mean) for b in values.split(2048)) / (len(values) - 1)  # type: ignore[return-value]


def pivots_first(values: Tensor, candidates: Tensor) -> Tensor:
    """An order of the columns that starts with a few pivots, chosen among the `candidates`.

    Each pivot explains most of the variance that the earlier ones leave.
    """
    order = torch.arange(values.shape[1], device=values.device)
    covariance = covariance_of(values[:: max(1, len(values) // 4000)])
    first: list[int] = []
    for _ in range(min(PIVOTS, len(order) // 2)):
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


def factor_of(
    values: Tensor,
    sites: Tensor,
    noise: Tensor,
    kinds: Tensor,
    edges: list[int],
    lengthscale: Tensor,
    neighbours: int,
    for_flow: bool,
) -> Factor:
    """`best_factor` up to the first of the `edges`. Later values follow their `neighbours`."""
    head = slice(edges[0])
    tril = best_factor(values[:, head], sites[head], noise[head], kinds, for_flow).to(values)
    if len(edges) == 1:
        return DenseFactor(tril)
    covariances = local_covariances(values, sites, noise, kinds)
    positions = sites[:, 1:] / lengthscale.to(sites)
    return SparseFactor.of(tril, positions, edges, neighbours, covariances)


def best_factor(
    values: Tensor, sites: Tensor, noise: Tensor, kinds: Tensor, for_flow: bool
) -> Tensor:
    """The Cholesky factor for `values` plus white `noise`; columns are in coarse-to-fine order.

    Each level's distribution given the coarser ones comes from the sample covariance, shrunk
    toward a smooth one by cross-validation. Few examples settle the coarse levels, while the
    fine ones, with many more coefficients, lean on the kernel.

    :param for_flow: A flow scales each function's innovations, so calm functions count as much as
        wild ones. To them the weights of far values may be mere noise, and a fine level then
        follows its nearest neighbours alone.
    """
    size, ridge = values.shape[1], noise.double().square().diag()
    covariance, near = covariance_of(values) + ridge, _nearest_earlier(sites)
    smooth = smooth_covariance(values, sites, noise)(torch.arange(size, device=values.device))
    families: list[Any] = [_dense_rows]
    if for_flow and size > FIRST_LOCAL:
        families.append(partial(_local_rows, near=near))
    # By family, shrinkage and value: squared innovations, log sd, and a loss that no scale sways.
    squares, logs, sizes = covariance.new_zeros(3, len(families), len(SHRINKAGES), size)
    fold = shuffled(kinds) % FOLDS
    folds = min(int(fold.max()) + 1, math.ceil(ENOUGH_VALIDATION * FOLDS / values.numel()))
    for number in range(folds):
        learning, unseen = values[fold != number], values[fold == number][:4000]
        own = covariance_of(learning) + ridge
        unseen = unseen.double() - learning.mean(0) + noise * torch.randn_like(unseen)
        for (i, family), (j, shrinkage) in product(enumerate(families), enumerate(SHRINKAGES)):
            white, sd = family(own.lerp(smooth, shrinkage), unseen.T)
            squares[i, j] += white.square().mean(1) / folds
            logs[i, j] += sd.log() / folds
            errors = (white * sd[:, None]).square() + ridge.diag()[:, None]
            sizes[i, j] += errors.log().mean(1) / 2

    # Row i of the inverse factor is the conditional distribution of value i.
    inverse, eye = torch.zeros_like(covariance), torch.eye(size).to(covariance)
    for level in levels(size):
        # A regression on more values than there are examples understates its own errors.
        seen, mean_square = slice(level.stop), squares[..., level].mean(-1)
        widening = mean_square.clamp(min=1)
        best = ((mean_square / widening + widening.log()) / 2 + logs[..., level].mean(-1)).argmin(1)
        errors = sizes[range(len(best)), best, level].mean(1) / folds
        choice = int(level.start >= FIRST_LOCAL and errors[-1] < errors[0] - LOCAL_GAIN)
        own = covariance[seen, seen].lerp(smooth[seen, seen], SHRINKAGES[int(best[choice])])
        inverse[level, seen] = families[choice](own, eye[seen, seen])[0][level]
        inverse[level] /= widening[choice, best[choice]].sqrt()
    return torch.linalg.solve_triangular(inverse, eye, upper=False)


def _dense_rows(covariance: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The innovation of each value of some `columns`, given all earlier ones; and its sd."""
    tril = torch.linalg.cholesky(covariance)
    return torch.linalg.solve_triangular(tril, columns, upper=False), tril.diagonal()


def _local_rows(covariance: Tensor, columns: Tensor, near: Tensor) -> tuple[Tensor, Tensor]:
    """As `_dense_rows`, but each value is given only those that are `near` it."""
    own = torch.arange(len(covariance), device=near.device)[:, None]
    index = torch.cat([near[: len(own)], own], 1)
    index, present = index.clamp(min=0), index >= 0
    weights, sd = conditionals(covariance[index[..., None], index[:, None]], present)
    means = sum(weight[:, None] * columns[i] for weight, i in zip(weights.T, index.T, strict=False))
    return (columns - means) / sd[:, None], sd


def _nearest_earlier(sites: Tensor) -> Tensor:
    """The few nearest earlier values of each value, with -1 where there are too few."""
    count = neighbour_count(sites.shape[1] - 1, len(sites[:, 0].unique())) // 3
    distances = torch.cdist(sites[:, 1:], sites[:, 1:])
    distances += torch.full_like(distances, torch.inf).triu()
    distances, index = distances.sort(stable=True)
    return index.where(distances.isfinite(), -1)[:, :count]


def local_covariances(
    values: Tensor, sites: Tensor, noise: Tensor, kinds: Tensor
) -> Callable[[Tensor], Tensor]:
    """For a sparse factor: those of rows of indices, shrunk so as to predict each row's last."""
    smooth, turns = smooth_covariance(values, sites, noise), shuffled(kinds)
    some = torch.randperm(len(values), device=values.device)[:LOCAL_EXAMPLES]
    centred, unseen = values[some] - values.mean(0), turns[some] % FOLDS == 0
    halves = [centred[rows].T.contiguous() for rows in (~unseen, unseen)]
    share = unseen.double().mean()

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
