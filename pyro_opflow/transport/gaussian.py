"""Exact transport maps for sites that are Gaussian given their parents.

A site is ``loc + root @ white``. Each map takes standard normal noise to the posterior of `white`
given a surrogate's readings. With weak readings that is the identity, the non-centred form. With
strong ones the site no longer depends on its parents, which is the centred form.
"""

import torch
from torch import Tensor


class Diagonal:
    """For a root that is the `scale` of each value, and a reading of each."""

    def __init__(self, loc: Tensor, scale: Tensor, values: Tensor, precision: Tensor) -> None:
        self.shape = values.shape
        ratio = precision * scale.double().square()
        self.mean = precision * scale * (values - loc) / (1 + ratio)
        self.log_det = -ratio.log1p() / 2

    def __call__(self, noise: Tensor) -> Tensor:
        return (self.mean + self.log_det.exp() * noise).to(noise)

    def inverse(self, white: Tensor) -> Tensor:
        return ((white - self.mean) / self.log_det.exp()).to(white)


class Dense:
    """For any root. It factors one matrix of readings by readings (Andrews, 1968)."""

    def __init__(
        self, loc: Tensor, root: Tensor, design: Tensor, values: Tensor, precision: Tensor
    ) -> None:
        self.rows = precision.sqrt()[..., None] * (design @ root.double())
        eye = torch.eye(design.shape[-2], dtype=design.dtype, device=design.device)
        self.tril = torch.linalg.cholesky_ex(self.rows @ self.rows.mT + eye).L
        self.shape = *design.shape[:-2], design.shape[-1]
        self.shifted = self.tril + eye
        misfit = precision.sqrt() * (values - (design * loc[..., None, :]).sum(-1))
        self.surprise = _solve(self.tril, misfit[..., None])
        self.log_det = -self.tril.diagonal(0, -2, -1).log()

    def __call__(self, noise: Tensor) -> Tensor:
        seen = _solve(self.shifted, self.rows @ noise.double()[..., None])
        return (noise + self._spread(self.tril, self.surprise - seen)).to(noise)

    def inverse(self, white: Tensor) -> Tensor:
        centred = white - self._spread(self.tril, self.surprise)
        return (centred + self._spread(self.shifted, self.rows @ centred[..., None])).to(white)

    def _spread(self, tril: Tensor, readings: Tensor) -> Tensor:
        return (torch.linalg.solve_triangular(tril.mT, readings, upper=True) * self.rows).sum(-2)


def _solve(tril: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(tril, right, upper=False)
