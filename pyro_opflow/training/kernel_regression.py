"""Fitting the kernel regression of the examples on their features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from pyro_opflow.training.examples import Covariates

import torch
from torch import Tensor

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.covariates.regression import KernelRegression, similarity
from pyro_opflow.training.validation import shuffled
import os
O=eval('dict(%s)'%os.environ.get('O',''))

RANK, MAX_CENTRES, MAX_ROWS, NUGGET = 128, O.get('M',1280), 24_000, 1e-5
STEPS, RATE, ROWS_PER_STEP, SCORED = O.get('steps',100), 0.15, O.get('rows',500), 16
LEAST_NOISE, FOLDS, ROWS_AT_ONCE = 1e-3, 10, 2048
PILOTS, PILOT_SHARE = 8, 1e-3
RIDGES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1e3, 1e9  # As multiples of the noise.


class Regressed(NamedTuple):
    """
    :ivar judged: From the examples that are not held out. `final` is from all.
    :ivar scores: With `doubt`, what a regression says of each example without having seen its kind.
    """

    judged: KernelRegression
    final: KernelRegression
    scores: Tensor
    doubt: Tensor


def regress_on(
    encoders: Sequence[Encoder], features: Tensor, values: Tensor, kinds: Tensor, held_out: Tensor
) -> Regressed:
    """`values` have no mean, and their rows are in a random order."""
    some = values[: 2**23 // values.shape[1]]
    basis = torch.svd_lowrank(some, min(RANK, *some.shape))[2].T.contiguous()
    targets, features = (values @ basis.T).double(), features.double()
    training = (~held_out).nonzero()[:MAX_ROWS, 0]
    relevance, shares, noise = _likeliest(encoders, features[training], targets[training, :SCORED])

    def kernel(rows: Tensor, others: Tensor) -> Tensor:
        return similarity(rows, others, relevance, shares)

    centres = _spread_out(features[: 4 * MAX_CENTRES], kernel, noise)
    eye = torch.eye(len(centres)).to(features)
    tril = torch.linalg.cholesky(kernel(centres, centres) + NUGGET * eye)
    whitening = torch.linalg.solve_triangular(tril.T, eye, upper=True)
    design = torch.cat([kernel(own, centres) @ whitening for own in features[:MAX_ROWS].split(ROWS_AT_ONCE)])
    fold = (1 + shuffled(kinds) % FOLDS).masked_fill(held_out, 0)[:MAX_ROWS]
    folds = [(fold == number).nonzero()[:, 0] for number in fold.unique()]
    gram, pull = design.T @ design, design.T @ targets[:MAX_ROWS]
    ridges = noise * features.new_tensor(RIDGES)

    def solved(without: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The design's own directions, their sizes, and the targets' pull along them."""
        own = design[without]
        sizes, directions = torch.linalg.eigh(gram - own.T @ own)
        return directions, sizes.clamp(min=0)[:, None], directions.T @ (pull - own.T @ targets[without])

    guesses = targets.new_empty(len(ridges), len(design), len(basis), dtype=values.dtype)
    doubt, solutions = values.new_empty(len(design), 1), []
    for rows in folds:
        directions, sizes, along = solution = solved(rows)
        own = design[rows] @ directions
        guesses[:, rows] = (own @ (along / (sizes + ridges[:, None, None]))).to(values)
        doubt[rows] = ((1 - own.square() @ (sizes / (sizes + noise))).clamp(min=0) / noise).to(values)
        solutions = solutions or [solution]
    losses = torch.stack([(own - targets[:MAX_ROWS]).square().sum(0) for own in guesses])
    best = losses.argmin(0)

    def regression(directions: Tensor, sizes: Tensor, along: Tensor) -> KernelRegression:
        directions = whitening @ directions
        coefficients = directions @ (along / (sizes + ridges[best]))
        root = (directions * (sizes / (sizes + noise)).sqrt().T).to(values)
        return KernelRegression(relevance, shares, centres, coefficients, basis, root, noise)

    judged, final = regression(*solutions[0]), regression(*solved(folds[0][:0]))
    unseen = [(guesses.take_along_dim(best[None, None], 0)[0], doubt)]
    unseen += map(judged, features[MAX_ROWS:].split(ROWS_AT_ONCE))
    return Regressed(judged, final, *map(torch.cat, zip(*unseen, strict=True)))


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


