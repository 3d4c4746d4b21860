"""The coarse-to-fine order of a function's values."""

from itertools import pairwise

import torch
from torch import Tensor

SINGLE_LEVELS = 4


def coarse_to_fine(points: Tensor) -> Tensor:
    """An order that starts at the centre, and takes next the point farthest from those taken."""
    order = [int((points - points.mean(0)).norm(dim=1).argmin())]
    distance = torch.full_like(points[:, 0], torch.inf)
    for _ in range(len(points) - 1):
        distance = distance.minimum((points - points[order[-1]]).norm(dim=1))
        distance[order[-1]] = -1
        order.append(int(distance.argmax()))
    return torch.tensor(order, device=points.device)


def levels(size: int) -> list[slice]:
    """Runs of 1, 1, 1, 1, 4, 8, 16, ... positions. The last takes in a short remainder."""
    edges = list(range(min(size, SINGLE_LEVELS + 1)))
    while edges[-1] * 2.5 <= size and edges[-1] >= SINGLE_LEVELS:
        edges.append(edges[-1] * 2)
    return [slice(*pair) for pair in pairwise([*edges, size])]
