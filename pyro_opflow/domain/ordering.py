"""The coarse-to-fine order of a function's values."""

from itertools import pairwise

import torch
from torch import Tensor

FIRST_EDGES = 0, 1, 2, 3, 4, 6, 8, 12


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
    """Runs of 1, 1, 1, 1, 2, 2, 4, 4, 16, 32, ... positions. The last takes in a remainder."""
    edges = *FIRST_EDGES, *(2**power for power in range(4, size.bit_length()))
    return [slice(*pair) for pair in pairwise([*(e for e in edges if 1.25 * e <= size), size])]
