"""The default flow, steered toward readings.

The map from white noise runs level by level, as the flow does, but draws each value nearer to
where the readings want it. What they want is worked out as if all finer levels were Gaussian.
A weight makes up for the steering, so a poor guide costs time and never accuracy.

Levels past the first thousand or so values are steered together, as one Gaussian, and only in
the few directions that the readings see. So no matrix grows with the square of a large grid.

Readings of a flattened function ``u`` have the log likelihood ``-|values - design @ u|² / 2``.
Leading dimensions of `design` stand for separate functions.
"""

from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.flow.bijections import Bend
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.layers import Colour, Rescale
from pyro_opflow.flow.transform import OpFlowTransform

MIN_PRECISION = 1e-6
MAX_HEAD = 1280
INVERSE_ROUNDS = 12
PIECES, REACH = 5, 3.5


class GaussianPosterior:
    """Of the innovations, were they independent Gaussians: the `head`, then the rest in `basis`.

    :param flow: From white noise to data.
    :param design: With `values`, readings of the flow's Gaussian, before any warp.
    :param scales: The sd that each innovation is taken to have, and is measured in. By default 1.
    :param basis: Another posterior's, if their aims are to be compared.
    :ivar aim: ``(..., 2, innovation)``: each one's mean, and the log precision that readings add.
    """

    @torch.no_grad()
    def __init__(
        self,
        flow: OpFlowTransform,
        design: Tensor,
        values: Tensor,
        scales: Tensor | None = None,
        basis: Tensor | None = None,
    ) -> None:
        couplings, (colour, units, *_) = split(flow)
        self.flow, self.design, self.dtype = flow, design, units.loc.dtype
        self.scales = torch.ones_like(design[..., 0, :]) if scales is None else scales
        self.couplings = [c for c in couplings if _end(c) <= MAX_HEAD]
        self.head = _end(self.couplings[-1]) if self.couplings else 0
        everything = torch.arange(design.shape[-1], device=design.device)
        self.order = colour.factor.order if self.head else everything
        rows = colour.in_float64().transposed(design * units.scale)
        rows = (rows * self.scales[..., None, :])[..., self.order]
        rows, rest = rows.tensor_split([self.head], -1)
        self.basis = torch.linalg.qr(rest.mT).Q if basis is None else basis
        rows = torch.cat([rows, rest @ self.basis], -1)
        precision = rows.mT @ rows
        precision.diagonal(0, -2, -1).mul_(1 + 1e-14).add_(1)
        # Lower triangular, so that row i is the distribution of value i given the earlier ones.
        self.root = torch.linalg.cholesky(precision.flip(-2, -1)).mT.flip(-2, -1)
        added = (self.root.diagonal(0, -2, -1).square() - 1).clamp(min=MIN_PRECISION)
        pull = rows.mT @ (values - design @ units.loc.double())[..., None]
        mean = _solve(self.root, torch.linalg.solve_triangular(self.root.mT, pull, upper=True))
        self.aim = torch.stack([mean[..., 0], added.log()], -2).to(self.dtype)


