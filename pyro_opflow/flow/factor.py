"""Square roots of covariances."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class DenseFactor(nn.Module):
    """A Cholesky factor. Every Gaussian here is used through `colour`, `whiten` and `log_det`.

    :param tril: The lower triangular factor, ``(..., n, n)``.
    :param order: The positions that its rows stand for, if not ``0 ... n - 1``.
    """

    tril: Tensor
    order: Tensor | None
    rank: Tensor | None

    def __init__(self, tril: Tensor, order: Tensor | None = None) -> None:
        super().__init__()
        # Subnormal numbers, common far from the diagonal, slow a product down many times over.
        negligible = tril.abs() < 1e-15 * tril.diagonal(0, -2, -1)[..., None]
        self.register_buffer("tril", tril.masked_fill(negligible, 0).contiguous())
        self.register_buffer("order", order)
        self.register_buffer("rank", None if order is None else order.argsort())

    def colour(self, white: Tensor) -> Tensor:
        """White noise, ``(..., n)``, to a draw with this covariance."""
        white = _take(white, self.order)
        return _take(torch.einsum("...j,...ij->...i", white, self.tril), self.rank)

    def predict(self, first: Tensor) -> Tensor:
        """The mean of all values, in order, given the `first` few entries of the white noise."""
        return first @ self.tril[:, : first.shape[-1]].mT

    def whiten(self, values: Tensor) -> Tensor:
        """The inverse of `colour`: each value's surprise given the earlier ones."""
        values = _take(values, self.order)
        if self.tril.ndim == 2:  # One solve for all rows, not a copy of the factor for each.
            rows = values.reshape(-1, values.shape[-1])
            white = torch.linalg.solve_triangular(self.tril.mT, rows, upper=True, left=False)
            return _take(white.reshape(values.shape), self.rank)
        white = torch.linalg.solve_triangular(self.tril, values[..., None], upper=False)
        return _take(white[..., 0], self.rank)

    def log_det(self) -> Tensor:
        """The log-determinant of `colour`."""
        return self.tril.diagonal(0, -2, -1).log().sum(-1)

    def leading(self, count: int) -> DenseFactor:
        """The factor of the first `count` positions of the order, taken in that order."""
        return DenseFactor(self.tril[..., :count, :count])


def _take(values: Tensor, index: Tensor | None) -> Tensor:
    return values if index is None else values.gather(-1, index.expand(values.shape))
