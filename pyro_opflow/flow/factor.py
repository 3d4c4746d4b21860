"""Square roots of covariances: dense, or sparse for large grids."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from pyro_opflow.domain.interpolation import is_mapped
from pyro_opflow.domain.ordering import nearest

DENSE_HEAD = 1024  # Values of a sparse factor that are each conditioned on all the earlier ones.
NEIGHBOURS_PER_AXIS, MAX_NEIGHBOURS = 12, 48
POINTS_AT_ONCE = 256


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
        """The inverse of `colour`: each value's surprise given the earlier ones."""
        return _take(self.surprises(_take(values, self.order)), self.rank)

    @torch.enable_grad()
    def transposed(self, slopes: Tensor) -> Tensor:
        """The transpose of `colour`."""
        white = torch.zeros_like(slopes, requires_grad=True)
        return torch.autograd.grad(self.colour(white), white, slopes)[0]

    def log_det(self) -> Tensor:
        """The log-determinant of `colour`."""
        return self.sd().log().sum(-1)

    # The rest take and give values in the factor's own order.

    def predict(self, first: Tensor) -> Tensor:
        """The mean of all values, given the `first` entries of the white noise."""
        raise NotImplementedError

    def surprises(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def sd(self, known: int | None = None) -> Tensor:
        """Of each value given all earlier ones; or of all after the first `known`, given those."""
        raise NotImplementedError

    def leading(self, count: int, order: Tensor | None = None) -> Factor:
        """The factor of the first `count` values, placed at `order`."""
        raise NotImplementedError


class DenseFactor(Factor):
    """A Cholesky factor, `tril`, of shape ``(..., n, n)``."""

    tril: Tensor

    def __init__(self, tril: Tensor, order: Tensor | None = None) -> None:
        super().__init__(tril.shape[-1], order)
        # Subnormal numbers, common far from the diagonal, slow a product down many times over.
        negligible = tril.abs() < 1e-15 * tril.diagonal(0, -2, -1)[..., None]
        self.register_buffer("tril", tril.masked_fill(negligible, 0).contiguous())

    def predict(self, first: Tensor) -> Tensor:
        return torch.einsum("...j,...ij->...i", first, self.tril[..., : first.shape[-1]])

    def surprises(self, values: Tensor) -> Tensor:
        if self.tril.ndim == 2:  # One solve for all rows, not a copy of the factor for each.
            rows = values.reshape(-1, values.shape[-1])
            white = torch.linalg.solve_triangular(self.tril.mT, rows, upper=True, left=False)
            return white.reshape(values.shape)
        return torch.linalg.solve_triangular(self.tril, values[..., None], upper=False)[..., 0]

    def sd(self, known: int | None = None) -> Tensor:
        if known is None:
            return self.tril.diagonal(0, -2, -1)
        return self.tril[..., known:, known:].norm(dim=-1)

    def leading(self, count: int, order: Tensor | None = None) -> Factor:
        return DenseFactor(self.tril[..., :count, :count], order)


class SparseFactor(Factor):
    """A dense `head`, then values that each depend on a few earlier ones (Vecchia, 1988).

    :param neighbours: ``(value, neighbour)`` for the values after the head, in earlier stages.
    :param weights: ``(..., value, neighbour)``: a value's mean is that sum of its neighbours.
    :param spread: ``(..., value)``: its sd around that mean.
    :param edges: Where the stages start and stop. Each stage is drawn in one operation.
    """

    neighbours: Tensor
    weights: Tensor
    spread: Tensor

    def __init__(
        self,
        head: DenseFactor,
        neighbours: Tensor,
        weights: Tensor,
        spread: Tensor,
        edges: Sequence[int],
        order: Tensor | None = None,
    ) -> None:
        super().__init__(edges[-1], order)
        self.head, self.edges = head, list(edges)
        self.register_buffer("neighbours", neighbours)
        self.register_buffer("weights", weights.masked_fill(weights.abs() < 1e-15, 0))
        self.register_buffer("spread", spread)

    @classmethod
    def of(
        cls,
        tril: Tensor,
        positions: Tensor,
        edges: Sequence[int],
        count: int,
        covariance: Callable[[Tensor], Tensor],
        order: Tensor | None = None,
    ) -> SparseFactor:
        """From the head's factor, and each value's `count` nearest earlier `positions`.

        :param covariance: Maps rows of indices, ``(row, k)``, to matrices, ``(..., row, k, k)``.
        """
        stages = [nearest(positions[:a], positions[a:b], count) for a, b in pairwise(edges)]
        own = torch.arange(edges[0], edges[-1], device=positions.device)
        index = torch.column_stack([torch.cat(stages), own])
        weights, spreads = zip(
            *(
                conditionals(covariance(i.clamp(min=0)), i >= 0)
                for i in index.split(POINTS_AT_ONCE)
            ),
            strict=True,
        )
        parts = torch.cat(weights, -2).to(tril), torch.cat(spreads, -1).to(tril)
        return cls(DenseFactor(tril), index[:, :-1].clamp(min=0), *parts, edges, order)

    def predict(self, first: Tensor) -> Tensor:
        values = self.head.predict(first[..., : self.head.size])
        own = pad(first, (0, self.size - first.shape[-1]))[..., self.head.size :] * self.spread
        sizes = [stop - start for start, stop in pairwise(self.edges)]
        stages = own.split(sizes, -1), self.neighbours.split(sizes), self.weights.split(sizes, -2)
        for noise, *rule in zip(*stages, strict=True):
            values = torch.cat([values, noise + _weigh(values, *rule)], -1)
        return values

    def surprises(self, values: Tensor) -> Tensor:
        head, rest = values.tensor_split([self.head.size], -1)
        rest = (rest - _weigh(values, self.neighbours, self.weights)) / self.spread
        return torch.cat([self.head.surprises(head), rest], -1)

    def sd(self, known: int | None = None) -> Tensor:
        """After the head, always given all earlier values."""
        after = max((known or 0) - self.head.size, 0)
        return torch.cat([self.head.sd(known), self.spread[..., after:]], -1)

    def leading(self, count: int, order: Tensor | None = None) -> Factor:
        if count <= self.head.size:
            return self.head.leading(count, order)
        rows, edges = count - self.head.size, [*(e for e in self.edges if e < count), count]
        rules = self.neighbours[:rows], self.weights[..., :rows, :], self.spread[..., :rows]
        return SparseFactor(self.head, *rules, edges, order)


def neighbour_count(axes: int, channels: int = 1) -> int:
    return min(NEIGHBOURS_PER_AXIS * axes * channels, MAX_NEIGHBOURS)


def conditionals(covariance: Tensor, present: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weights and the sd of each matrix's last value, given the others that are `present`."""
    if present is not None:
        covariance = covariance * present[..., None] * present[..., None, :]
        covariance = covariance + (~present).to(covariance).diag_embed()
    tril = torch.linalg.cholesky_ex(covariance).L
    others, last = tril[..., :-1, :-1], tril[..., -1:, :-1]
    weights = torch.linalg.solve_triangular(others, last, upper=False, left=False)
    return weights[..., 0, :], tril[..., -1, -1]


def _weigh(values: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    if weights.ndim > 2 or is_mapped(weights) or is_mapped(values) or not values.numel():
        return (values[..., neighbours] * weights).sum(-1)
    # The same sum, without a copy of each neighbour. It does not batch over weights.
    table = values.reshape(-1, values.shape[-1]).T.contiguous()
    sums = embedding_bag(neighbours, table, per_sample_weights=weights, mode="sum")
    return sums.T.reshape(*values.shape[:-1], -1)


def _take(values: Tensor, index: Tensor | None) -> Tensor:
    return values if index is None else values.gather(-1, index.expand(values.shape))
