"""The square root of a covariance on a large grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from pyro_opflow.domains.interpolation import is_mapped, nearest
from pyro_opflow.flows.factor import DenseFactor, Factor

DENSE_HEAD = 1024  # Values that are each conditioned on all the earlier ones.
NEIGHBOURS_PER_AXIS, MAX_NEIGHBOURS = 12, 48
POINTS_AT_ONCE = 256


class SparseFactor(Factor):
    """A dense `head`, then values that each depend on a few earlier ones (Vecchia, 1988).

    :param neighbours: ``(value, neighbour)`` for the values after the head, in earlier stages.
    :param weights: ``(..., value, neighbour)``: a value's mean is that sum of its neighbours.
    :param spread: ``(..., value)``: its sd around that mean.
    :param edges: Where the stages start and stop. Each stage is drawn in one operation.
    """

    tag = "sparse factor"
    neighbours: Tensor
    weights: Tensor
    spread: Tensor
    links: Tensor
    first_links: Tensor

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
        # The same links, listed by neighbour, for the way back.
        listed, links = neighbours.flatten().sort(stable=True)
        first_links = torch.searchsorted(listed, torch.arange(self.size + 1).to(listed))
        self.register_buffer("links", links, persistent=False)
        self.register_buffer("first_links", first_links, persistent=False)
        self.link_edges = first_links[[0, *edges]].tolist()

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
        if self._is_plain(first):
            return _Sweep.apply(torch.cat([values, own], -1), self, False)
        for start, stop in pairwise(edge - self.head.size for edge in self.edges):
            around = values[..., self.neighbours[start:stop]] * self.weights[..., start:stop, :]
            values = torch.cat([values, own[..., start:stop] + around.sum(-1)], -1)
        return values

    def innovations(self, values: Tensor) -> Tensor:
        head, rest = values.tensor_split([self.head.size], -1)
        if self._is_plain(values):
            means = self.means(_table(values), slice(None)).T.reshape(rest.shape)
        else:
            means = (values[..., self.neighbours] * self.weights).sum(-1)
        return torch.cat([self.head.innovations(head), (rest - means) / self.spread], -1)

    def whitening(self) -> Any:
        from scipy.sparse import csr_array, vstack  # Slow to import.

        own = torch.arange(self.head.size, self.size).to(self.neighbours)
        head = self.head.whitening()
        head.resize(self.head.size, self.size)
        weights = pad(-self.weights.double(), (0, 1), value=1) / self.spread[:, None]
        columns = torch.column_stack([self.neighbours, own])
        rows = (own - self.head.size)[:, None].expand_as(columns)
        entries, *index = (part.flatten().numpy(force=True) for part in (weights, rows, columns))
        return vstack([head, csr_array((entries, index), (len(own), self.size))], "csr")

    def means(self, table: Tensor, rows: slice) -> Tensor:
        """Weighted sums from a ``(value, function)`` table, with no copy of each neighbour."""
        weights = self.weights[rows]
        return embedding_bag(self.neighbours[rows], table, per_sample_weights=weights, mode="sum")

    def _is_plain(self, values: Tensor) -> bool:
        """Whether `means` serves. It does not batch over weights, or under `torch.vmap`."""
        latent = self.weights.ndim > 2 or self.weights.requires_grad or is_mapped(self.weights)
        return not (latent or is_mapped(values)) and values.numel() > 0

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


class _Sweep(torch.autograd.Function):
    """Adds to each value its neighbours' weighted sum, stage by stage; or the transpose of that.

    Autograd's own way back sorts the neighbours at every call, which takes most of the time.
    """

    @staticmethod
    def forward(context: Any, terms: Tensor, factor: SparseFactor, transposed: bool) -> Tensor:
        context.factor, context.transposed = factor, transposed
        table, head = _table(terms), factor.head.size
        if not transposed:
            for start, stop in pairwise(factor.edges):
                table[start:stop] += factor.means(table, slice(start - head, stop - head))
            return table.T.reshape(terms.shape)
        users = head + factor.links // factor.neighbours.shape[1]
        weights = factor.weights.flatten()[factor.links]
        stages = zip(pairwise([0, *factor.edges]), pairwise(factor.link_edges), strict=True)
        for (start, stop), (first, last) in list(stages)[-2::-1]:
            offsets, own = factor.first_links[start:stop] - first, slice(first, last)
            table[start:stop] += embedding_bag(
                users[own], table, offsets, per_sample_weights=weights[own], mode="sum"
            )
        return table.T.reshape(terms.shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Sweep.apply(gradients[0], context.factor, not context.transposed), None, None


def _table(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).T.clone(memory_format=torch.contiguous_format)
