"""Values between points, as weighted sums of those at the points."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

ON_GRID = 1e-4  # Of a cell: a point this near to a grid point lies on it.
NEIGHBOURS_PER_AXIS, NEWTON_STEPS = 4, 8
RIDGE = 0.003  # It bounds the tilt outside the neighbours' hull, where no weights are exact.
UNTILTED = 0.03  # This share stays as it was, so that only a place at a point gets all of it.


class Stencil(NamedTuple):
    """Readings as weighted sums of a flat function's values. A spare one has no weight.

    :ivar corners: ``(corner, ..., reading)``, as are the `weights`.
    :ivar places: ``(axis, ..., reading)``: where they were taken, if that is `off_grid`.
    """

    corners: Tensor
    weights: Tensor
    places: Tensor

    @classmethod
    def at(cls, values: Tensor, weights: Tensor, axes: int) -> Stencil:
        """For readings of single `values`."""
        return cls(values[None], weights[None], weights.new_zeros(()).expand(axes, *weights.shape))

    def __call__(self, functions: Tensor) -> Tensor:
        """What is read of `functions`, ``(..., value)``."""
        return weighted_sums(functions, self.corners, self.weights)

    @property
    def nearest(self) -> Tensor:
        """The value that weighs most in each reading."""
        return self.corners.gather(0, self.weights.max(0, keepdim=True).indices)[0]

    @property
    def off_grid(self) -> Tensor:
        """Which readings lie between grid points."""
        return ((self.weights.amax(0) - 1).abs() > ON_GRID) & self.weights.any(0)

    def take(self, readings: Tensor) -> Stencil:
        return Stencil(*(part[:, readings] for part in self))

    def to(self, device: torch.device) -> Stencil:
        return Stencil(*(part.to(device) for part in self))

    def shifted(self, offsets: Tensor) -> Stencil:
        """To other channels, or other functions of a flattened batch."""
        return self._replace(corners=self.corners + offsets)

    def design(self, size: int) -> Tensor:
        """The same map as a matrix, ``(..., reading, value)``."""
        corners, weights = (part.movedim(0, -1) for part in self[:2])
        return weights.new_zeros(*weights.shape[:-1], size).scatter_add(-1, corners, weights)


def weighted_sums(functions: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    corners, weights = corners.movedim(0, -2), weights.movedim(0, -2)
    around = functions.gather(-1, corners.flatten(-2).expand(*functions.shape[:-1], -1))
    return (around.unflatten(-1, corners.shape[-2:]) * weights.to(functions.dtype)).sum(-2)


def scattered(points: Tensor, places: Tensor, axes: int, skip: int = 0) -> tuple[Tensor, Tensor]:
    """The corners, nearest first, and the weights that interpolate among any `points`.

    The weights fall with distance, to zero at the next neighbour, so that they are continuous.
    They are then tilted as little as makes them exact for a plane (Hormann and Sukumar, 2008).
    None is negative, so a function stays within its limits.

    :param skip: How many of the nearest points to pass over.
    """
    count = NEIGHBOURS_PER_AXIS * axes + 1
    near = nearest(points, places.detach(), min(count + skip, len(points)))[:, skip:]
    offsets = points[near] - places[:, None]
    distances = offsets.square().sum(-1).clamp(min=1e-28).sqrt()
    reach = distances[:, -1:] * (1 + 1e-6 if near.shape[1] == count else 2)
    near, offsets, distances = (own[:, : count - 1] for own in (near, offsets, distances))
    offsets, plain = offsets / reach[..., None], ((reach - distances).square() / distances).log()
    ridge = RIDGE * torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
    logits, tilt = plain, torch.zeros_like(offsets[:, :1].mT)
    for _ in range(NEWTON_STEPS):
        weights = logits.softmax(1)[..., None]
        miss = offsets.mT @ weights
        spread = offsets.mT @ (weights * offsets) - miss * miss.mT + ridge
        step = torch.linalg.solve_ex(spread, miss + RIDGE * tilt).result
        # This damping makes each step a descent (Bach, 2010).
        size = (offsets @ step).amax(1, keepdim=True) - (offsets @ step).amin(1, keepdim=True)
        tilt = tilt - step * (size + 1e-9).log1p() / (size + 1e-9)
        logits = plain + (offsets @ tilt)[..., 0]
    return near.T, logits.softmax(1).lerp(plain.softmax(1), UNTILTED).T


def nearest(source: Tensor, target: Tensor, count: int) -> Tensor:
    """For each `target`, its `count` nearest `source` points; -1 where there are too few."""
    from scipy.spatial import KDTree  # Slow to import.

    if is_mapped(target):
        return (target[:, None] - source).square().sum(-1).topk(count, largest=False).indices
    tree = KDTree(source.numpy(force=True))
    index = torch.from_numpy(tree.query(target.numpy(force=True), range(1, count + 1))[1])
    return index.where(index < len(source), -1).to(source.device)


def is_mapped(tensor: Tensor) -> bool:
    """Whether `tensor` is inside a `torch.func` transform, where its values cannot be read."""
    return torch.func.debug_unwrap(tensor) is not tensor
