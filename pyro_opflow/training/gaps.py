"""From gappy, noisy or scattered examples to complete functions without their noise.

A Gaussian is fitted to the readings, by EM from the likeliest Matérn process, for as long as
held-out functions grow likelier. Each example is then replaced by draws from its posterior.
Large functions have a method of their own, in `sparse_gaps`.
"""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.domains.sizes import MAX_DENSE
from pyro_opflow.flows.sparse import DENSE_HEAD
from pyro_opflow.training.marginal import (
    affordable,
    batches,
    condition,
    log_density,
    root_of,
)
from pyro_opflow.training.scaling import training_noise, usable
from pyro_opflow.training.sparse_gaps import Completion
from pyro_opflow.training.start import fit_matern

MAX_ROUNDS, PATIENCE = 200, 8
ROUND_OPERATIONS, MAX_OPERATIONS = 1e10, 1e11
ENOUGH_FUNCTIONS, MAX_COPIES = 4000, 10
FEW_FUNCTIONS, LARGE_VALUES = 300, 2**21  # In a round of EM; and in all copies of large ones.
MOSTLY_DRAWN = 0.2  # With a smaller share of gaps, a function needs fewer copies.


class Model(NamedTuple):
    """The Gaussian that EM fits to the readings.

    Readings between grid points have the learned `noise`, and the others have the `least`.
    Both are a variance for each value. If it `infers`, all readings have the learned noise.
    Each function's mean is its row of the `design` times the `coefficients`.
    """

    coefficients: Tensor
    covariance: Tensor
    noise: Tensor
    least: Tensor
    infers: bool
    design: Tensor

    def mean(self, rows: Tensor) -> Tensor:
        return self.design[rows] @ self.coefficients

    def errors(self, readings: Readings) -> tuple[Readings, Tensor]:
        if self.infers or len(readings.stencil.corners) == 1:
            return readings, self.noise if self.infers else self.least
        extra = (self.noise - self.least)[readings.stencil.corners[0]]
        return readings._replace(missed=extra * readings.stencil.off_grid), self.least

    def log_density(self, rows: Tensor, readings: Readings) -> Tensor:
        readings, noise = self.errors(readings)
        return log_density(readings, self.mean(rows), self.covariance, noise).sum()


