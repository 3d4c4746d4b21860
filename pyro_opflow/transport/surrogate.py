"""Gaussian readings that stand in for what the rest of a model says of one site.

They are found from the model's gradients alone. Their values and precisions follow a few other
latents, the *leaders*, such as an offset or a noise.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# The gradient at values of the site, ``(point, ..., n)``, with all else as at these walkers.
Gradient = Callable[[Tensor, Tensor], Tensor]

MAX_NUMBERS = 2**25  # In a design.
TOLERANCE, NEGLIGIBLE = 0.01, 1e-5
BENDS = (0.0, -1.3, 1.3)  # Where a spline of a leader may bend, in its sd.


class Surrogate:
    """The log likelihood ``-Σ precision * (values - design @ x)² / 2`` of a site's values x.

    :param leaders: Their places in a position.
    :param sample: ``(walker, leader)``: their coordinates where the fit was made.
    :param design: ``(..., reading, n)``. If it is empty, each value is read directly.
    :param values: ``(feature, ..., reading)``: coefficients, as `log_precision` holds too.
    """

    def __init__(
        self, leaders: Tensor, sample: Tensor, design: Tensor, values: Tensor, log_precision: Tensor
    ) -> None:
        self.parts = leaders, sample, design, values, log_precision
        self.design, self.values, self.log_precision = design, values, log_precision
        self.leaders, self.sample, self.spline = leaders, sample, _Spline(sample)

    def features(self, position: Tensor) -> Tensor:
        return self.spline(position[:, self.leaders])

    def readings(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Each walker's values and precisions."""
        features = self.features(position)
        log_precision = torch.tensordot(features, self.log_precision, 1).clamp(max=60)
        return torch.tensordot(features, self.values, 1), log_precision.exp()

    @classmethod
    def fit(
        cls, gradient: Gradient, x: Tensor, position: Tensor, leaders: Tensor, dense: bool
    ) -> Surrogate | None:
        """From walkers at `position`, where the site has the values `x`.

        There is none if the model does not read the site, or if the design would be too large.
        """
        walkers, sample = torch.arange(len(x), device=x.device), position[:, leaders]
        gradients = gradient(x, walkers).double().nan_to_num(0, 0, 0)
        read = gradients.flatten(0, -2).any(0).nonzero()[:, 0]
        if not len(read) or (dense and len(read) * x[0].numel() > MAX_NUMBERS):
            return None
        design = dual = gradients.new_empty(0)
        if dense:
            design, dual = _directions(gradient, x, gradients, read, sample)

        def along(matrix: Tensor, vectors: Tensor) -> Tensor:
            vectors = vectors.double().nan_to_num(0, 0, 0)
            return torch.einsum("...ij,w...j->w...i", matrix, vectors) if dense else vectors

        spline = _Spline(sample)
        features, level, projected = spline(sample), along(design, x), along(dual, gradients)
        # One step in all directions at once gives each its curvature, as they are independent.
        spread = level.std(0)
        step = (1 / _positive_fit(features, projected.abs())).clamp(spread / 30, spread)
        step = along(dual.mT if dense else dual, step * torch.randn_like(step).sign()).to(x)
        rise = along(dual, gradient(x - step, walkers) - gradient(x + step, walkers))
        curvature = (rise / along(design, (x + step) - (x - step))).nan_to_num(0, 0, 0)
        precision = _positive_fit(features, curvature)
        is_near = (curvature / precision).log().abs() < 0.7
        wanted = level + projected / torch.where(is_near, curvature, precision)
        values = _regress(features, wanted)
        # What the leaders do not explain of a reading counts as more noise.
        unexplained = _positive_fit(features, (wanted - torch.tensordot(features, values, 1)) ** 2)
        log_precision = _regress(features, -(1 / precision + unexplained).log())
        return cls(leaders, sample, design, values, log_precision)


def is_quadratic(gradient: Gradient, x: Tensor) -> bool:
    """Whether the gradient is linear in the site, which then has one mode given all else."""
    walkers, other = torch.arange(len(x), device=x.device), x.roll(1, 0)
    here, middle, there = (gradient(v, walkers).flatten(1) for v in (x, (x + other) / 2, other))
    size = here.abs() + there.abs()
    bend = (here + there - 2 * middle).abs()
    return bool(size.any() and (bend <= TOLERANCE * (size + 0.01 * size.mean(0))).all())


