"""The errors of readings, which their instrument, or lying between grid points, may correlate.

No scale is squared in the readings' dtype, where a tiny unit would underflow.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Tensor


class IndependentNormal(Normal):
    def log_prob(self, value: Tensor) -> Tensor:
        standard = (value - self.loc) / self.scale
        return -standard.square() / 2 - (self.scale.log() + math.log(2 * math.pi) / 2)

    def whiten(self, errors: Tensor) -> Tensor:
        return errors / self.scale

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return IndependentNormal(self.loc.expand(batch_shape), self.scale, validate_args=False)


class Errors:
    """Blocks of errors with the covariance ``scale² * noise + missed``, for any scale.

    Both matrices are diagonal in one basis, so a new scale costs no new factorisation.

    :param index: ``(block, k)``: each block's readings, and then -1 in spare places.
    :param noise: ``(block, k, k)``, as is `missed`.
    """

    def __init__(self, index: Tensor, noise: Tensor, missed: Tensor, dtype: torch.dtype) -> None:
        present = index >= 0
        both = present[..., None] & present[:, None]
        tril = torch.linalg.cholesky(noise.where(both, 0) + (~present).to(noise).diag_embed())
        inverse = torch.linalg.solve_triangular(
            tril, torch.eye(index.shape[1]).to(tril), upper=False
        )
        extra, basis = torch.linalg.eigh(inverse @ missed.where(both, 0) @ inverse.mT)
        self.index, self.spare = index.clamp(min=0), (~present).sum(1, keepdim=True)
        self.rank = index.flatten().argsort()[int(self.spare.sum()) :]
        self.whitening = (present[..., None] * inverse.mT @ basis).to(dtype)
        self.colouring = (tril @ basis).mT.to(dtype)
        self.extra = extra.clamp(min=0).sqrt().to(dtype)
        self.log_det = float(tril.diagonal(0, -2, -1).log().sum())


class CorrelatedNormal(TorchDistribution):
    """`loc`, ``(..., m)``, plus `errors` whose noise has a `scale`, ``(..., block, 1)``."""

    arg_constraints: ClassVar = {}  # type: ignore[misc]
    support = constraints.real_vector  # type: ignore[assignment]
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, errors: Errors) -> None:
        self.loc, self.scale, self.errors = loc, scale, errors
        self.sd = scale.hypot(errors.extra)
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = (self._decorrelated(value) / self.sd).square() + 2 * self.sd.log()
        spare = (self.errors.spare * self.scale.log()).sum((-2, -1), dtype=torch.float64)
        constant = self.errors.log_det + self.event_shape[0] * math.log(2 * math.pi) / 2
        return spare - terms.sum((-2, -1), dtype=torch.float64) / 2 - constant

    def whiten(self, errors: Tensor) -> Tensor:
        """`errors` as standard normal ones, with zeros in any spare places."""
        blocks = _times(errors[..., self.errors.index], self.errors.whitening.to(errors))
        return (blocks / self.sd).flatten(-2)

    def given_the_rest(self, value: Tensor) -> Tensor:
        """Each reading's log density given all the others, as leave-one-out needs."""
        back, variances = self.errors.whitening.mT.double(), self.sd.double().square()
        pull = self._listed(self._decorrelated(value) / variances, back)
        precision = self._listed(1 / variances, back.square())
        return (((precision / (2 * math.pi)).log() - pull.square() / precision) / 2).to(value)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, *self.errors.extra.shape)
        white = torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self._listed(white * self.sd, self.errors.colouring)

    def _decorrelated(self, value: Tensor) -> Tensor:
        return _times((value - self.loc)[..., self.errors.index], self.errors.whitening)

    def _listed(self, blocks: Tensor, matrices: Tensor) -> Tensor:
        return _times(blocks, matrices).flatten(-2)[..., self.errors.rank]


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("...bi,bij->...bj", rows, matrices)
