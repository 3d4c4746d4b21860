"""The transport map of a function prior: its own flow, conditioned on readings.

The map from white noise runs level by level, as the flow does, but draws each value nearer to
where the readings want it. What they want is worked out as if all finer levels were Gaussian.

Levels past the first thousand or so values are conditioned together, as one Gaussian, and only in
the few directions that the readings see. So no matrix grows with the square of a large grid.

Readings of a flattened function ``u`` have the log likelihood ``-|values - design @ u|² / 2``.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.flow import Flow
from pyro_opflow.transport.level import Level, blend, cast, causal_root, times

MAX_HEAD = 1280
INVERSE_ROUNDS = 12


class Knots(NamedTuple):
    """The map is built at a few noise levels, the knots, and each walker blends its neighbours.

    :ivar heights: ``(knot, ..., channel)``: the mean log precision of each channel's readings.
    :ivar response: ``(feature, ..., channel)``: a walker's own height is linear in its features.
    """

    heights: Tensor
    response: Tensor

    def weights(self, features: Tensor, beyond: float = 0) -> Tensor:
        """``(knot, walker, ..., channel)``. They extrapolate up to `beyond` intervals upward."""
        own, heights = torch.tensordot(features, self.response, 1), self.heights[:, None]
        ramps = ((own - heights[:-1]) / heights.diff(dim=0).clamp(min=0.01)).clamp(min=0)
        ramps = [own[None] * 0 + 1, ramps[:-1].clamp(max=1), ramps[-1:].clamp(max=1 + beyond)]
        return -torch.cat([*ramps, own[None] * 0]).diff(dim=0)


class FlowTransport:
    """Maps white noise, ``(walker, ..., *shape)``, to functions near their posteriors.

    The dots stand for separate functions, each with readings of its own.

    :param design: ``(knot, ..., reading, value)``, of the flow's Gaussian, before any warp.
    :param values: ``(feature, knot, ..., reading)``. A walker's are linear in its features, of
        which the first is 1.
    :param scales: ``(..., value)``: the sd that each innovation is taken to have.
    """

    @torch.no_grad()
    def __init__(
        self,
        flow: Flow,
        design: Tensor,
        values: Tensor,
        scales: Tensor,
        knots: Knots | None = None,
    ) -> None:
        colour, units, dtype = flow.colour, flow.units, flow.units.loc.dtype
        couplings = [coupling for coupling in flow.levels if _end(coupling) <= MAX_HEAD]
        self.parts, self.knots = (flow, design, values, scales), knots
        self.shape, self.tail = flow.shape, list(flow.layers)[len(couplings) :]
        self.head, size = _end(couplings[-1]) if couplings else 0, design.shape[-1]
        order: Any = colour.factor.order
        self.order: Tensor = order if self.head else torch.arange(size, device=design.device)
        self.rank = self.order.argsort()
        self.scales = scales[..., self.order[: self.head]].to(dtype)

        rows = colour.in_float64().transposed(design * units.scale[..., None, :])
        rows = rows * scales[..., None, :]
        rows, rest = rows[..., self.order].tensor_split([self.head], -1)
        basis = torch.linalg.svd(rest[len(rest) // 2].mT, full_matrices=False).U
        rows, self.basis = torch.cat([rows, rest @ basis], -1), cast(basis, dtype)
        precision = rows.mT @ rows
        precision.diagonal(0, -2, -1).add_(1)
        root, added = causal_root(precision)
        diagonal = root.diagonal(0, -2, -1)
        expected = (design @ units.loc.double()[..., None])[..., 0]
        values = torch.cat([values[:1] - expected, values[1:]]).movedim(0, -1)
        pull = torch.linalg.solve_triangular(root.mT, rows.mT @ values, upper=True)
        self.readings = (diagonal / added * pull.movedim(-1, 0)).to(dtype)
        self.log_precision = added.log().to(dtype)
        if knots:
            count = knots.heights.shape[-1]
            own, others = one_hot(self.order // (size // count), count).tensor_split([self.head])
            shares = basis.square().mT @ others.to(basis)
            own = own.expand(*shares.shape[:-2], -1, -1)
            self.channels = torch.cat([own, shares], -2).to(dtype)

        starts = {len(coupling.source): coupling for coupling in couplings}
        edges = list(pairwise(sorted({0, root.shape[-1], *starts, *map(_end, couplings)})))
        self.sizes = [stop - start for start, stop in edges]
        self.couplings = [starts.get(a) for a, _ in edges]
        self.levels = [Level(root[..., a:b, :b], added[..., a:b], dtype) for a, b in edges]

    def __call__(self, noise: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Functions, and the log of the prior's density over the map's own there."""
        seen, rest = self._split(noise)
        innovations, white, width = self._run(seen, features, inverse=False)
        head, others = innovations.tensor_split([self.head], -1)
        values = self._join(torch.cat([head * self.scales, others], -1), seen, rest)
        for layer in self.tail:
            values = layer(values)
        terms = width.log() + (seen.square() - white.square()) / 2
        return values.reshape(noise.shape), terms.sum(-1, dtype=torch.float64)

    def take(self, problems: Tensor) -> FlowTransport:
        """For some of the separate functions, if there are no knots."""
        flow, design, values, scales = self.parts
        parts = design[:, problems], values[:, :, problems], scales[problems]
        return FlowTransport(flow.take(problems), *parts)

    def white(self, noise: Tensor, features: Tensor, inverse: bool = False) -> Tensor:
        """The white noise for which the flow itself gives the same function, or the `inverse`."""
        seen, rest = self._split(noise)
        return self._join(self._run(seen, features, inverse)[1], seen, rest).reshape(noise.shape)

    def _split(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates that are conditioned, and the noise after the head."""
        flat = noise.flatten(-len(self.shape))
        head, rest = flat.gather(-1, self.order.expand(flat.shape)).tensor_split([self.head], -1)
        return torch.cat([head, times(self.basis.mT[None], rest)[0]], -1), rest

    def _join(self, conditioned: Tensor, seen: Tensor, rest: Tensor) -> Tensor:
        rest = rest + times(self.basis[None], (conditioned - seen)[..., self.head :])[0]
        flat = torch.cat([conditioned[..., : self.head], rest], -1)
        return flat.gather(-1, self.rank.expand(flat.shape))

    def _run(self, noise: Tensor, features: Tensor, inverse: bool) -> tuple[Tensor, Tensor, Tensor]:
        own = features[:, : len(self.readings)].to(noise)
        readings, logs = torch.tensordot(own, self.readings, 1).movedim(0, 1), self.log_precision
        weights = None
        if self.knots:
            by_channel = torch.stack([self.knots.weights(features, b) for b in (0, 3)]).to(noise)
            weights, further = torch.einsum("bkw...c,...ic->bkw...i", by_channel, self.channels)
            logs = blend(further, logs[:, None])
        parts = (p.split(self.sizes, -1) for p in (noise, blend(weights, readings), logs.exp()))
        shares = [None] * len(self.sizes) if weights is None else weights.split(self.sizes, -1)
        known, others, widths = noise[..., :0], [], []
        for level, coupling, own, *given in zip(
            self.levels, self.couplings, *parts, shares, strict=True
        ):
            spline = Spline(noise.new_zeros(2))
            if coupling:
                earlier, unit = self.scales[..., : _end(coupling)].tensor_split(
                    [known.shape[-1]], -1
                )
                spline = Spline(coupling.conditioner(known * earlier), unit)
            # A value's conditioning depends only weakly on earlier ones, so the inverse converges.
            other = own
            for _ in range(min(own.shape[-1], INVERSE_ROUNDS) if inverse else 1):
                centre, width = level.condition(other, spline, known, *given)
                other = (own - centre) / width if inverse else centre + width * own
            known = torch.cat([known, spline(own if inverse else other)], -1)
            others.append(other)
            widths.append(width.expand(other.shape))
        return known, torch.cat(others, -1), torch.cat(widths, -1)


def _end(coupling: Coupling) -> int:
    return len(coupling.source) + len(coupling.target)
