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

MIN_PRECISION = 1e-6
MAX_HEAD = 1280
INVERSE_ROUNDS = 12
PIECES, REACH = 5, 3.5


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
        rows, self.basis = torch.cat([rows, rest @ basis], -1), _cast(basis, dtype)
        precision = rows.mT @ rows
        precision.diagonal(0, -2, -1).mul_(1 + 1e-14).add_(1)
        # Lower triangular, so that row i is the distribution of innovation i given earlier ones.
        root = torch.linalg.cholesky(precision.flip(-2, -1)).mT.flip(-2, -1)
        diagonal = root.diagonal(0, -2, -1)
        added = (diagonal.square() - 1).clamp(min=MIN_PRECISION)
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
        self.levels = [
            _Level(starts.get(a), self.scales[..., :b], root[..., a:b, :b], added[..., a:b], dtype)
            for a, b in edges
        ]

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

    def white(self, noise: Tensor, features: Tensor, inverse: bool = False) -> Tensor:
        """The white noise for which the flow itself gives the same function, or the `inverse`."""
        seen, rest = self._split(noise)
        return self._join(self._run(seen, features, inverse)[1], seen, rest).reshape(noise.shape)

    def _split(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates that are conditioned, and the noise after the head."""
        flat = noise.flatten(-len(self.shape))
        head, rest = flat.gather(-1, self.order.expand(flat.shape)).tensor_split([self.head], -1)
        return torch.cat([head, _times(self.basis.mT[None], rest)[0]], -1), rest

    def _join(self, conditioned: Tensor, seen: Tensor, rest: Tensor) -> Tensor:
        rest = rest + _times(self.basis[None], (conditioned - seen)[..., self.head :])[0]
        flat = torch.cat([conditioned[..., : self.head], rest], -1)
        return flat.gather(-1, self.rank.expand(flat.shape))

    def _run(self, noise: Tensor, features: Tensor, inverse: bool) -> tuple[Tensor, Tensor, Tensor]:
        own = features[:, : len(self.readings)].to(noise)
        readings, logs = torch.tensordot(own, self.readings, 1).movedim(0, 1), self.log_precision
        weights = None
        if self.knots:
            by_channel = torch.stack([self.knots.weights(features, b) for b in (0, 3)]).to(noise)
            weights, further = torch.einsum("bkw...c,...ic->bkw...i", by_channel, self.channels)
            logs = _blend(further, logs[:, None])
        parts = (p.split(self.sizes, -1) for p in (noise, _blend(weights, readings), logs.exp()))
        shares = [None] * len(self.sizes) if weights is None else weights.split(self.sizes, -1)
        known, others, widths = noise[..., :0], [], []
        for level, *given in zip(self.levels, *parts, shares, strict=True):
            innovations, other, width = level(known, *given, inverse)
            known = torch.cat([known, innovations], -1)
            others.append(other)
            widths.append(width.expand(other.shape))
        return known, torch.cat(others, -1), torch.cat(widths, -1)


class _Level:
    """Each innovation gets a reading of its own, which shifts with the earlier innovations."""

    def __init__(
        self, coupling: Any, scales: Tensor, rows: Tensor, added: Tensor, dtype: torch.dtype
    ) -> None:
        coarser, own = rows.tensor_split([rows.shape[-1] - rows.shape[-2]], -1)
        diagonal = own.diagonal(0, -2, -1)[..., None]
        gain = diagonal / added[..., None]
        within = gain * own.tril(-1)
        # How a change of one value moves the later ones' readings, once the rest have followed.
        knock_on = torch.linalg.solve_triangular(own / diagonal, within, upper=False, left=False)
        self.coupling, self.scales = coupling, scales.tensor_split([coarser.shape[-1]], -1)
        self.earlier = _cast(torch.cat([gain * coarser, within], -1), dtype)
        self.knock_on = _cast(knock_on, dtype)

    def __call__(
        self,
        known: Tensor,
        noise: Tensor,
        reading: Tensor,
        precision: Tensor,
        weights: Tensor | None,
        inverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The innovations, the flow's white noise or with `inverse` the map's, and its slope."""
        spline = Spline(noise.new_zeros(2))
        if self.coupling:
            spline = Spline(self.coupling.conditioner(known * self.scales[0]), self.scales[1])
        if not inverse:
            centre, width = self._condition(noise, spline, known, reading, precision, weights)
            return spline(white := centre + width * noise), white, width
        white = noise
        # A value's conditioning depends on earlier ones alone, and only weakly, so this converges.
        for _ in range(min(noise.shape[-1], INVERSE_ROUNDS)):
            centre, width = self._condition(noise, spline, known, reading, precision, weights)
            noise = (white - centre) / width
        return spline(white), noise, width

    def _condition(
        self,
        noise: Tensor,
        spline: Spline,
        known: Tensor,
        reading: Tensor,
        precision: Tensor,
        weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and sd of the flow's white noise, given the readings."""
        if spline.is_affine:
            middle, sd, unconditioned = spline.shift, spline.scale, spline(noise)
        else:
            ones = torch.ones_like(noise)
            low, high, unconditioned = spline(torch.stack([-ones, ones, noise]))
            middle, sd = (high + low) / 2, (high - low) / 2
        ratio = sd * sd * precision
        trust, width = ratio / (1 + ratio), (1 + ratio).rsqrt()
        shift = _blend(weights, _times(self.earlier, torch.cat([known, unconditioned], -1)))
        miss = reading - middle - shift
        if noise.shape[-1] > 1:
            change = trust * miss + (width - 1) * (unconditioned - middle)
            miss = miss - _blend(weights, _times(self.knock_on, change))
        centre = trust * miss / sd
        if spline.is_affine:
            return centre, width
        exact_centre, exact_width = _through_spline(spline, middle + miss, precision.rsqrt())
        return centre.lerp(exact_centre, trust), width.lerp(exact_width, trust)


def _through_spline(spline: Spline, reading: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of standard normal noise, given a Gaussian reading of what it is mapped to.

    The reading's range is cut into pieces, and each is taken for a Gaussian reading of the noise.
    """
    cuts = torch.linspace(-REACH, REACH, PIECES + 1, dtype=reading.dtype, device=reading.device)
    cuts = cuts.view(-1, *[1] * reading.ndim)
    ends = spline.inverse(reading + cuts * error)[0]
    middle, sd = (ends[1:] + ends[:-1]) / 2, (ends.diff(dim=0) / 3).clamp(min=1e-7)
    trust = 1 / (1 + sd * sd)
    centre, variance = trust * middle, trust * sd * sd
    weights = ((variance.log() - centre * middle - (cuts[1:] + cuts[:-1]) ** 2 / 4) / 2).softmax(0)
    mean = (weights * centre).sum(0)
    return mean, (weights * (variance + (centre - mean) ** 2)).sum(0).sqrt()


def _end(coupling: Coupling) -> int:
    return len(coupling.source) + len(coupling.target)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Without subnormal numbers, which are slow."""
    return tensor.masked_fill(tensor.abs() < 1e-18, 0).to(dtype).contiguous()


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each knot's matrix times each walker's vector."""
    return torch.einsum("w...j,k...ij->kw...i", vectors, matrices)


def _blend(weights: Tensor | None, at_knots: Tensor) -> Tensor:
    return at_knots.squeeze(0) if weights is None else (weights * at_knots).sum(0)
