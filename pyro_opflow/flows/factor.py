"""Square roots of covariances: the interface, and the dense one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class Factor(nn.Module):
    """A triangular root of a covariance. Every Gaussian here is used through this interface.

    :param order: The positions that its rows stand for, if not ``0 ... n - 1``.
    """

    order: Tensor | None
    rank: Tensor | None

    def __init__(self, size: int, order: Tensor | None) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("order", order)
        self.register_buffer("rank", None if order is None else order.argsort(), persistent=False)

    def colour(self, white: Tensor) -> Tensor:
        """White noise, ``(..., n)``, to a draw with this covariance."""
        return _take(self.predict(_take(white, self.order)), self.rank)

    def whiten(self, values: Tensor) -> Tensor:
        """The inverse of `colour`: each value's innovation, given the earlier ones."""
        return _take(self.innovations(_take(values, self.order)), self.rank)

    @torch.enable_grad()
    def transposed(self, gradient: Tensor) -> Tensor:
        """The transpose of `colour`."""
        white = torch.zeros_like(gradient, requires_grad=True)
        # Given `grad_outputs`, torch would take a quarter of a second to import sympy.
        return torch.autograd.grad(self.colour(white).flatten() @ gradient.flatten(), white)[0]

    def log_det(self) -> Tensor:
        """The log-determinant of `colour`."""
        return self.sd().log().sum(-1)

    # The rest take and give values in the factor's own order.

    def predict(self, first: Tensor) -> Tensor:
        """The mean of all values, given the `first` entries of the white noise."""
        raise NotImplementedError

    def innovations(self, values: Tensor) -> Tensor:
        """The white noise that gives these `values`."""
        raise NotImplementedError

    def whitening(self) -> Any:
        """`innovations` as a sparse matrix of SciPy's."""
        raise NotImplementedError

    def sd(self, known: int | None = None) -> Tensor:
        """Each value's sd given all earlier values.

        With `known`, the sd of each value after the first `known`, given only those.
        """
        raise NotImplementedError

    def leading(self, count: int, order: Tensor | None = None) -> Factor:
        """The factor of the first `count` values, placed at `order`."""
        raise NotImplementedError


class DenseFactor(Factor):
    """A Cholesky factor, `tril`, of shape ``(..., n, n)``."""

    tag = "dense factor"
    tril: Tensor

    def __init__(self, tril: Tensor, order: Tensor | None = None) -> None:
        super().__init__(tril.shape[-1], order)
        # Subnormal numbers, common far from the diagonal, slow a product down many times over.
        negligible = tril.abs() < 1e-15 * tril.diagonal(0, -2, -1)[..., None]
        self.register_buffer("tril", tril.masked_fill(negligible, 0).contiguous())

    def predict(self, first: Tensor) -> Tensor:
        return torch.einsum("...j,...ij->...i", first, self.tril[..., : first.shape[-1]])

    def innovations(self, values: Tensor) -> Tensor:
        if self.tril.ndim == 2:  # One solve for all rows, not a copy of the factor for each.
            rows = values.reshape(-1, values.shape[-1])
            white = torch.linalg.solve_triangular(self.tril.mT, rows, upper=True, left=False)
            return white.reshape(values.shape)
        return torch.linalg.solve_triangular(self.tril, values[..., None], upper=False)[..., 0]

    def whitening(self) -> Any:
        from scipy.sparse import csr_array  # Slow to import.

        tril = self.tril.double()
        inverse = torch.linalg.solve_triangular(tril, torch.eye(self.size).to(tril), upper=False)
        return csr_array(inverse.numpy(force=True))

    def sd(self, known: int | None = None) -> Tensor:
        if known is None:
            return self.tril.diagonal(0, -2, -1)
        return self.tril[..., known:, known:].norm(dim=-1)

    def leading(self, count: int, order: Tensor | None = None) -> Factor:
        return DenseFactor(self.tril[..., :count, :count], order)


def _take(values: Tensor, index: Tensor | None) -> Tensor:
    return values if index is None else values.gather(-1, index.expand(values.shape))