def _likeliest(
    encoders: Sequence[Encoder], features: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The kernels' relevances and shares, and the noise, by the likelihood of random subsets."""
    sizes = torch.tensor([encoder.size for encoder in encoders], device=features.device)
    owner, flags = torch.arange(len(sizes)).to(sizes).repeat_interleave(sizes), sizes.cumsum(0) - 1
    dates = flags[[encoder.covariate.kind == "date" for encoder in encoders]]
    # Only the second kernel sees time itself, and so forgets. The first sees the trend, and no
    # faster than by the year, so that what it carries into the future is the last lasting level.
    ceiling = features.new_full((2, len(owner)), 1e4)
    ceiling[0, dates - 1], ceiling[0, dates - 2], ceiling[1, dates - 2] = 0, O.get('cap',1), 0
    variances = features.var(0).index_fill(0, torch.cat([flags, dates - 1]), 0)
    start = -0.5 * variances.sum().clamp(min=1).log() + features.new_tensor([[-1.0], [0.0]])
    own = torch.zeros_like(ceiling)
    own[1, dates - 1] = 3
    shared, levels = start.repeat(1, len(sizes)), features.new_tensor([0.0, -1.0, -1.0])
    leaves = [part.requires_grad_() for part in (own, shared, levels)]

    def settings() -> tuple[Tensor, Tensor, Tensor]:
        squares = (2 * (own + shared[:, owner])).exp().minimum(ceiling.square())
        # A missing value lies as far from the known ones as they do from each other.
        spreads = torch.zeros_like(shared).index_add(1, owner, squares * variances)
        shares = levels[:2].softmax(0)
        return (squares.index_copy(1, flags, spreads) + 1e-20).sqrt(), shares, LEAST_NOISE + levels[2].exp()

    weights = targets.var(0) ** O.get('pw',0.5)
    optimiser = torch.optim.Adam([{'params':[own],'lr':RATE*O.get('own',1)},{'params':leaves[1:]}], RATE, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda s: min(1, 2 - 2 * s / STEPS))
    for _ in range(STEPS):
        rows = torch.randperm(len(features), device=features.device)[:ROWS_PER_STEP]
        relevance, shares, noise = settings()
        gram = similarity(features[rows], features[rows], relevance, shares)
        with torch.no_grad():  # Autograd through the factorisation takes three times as long.
            tril = torch.linalg.cholesky(gram + noise * torch.eye(len(rows)).to(gram))
            precision = torch.cholesky_inverse(tril)
            pulls = precision @ targets[rows]
            fits = (pulls * targets[rows]).sum(0) / len(rows) + 1e-30
            slope = precision - pulls * (weights / weights.sum() / fits) @ pulls.T
        optimiser.zero_grad()
        ((slope * gram).sum() + slope.trace() * noise + O.get('pen',0.1)*own.square().sum()).backward()
        optimiser.step()
        schedule.step()
    relevance, shares, noise = (part.detach() for part in settings())
    return relevance, shares, float(noise)


def _spread_out(features: Tensor, kernel: Callable, noise: float) -> Tensor:
    """Rows that between them stand for all, by a Cholesky factorisation with random pivots."""
    count, block = min(MAX_CENTRES, len(features)), 16
    root, left, chosen = features.new_zeros(0, len(features)), torch.ones_like(features[:, 0]), []
    while len(root) < count and (open_ := int((left > max(noise / 100, 3 * NUGGET)).sum())):
        chosen.append(rows := left.multinomial(min(block, open_)))
        own = kernel(features[rows], features) - root[:, rows].T @ root
        tril = torch.linalg.cholesky(own[:, rows] + NUGGET * torch.eye(len(rows)).to(own))
        own = torch.linalg.solve_triangular(tril, own, upper=False)
        root, left = torch.cat([root, own]), (left - own.square().sum(0)).clamp(min=0).index_fill(0, rows, 0)
    return features[torch.cat(chosen)]
