"""Fitting the transport map of a flow to readings."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.warp import warp_among
from pyro_opflow.transport.flow import MAX_HEAD, FlowTransport, Knots
from pyro_opflow.transport.surrogate import MAX_NUMBERS, Surrogate
from pyro_opflow.transport.unwarp import unwarp

MAX_KNOTS, KNOT_SPACING = 8, 2.5  # In log precision.
MARGIN = 1.3  # The knots span this many times the range of the leaders.
DRAWS, ROUNDS = 32, 3
MIN_READINGS = 16  # Fewer say too little of the scales.
MIN_GAIN = 0.5  # Nats.


def following(flow: Flow, surrogate: Surrogate, channels: int) -> FlowTransport:
    """The map for a surrogate, with enough knots for the range of its precisions."""
    design, sample = surrogate.design, surrogate.sample
    features = surrogate.spline(sample.mean(0) + MARGIN * (sample - sample.mean(0)))
    # A channel's readings are taken to grow more precise together, as they do with one noise.
    logs = torch.tensordot(features, surrogate.log_precision, 1).clamp(max=60).sort(0).values
    shares = design.square().unflatten(-1, (channels, -1)).sum(-1)
    shares = (shares / shares.sum(-1, keepdim=True)).nan_to_num(0)
    shares = (shares / shares.sum(-2, keepdim=True)).nan_to_num(0)
    heights, response = (
        torch.einsum("w...i,...ic->w...c", part, shares) for part in (logs, surrogate.log_precision)
    )
    side = max(min(design.shape[-1], MAX_HEAD), design.shape[-2])
    numbers = design.shape[:-2].numel() * side * max(side, design.shape[-1] // 4)
    intervals = math.ceil(float((heights[-1] - heights[0]).max()) / KNOT_SPACING - 0.2)
    chosen, knots = torch.tensor([len(logs) // 2], device=logs.device), None
    if (count := min(1 + intervals, MAX_KNOTS, MAX_NUMBERS // numbers)) > 1:
        overall = heights.flatten(1).mean(1)
        marks = overall[0].lerp(overall[-1], torch.linspace(0, 1, count).to(overall))
        chosen = (overall - marks[:, None]).abs().argmin(1).unique()
        knots = Knots(heights[chosen], response) if len(chosen) > 1 else None
    root = (logs[chosen] / 2).exp()
    return fit(flow, root[..., None] * design, root * surrogate.values[:, None], knots)


@torch.no_grad()
def fit(flow: Flow, design: Tensor, values: Tensor, knots: Knots | None = None) -> FlowTransport:
    """The arguments are `FlowTransport`'s, but the readings are of the flow's own values.

    A calm function's innovations are all small, and a wild one's large. A map that assumed
    otherwise would ask too much or too little of the finer levels. So the scales are set, in a
    few rounds, to those that the couplings give the map's own draws.
    """
    readings, middle = unwarped(flow, design, values), len(design) // 2
    scales = torch.ones_like(design[0, ..., 0, :])
    if not flow.levels or design.shape[-2] < MIN_READINGS:
        return FlowTransport(flow, *readings, scales, knots)
    noise = torch.randn(DRAWS, *scales.shape[:-1], *flow.shape).to(flow.units.loc)
    ones = noise.new_ones(DRAWS, 1)

    def trial(scales: Tensor) -> tuple[FlowTransport, Tensor]:
        transport = FlowTransport(
            flow, readings[0][None, middle], readings[1][:1, None, middle], scales
        )
        u, own = transport(noise, ones)
        read = torch.einsum(
            "...j,...ij->...i", u.flatten(-len(flow.shape)).double(), design[middle]
        )
        log_weights = own - (read - values[0, middle]).square().sum(-1) / 2
        return transport, log_weights.nan_to_num(-1e30, -1e30, -1e30)

    transport, log_weights = trial(scales)
    for _ in range(ROUNDS):
        shares = (log_weights / log_weights.std(0).clamp(min=1)).softmax(0)[..., None]
        rescaled = (shares * _mean_squares(flow, transport.white(noise, ones))).sum(0).sqrt()
        candidate, new_log_weights = trial(rescaled)
        if (new_log_weights - log_weights).median(0).values.mean() < MIN_GAIN:
            break
        transport, log_weights, scales = candidate, new_log_weights, rescaled
    is_whole = len(design) == len(values) == 1
    return transport if is_whole else FlowTransport(flow, *readings, scales, knots)


def _mean_squares(flow: Flow, noise: Tensor) -> Tensor:
    """The mean square of each innovation, given the coarser ones that `noise` makes."""
    x = noise.flatten(-len(flow.shape)).clone()
    squares = torch.ones_like(x)
    for coupling in flow.levels:
        spline, own = Spline(coupling.conditioner(x[..., coupling.source])), x[..., coupling.target]
        low, high, mapped = spline(torch.stack([own * 0 - 1, own * 0 + 1, own]))
        x[..., coupling.target], squares[..., coupling.target] = mapped, (low**2 + high**2) / 2
    return squares


def unwarped(flow: Flow, design: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Readings of the values before the flow's warp, if it has one, in place of those after it.

    Under a warp, the values no longer follow the features.
    """
    colour, units, rest = flow.colour, flow.units, flow.output
    if warp_among(rest) is None:
        return design, values
    precise, size = colour.in_float64(), design.shape[-1]

    def root(index: Tensor) -> Tensor:
        return precise.transposed(one_hot(index, size).double())

    design, values = unwarp(design, values[0], units, root, nn.Sequential(*rest))
    return design, values[None]
