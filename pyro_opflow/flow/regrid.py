"""The default flow on another grid.

Couplings act on the Gaussian's innovations, so they carry over as they are. Only the Gaussian is
rebuilt, by kriging, in an order that starts with the points nearest to the trained ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.kernels import likeliest_matern
from pyro_opflow.domain.ordering import coarse_to_fine
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.layers import Colour, Confine, Layer, Rescale
from pyro_opflow.flow.warp import Warp

SAME_POINT = 1e-6


def regrid(layers: Sequence[Any], old: Grid, new: Grid, interpolate: Tensor) -> list[Layer]:
    """`layers` run from white noise to data. `interpolate` is ``(old point, new point)``."""
    factor: Any = next(layer.factor for layer in layers if isinstance(layer, Colour))
    points, others = old.unit_points.to(interpolate), new.unit_points.to(interpolate)

    def moved(values: Tensor) -> Tensor:
        return (values.double().view(-1, old.size) @ interpolate).flatten()

    root = factor.tril.double()[factor.rank]
    gain, residual = _kriging(root @ root.T, points, others, moved(root.norm(dim=1)))
    covariance = (root := gain @ root) @ root.T + residual

    # Each trained value goes to the nearest new point, until two would meet at one.
    starts = torch.arange(len(gain) // new.size, device=gain.device)[:, None] * new.size
    place = (starts + torch.cdist(points, others).argmin(1)).flatten()
    fine = (starts + coarse_to_fine(others)).T.flatten()
    placed = _until_repeat(place[factor.order].tolist())
    order = torch.tensor([*(placed | dict.fromkeys(fine.tolist()))], device=gain.device)
    tril = torch.linalg.cholesky(
        covariance[order][:, order] + 1e-10 * covariance.diag()[order].diag()
    )

    result: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Colour):
            result.append(Colour(DenseFactor(tril, order)))
        elif isinstance(layer, Rescale):
            result.append(Rescale(moved(layer.loc), moved(layer.scale)))
        elif isinstance(layer, Confine):
            result.append(Confine(layer.low, layer.high, moved(layer.softness)))
        elif isinstance(layer, Warp):
            result.append(layer)
        elif factor.rank[layer.target].max() < len(placed):
            result.append(Coupling(place[layer.source], place[layer.target], layer.conditioner))
    return result


def _until_repeat(items: list[int]) -> dict[int, None]:
    seen: dict[int, None] = {}
    for item in items:
        if item in seen:
            break
        seen[item] = None
    return seen


def _kriging(
    covariance: Tensor, points: Tensor, others: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """The gain from values at `points` to those at `others`, and the covariance that is left.

    Each channel has its likeliest Matérn correlation. `spread` is the sd at `others`.
    """
    count, order, gains, residuals = len(points), coarse_to_fine(points), [], []
    same = (torch.cdist(others, points, p=1) < SAME_POINT).double()
    fresh = 1 - same.sum(1, keepdim=True)
    for number, new_sd in enumerate(spread.view(-1, len(others), 1)):
        own = covariance[number * count :, number * count :][:count, :count]
        sd = own.diagonal().sqrt()
        kernel = likeliest_matern((own / sd / sd[:, None])[order][:, order], points[order])
        joint = kernel(torch.cat([points, others]))
        gain = torch.linalg.solve(joint[:count, :count], joint[:count, count:]).T
        residual = joint[count:, count:] - gain @ joint[:count, count:]
        gains.append(same + fresh * new_sd * gain / sd)
        residuals.append(fresh * new_sd * residual * (fresh * new_sd).T)
    return torch.block_diag(*gains), torch.block_diag(*residuals)
