"""The metric, or preconditioner: a linear map under which the target looks standard normal.

It is fitted to the walkers' positions and scores, with no Jacobians, so it serves any model.
Tensors are ``(problem, ..., coordinate)``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_RANK = 256
MAX_BASIS = 2**18  # Numbers, so that the metric never costs much more than the model.
UNINFORMED = 0.01  # A direction in which the likelihood's gradient varies less is left alone.


class Stretch(NamedTuple):
    """Scales a few orthonormal directions: `basis` is ``(..., coordinate, direction)``."""

    basis: Tensor
    scale: Tensor

    def __call__(self, x: Tensor, power: int = 1) -> Tensor:
        return x + (x @ self.basis * (self.scale[..., None, :] ** power - 1)) @ self.basis.mT

    @classmethod
    def fit(cls, x: Tensor, score: Tensor) -> Stretch:
        """From centred samples of a point and of the log density's gradient there.

        The covariance Σ that solves ``Σ Cov(score) Σ = Cov(x)`` is exact for a Gaussian, however
        the samples are spread. It is found in the directions where `score` is least like ``-x``.
        """
        dtype, x, score = x.dtype, x.double(), score.double()
        count, size = x.shape[-2:]
        rank = max(1, min(size, count // 3, MAX_RANK, max(MAX_BASIS // size, 16)))
        gradient = x + score
        if rank < size:
            _, lengths, span = torch.svd_lowrank(gradient, rank, niter=1)
            informed = lengths.square()
        else:
            informed, span = (part.flip(-1) for part in torch.linalg.eigh(_gram(gradient)))
        span = span[..., : max(int((informed > UNINFORMED).sum(-1).max()), 1)]
        spread, steepness = _gram(x @ span), _gram(score @ span)
        root, inverse_root = _powers(steepness, 0.5, -0.5)
        covariance = inverse_root @ _powers(root @ spread @ root, 0.5)[0] @ inverse_root
        variances, directions = torch.linalg.eigh(covariance)
        return cls((span @ directions).to(dtype), variances.clamp(1e-14, 1e14).sqrt().to(dtype))


class Blockwise(NamedTuple):
    """A `Stretch` for each row of `rows`, which holds coordinates: each subject of a plate, say."""

    rows: Tensor
    stretch: Stretch

    def __call__(self, x: Tensor, power: int = 1) -> Tensor:
        parts = self.stretch(x[..., self.rows].transpose(1, 2), power).transpose(1, 2)
        return x.index_copy(-1, self.rows.flatten(), parts.flatten(-2))


class Metric(NamedTuple):
    """``position = centre + blocks(stretch(y))``. The blocks share no coordinate."""

    centre: Tensor
    blocks: tuple[Blockwise, ...]
    stretch: Stretch

    def from_standard(self, y: Tensor) -> Tensor:
        return (self.centre + self._blockwise(self.stretch(y.flatten(1, -2)), 1)).reshape(y.shape)

    def to_standard(self, position: Tensor) -> Tensor:
        x = self._blockwise(position.flatten(1, -2) - self.centre, -1)
        return self.stretch(x, -1).reshape(position.shape)

    def pull_gradient(self, score: Tensor) -> Tensor:
        return self.stretch(self._blockwise(score.flatten(1, -2), 1)).reshape(score.shape)

    def _blockwise(self, x: Tensor, power: int) -> Tensor:
        for block in self.blocks:
            x = block(x, power)
        return x

    @classmethod
    def fit(cls, position: Tensor, score: Tensor, rows: Sequence[Tensor] = ()) -> Metric:
        """From ``(problem, sample, coordinate)`` positions and gradients of the log density."""
        mean, mean_score = position.mean(1, keepdim=True), score.mean(1, keepdim=True)
        root = position.shape[1] ** 0.5
        x, score = (position - mean) / root, (score - mean_score) / root
        blocks = []
        for index in rows:
            parts = (v[..., index].transpose(1, 2) for v in (x, score))
            blocks.append(block := Blockwise(index, Stretch.fit(*parts)))
            x, score = block(x, -1), block(score)
        return cls(mean, tuple(blocks), Stretch.fit(x, score))


def gaussian_score(position: Tensor) -> Tensor:
    """The score of the Gaussian with the samples' moments. Unlike a gradient, it feels walls."""
    x = (position - position.mean(1, keepdim=True)).double()
    covariance = _gram(x) / x.shape[1] + 1e-10 * torch.eye(x.shape[-1]).to(x)
    return -torch.linalg.solve(covariance, x, left=False).to(position)


def _gram(x: Tensor) -> Tensor:
    gram = x.mT @ x
    return gram + (1e-12 * gram.diagonal(0, -2, -1) + 1e-30).diag_embed()


def _powers(matrix: Tensor, *powers: float) -> list[Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    values = values.maximum(1e-15 * values[..., -1:])
    return [vectors * values[..., None, :] ** power @ vectors.mT for power in powers]