def complete(
    observations: Observations, noise: Tensor | None, held_out: Tensor, design: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Draws of the functions, ``(copy, function, value)``, and each channel's noise.

    :param noise: Each channel's sd, or None to infer it.
    :param design: ``(function, number)``: what the mean is linear in, if it follows covariates.
    """
    points, values = observations.grid.size, observations.values
    seen = (own[~own.isnan()].double() for own in observations.nearest.split(points, 1))
    figures = [torch.stack([own.mean(), own.std(), own.min(), own.max()]) for own in seen]
    loc, scale, low, high = torch.stack(figures).T.repeat_interleave(points, 1)
    scale = usable(scale, loc)
    known = 0 * scale if noise is None else (noise.to(scale).repeat_interleave(points) / scale) ** 2
    # Between grid points a function is not quite linear, which acts as more noise. If few
    # readings lie there, only they get it.
    between = observations.others.stencil.off_grid.sum()
    infers = noise is None or bool(2 * between > observations.counts.sum())
    standard = observations.rescaled(loc, scale)
    ones = known.new_ones(len(values), 1)
    design = ones if design is None else torch.cat([ones, design], 1)
    design = torch.linalg.qr(design).Q * len(design) ** 0.5
    rows, exact = torch.arange(len(values), device=values.device), (known == 0) & (not infers)
    unsure = float((values.isnan() | ~exact).sum() / values.numel())
    wanted = min(
        math.ceil(MAX_COPIES * min(unsure / MOSTLY_DRAWN, 1)), ENOUGH_FUNCTIONS // len(rows)
    )
    if _is_large(standard, rows):
        copies = max(min(wanted, LARGE_VALUES // values.numel()), 1)
        with torch.device("cpu"):
            completion = Completion(
                standard.to(torch.device("cpu")), known.cpu(), design.cpu(), infers
            )
            draws, variances = (own.to(scale) for own in completion.run(copies))
    else:
        affords = math.ceil(MAX_OPERATIONS / affordable(standard, rows, math.inf)[1])
        model = _maximise(standard, _start(standard, known, infers, design), held_out)
        draws = _drawn(standard, model, max(min(wanted, affords), 1))
        variances = (model.noise if infers else known)[::points]
    # Exact readings are kept, and so is their range.
    draws = draws.mul_(scale).add_(loc)
    draws = draws.clamp_(low.where(exact, -torch.inf), high.where(exact, torch.inf))
    return draws.where(values.isnan() | ~exact, values), scale[::points] * variances.sqrt()


def _is_large(observations: Observations, rows: Tensor) -> bool:
    """Whether a round of EM with a dense covariance could afford only a few functions."""
    if not DENSE_HEAD < observations.size <= MAX_DENSE:
        return observations.size > MAX_DENSE
    return len(affordable(observations, rows, ROUND_OPERATIONS)[0]) < min(len(rows), FEW_FUNCTIONS)


def _drawn(observations: Observations, model: Model, copies: int) -> Tensor:
    root, values = root_of(model.covariance), observations.values
    draws = values.new_empty(copies, *values.shape, dtype=torch.float64)
    for part, readings in batches(observations, torch.arange(len(values), device=values.device)):
        readings, errors = model.errors(readings)
        for copy in draws:
            free = model.mean(part) + torch.randn_like(copy[part]) @ root.T
            copy[part] = condition(readings, free, model.covariance, errors)
    return draws


def _start(observations: Observations, known: Tensor, infers: bool, design: Tensor) -> Model:
    """Independent Matérn channels. Some noise is kept, which gives exact zeros a density."""
    points = observations.grid.unit_points.to(known)
    fits = [fit_matern(observations, *own) for own in enumerate(known[:: len(points)])]
    eye = torch.eye(len(points)).to(points)
    blocks = [fit.covariance(points) + fit.nugget(infers) * eye for fit in fits]
    unexplained = torch.stack([torch.linalg.inv(b).diagonal().median().rsqrt() for b in blocks])
    least = training_noise(unexplained).square()
    least = known.maximum(least.repeat_interleave(len(points)))
    noise = least + torch.stack([fit.white for fit in fits]).repeat_interleave(len(points))
    coefficients = known.new_zeros(design.shape[1], len(known))
    return Model(coefficients, torch.block_diag(*blocks), noise, least, infers, design)


def _maximise(observations: Observations, start: Model, held_out: Tensor) -> Model:
    """EM on all the functions, for as many rounds as suited the held-out ones."""
    rows, cost = affordable(observations, (~held_out).nonzero()[:, 0], ROUND_OPERATIONS)
    unseen = affordable(observations, held_out.nonzero()[:, 0], ROUND_OPERATIONS)[0]
    rounds = min(MAX_ROUNDS, max(math.ceil(MAX_OPERATIONS / cost), PATIENCE))
    best, best_score = 0, -math.inf
    for done, model in enumerate(islice(_improvements(observations, rows, start), rounds)):
        score = sum(float(model.log_density(*own)) for own in batches(observations, unseen))
        if score > best_score:
            best, best_score = done, score
        if done - best >= PATIENCE:
            break
    return next(islice(_improvements(observations, torch.cat([rows, unseen]), start), best, None))


def _improvements(observations: Observations, rows: Tensor, model: Model) -> Iterator[Model]:
    """EM, from short steps to full ones."""
    shape, own = (observations.channel_count, observations.grid.size), observations.select(rows)
    stencil = (own.listed() if model.infers else own).others.stencil
    channels = stencil.corners[0, stencil.off_grid | model.infers] // shape[1]
    counts = channels.bincount(minlength=shape[0]).clamp(min=1)
    design = model.design[rows]
    moments = design.T @ design / len(rows) + 1e-9 * torch.eye(design.shape[1]).to(design)
    for done in count():
        yield model
        mean, covariance, noise = leaves = [part.detach().requires_grad_() for part in model[:3]]
        trial = model._replace(coefficients=mean, covariance=covariance, noise=noise)
        for batch in batches(observations, rows):
            trial.log_density(*batch).backward()
        to_mean, to_covariance, to_noise = (cast(Tensor, leaf.grad) for leaf in leaves)
        (mean, covariance, noise), step = model[:3], min(0.1 * 1.5**done, 1)
        shift = torch.linalg.solve(moments, to_mean) @ covariance / len(rows)
        change = covariance @ to_covariance @ covariance / len(rows)
        covariance = covariance + step * (change + change.T - shift.T @ moments @ shift)
        if to_noise is not None:
            growth = (2 * (noise * to_noise).view(shape).sum(1) / counts).clamp(min=-0.9)
            noise = (noise * (1 + step * growth.repeat_interleave(shape[1]))).maximum(model.least)
        model = model._replace(coefficients=mean + step * shift, covariance=covariance, noise=noise)
