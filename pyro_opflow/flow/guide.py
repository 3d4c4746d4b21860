"""The default flow, steered toward readings.

The map from white noise runs level by level, as the flow does, but draws each value nearer to
where the readings want it. What they want is worked out as if all finer levels were Gaussian.
A weight makes up for the steering, so a poor guide costs time and never accuracy.

Readings of a flattened function ``u`` have the log likelihood ``-|values - design @ u|² / 2``.
Leading dimensions of `design` stand for separate functions.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pyro_opflow.flow.bijections import Bend
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.layers import Colour, Rescale
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.flow.unwarp import unwarp
from pyro_opflow.flow.warp import Warp

MIN_PRECISION = 1e-6
INVERSE_ROUNDS = 12
PIECES, REACH = 5, 3.5


class GaussianPosterior:
    """Of the innovations, in their order, under the flow's Gaussian alone.

    :param design: With `values`, readings of the Gaussian itself; `of` takes any.
    :ivar aim: ``(..., 2, innovation)``: each one's mean, and the log precision that readings add.
    """

    @torch.no_grad()
    def __init__(self, transform: OpFlowTransform, design: Tensor, values: Tensor) -> None:
        colour, units, *_ = _after_couplings(transform)
        self.transform, self.factor, self.design = transform, colour.factor, design
        rows = (design * units.scale)[..., self.factor.order] @ self.factor.tril.double()
        precision = rows.mT @ rows
        precision.diagonal(0, -2, -1).mul_(1 + 1e-14).add_(1)
        # Lower triangular, so that row i is the distribution of value i given the earlier ones.
        self.root = torch.linalg.cholesky(precision.flip(-2, -1)).mT.flip(-2, -1)
        added = (self.root.diagonal(0, -2, -1).square() - 1).clamp(min=MIN_PRECISION)
        pull = rows.mT @ (values - design @ units.loc.double())[..., None]
        mean = _solve(self.root, torch.linalg.solve_triangular(self.root.mT, pull, upper=True))
        self.aim = torch.stack([mean[..., 0], added.log()], -2).to(self.factor.tril)

    @classmethod
    @torch.no_grad()
    def of(cls, transform: OpFlowTransform, design: Tensor, values: Tensor) -> "GaussianPosterior":
        colour, units, *rest = _after_couplings(transform)
        if any(isinstance(layer, Warp) for layer in rest):
            root = units.scale[:, None] * colour.factor.tril[colour.factor.rank].double()
            warp = nn.Sequential(*rest)
            design, values = unwarp(design, values, units.loc.double(), root, warp)
        return cls(transform, design, values)


class Guide:
    """Maps white noise to functions near a posterior. Each call may bring its own `aim`."""

    def __init__(self, gaussian: GaussianPosterior) -> None:
        layers: list[Any] = list(gaussian.transform.layers)[1:]
        couplings = {len(c.source): c for c in layers if isinstance(c, Coupling)}
        self.shape, self.tail = gaussian.transform.shape, layers[len(couplings) :]
        self.order, self.rank = gaussian.factor.order, gaussian.factor.rank
        ends = {len(c.source) + len(c.target) for c in couplings.values()}
        edges = list(pairwise(sorted({0, len(self.order), *couplings, *ends})))
        self.sizes = [stop - start for start, stop in edges]
        self.levels: list[_GaussianLevel | _CoupledLevel] = []
        for start, stop in edges:
            coarser, own = gaussian.root[..., start:stop, :stop].tensor_split([start], -1)
            rows = coarser, own, gaussian.factor.tril.dtype
            coupling = couplings.get(start)
            self.levels.append(
                _CoupledLevel(coupling, *rows) if coupling else _GaussianLevel(*rows)
            )

    @staticmethod
    def suits(transform: OpFlowTransform) -> bool:
        """Whether the flow is couplings from coarse to fine, and then a Gaussian."""
        layers: list[Any] = list(transform.layers)[1:]
        count = sum(isinstance(layer, Coupling) for layer in layers)
        if [type(layer) for layer in layers[count : count + 2]] != [Colour, Rescale]:
            return False
        order, stop = layers[count].factor.order, 0
        for coupling in layers[:count]:
            places = torch.cat([coupling.source, coupling.target])
            if order is None or len(coupling.source) < stop:
                return False
            if not torch.equal(places, order[: (stop := len(places))]):
                return False
        return order is not None

    def __call__(self, white: Tensor, aim: Tensor) -> tuple[Tensor, Tensor]:
        """A function, and the log of the prior's density over the guide's there."""
        innovations, noise, width = self._run(white, aim, undo=False)
        values = innovations.gather(-1, self.rank.expand(innovations.shape))
        for layer in self.tail:
            values = layer(values)
        own = white.flatten(-len(self.shape))
        terms = width.log().sum(-1) + (own.square() - noise.square()).sum(-1) / 2
        return values.reshape(white.shape), terms

    def plain(self, white: Tensor, aim: Tensor) -> Tensor:
        """The noise for which the flow itself gives the same function."""
        return self._run(white, aim, undo=False)[1][..., self.rank].reshape(white.shape)

    def inverse(self, plain: Tensor, aim: Tensor) -> Tensor:
        """The inverse of `plain`."""
        return self._run(plain, aim, undo=True)[1][..., self.rank].reshape(plain.shape)

    def _run(self, noise: Tensor, aim: Tensor, undo: bool) -> tuple[Tensor, Tensor, Tensor]:
        flat = noise.flatten(-len(self.shape))
        flat, mean = flat.gather(-1, self.order.expand(flat.shape)), aim[..., 0, :]
        precision = aim[..., 1, :].clamp(-20, 60).exp()
        parts = (part.split(self.sizes, -1) for part in (flat, mean, precision))
        known, others, widths = flat[..., :0], [], []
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
        self, coupling: Coupling, coarser: Tensor, own: Tensor, dtype: torch.dtype
    ) -> None:
        diagonal = own.diagonal(0, -2, -1)[..., None]
        gain = diagonal / (diagonal.square() - 1).clamp(min=MIN_PRECISION)
        within = gain * own.tril(-1)
        # How a change of one value moves the later ones' readings, once the rest have followed.
        knock_on = torch.linalg.solve_triangular(own / diagonal, within, upper=False, left=False)
        self.conditioner = coupling.conditioner
        self.coarser, self.within, self.knock_on = (
            _cast(part, dtype) for part in (gain * coarser, within, knock_on)
        )

    def draw(self, white: Tensor, known: Tensor, *aim: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bend = Bend(self.conditioner(known))
        centre, width = self._steer(white, bend, *aim)
        noise = centre + width * white
        return bend(noise), noise, width

    def undo(self, noise: Tensor, known: Tensor, *aim: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        white, bend = noise, Bend(self.conditioner(known))
        # A value's steering depends on earlier ones alone, and only weakly, so this converges.
        for _ in range(min(noise.shape[-1], INVERSE_ROUNDS)):
            centre, width = self._steer(white, bend, *aim)
            white = (noise - centre) / width
        return bend(noise), white, width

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
    cuts = torch.linspace(-REACH, REACH, PIECES + 1).to(reading).view(-1, *[1] * reading.ndim)
    ends = bend.inverse(reading + cuts * error)[0]
    middle, sd = (ends[1:] + ends[:-1]) / 2, (ends.diff(dim=0) / 3).clamp(min=1e-7)
    trust = 1 / (1 + sd * sd)
    centre, variance = trust * middle, trust * sd * sd
    weights = ((variance.log() - centre * middle - (cuts[1:] + cuts[:-1]) ** 2 / 4) / 2).softmax(0)
    mean = (weights * centre).sum(0)
    return mean, (weights * (variance + (centre - mean) ** 2)).sum(0).sqrt()


def _after_couplings(transform: OpFlowTransform) -> list[Any]:
    return [layer for layer in list(transform.layers)[1:] if not isinstance(layer, Coupling)]


def _solve(tril: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(tril, right, upper=False)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Without subnormal numbers, which are slow."""
    return tensor.masked_fill(tensor.abs() < 1e-18, 0).to(dtype).contiguous()


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...j,...ij->...i", vector, matrix)
