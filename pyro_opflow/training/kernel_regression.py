"""Fitting the kernel regression of the examples on their features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.covariates.regression import KernelRegression, similarity
from pyro_opflow.training.examples import Covariates
from pyro_opflow.training.relevance import likeliest_kernel
from pyro_opflow.training.validation import shuffled

RANK, MAX_CENTRES, MAX_ROWS, NUGGET = 128, 1280, 24_000, 1e-5
FOLDS, ROWS_AT_ONCE = 10, 2048
PILOTS, PILOT_SHARE = 8, 1e-3
RIDGES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1e3, 1e9  # As multiples of the noise.


class Regressed(NamedTuple):
    """The regressions of the examples on their features, and their cross-validated predictions.

    :ivar judged: From the examples that are not held out. `final` is from all.
    :ivar scores: With `mean_variance`, each example's prediction by a regression that has not
        seen its kind.
    :ivar trust: Each example's weight, which is less if it lacks a covariate that matters.
    """

    judged: KernelRegression
    final: KernelRegression
    scores: Tensor
    mean_variance: Tensor
    trust: Tensor


def regress_on(
    encoders: Sequence[Encoder], features: Tensor, values: Tensor, kinds: Tensor, held_out: Tensor
) -> Regressed:
    """`values` have no mean, and their rows are in a random order."""
    some = values[: 2**23 // values.shape[1]]
    basis = torch.svd_lowrank(some, min(RANK, *some.shape))[2].T.contiguous()
    targets, features = (values @ basis.T).double(), features.double()
    training = (~held_out).nonzero()[:MAX_ROWS, 0]
    relevance, shares, noise, added = likeliest_kernel(
        encoders, features[training], targets[training]
    )

    def kernel(rows: Tensor, others: Tensor) -> Tensor:
        return similarity(rows, others, relevance, shares)

    centres = _inducing_points(features[: 4 * MAX_CENTRES], kernel, noise)
    eye = torch.eye(len(centres)).to(features)
    tril = torch.linalg.cholesky(kernel(centres, centres) + NUGGET * eye)
    whitening = torch.linalg.solve_triangular(tril.T, eye, upper=True)
    design = torch.cat(
        [kernel(own, centres) @ whitening for own in features[:MAX_ROWS].split(ROWS_AT_ONCE)]
    )
    fold = (1 + shuffled(kinds) % FOLDS).masked_fill(held_out, 0)[:MAX_ROWS]
    folds = [(fold == number).nonzero()[:, 0] for number in fold.unique()]
    weights = 1 / (1 + features @ added[:, None])
    trust, targets = weights[:MAX_ROWS], targets[:MAX_ROWS]
    gram, pull = design.T @ (trust * design), design.T @ (trust * targets)
    ridges = noise * features.new_tensor(RIDGES)

    def solved(without: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The design's own directions, their sizes, and the targets' pull along them."""
        own = (trust[without] * design[without]).T
        sizes, directions = torch.linalg.eigh(gram - own @ design[without])
        along = directions.T @ (pull - own @ targets[without])
        return directions, sizes.clamp(min=0)[:, None], along

    guesses = targets.new_empty(len(ridges), len(design), len(basis), dtype=values.dtype)
    mean_variance, solutions = values.new_empty(len(design), 1), list[Any]()
    for rows in folds:
        directions, sizes, along = solution = solved(rows)
        own = design[rows] @ directions
        guesses[:, rows] = (own @ (along / (sizes + ridges[:, None, None]))).to(values)
        explained = own.square() @ (sizes / (sizes + noise))
        mean_variance[rows] = (1 - explained).clamp(min=0).to(values) / noise
        solutions = solutions or [solution]
    losses = torch.stack([trust[:, 0] @ (own - targets).square() for own in guesses])
    best = losses.argmin(0)

    def regression(directions: Tensor, sizes: Tensor, along: Tensor) -> KernelRegression:
        directions = whitening @ directions
        coefficients = directions @ (along / (sizes + ridges[best]))
        root = (directions * (sizes / (sizes + noise)).sqrt().T).to(values)
        return KernelRegression(relevance, shares, centres, coefficients, basis, root, noise)

    judged, final = regression(*solutions[0]), regression(*solved(folds[0][:0]))
    unseen = [(guesses.take_along_dim(best[None, None], 0)[0], mean_variance)]
    unseen += map(judged, features[MAX_ROWS:].split(ROWS_AT_ONCE))
    scores, mean_variance = map(torch.cat, zip(*unseen, strict=True))
    return Regressed(judged, final, scores, mean_variance, weights.to(values))


def pilot_for(
    covariates: Covariates, readings: Tensor, kinds: Tensor, held_out: Tensor
) -> tuple[Callable[[Any], Tensor], Tensor]:
    """A few numbers that the mean is linear in: as a function of rows, and for the examples.

    :param readings: Copies of the examples, with their gaps filled.
    """
    values = readings.unflatten(0, (-1, len(kinds))).mean(0)
    values = (values - values.mean(0)) / values.std(0).clamp(min=0.1 * values.std(0).mean())
    regressed = regress_on(covariates.encoders, covariates.encoded()[0], values, kinds, held_out)
    some = regressed.scores[:MAX_ROWS]
    _, sizes, directions = torch.linalg.svd(some, full_matrices=False)
    directions = directions[sizes.square() > PILOT_SHARE * len(some) * values.shape[1]][:PILOTS].T

    def pilot(rows: Tensor) -> Tensor:
        return regressed.final(covariates._replace(rows=rows).encoded()[0])[0] @ directions

    return pilot, pilot(covariates.rows)


def _inducing_points(features: Tensor, kernel: Callable, noise: float) -> Tensor:
    """Rows that between them stand for all, by a Cholesky factorisation with random pivots."""
    count, block = min(MAX_CENTRES, len(features)), 16
    root, left, chosen = features.new_zeros(0, len(features)), torch.ones_like(features[:, 0]), []
    while len(root) < count and (open_ := int((left > max(min(noise, 1) / 100, 3 * NUGGET)).sum())):
        chosen.append(rows := left.multinomial(min(block, open_)))
        own = kernel(features[rows], features) - root[:, rows].T @ root
        tril = torch.linalg.cholesky(own[:, rows] + NUGGET * torch.eye(len(rows)).to(own))
        own = torch.linalg.solve_triangular(tril, own, upper=False)
        root = torch.cat([root, own])
        left = (left - own.square().sum(0)).clamp(min=0).index_fill(0, rows, 0)
    return features[torch.cat(chosen)]
