"""From gappy, noisy or scattered examples to complete functions without their noise.

A Gaussian is fitted to the readings, by EM from the likeliest Matérn process, for as long as
held-out functions grow likelier. Each example is then replaced by draws from its posterior.
"""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.domains.kernels import likeliest, matern
from pyro_opflow.training.examples import Examples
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


class Model(NamedTuple):
    mean: Tensor
    covariance: Tensor
    noise: Tensor  # A variance for each value.


def complete(examples: Examples, noise: Tensor | None, held_out: Tensor) -> tuple[Tensor, Tensor]:
    """Draws of the examples, ``(copy, function, value)``, and each channel's noise.

    :param noise: Each channel's sd, or None to infer it.
    """
    points, by_channel = examples.grid.size, examples.values.double().split(examples.grid.size, 1)
    seen = [channel[~channel.isnan()] for channel in by_channel]
    loc, scale = (torch.stack([f(values) for values in seen]) for f in (torch.mean, torch.std))
    scale = usable(scale, loc)
    known = torch.zeros_like(scale) if noise is None else (noise.to(scale) / scale).square()
    # Between grid points a function is not quite linear, which acts as more noise.
    infers = noise is None or examples.scattered is not None
    loc, scale, known = (part.repeat_interleave(points) for part in (loc, scale, known))
    standard = examples.rescaled(loc, scale)

    start, least = _start(standard, known, infers)
    model = _maximise(standard, start, held_out, least if infers else None)
    copies = min(max(ENOUGH_FUNCTIONS // len(examples.values), 1), MAX_COPIES)
    rows = torch.arange(len(held_out), device=held_out.device)
    copies = min(copies, math.ceil(MAX_OPERATIONS / affordable(standard, rows, math.inf)[1]))
    root = root_of(model.covariance)
    draws = examples.values.new_empty(copies, *examples.values.shape, dtype=torch.float64)
    for part, readings in batches(standard, rows):
        for copy in draws:
            free = model.mean + torch.randn_like(copy[part]) @ root.T
            copy[part] = loc + scale * condition(readings, free, model.covariance, model.noise)
    if not infers:  # Exact readings are kept, and so are their floor and ceiling.
        low, high = (
            torch.stack([f(v) for v in seen]).repeat_interleave(points)
            for f in (torch.min, torch.max)
        )
        exact = draws.clamp(low, high).where(examples.values.isnan(), examples.values)
        draws = exact.where(known == 0, draws)
    return draws, (scale * (model.noise if infers else known).sqrt())[::points]


def _start(examples: Examples, known: Tensor, infers: bool) -> tuple[Model, Tensor]:
    """Independent Matérn channels; and the least noise, which gives exact zeros a density."""
    points, blocks, whites = examples.grid.unit_points.to(known), [], []
    for channel, noise in enumerate(known[:: len(points)]):
        logs, nu = _likeliest_kernel(examples, channel, noise)
        variance, white = logs[-2:].exp()
        nugget = 1e-9 * variance + (0 if infers else white)
        eye = torch.eye(len(points)).to(points)
        blocks.append(variance * matern(points, logs[:-2].exp(), nu) + nugget * eye)
        whites.append(white * infers)
    unexplained = torch.stack([torch.linalg.inv(b).diagonal().median().rsqrt() for b in blocks])
    least = (NOISE_SHARE * unexplained).clamp(MIN_NOISE, MAX_NOISE).square()
    least = known.maximum(least.repeat_interleave(len(points)))
    noise = least + torch.stack(whites).repeat_interleave(len(points))
    return Model(0 * known, torch.block_diag(*blocks), noise), least


def _likeliest_kernel(examples: Examples, channel: int, noise: Tensor) -> tuple[Tensor, float]:
    """The logs of the length scales, the variance and the white variance; and the smoothness."""
    grid, has_any = (
        examples.grid,
        ~examples.values.chunk(examples.channel_count, 1)[channel].isnan(),
    )
    rows = has_any.any(1).nonzero()[:, 0]
    most = min(KERNEL_READINGS, int(examples.counts.max()))
    rows = rows[torch.randperm(len(rows), device=rows.device)[: KERNEL_NUMBERS // most**2]]
    readings = examples.readings(rows)
    present = readings.present & (readings.corners[..., 0] // grid.size == channel)
    around = grid.unit_points.to(noise)[readings.corners % grid.size]
    places = (readings.weights[..., None] * around).sum(2)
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


def _maximise(examples: Examples, start: Model, held_out: Tensor, least: Tensor | None) -> Model:
    """EM on all the examples, for as many rounds as suited the held-out ones."""
    rows, cost = affordable(examples, (~held_out).nonzero()[:, 0], ROUND_OPERATIONS)
    unseen = affordable(examples, held_out.nonzero()[:, 0], ROUND_OPERATIONS)[0]
    rounds = min(MAX_ROUNDS, max(math.ceil(MAX_OPERATIONS / cost), PATIENCE))
    best, best_score = 0, -math.inf
    for done, model in enumerate(islice(_improvements(examples, rows, start, least), rounds)):
        score = sum(float(log_density(r, *model).sum()) for _, r in batches(examples, unseen))
        if score > best_score:
            best, best_score = done, score
        if done - best >= PATIENCE:
            break
    return next(
        islice(_improvements(examples, torch.cat([rows, unseen]), start, least), best, None)
    )


def _improvements(
    examples: Examples, rows: Tensor, model: Model, least: Tensor | None
) -> Iterator[Model]:
    """EM, from short steps to full ones. The noise is learned too if it has a `least` value."""
    shape, listed = (examples.channel_count, examples.grid.size), examples.listed()
    channels = listed.corners[torch.isin(listed.function, rows), 0] // shape[1]
    counts = channels.bincount(minlength=shape[0]).clamp(min=1)
    for done in count():
        yield model
        leaves = [part.detach().requires_grad_() for part in model]
        for _, readings in batches(examples, rows):
            log_density(readings, *leaves).sum().backward()
        to_mean, to_covariance, to_noise = (leaf.grad for leaf in leaves)
        assert to_mean is not None and to_covariance is not None and to_noise is not None
        (mean, covariance, noise), step = model, min(0.1 * 1.5**done, 1)
        shift = covariance @ to_mean / len(rows)
        change = covariance @ to_covariance @ covariance / len(rows)
        covariance = covariance + step * (change + change.T - shift.outer(shift))
        if least is not None:
            growth = 2 * (noise * to_noise).view(shape).sum(1) / counts
            noise = (
                noise * (1 + step * growth.clamp(min=-0.9).repeat_interleave(shape[1]))
            ).maximum(least)
        model = Model(mean + step * shift, covariance, noise)
