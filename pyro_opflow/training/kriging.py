"""One posterior draw for each of many gappy functions, under a sparse Gaussian.

Each draw solves a least-squares problem whose targets are perturbed by their own noise, by
conjugate gradients. Arrays are ``(value, function)``, in the factor's own order.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

TOLERANCE, MAX_ROUNDS = 1e-4, 300  # The squared error for each value, in its own sd.


class Kriging:
    """:param whitening: Sparse and triangular. Its stages, between `edges`, read earlier ones."""

    def __init__(self, whitening: Any, edges: list[int]) -> None:
        self.whitening, self.transposed = whitening, whitening.T.tocsr()
        self.precision = whitening.diagonal()[:, None] ** 2
        head = whitening[: edges[0], : edges[0]].toarray()
        self.head = head.T @ head
        self.stages = []
        for start, stop in pairwise(edges):
            weights = whitening[start:stop, :start].multiply(-(self.precision[start:stop] ** -0.5))
            self.stages.append((slice(start, stop), weights.tocsr(), weights.T.tocsr()))

    def draw(
        self,
        start: np.ndarray,
        is_free: np.ndarray,
        design: Any,
        readings: np.ndarray,
        white: np.ndarray,
    ) -> np.ndarray:
        """Values that are not free stay as they are at the `start`. The prior's mean is zero.

        :param design: Maps the flattened array to the `readings`, in units of their errors.
        :param white: Noise for the prior. The `readings` have had theirs added.
        """

        def pull(prior: np.ndarray, read: np.ndarray) -> np.ndarray:
            return (self.transposed @ prior + (design.T @ read).reshape(start.shape)) * is_free

        x = start.copy()
        residual = pull(white - self.whitening @ x, readings - design @ x.ravel())
        solve = self._preconditioner(is_free, design.power(2).sum(0).reshape(x.shape))
        step, size = np.zeros_like(x), np.ones(x.shape[1])
        for _ in range(MAX_ROUNDS):
            guess, last = solve(residual), size
            size = _dot(residual, guess)
            if size.max() < TOLERANCE * len(x):
                break
            step = guess + size / last * step
            change = pull(self.whitening @ step, design @ step.ravel())
            length = size / _dot(step, change)
            x += length * step
            residual -= length * change
        return x

    def _preconditioner(self, is_free: np.ndarray, added: np.ndarray) -> Callable:
        """The exact solution, if what each value tells its neighbours were told to each alone."""
        from scipy.linalg import cho_factor, cho_solve  # Slow to import.

        kept = np.zeros_like(added)
        for own, _, back in reversed(self.stages):
            kept[own] = is_free[own] / (1 + added[own] / self.precision[own])
            added[: own.start] += back.power(2) @ ((1 - kept[own]) * self.precision[own])
        heads = []
        for free, more in zip(*(own[: len(self.head)].T for own in (is_free, added)), strict=True):
            free = np.flatnonzero(free)
            heads.append((free, cho_factor(self.head[np.ix_(free, free)] + np.diag(more[free]))))

        def solve(residual: np.ndarray) -> np.ndarray:
            x = residual.copy()
            for own, _, back in reversed(self.stages):
                x[: own.start] += back @ (kept[own] * x[own])
            pulls, x[: len(self.head)] = x[: len(self.head)].T.copy(), 0
            for column, (free, tril) in enumerate(heads):
                x[free, column] = cho_solve(tril, pulls[column, free], check_finite=False)
            for own, weights, _ in self.stages:
                x[own] = kept[own] * (x[own] / self.precision[own] + weights @ x[: own.start])
            return x

        return solve


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", first, second) + 1e-300
