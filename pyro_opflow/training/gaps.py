"""From gappy, noisy or scattered examples to complete functions without their noise.

A Gaussian is fitted to the readings, by EM from the likeliest Matérn process, for as long as
held-out functions grow likelier. Each example is then replaced by draws from its posterior.
"""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.domains.kernels import likeliest, matern
from pyro_opflow.training.marginal import (
    affordable,
    batches,
    condition,
    gaussian,
    log_density,
    root_of,
)
from pyro_opflow.training.scaling import MAX_NOISE, MIN_NOISE, NOISE_SHARE, usable

KERNEL_READINGS, KERNEL_NUMBERS = 32, 300_000
MAX_ROUNDS, PATIENCE = 200, 8
ROUND_OPERATIONS, MAX_OPERATIONS = 1e10, 1e11
ENOUGH_FUNCTIONS, MAX_COPIES = 4000, 10
MOSTLY_DRAWN = 0.2  # With a smaller share of gaps, a function needs fewer copies.


class Model(NamedTuple):
    """Readings between grid points have the `noise` that is learned, and the others the `least`.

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
    seen = [own[~own.isnan()] for own in observations.nearest.double().split(points, 1)]
    loc, scale, low, high = (
        torch.stack([f(own) for own in seen]).repeat_interleave(points)
        for f in (torch.mean, torch.std, torch.min, torch.max)
    )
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
    model = _maximise(standard, _start(standard, known, infers, design), held_out)

    rows, exact = torch.arange(len(values), device=values.device), (known == 0) & (not infers)
    unsure = float((values.isnan() | ~exact).double().mean())
    affords = math.ceil(MAX_OPERATIONS / affordable(standard, rows, math.inf)[1])
    wanted = math.ceil(MAX_COPIES * min(unsure / MOSTLY_DRAWN, 1))
    copies = max(min(ENOUGH_FUNCTIONS // len(values), wanted, affords), 1)
    root = root_of(model.covariance)
    draws = values.new_empty(copies, *values.shape, dtype=torch.float64)
    for part, readings in batches(standard, rows):
        readings, errors = model.errors(readings)
        for copy in draws:
            free = model.mean(part) + torch.randn_like(copy[part]) @ root.T
            copy[part] = loc + scale * condition(readings, free, model.covariance, errors)
    # Exact readings are kept, and so is their range.
    draws = draws.clamp(low, high).where(values.isnan(), values).where(exact, draws)
    return draws, (scale * (model.noise if infers else known).sqrt())[::points]


def _start(observations: Observations, known: Tensor, infers: bool, design: Tensor) -> Model:
    """Independent Matérn channels. Some noise is kept, which gives exact zeros a density."""
    points, blocks, whites = observations.grid.unit_points.to(known), [], []
    for channel, noise in enumerate(known[:: len(points)]):
        logs, nu = _likeliest_kernel(observations, channel, noise)
        variance, white = logs[-2:].exp()
        nugget = 1e-9 * variance + (0 if infers else white)
        eye = torch.eye(len(points)).to(points)
        blocks.append(variance * matern(points, logs[:-2].exp(), nu) + nugget * eye)
        whites.append(white)
    unexplained = torch.stack([torch.linalg.inv(b).diagonal().median().rsqrt() for b in blocks])
    least = (NOISE_SHARE * unexplained).clamp(MIN_NOISE, MAX_NOISE).square()
    least = known.maximum(least.repeat_interleave(len(points)))
    noise = least + torch.stack(whites).repeat_interleave(len(points))
    coefficients = known.new_zeros(design.shape[1], len(known))
    return Model(coefficients, torch.block_diag(*blocks), noise, least, infers, design)


def _likeliest_kernel(
    observations: Observations, channel: int, noise: Tensor
) -> tuple[Tensor, float]:
    """The logs of the length scales, the variance and the white variance; and the smoothness."""
    grid = observations.grid
    rows = (~observations.nearest.split(grid.size, 1)[channel].isnan()).any(1).nonzero()[:, 0]
    most = min(KERNEL_READINGS, int(observations.counts.max()))
    rows = rows[torch.randperm(len(rows), device=rows.device)[: KERNEL_NUMBERS // most**2]]
    readings = observations.readings(rows)
    corners, weights = readings.stencil
    present = readings.present & (corners[0] // grid.size == channel)
    places = (weights[..., None] * grid.unit_points.to(noise)[corners % grid.size]).sum(0)
    # Readings near a random place show the smoothness, and a few far ones show the range.
    nearness = (places - torch.rand_like(places[:, :1])).norm(dim=-1) ** grid.ndim
    remoteness = (nearness * torch.rand_like(nearness)).where(present, torch.inf)
    chosen = remoteness.argsort(1)[:, :most]
    places = places.take_along_dim(chosen[..., None], 1)
    present = present.gather(1, chosen)
    values = readings.values.gather(1, chosen) * present

    def loss(logs: Tensor, nu: float) -> Tensor:
        logs = logs.to(noise)
        kernel = logs[-2].exp() * matern(places, logs[:-2].exp(), nu)
        white = (noise + logs[-1].exp() + 1e-9 * logs[-2].exp()).where(present, 1).diag_embed()
        return (
            -gaussian(values, kernel * present[:, None] * present[..., None] + white).sum()
            / present.sum()
        )

    logs, nu = likeliest(loss, grid.ndim, [0.0, -4.0], [(-8.0, 5.0), (-20.0, 2.0)])
    return logs.to(noise), nu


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
