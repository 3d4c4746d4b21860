"""The coarse-to-fine order of a function's values."""

import math
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid

FIRST_EDGES = 0, 1, 2, 3, 4, 6, 8, 12
BITS = 16


class Ordering:
    """Orders the values of a function on `grid`, evenly in `lengthscale`, given in the unit cube.

    Building one ranks all the points, which is slow for scattered ones.
    """

    def __init__(self, grid: Domain, channels: int, lengthscale: Tensor | float = 1.0) -> None:
        self.grid, self.channels, self.keys = grid, channels, _keys(grid, lengthscale)

    def coarse_to_fine(self, count: int) -> Tensor:
        """The first `count` values, with each point's channels together.

        The order starts at the centre, and takes next the point farthest from those taken. If
        not all are wanted, they are evenly spread.
        """
        grid, channels = self.grid, self.channels
        chosen = self.keys.argsort()[: -(-count // channels)].sort().values
        points = grid.unit_points[chosen]
        order = [int((points - points.mean(0)).norm(dim=1).argmin())]
        distance = torch.full_like(points[:, 0], torch.inf)
        for _ in range(len(points) - 1):
            distance = distance.minimum((points - points[order[-1]]).norm(dim=1))
            distance[order[-1]] = -1
            order.append(int(distance.argmax()))
        starts = torch.arange(channels, device="cpu") * grid.size
        return (chosen[order, None] + starts).flatten()[:count]

    def staged(self, first: Tensor) -> tuple[Tensor, list[int]]:
        """All values: `first`, then the rest in stages; and where each stage starts and stops.

        A stage's values lie so far apart that, given the earlier ones, they are nearly independent.
        """
        grid, channels, key = self.grid, self.channels, self.keys
        parts = 2 ** max(grid.ndim, 2) if _is_lattice(grid) else 8  # Stages to each doubling.
        least = key.kthvalue(len(first) // (4 * channels) + 2).values
        mantissa, exponent = key.maximum(least).double().frexp()
        stage = parts * exponent + (2 * parts * mantissa).long()
        stage = (stage * channels + torch.arange(channels, device="cpu")[:, None]).flatten()
        stages, rest = stage.index_fill(0, first.cpu(), -1).sort(stable=True)
        edges = stages.unique(return_counts=True)[1].cumsum(0)
        return torch.cat([first, rest[len(first) :].to(first)]), edges.tolist()


def levels(size: int) -> list[slice]:
    """Runs of 1, 1, 1, 1, 2, 2, 4, 4, 16, 32, ... positions. The last takes in a remainder."""
    edges = *FIRST_EDGES, *(2**power for power in range(4, size.bit_length()))
    return [slice(*pair) for pair in pairwise([*(e for e in edges if 1.25 * e <= size), size])]


def along_a_curve(points: Tensor) -> Tensor:
    """Each point's rank on Morton's curve, any stretch of which is a compact patch."""
    cells, key = (points * (2**BITS - 1)).long(), 0
    for bit, axis in product(reversed(range(BITS)), cells.T):
        key = 2 * key + (axis >> bit & 1)
    return key.argsort(stable=True).argsort()  # type: ignore[attr-defined]


def _keys(grid: Domain, lengthscale: Tensor | float) -> Tensor:
    """A number for each point, such that those below any bound are evenly spread."""
    if _is_lattice(grid):
        return grid.flatten(_interlaced(grid.shape, lengthscale).view(grid.shape))
    return _farthest_first((grid.unit_points / torch.as_tensor(lengthscale).cpu()).numpy())


def _is_lattice(grid: Domain) -> bool:
    return isinstance(grid, Grid) and not any(grid.turns)


def _farthest_first(points: np.ndarray) -> Tensor:
    """Each point's rank in maximin order, where the next is the farthest from those taken."""
    from scipy.spatial import KDTree  # Slow to import.

    tree, turns = KDTree(points), np.zeros(len(points), int)
    distances = np.full(len(points), 2 * np.ptp(points, 0).sum())
    # In rows, the greatest distance is found without reading them all.
    width = math.isqrt(len(points)) + 1
    table = np.pad(distances, (0, -len(points) % width), constant_values=-1).reshape(-1, width)
    distances, greatest = table.reshape(-1), table.max(1)
    for turn in range(len(points)):
        row = greatest.argmax()
        point = row * width + table[row].argmax()
        near = np.array(tree.query_ball_point(points[point], distances[point]))
        own = np.linalg.norm(points[near] - points[point], axis=1)
        distances[near] = np.minimum(distances[near], own)
        turns[point], distances[point], rows = turn, -1, np.unique(near // width)
        greatest[rows] = table[rows].max(1)
    return torch.from_numpy(turns)


def _interlaced(shape: tuple[int, ...], lengthscale: Tensor | float) -> Tensor:
    """Each point's key in a Bayer dither: those that share their first digits form a lattice.

    An axis whose points are closer, in units of `lengthscale`, is refined later.
    """
    index = torch.from_numpy(np.indices(shape)).flatten(1)
    density = (torch.tensor(shape, device="cpu") - 1) * torch.as_tensor(lengthscale).cpu()
    delays = (density.max() / density).log2().round().long().tolist()
    bits = [
        range(delay, delay + (n - 1).bit_length()) for n, delay in zip(shape, delays, strict=True)
    ]
    key = torch.zeros_like(index[0])
    for level in sorted(set().union(*bits)):
        digits = [
            i >> own.index(level) & 1 for i, own in zip(index, bits, strict=True) if level in own
        ]
        for digit in sum(digits) % 2, *digits[1:]:
            key = 2 * key + digit
    return key
