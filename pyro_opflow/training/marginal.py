"""The density of incomplete, noisy functions under a Gaussian. All tensors are float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations, Readings

NUMBERS_AT_ONCE = 2**22


def sides(observations: Observations) -> Tensor:
    """The size of the matrix to factor for each function: its readings, or its gaps if fewer."""
    counts = observations.counts
    return counts.minimum(observations.size - counts * (observations.other_counts == 0))


def batches(observations: Observations, rows: Tensor) -> Iterator[tuple[Tensor, Readings]]:
    """`rows` in parts that have about as many readings, each in bounded memory."""
    rows, side = rows[observations.counts[rows].argsort(stable=True)], sides(observations)
    forms = ((side < observations.counts) + 2 * (observations.other_counts > 0))[rows]
    for rest in (rows[forms == form] for form in range(4)):
        while len(rest):
            load = side[rest].cummax(0).values.square() + 4 * observations.size
            load = load + observations.size * observations.counts[rest] * (
                observations.counts[rest] > observations.size
            )
            load = load * torch.arange(1, len(rest) + 1, device=rest.device)
            part, rest = rest.tensor_split(
                [max(1, int((load <= NUMBERS_AT_ONCE + 2 * observations.size**2).sum()))]
            )
            yield part, observations.readings(part)


def log_density(readings: Readings, mean: Tensor, covariance: Tensor, noise: Tensor) -> Tensor:
    """The log density of each function's readings, up to a constant.

    `noise` is a variance for each value.
    """
    stencil, values, _ = readings
    corners, weights, _ = stencil
    present, size = readings.present, len(covariance)
    misfit = values - stencil(mean.expand(len(values), size))
    if present.shape[1] > size:  # Then a matrix over the values is the smaller one.
        sd = readings.variances(noise).sqrt()
        design, misfit = stencil.design(size) / sd[..., None], misfit / sd
        pull = design.mT @ misfit[..., None]
        matrix = torch.eye(size).to(sd) + design.mT @ design @ covariance
        freed = (covariance @ pull * torch.linalg.solve(matrix, pull)).sum((1, 2))
        return (freed - misfit.square().sum(1) - matrix.slogdet()[1]) / 2 - sd.log().sum(1)
    if len(corners) > 1 or 2 * present.shape[1] <= size:
        pairs = [*zip(corners, weights, strict=True)]
        gram = sum(
            v[:, :, None] * covariance[i[:, :, None], j[:, None]] * w[:, None]
            for i, v in pairs
            for j, w in pairs
        )
        return gaussian(misfit, gram + readings.variances(noise).diag_embed())

    # Few values are missing, so start from the whole function's density and integrate them out.
    tril = torch.linalg.cholesky(covariance + noise.diag())
    precision = torch.cholesky_inverse(tril)
    whole = misfit.new_zeros(len(values), size).scatter_add(1, corners[0], misfit)
    missing = torch.zeros_like(whole).scatter_add(1, corners[0], weights[0]) == 0
    absent, gaps = missing.double().topk(int(missing.sum(1).max()))
    pull = whole @ precision
    block = precision[gaps[:, :, None], gaps[:, None]] * absent[:, :, None] * absent[:, None]
    own = torch.linalg.cholesky(block + (1 - absent).diag_embed())
    freed = torch.linalg.solve_triangular(
        own, (pull.gather(1, gaps) * absent)[..., None], upper=False
    )
    log_det = tril.diagonal().log().sum() + own.diagonal(0, -2, -1).log().sum(-1)
    return (freed.square().sum((1, 2)) - (whole * pull).sum(1)) / 2 - log_det


def gaussian(misfit: Tensor, covariance: Tensor) -> Tensor:
    tril = torch.linalg.cholesky(covariance)
    white = torch.linalg.solve_triangular(tril, misfit[..., None], upper=False)
    return -white.square().sum((-2, -1)) / 2 - tril.diagonal(0, -2, -1).log().sum(-1)


def root_of(covariance: Tensor) -> Tensor:
    variances, basis = torch.linalg.eigh(covariance)
    return basis * variances.clamp(min=0).sqrt()


@torch.enable_grad()
def condition(readings: Readings, draws: Tensor, covariance: Tensor, noise: Tensor) -> Tensor:
    """Turns one prior draw for each function into a posterior draw, by Matheron's rule."""
    errors = readings.variances(noise).sqrt() * torch.randn_like(readings.values)
    readings = readings._replace(values=readings.values + errors * readings.present)
    leaf = draws.detach().requires_grad_()
    pull = torch.autograd.grad(log_density(readings, leaf, covariance, noise).sum(), leaf)[0]
    return draws + pull @ covariance


def affordable(observations: Observations, rows: Tensor, operations: float) -> tuple[Tensor, float]:
    """A random choice of `rows` whose densities take about that many operations, and their cost."""
    rows = rows[torch.randperm(len(rows), device=rows.device)]
    side = sides(observations)[rows].double()
    dense = side < observations.counts[rows]
    costs = (side**3 + 100 * side**2 + dense * observations.size**2).cumsum(0)
    count = max(int((costs <= operations).sum()), min(len(rows), 16))
    return rows[:count], float(costs[count - 1]) + 3 * observations.size**3
