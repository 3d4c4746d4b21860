"""Readings of a warped function, as they look before the warp."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.flows.layers import Rescale
from pyro_opflow.flows.warp import REACH

TABLE, NODES, ROUNDS, DAMPING = 1025, 25, 10, 0.6
READ_AT_ONCE = 4096


def unwarp(
    design: Tensor,
    values: Tensor,
    units: Rescale,
    root: Callable[[Tensor], Tensor],
    warp: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Readings of ``v`` that stand in for those of ``warp(v)``, by expectation propagation.

    ``v`` is Gaussian, and `root` gives rows of a root of its covariance before its `units`. Each
    value that is read gets one Gaussian factor for its ``v`` and one for its warped ``u``, which
    keep both moments.
    """
    is_read, size = design.any(-2), design.shape[-1]
    read = is_read.double().argsort(dim=-1, descending=True, stable=True)
    read = read[..., : max(int(is_read.sum(-1).max()), 1)]
    rows = design.take_along_dim(read[..., None, :], -1)
    levels = torch.linspace(-REACH, REACH, TABLE).to(design)
    columns = read.unique()
    table = torch.cat([warp(few[:, None].expand(-1, size))[:, columns] for few in levels.split(64)])
    table = table.double().T
    loc, scale = (
        own.double().expand(is_read.shape).gather(-1, read) for own in (units.loc, units.scale)
    )
    flat = (
        part.reshape(-1, *part.shape[read.ndim - 1 :]) for part in (read, rows, values, loc, scale)
    )
    parts = (part.split(max(1, READ_AT_ONCE // read.shape[-1])) for part in flat)
    factors = [
        _propagate(
            own_rows,
            own_values,
            mean,
            sd[..., None] * root(own),
            table[torch.searchsorted(columns, own.contiguous())],
            levels,
        )
        for own, own_rows, own_values, mean, sd in zip(*parts, strict=True)
    ]
    precision, pull = torch.cat(factors, 1).view(2, *read.shape)
    design = design.new_zeros(*read.shape, size)
    return design.scatter(-1, read[..., None], precision.sqrt()[..., None]), pull / precision.sqrt()


def _propagate(
    rows: Tensor, values: Tensor, mean: Tensor, root: Tensor, table: Tensor, levels: Tensor
) -> Tensor:
    """The precisions and pulls of the factors for ``v``. `table` is the warp at `levels`."""
    table = table + 1e-9 * levels * (table[..., -1:] - table[..., :1])  # It must not be flat.
    levels = levels.expand(table.shape).contiguous()

    prior = torch.linalg.inv(root @ root.mT)
    sides = (prior, prior @ mean[..., None]), (rows.mT @ rows, rows.mT @ values[..., None])
    faint = 1e-6 / (table[..., -1] - table[..., 0]).square()
    floors = torch.stack([torch.full_like(faint, 1e-8), faint])
    precisions = floors * torch.tensor([1, 1e9]).to(faint).view(2, *[1] * faint.ndim)
    pulls = precisions * torch.stack([0 * faint, table[..., TABLE // 2]])
    quantiles = torch.linspace(-4.5, 4.5, NODES).to(rows)
    for done in range(ROUNDS):
        cavities = [
            _cavity(*side, p, q) for side, p, q in zip(sides, precisions, pulls, strict=True)
        ]
        sharpness, pull = map(torch.stack, zip(*cavities, strict=True))
        sharpness = sharpness.maximum(floors)
        centre = (pull / sharpness)[..., None]
        likely = centre + quantiles * sharpness.rsqrt()[..., None]
        v = torch.cat([likely[0], _interpolate(likely[1], table, levels)], -1).sort().values
        nodes = torch.stack([v, _interpolate(v, levels, table)])
        widths = pad(v.diff(), (1, 0)) + pad(v.diff(), (0, 1))
        weights = (
            widths.log() - (sharpness[..., None] * (nodes - centre) ** 2).sum(0) / 2
        ).softmax(-1)
        middle = (weights * nodes).sum(-1)
        variance = (weights * (nodes - middle[..., None]) ** 2).sum(-1)
        added = (1 / variance - sharpness).nan_to_num(0, 0, 0).maximum(floors)
        share = DAMPING if done else 1.0
        pulls = pulls.lerp(middle * (added + sharpness) - pull, share)
        precisions = precisions.lerp(added, share)
    return torch.stack([precisions[0], pulls[0]])


def _cavity(
    matrix: Tensor, shift: Tensor, precision: Tensor, pull: Tensor
) -> tuple[Tensor, Tensor]:
    """What a Gaussian and the other values' factors say of each value: a precision and a pull."""
    covariance = torch.linalg.inv(matrix + precision.diag_embed())
    mean = (covariance @ (shift + pull[..., None]))[..., 0]
    variance = covariance.diagonal(0, -2, -1)
    return 1 / variance - precision, mean / variance - pull


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    x = x.clamp(xs[..., :1], xs[..., -1:])
    right = torch.searchsorted(xs, x).clamp(1, xs.shape[-1] - 1)
    (x0, x1), (y0, y1) = ((t.gather(-1, right - 1), t.gather(-1, right)) for t in (xs, ys))
    return y0.lerp(y1, (x - x0) / (x1 - x0))