def _directions(
    gradient: Gradient, x: Tensor, gradients: Tensor, read: Tensor, sample: Tensor
) -> tuple[Tensor, Tensor]:
    """Rows that the model reads independently at a typical walker, and their duals.

    The Hessian comes from central differences, in all functions of a plate at once.
    """
    typical = (sample - sample.median(0).values).square().sum(1).argmin()
    spread, steepness = x.std(0), gradients.abs().median(0).values
    steps, columns = (1 / steepness).to(x).clamp(spread / 10, spread), []
    for chosen in read.split(max(1, min(128, 2**20 // x[0].numel()))):
        unit = one_hot(chosen, x.shape[-1]).view(len(chosen), *[1] * (x.ndim - 2), -1)
        ends = torch.cat([x[typical] - unit * steps, x[typical] + unit * steps])
        behind, ahead = gradient(ends, typical.expand(len(ends)))[..., read].double().chunk(2)
        columns.append((behind - ahead) / (ends[len(chosen) :] - ends[: len(chosen)]).sum(-1, True))
    hessian = torch.cat(columns).nan_to_num(0, 0, 0).movedim(0, -1)
    flat = gradients.any(0)[..., read] & (hessian.diagonal(0, -2, -1) == 0)
    floor = (flat / spread[..., read].square()).nan_to_num(0, 0)
    hessian = hessian + hessian.mT + floor.diag_embed()
    # Uneven scales keep equal eigenvalues from mixing readings that have nothing in common.
    scale = hessian.diagonal(0, -2, -1).abs().sqrt() * (1 + torch.rand_like(hessian[..., 0]))
    inverse = torch.where(scale > 0, 1 / scale, 0)[..., None, :]
    strengths, vectors = torch.linalg.eigh(hessian * inverse * inverse.mT)
    count = max(int((strengths.abs() > NEGLIGIBLE).sum(-1).max()), 1)
    strengths, kept = strengths.abs().topk(count)
    rows = vectors.mT.take_along_dim(kept[..., None], -2) * (strengths > NEGLIGIBLE)[..., None]
    blank = rows.new_zeros(*rows.shape[:-1], x.shape[-1])
    design = blank.index_copy(-1, read, rows * scale[..., None, :])
    return design, blank.index_copy(-1, read, rows * inverse)


class _Spline:
    """Additive splines of the leaders, linear in the tails, and orthonormal on the `sample`."""

    def __init__(self, sample: Tensor) -> None:
        self.centre = sample.double().mean(0)
        self.scale = (sample - self.centre).square().mean(0).sqrt().clamp(min=1e-12)
        self.count = max(len(sample) // 4, 1)
        raw = self._raw(sample)
        gram = raw.T @ raw / len(raw)
        gram.diagonal()[1:] += 1e-9
        self.rotation = torch.linalg.cholesky(gram).inverse().T

    def __call__(self, leaders: Tensor) -> Tensor:
        return self._raw(leaders) @ self.rotation

    def _raw(self, leaders: Tensor) -> Tensor:
        standard = (leaders - self.centre) / self.scale
        bends = [(0.25 + (standard - place).square()).sqrt() for place in BENDS]
        ones = standard.new_ones(len(standard), 1)
        return torch.cat([ones, standard, *bends], 1)[:, : self.count]


def _regress(features: Tensor, y: Tensor) -> Tensor:
    """Least squares, without the coefficients that noise could have made."""
    coefficients = torch.tensordot(features.T, y, 1) / len(y)
    variance = (y - torch.tensordot(features, coefficients, 1)).var(0) / len(y)
    kept = coefficients.square() > 12 * variance
    kept[0] = True
    return coefficients * kept


def _positive_fit(features: Tensor, y: Tensor) -> Tensor:
    """The mean of `y` at each walker, as the exponential of a spline."""
    logs = (y.abs() + 1e-12 * y.abs().mean(0) + 1e-60).log()
    shape = torch.tensordot(features, _regress(features, logs), 1).exp()
    return shape * (y / shape).mean(0).clamp(min=1e-6)
