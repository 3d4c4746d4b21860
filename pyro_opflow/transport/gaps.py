"""The transport map of functions that are known exactly, but for their gaps.

The flow runs level by level, and only the gaps get noise. The known values then fix all the other
innovations, and their density is the likelihood. Each gap is drawn nearer to where that is high,
as judged by a straight and Gaussian *sketch* of the flow around this very function.

Tensors are ``(walker, problem, ...)``, with values in the flow's own order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad
from torch.utils._pytree import tree_map_only

from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.flow import Flow
from pyro_opflow.transport.fitting import unwarped
from pyro_opflow.transport.level import Level, causal_root, outline

ROUNDS, DRAWS_PER_GAP, DRAWS = 2, 6, (12, 64)  # Of the pilot runs that make the sketch.
RIDGE = 0.006  # For each gap, as a share of its variance.


class Gaps(NamedTuple):
    """Where some functions are unknown. Each level has as many *slots* as any of them has gaps.

    :ivar known: ``(problem, value)``: before the flow's output layers, and NaN in the gaps.
    :ivar slots: ``(problem, slot)``: their places. Those that are not `used` are spare.
    :ivar effects: ``(problem, slot, value)``: how all innovations change with a gap's own.
    :ivar log_det: Of the way from the known values to their innovations, but for the flow's scale.
    """

    known: Tensor
    slots: Tensor
    used: Tensor
    effects: Tensor
    log_det: Tensor
    sizes: list[int]

    @classmethod
    def of(cls, flow: Flow, functions: Tensor) -> Gaps:
        order, unknown = flow.order, functions.isnan()
        output = nn.Sequential(*flow.output)
        known = flow.free(functions.double()).where(~unknown, 0)
        with torch.enable_grad():
            slopes = torch.autograd.grad(output(known.requires_grad_()).sum(), known)[0]
        parts = []
        for start, stop in _edges(flow):
            own = unknown[:, order[start:stop]]
            parts.append(start + (~own).byte().argsort(stable=True)[:, : own.sum(1).max()])
        slots, colour = torch.cat(parts, 1), flow.colour.in_float64()
        used = unknown[:, order].gather(1, slots)
        units = one_hot(order[slots], len(order)).double() * used[..., None]
        effects = colour.inverse(units)[0][..., order]
        own = effects.take_along_dim(slots[:, None], 2) * used[:, None] + (~used).diag_embed()
        log_det = colour.inverse(known[:0])[1] - own.slogdet()[1]
        log_det = log_det - slopes.log().masked_fill(unknown, 0).sum(1)
        known, sizes = known.detach().masked_fill(unknown, torch.nan), [p.shape[1] for p in parts]
        return cls(known, slots, used, torch.linalg.solve(own, effects), log_det, sizes)


class Sketch(NamedTuple):
    """Each innovation is ``middle + (the gaps' innovations) @ slopes``, give or take `sd`."""

    middle: Tensor
    slopes: Tensor
    sd: Tensor


class GapTransport:
    """Maps white noise, with a coordinate for each gap, to functions near their posteriors.

    :param flow: With a row for each problem, or with none. A call may bring another, which
        differs in its context alone and may have a row for each walker too.
    :param design: With `values`, any other readings, as for `FlowTransport`.
    """

    @torch.no_grad()
    def __init__(
        self, flow: Flow, gaps: Gaps, design: Tensor, values: Tensor, sketch: Sketch
    ) -> None:
        self.flow, self.gaps, self.sketch, self.order = flow, gaps, sketch, flow.order
        self.design, self.values, self.colour = design, values, flow.colour.in_float64()
        (middle, slopes, sd), (_, slots, used, effects, _, sizes) = sketch, gaps
        unit, dtype = sd.gather(1, slots).where(used, 1), flow.units.loc.dtype
        self.read = self.colour.transposed(design * flow.units.scale[..., None, :])[..., self.order]
        rows = torch.cat([(effects - slopes) / sd[:, None], effects @ self.read.mT], -1)
        rows = unit[..., None] * rows
        root, added = causal_root(rows @ rows.mT + (~used).diag_embed())
        diagonal = root.diagonal(0, -2, -1)[..., None]
        self.gain = torch.linalg.solve_triangular(root.mT, rows, upper=True)
        self.gain *= -diagonal / added[..., None]
        # The flow itself gives each gap its own prior, so that part of the sketch is taken out.
        own = slopes.take_along_dim(slots[:, None], 2).mT * unit[:, None] / unit[..., None]
        root = root + own * used[..., None] / diagonal
        self.offset = middle.gather(1, slots) * used / unit / added
        self.unit, self.precision = unit.to(dtype), added.to(dtype)
        self.spans = [slice(*pair) for pair in pairwise([0, *accumulate(sizes)])]
        self.levels = [
            Level(root[None, :, own, : own.stop], added[None, :, own], dtype) for own in self.spans
        ]
        self.start = self._start(flow)

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        flow: Flow,
        functions: Tensor,
        design: Tensor,
        values: Tensor,
        flows: Callable[[int], Flow] | None = None,
    ) -> GapTransport:
        """For `functions` with NaN in their gaps, and other readings of the flow's own values.

        :param flows: Draws a flow with that many walkers' rows, where calls will bring one.
        """
        gaps, readings = Gaps.of(flow, functions), (design[None], values[None, None])
        readings = unwarped(flow, *readings) if design.any() else readings
        zeros, parts = torch.zeros_like(gaps.known), (flow, gaps, readings[0][0], readings[1][0, 0])
        transport = cls(*parts, Sketch(zeros, 0 * gaps.effects, zeros + 1))
        count = min(max(DRAWS_PER_GAP * transport.size, DRAWS[0]), DRAWS[1])
        for _ in range(ROUNDS if flow.levels and gaps.used.any() else 0):
            noise = torch.randn_like(transport.unit[:, : transport.size].expand(count, -1, -1))
            u, log_weights, *notes = transport._run(noise, flows and flows(count), outlines=True)
            log_weights = log_weights - (_times(design, u.double()) - values).square().sum(-1) / 2
            transport = cls(
                *parts, transport._sketch(log_weights.nan_to_num(-1e30, -1e30, -1e30), *notes)
            )
        return transport

    @property
    def size(self) -> int:
        """The number of coordinates of its noise."""
        return max(int(self.gaps.used.sum(1).max()), 1)

    def places(self, of_values: Tensor) -> Tensor:
        """Each coordinate's turn among its function's gaps, by `of_values`, from 0 to 1."""
        _, slots, used, *_ = self.gaps
        turns = of_values[self.order[slots]].where(used, torch.inf).argsort().argsort()
        first = (~used).byte().argsort(stable=True)[:, : self.size]
        places = (turns / used.sum(1, keepdim=True)).where(used, 0).gather(1, first)
        return pad(places, (0, self.size - places.shape[1]))

    def __call__(self, noise: Tensor, flow: Flow | None = None) -> tuple[Tensor, Tensor]:
        """Flat functions, and the log of the prior's density over the map's own there."""
        return self._run(noise, flow)[:2]

    def take(self, problems: Tensor) -> GapTransport:
        parts = self.gaps, self.design, self.values, self.sketch
        parts = tree_map_only(Tensor, lambda part: part[problems], parts)
        return GapTransport(self.flow.take(problems), *parts)

    def _start(self, flow: Flow) -> tuple[Tensor, Tensor, Tensor]:
        """The innovations if the gaps' own were zero, the gaps' readings, and a constant."""
        known, slots, _, effects, log_det, _ = self.gaps
        loc, scale = flow.units.loc.double(), flow.units.scale.double()
        base = self.colour.inverse(((known - loc) / scale).nan_to_num(0))[0][..., self.order]
        base = base.reshape(-1, *known.shape)
        base = base - _times(effects.mT, base.take_along_dim(slots[None], 2))
        misses = _times(self.read, base) + _times(self.design, loc.expand_as(base)) - self.values
        misses = torch.cat([(base - self.sketch.middle) / self.sketch.sd, misses], -1)
        terms = (scale.log() + math.log(2 * math.pi) / 2) * ~known.isnan()
        return (
            base,
            (_times(self.gain, misses) - self.offset).to(self.unit),
            log_det - terms.sum(-1),
        )

    def _run(self, noise: Tensor, flow: Flow | None, outlines: bool = False) -> Any:
        """What a call returns, the gaps' innovations, and with `outlines` each middle and sd."""
        (base, readings, total), flow = self._start(flow) if flow else self.start, flow or self.flow
        known, slots, used, effects, *_ = self.gaps
        noise = noise.take_along_dim((used.cumsum(1) - 1).clamp(min=0)[None], 2) * used
        is_known, notes = ~known.isnan()[:, self.order], []
        conditioners = {len(own.source): own.conditioner for own in flow.levels}
        # Until the first gap, one walker stands for all.
        drawn, innovations = readings[..., :0], base[..., :0].to(noise)
        for (start, stop), span, level in zip(_edges(flow), self.spans, self.levels, strict=True):
            parameters = noise.new_zeros(1, 1, stop - start, 2)
            if start in conditioners:
                parameters = conditioners[start](innovations)
            if span.stop > span.start:
                own, drawn = noise[..., span], drawn.expand(len(noise), -1, -1)
                chosen = parameters.take_along_dim(slots[None, :, span, None] - start, 2)
                spline, wanted = Spline(chosen, self.unit[:, span]), readings[..., span]
                centre, width = level.condition(own, spline, drawn, wanted, self.precision[:, span])
                white = centre + width * own
                drawn = torch.cat([drawn, spline(white) * used[:, span]], -1)
                terms = width.log() + (own.square() - white.square()) / 2
                total = total + (terms * used[:, span]).sum(-1)
            moves, spline = (drawn * self.unit[:, : span.stop]).double(), Spline(parameters)
            new = base[..., start:stop] + _times(effects[:, : span.stop, start:stop].mT, moves)
            white, log_slopes = spline.inverse(new := new.to(noise))
            total = total + ((log_slopes - white.square() / 2) * is_known[:, start:stop]).sum(-1)
            innovations = torch.cat([innovations.expand(len(new), -1, -1), new], -1)
            if outlines:
                shape = len(noise), *new.shape[1:]
                notes.append(torch.stack([part.expand(shape) for part in outline(spline, new)[:2]]))
        values = innovations[..., self.order.argsort()]
        for layer in flow.colour, flow.units, *flow.output:
            values = layer(values)
        return values.expand(len(noise), -1, -1), total.expand(len(noise), -1), moves, notes

    def _sketch(self, log_weights: Tensor, moves: Tensor, notes: list[Tensor]) -> Sketch:
        """A better sketch, by a weighted regression on a pilot run whose weights are tempered."""
        x, (middle, sd) = moves.transpose(0, 1), torch.cat(notes, -1).double().transpose(1, 2)
        shares = (log_weights / log_weights.std(0).clamp(min=1)).softmax(0).T[..., None]
        centre, level = shares.mT @ x, shares.mT @ middle
        x, middle = (x - centre) * shares.sqrt(), (middle - level) * shares.sqrt()
        gram = x.mT @ x
        ridge = RIDGE * (8 + self.size) * gram.diagonal(0, -2, -1) + 1e-30
        tril = torch.linalg.cholesky_ex(gram + ridge.diag_embed()).L
        slopes = torch.linalg.solve_triangular(tril, x.mT @ middle, upper=False)
        for span, (start, stop) in zip(self.spans, _edges(self.flow), strict=True):
            slopes[:, span.start :, start:stop] = 0  # A level follows the coarser ones alone.
        slopes = torch.linalg.solve_triangular(tril.mT, slopes, upper=True)
        variance = (shares * sd.square() + (middle - x @ slopes).square()).sum(1)
        return Sketch((level - centre @ slopes)[:, 0], slopes, variance.sqrt())


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.einsum("pij,wpj->wpi", matrices, vectors)


def _edges(flow: Flow) -> list[tuple[int, int]]:
    ends = {len(own.source) + more for own in flow.levels for more in (0, len(own.target))}
    return list(pairwise(sorted({0, math.prod(flow.shape), *ends})))
