"""A linear map under which the target looks like a standard normal.

It is fitted to the walkers' positions and gradients, with no Jacobians, so it serves any model.
Tensors are ``(problem, ..., coordinate)``.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_RANK, DENSE_SIZE, MAX_SHARED = 256, 192, 16
MAX_BASIS = 2**18  # Numbers, so that a stretch never costs much more than the model.
UNINFORMED = 0.01  # A direction in which the excess varies less is left alone.
OUTLIER = 3.0


@dataclass(frozen=True)
class Stretch:
    """Scales a few orthonormal directions: `basis` is ``(..., coordinate, direction)``."""

    basis: Tensor
    scale: Tensor

    def __call__(self, x: Tensor, power: int = 1) -> Tensor:
        return x + (x @ self.basis * (self.scale[..., None, :] ** power - 1)) @ self.basis.mT

    @classmethod
    def fit(cls, x: Tensor, slope: Tensor) -> Stretch:
        """From centred samples of a point and of the log density's gradient there.

        The covariance Σ that solves ``Σ Cov(slope) Σ = Cov(x)`` is exact for a Gaussian, however
        the samples are spread. It is found in the directions where `slope` is least like ``-x``.
        """
        dtype, x, slope = x.dtype, x.double(), slope.double()
        count, size = x.shape[-2:]
        rank = max(1, min(size, count // 3, MAX_RANK, max(MAX_BASIS // size, 16)))
        excess = x + slope
        if rank < size:
            _, lengths, span = torch.svd_lowrank(excess, rank, niter=1)
            informed = lengths.square()
        else:
            informed, span = (part.flip(-1) for part in torch.linalg.eigh(excess.mT @ excess))
        span = span[..., : max(int((informed > UNINFORMED).sum(-1).max()), 1)]
        x, slope = x @ span, slope @ span
        spread, steepness = _gram(x), _gram(slope)
        root, inverse_root = _powers(steepness, 0.5, -0.5)
        covariance = inverse_root @ _powers(root @ spread @ root, 0.5)[0] @ inverse_root
        variances, directions = torch.linalg.eigh(covariance)
        return cls((span @ directions).to(dtype), variances.clamp(1e-14, 1e14).sqrt().to(dtype))


@dataclass(frozen=True)
class Blockwise:
    """A `Stretch` for each row of `index`, such as each subject of a plate."""

    index: Tensor
    stretch: Stretch

    def __call__(self, x: Tensor, power: int = 1) -> Tensor:
        rows = self.stretch(x[..., self.index].transpose(1, 2), power).transpose(1, 2)
        return x.index_copy(-1, self.index.flatten(), rows.flatten(-2))

    transposed = __call__


@dataclass(frozen=True)
class Shear:
    """Lets all other coordinates follow the few that the blocks share."""

    shared: Tensor
    response: Tensor

    def __call__(self, x: Tensor, power: int = 1) -> Tensor:
        return x + power * x[..., self.shared] @ self.response

    def transposed(self, slope: Tensor) -> Tensor:
        return slope.index_add(-1, self.shared, slope @ self.response.mT)

    @classmethod
    def fit(cls, x: Tensor, slope: Tensor, shared: Tensor) -> Shear:
        # In a standardised Gaussian block, position plus gradient is the conditional mean.
        leader = x[..., shared].double()
        response = (
            torch.linalg.solve(_gram(leader), leader.mT @ (x + slope).double()).to(x) * ~shared
        )
        # Other blocks add noise, so follow only as far as that calms the shared gradients.
        added = slope @ response.mT
        trust = -(added * slope[..., shared]).sum(1) / added.square().sum(1)
        return cls(shared.nonzero()[:, 0], trust.nan_to_num(0).clamp(0, 1)[..., None] * response)


@dataclass(frozen=True)
class Preconditioner:
    """``position = centre + stages(stretch(y))``, with the last of the stages applied first."""

    centre: Tensor
    stages: list[Blockwise | Shear]
    stretch: Stretch

    def from_standard(self, y: Tensor) -> Tensor:
        x = self.stretch(y.flatten(1, -2))
        for stage in reversed(self.stages):
            x = stage(x)
        return (self.centre + x).reshape(y.shape)

    def to_standard(self, position: Tensor) -> Tensor:
        x = position.flatten(1, -2) - self.centre
        for stage in self.stages:
            x = stage(x, -1)
        return self.stretch(x, -1).reshape(position.shape)

    def pull_gradient(self, slope: Tensor) -> Tensor:
        x = slope.flatten(1, -2)
        for stage in self.stages:
            x = stage.transposed(x)
        return self.stretch(x).reshape(slope.shape)

    @classmethod
    def fit(cls, position: Tensor, slope: Tensor, blocks: list[Tensor]) -> Preconditioner:
        """From ``(problem, sample, coordinate)`` positions and log density gradients."""
        # A few walkers in the neck of a funnel must not set the scale for all.
        norm = slope.norm(dim=-1, keepdim=True, dtype=torch.float64)
        weight = (OUTLIER * norm.median(1, keepdim=True).values / norm).nan_to_num(1).clamp(max=1)
        weight = (weight / weight.norm(dim=1, keepdim=True)).to(position)
        mean, mean_slope = ((weight.square() * v).sum(1, keepdim=True) for v in (position, slope))
        x, slope = weight * (position - mean), weight * (slope - mean_slope)

        stages: list[Blockwise | Shear] = []

        def add(stage: Blockwise | Shear) -> None:
            nonlocal x, slope
            stages.append(stage)
            x, slope = stage(x, -1), stage.transposed(slope)

        if blocks and x.shape[-1] > DENSE_SIZE:
            shared = torch.ones(x.shape[-1], dtype=torch.bool, device=x.device)
            for index in blocks:
                parts = (v[..., index].transpose(1, 2) for v in (x, slope))
                add(Blockwise(index, Stretch.fit(*parts)))
                shared[index] = False
            if 0 < shared.sum() <= MAX_SHARED:
                add(Shear.fit(x, slope, shared))
                index = shared.nonzero().T
                add(Blockwise(index, Stretch.fit(x[:, None, :, shared], slope[:, None, :, shared])))
        rough = cls(mean, stages, Stretch.fit(x, slope))
        # A Newton step finds the centre more exactly than the walkers' mean does.
        return cls(rough.from_standard(rough.pull_gradient(mean_slope)), stages, rough.stretch)


def _gram(x: Tensor) -> Tensor:
    gram = x.mT @ x
    return gram + (1e-12 * gram.diagonal(0, -2, -1) + 1e-30).diag_embed()


def _powers(matrix: Tensor, *powers: float) -> list[Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    values = values.maximum(1e-15 * values[..., -1:])
    return [vectors * values[..., None, :] ** power @ vectors.mT for power in powers]