class Guide:
    """Maps white noise to functions near a posterior. Each call may bring its own `aim`."""

    def __init__(self, gaussian: GaussianPosterior) -> None:
        couplings = {len(coupling.source): coupling for coupling in gaussian.couplings}
        self.shape, self.tail = gaussian.flow.shape, list(gaussian.flow.layers)[len(couplings) :]
        self.order, self.rank = gaussian.order, gaussian.order.argsort()
        self.head, self.basis = gaussian.head, _cast(gaussian.basis, gaussian.dtype)
        self.scales = gaussian.scales[..., self.order[: self.head]].to(gaussian.dtype)
        edges = sorted({0, gaussian.aim.shape[-1], *couplings, *map(_end, couplings.values())})
        self.sizes = [stop - start for start, stop in pairwise(edges)]
        self.levels: list[_GaussianLevel | _CoupledLevel] = []
        for start, stop in pairwise(edges):
            coarser, own = gaussian.root[..., start:stop, :stop].tensor_split([start], -1)
            rows, coupling = (coarser, own, gaussian.dtype), couplings.get(start)
            self.levels.append(
                _CoupledLevel(coupling, self.scales[..., :stop], *rows)
                if coupling
                else _GaussianLevel(*rows)
            )

    @staticmethod
    def suits(flow: OpFlowTransform) -> bool:
        """Whether the flow is couplings from coarse to fine, and then a Gaussian."""
        couplings, rest = split(flow)
        if [type(layer) for layer in rest[:2]] != [Colour, Rescale]:
            return False
        order, stop = rest[0].factor.order, 0
        for coupling in couplings:
            if order is None or len(coupling.source) < stop:
                return False
            places, stop = torch.cat([coupling.source, coupling.target]), _end(coupling)
            if not torch.equal(places, order[:stop]):
                return False
        return True

    def __call__(self, white: Tensor, aim: Tensor) -> tuple[Tensor, Tensor]:
        """A function, and the log of the prior's density over the guide's there."""
        seen, rest = self._split(white)
        innovations, noise, width = self._run(seen, aim, undo=False)
        head, others = innovations.tensor_split([self.head], -1)
        values = self._join(torch.cat([head * self.scales, others], -1), seen, rest)
        for layer in self.tail:
            values = layer(values)
        terms = width.log().sum(-1) + (seen.square() - noise.square()).sum(-1) / 2
        return values.reshape(white.shape), terms

    def plain(self, white: Tensor, aim: Tensor, undo: bool = False) -> Tensor:
        """The noise for which the flow itself gives the same function."""
        seen, rest = self._split(white)
        return self._join(self._run(seen, aim, undo)[1], seen, rest).reshape(white.shape)

    def inverse(self, plain: Tensor, aim: Tensor) -> Tensor:
        """The inverse of `plain`."""
        return self.plain(plain, aim, undo=True)

    def _split(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates that are steered, and the noise after the head."""
        flat = noise.flatten(-len(self.shape))
        head, rest = flat.gather(-1, self.order.expand(flat.shape)).tensor_split([self.head], -1)
        return torch.cat([head, _times(self.basis.mT, rest)], -1), rest

    def _join(self, steered: Tensor, seen: Tensor, rest: Tensor) -> Tensor:
        rest = rest + _times(self.basis, (steered - seen)[..., self.head :])
        flat = torch.cat([steered[..., : self.head], rest], -1)
        return flat.gather(-1, self.rank.expand(flat.shape))

    def _run(self, noise: Tensor, aim: Tensor, undo: bool) -> tuple[Tensor, Tensor, Tensor]:
        mean, precision = aim[..., 0, :], aim[..., 1, :].clamp(-20, 60).exp()
        parts = (part.split(self.sizes, -1) for part in (noise, mean, precision))
        known, others, widths = noise[..., :0], [], []
        for level, own, *wanted in zip(self.levels, *parts, strict=True):
            off = known - mean[..., : known.shape[-1]]
            innovations, other, width = (level.undo if undo else level.draw)(
                own, known, off, *wanted
            )
            known = torch.cat([known, innovations], -1)
            others.append(other)
            widths.append(width.expand(own.shape))
        return known, torch.cat(others, -1), torch.cat(widths, -1)


class _GaussianLevel:
    """Values with no coupling, for which the steering is exact.

    `draw` takes the level's white noise, the coarser innovations, how far those are off their
    means, and the aim. It returns the innovations, the flow's own noise and that noise's slope in
    the white. `undo` swaps the two noises.
    """

    def __init__(self, coarser: Tensor, own: Tensor, dtype: torch.dtype) -> None:
        diagonal = own.diagonal(0, -2, -1)[..., None]
        self.coarser = _cast(coarser / diagonal, dtype)
        self.spread = _cast(_solve(own / diagonal, torch.eye(own.shape[-1]).to(own)), dtype)

    def draw(
        self, white: Tensor, known: Tensor, off: Tensor, mean: Tensor, precision: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width = (1 + precision).rsqrt()
        noise = mean + _times(self.spread, width * white - _times(self.coarser, off))
        return noise, noise, width

    def undo(
        self, noise: Tensor, known: Tensor, off: Tensor, mean: Tensor, precision: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width, spread = (1 + precision).rsqrt(), self.spread.double()
        own = _times(_solve(spread, torch.eye(noise.shape[-1]).to(spread)), (noise - mean).double())
        return noise, (own.to(noise) + _times(self.coarser, off)) / width, width


class _CoupledLevel:
    """Each innovation gets a reading of its own, which shifts with the earlier innovations."""

    def __init__(
        self, coupling: Coupling, scales: Tensor, coarser: Tensor, own: Tensor, dtype: torch.dtype
    ) -> None:
        diagonal = own.diagonal(0, -2, -1)[..., None]
        gain = diagonal / (diagonal.square() - 1).clamp(min=MIN_PRECISION)
        within = gain * own.tril(-1)
        # How a change of one value moves the later ones' readings, once the rest have followed.
        knock_on = torch.linalg.solve_triangular(own / diagonal, within, upper=False, left=False)
        self.conditioner = coupling.conditioner
        self.known_scales, self.scales = scales.tensor_split([len(coupling.source)], -1)
        self.coarser, self.within, self.knock_on = (
            _cast(part, dtype) for part in (gain * coarser, within, knock_on)
        )

    def draw(self, white: Tensor, known: Tensor, *aim: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bend = self._bend(known)
        centre, width = self._steer(white, bend, *aim)
        noise = centre + width * white
        return bend(noise), noise, width

    def undo(self, noise: Tensor, known: Tensor, *aim: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        white, bend = noise, self._bend(known)
        # A value's steering depends on earlier ones alone, and only weakly, so this converges.
        for _ in range(min(noise.shape[-1], INVERSE_ROUNDS)):
            centre, width = self._steer(white, bend, *aim)
            white = (noise - centre) / width
        return bend(noise), white, width

    def _bend(self, known: Tensor) -> Bend:
        return Bend(self.conditioner(known * self.known_scales), self.scales)

    def _steer(
        self, white: Tensor, bend: Bend, off: Tensor, mean: Tensor, precision: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean and sd of the flow's own noise, given the readings."""
        if bend.is_affine:
            middle, sd, unguided = bend.shift, bend.scale, bend(white)
        else:
            ones = torch.ones_like(white)
            low, high, unguided = bend(torch.stack([-ones, ones, white]))
            middle, sd = (high + low) / 2, (high - low) / 2
        ratio = sd * sd * precision
        trust, width = ratio / (1 + ratio), (1 + ratio).rsqrt()
        miss = mean + mean / precision - middle - _times(self.coarser, off)
        if white.shape[-1] > 1:
            miss = miss - _times(self.within, unguided - mean)
            miss = miss - _times(self.knock_on, trust * miss + (width - 1) * (unguided - middle))
        centre = trust * miss / sd
        if bend.is_affine:
            return centre, width
        exact_centre, exact_width = _through_spline(bend, middle + miss, precision.rsqrt())
        return centre.lerp(exact_centre, trust), width.lerp(exact_width, trust)


def _through_spline(bend: Bend, reading: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of standard normal noise, given a Gaussian reading of what it is bent to.

    The reading's range is cut into pieces, and each is taken for a Gaussian reading of the noise.
    """
    cuts = torch.linspace(-REACH, REACH, PIECES + 1, dtype=reading.dtype, device=reading.device)
    cuts = cuts.view(-1, *[1] * reading.ndim)
    ends = bend.inverse(reading + cuts * error)[0]
    middle, sd = (ends[1:] + ends[:-1]) / 2, (ends.diff(dim=0) / 3).clamp(min=1e-7)
    trust = 1 / (1 + sd * sd)
    centre, variance = trust * middle, trust * sd * sd
    weights = ((variance.log() - centre * middle - (cuts[1:] + cuts[:-1]) ** 2 / 4) / 2).softmax(0)
    mean = (weights * centre).sum(0)
    return mean, (weights * (variance + (centre - mean) ** 2)).sum(0).sqrt()


def split(flow: OpFlowTransform) -> tuple[list[Any], list[Any]]:
    """The couplings that the flow starts with, and its other layers."""
    couplings = list(takewhile(lambda layer: isinstance(layer, Coupling), flow.layers))
    return couplings, list(flow.layers)[len(couplings) :]


def _end(coupling: Coupling) -> int:
    return len(coupling.source) + len(coupling.target)


def _solve(tril: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(tril, right, upper=False)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Without subnormal numbers, which are slow."""
    return tensor.masked_fill(tensor.abs() < 1e-18, 0).to(dtype).contiguous()


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...j,...ij->...i", vector, matrix)
