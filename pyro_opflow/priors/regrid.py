"""A flow on another grid.

The default flow's couplings act on the Gaussian's innovations, so they carry over as they are.
Only the Gaussian is rebuilt, in an order that starts with the points nearest to the trained ones.
Every other layer has its own `on`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.interpolation import nearest
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import DenseFactor, Factor
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Colour
from pyro_opflow.flows.sparse import POINTS_AT_ONCE, SparseFactor, conditionals, neighbour_count
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.seeding import seeded

JITTER = 1e-10
DETAIL_NUMBERS, MIN_DRAWS, MAX_DRAWS = 2**22, 256, 2048


def regrid(transform: OpFlowTransform, move: Resampling, shape: Sequence[int]) -> OpFlowTransform:
    """A copy for functions of `shape`, on the CPU and in float64."""
    transform = copy.deepcopy(transform).cpu().double()
    if not isinstance(transform, Flow):
        return OpFlowTransform(shape, [layer.on(move) for layer in transform.parts["layers"]])
    gaussian, levels = _Gaussian(transform.colour.factor, move), []
    for level in transform.levels:
        source, target = (gaussian.place[part] for part in (level.source, level.target))
        if (source >= 0).all() and (target >= 0).all():
            levels.append(Coupling(source, target, level.conditioner))
    output = [layer.on(move) for layer in transform.output]
    colour, response = Colour(gaussian.factor()), transform.response and transform.response.on(move)
    return Flow(shape, levels, colour, transform.units.on(move), output, response=response)


def detail_draws(size: int) -> int:
    """How many functions of `size` values to fit a `Detail` to."""
    return min(max(DETAIL_NUMBERS // size, MIN_DRAWS), MAX_DRAWS)


class _Gaussian:
    """The trained Gaussian at the new points.

    Each trained value claims a new point near it. The dense ones are kriged from the trained
    Gaussian, and all later points follow their neighbours by a locally scaled kernel.

    :ivar place: For each trained value that keeps its turn, its new position; else -1.
    """

    def __init__(self, trained: Any, move: Resampling) -> None:
        self.trained, self.move, self.old, self.new = trained, move, move.old, move.new
        self.channels = trained.size // self.old.size
        with seeded(0):
            white = torch.randn(detail_draws(trained.size), trained.size, dtype=torch.float64)
        draws = trained.colour(white)
        self.detail, self.old_sd = Detail.of(draws, self.old), draws.std(0)
        self.sd, self.scale = move(self.old_sd), move(self.detail.scale.flatten())
        self.scale = self.scale.minimum(3 * self.sd)  # Between two constants, nothing varies.
        self.shared = ~move.stencil.off_grid.repeat(self.channels)

        claims, self.edges = self._claims(), getattr(trained, "edges", [trained.size])
        unbroken = int((claims >= 0).cumprod(0).sum())
        self.edges = [self.edges[0], *(edge for edge in self.edges[1:] if edge <= unbroken)]
        self.first = claims[: self.edges[-1]][claims[: self.edges[-1]] >= 0]
        self.place = claims.where(torch.arange(len(claims)) < min(unbroken, self.edges[-1]), -1)
        self.place = self.place[trained.rank]
        if unbroken < self.edges[0]:
            self.edges = [len(self.first)]

    def factor(self) -> Factor:
        tril = self._head(self.first[: self.edges[0]])
        lengthscales = torch.stack([kernel.lengthscale for kernel in self.detail.kernels])
        # Between two boxes, the length scales are in the same coordinates.
        alike = isinstance(self.old, Grid) and self.old.turns == self.new.turns
        ordering = Ordering(self.new, self.channels, lengthscales[0] if alike else 1.0)
        order, edges = ordering.staged(self.first)
        if len(tril) == len(order):
            return DenseFactor(tril, order)
        channel, points = order // self.new.size, self.move.positions[order % self.new.size]
        positions = torch.column_stack([1e5 * channel, points / lengthscales[channel]])

        def correlation(index: Tensor) -> Tensor:
            same = channel[index, None] == channel[index][:, None]
            return same * self._correlation(channel[index[:, -1]], points[index]) + _jitter(index)

        count, edges = neighbour_count(self.new.ndim, self.channels), self.edges[:-1] + edges
        unit = SparseFactor.of(tril, positions, edges, count, correlation)
        own, around = order[len(tril) :], order[unit.neighbours]
        weights = unit.weights * self.sd[own, None] / self.sd[around]
        rules = [unit.neighbours, weights, unit.spread * self.scale[own]]
        if (kept := len(self.first) - len(tril)) and self.shared[self.first].all():
            trained = self.trained.neighbours, self.trained.weights, self.trained.spread
            for rule, old in zip(rules, trained, strict=True):
                rule[:kept] = pad(old[:kept], (0, rule[0].numel() - old[0].numel()))
        return SparseFactor(unit.head, rules[0], rules[1], rules[2], edges, order)

    def _claims(self) -> Tensor:
        """In the trained order, the nearest new position that is still free, or -1."""
        channel, point = self.trained.order // self.old.size, self.trained.order % self.old.size
        count = min(3**self.new.ndim, self.new.size)
        near = nearest(self.move.positions, self.old.unit_points, count)
        claims, taken = [], set()
        for choices in (near[point] + channel[:, None] * self.new.size).tolist():
            claims.append(next((choice for choice in choices if choice not in taken), -1))
            taken.add(claims[-1])
        return torch.tensor(claims)

    def _head(self, values: Tensor) -> Tensor:
        """The Cholesky factor of the new `values`, each kriged from the old ones around it."""
        channel, points = values // self.new.size, self.move.positions[values % self.new.size]
        count = min(neighbour_count(self.old.ndim), self.old.size)
        near = nearest(self.old.unit_points, points, count)
        sites = torch.cat([self.old.unit_points[near], points[:, None]], 1)
        parts = zip(channel.split(POINTS_AT_ONCE), sites.split(POINTS_AT_ONCE), strict=True)
        local = torch.cat([self._correlation(*part) for part in parts])
        weights, spread = conditionals(local + _jitter(sites[..., 0]))
        near, shared = near + channel[:, None] * self.old.size, self.shared[values]
        weights = weights * self.sd[values, None] / self.old_sd[near]
        weights[shared] = torch.eye(count, dtype=weights.dtype)[0]
        gain = weights.new_zeros(len(values), self.trained.size).scatter(1, near, weights)
        root = torch.cat([self.trained.transposed(rows) for rows in gain.split(64)])
        covariance = root @ root.T + (~shared * spread * self.scale[values]).square().diag()
        return torch.linalg.cholesky(covariance + 1e-13 * covariance.diag().diag())

    def _correlation(self, channel: Tensor, points: Tensor) -> Tensor:
        """Within each row of `points`, by the kernel of that row's `channel`."""
        result = points.new_empty(*points.shape[:2], points.shape[1])
        for number in channel.unique().tolist():
            result[channel == number] = self.detail.correlation(number, points[channel == number])
        return result


def _jitter(rows: Tensor) -> Tensor:
    return JITTER * torch.eye(rows.shape[-1], dtype=torch.float64)
