"""A Gaussian with a sparse precision, which SciPy factors on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

DENSE_ROW = 200


def gram(rows: Any) -> Any:
    """``rows.T @ rows``. Long rows, such as a factor's head has, are multiplied densely."""
    from scipy.sparse import csc_array  # Slow to import.

    is_dense = np.diff((rows := rows.tocsr()).indptr) > DENSE_ROW
    width = rows[is_dense].indices.max(initial=0) + 1
    is_dense &= width * is_dense.sum() <= 8 * rows[is_dense].nnz
    dense, sparse = rows[is_dense][:, :width].toarray(), rows[~is_dense]
    head = csc_array(dense.T @ dense if len(dense) else (1, 1))
    head.resize(rows.shape[1], rows.shape[1])
    return csc_array(head + sparse.T @ sparse)


class Precision:
    """:ivar log_det: Of `colour`."""

    def __init__(self, matrix: Any) -> None:
        from scipy.sparse.linalg import splu  # Slow to import.

        self.lu = splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        self.pivots = np.sqrt(self.lu.U.diagonal())[:, None]
        self.lower, self.log_det = self.lu.L, -float(np.log(self.pivots).sum())

    def solve(self, pull: np.ndarray) -> np.ndarray:
        return self.lu.solve(pull)

    def root(self, noise: np.ndarray) -> np.ndarray:
        """Gives columns of white noise the precision itself as their covariance."""
        places = self.lu.perm_c
        return (self.lower @ (self.pivots * noise[places.argsort()]))[places]

    def colour(self, noise: Tensor) -> Tensor:
        """Gives white noise, ``(..., value)``, its inverse as their covariance."""
        return _Colour.apply(noise, self, False)


class _Colour(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, noise: Tensor, own: Precision, transposed: bool) -> Tensor:
        context.own, context.transposed = own, transposed
        x, places = noise.numpy(force=True).reshape(-1, noise.shape[-1]).T, own.lu.perm_c
        if transposed:
            x = (own.pivots * (own.lower.T @ own.solve(x)[places.argsort()]))[places]
        else:
            x = own.solve(own.root(x))
        return torch.from_numpy(x.T).reshape(noise.shape).to(noise)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Colour.apply(gradients[0], context.own, not context.transposed), None, None
