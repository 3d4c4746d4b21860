"""A flow beside the best Gaussian, on the held-out examples."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Layer
from pyro_opflow.flows.limits import Confine
from pyro_opflow.flows.transform import VALUES_AT_ONCE
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.examples import Examples, freed
from pyro_opflow.training.gaussian import FIRST_LOCAL
from pyro_opflow.training.responding import importances
from pyro_opflow.training.scaling import scale_and_noise
from pyro_opflow.training.standard import Standard

MARGIN = 3  # In training noises: a reading this near to an atom is not scored.


def compare(flow: Flow, data: Standard) -> FitReport:
    """Each value is scored given the coarser ones, and given that it lies on no atom.

    A flow could win without end by putting a spike on an exact zero or a constant.
    """
    examples, flow = data.examples, copy.deepcopy(flow).double()
    stated: list[Layer] = [layer for layer in examples.output if isinstance(layer, Confine)]
    gaussian, plain = Flow(flow.shape, [], flow.colour, flow.units, flow.output), examples
    if len(stated) < len(examples.output) or flow.response:
        values = freed(examples.readings, stated)
        scale, noise = scale_and_noise(values, examples.grid, examples.atoms.varies, examples.dtype)
        plain = replace(examples, values=values, scale=scale, noise=noise, output=stated)
    if plain is not examples or (flow.levels and examples.size > FIRST_LOCAL):
        gaussian = copy.deepcopy(Standard(plain, data).gaussian()).double()
    readings, seen = examples.readings[examples.held_out], examples.seen[examples.held_out]
    values = freed(readings, examples.output).double()
    values = values + examples.scale * examples.noise * torch.randn_like(values)
    functions = nn.Sequential(*flow.output)(values)

    (_, low, high, mode), margin = examples.atoms, MARGIN * plain.scale * plain.noise
    low, high = low + margin, high - margin
    inner = [(mode + sign * margin).clamp(low, high).where(~mode.isnan(), high) for sign in (-1, 1)]
    cuts = torch.stack([low, *inner, high])
    scored = seen & examples.atoms.varies
    for own in readings, functions:
        scored &= ((cuts[0] < own) & (own < cuts[1])) | ((cuts[2] < own) & (own < cuts[3]))
    parts = torch.arange(len(functions), device=cuts.device).split(
        1 + VALUES_AT_ONCE // examples.size
    )
    importance = {}
    if flow.response and examples.covariates:
        importance = importances(flow.response, data)
        with torch.no_grad():
            flow = flow.given(flow.response(examples.covariates.rows[examples.held_out]))
    ours, theirs = (
        torch.cat([_terms(own.take(rows), functions[rows], cuts) for rows in parts])
        .where(scored, 0)
        .sum(1)
        for own in (flow, gaussian)
    )
    unscored = 1 - float(scored.sum() / seen.sum())
    return replace(report_of(examples, ours, theirs), unscored=unscored, importance=importance)


def report_of(examples: Examples, ours: Tensor, theirs: Tensor) -> FitReport:
    """From log densities per function. Each of `ours` may be the mean of a pair of `theirs`."""
    trained_on, held_out, never_seen = examples.counts
    gains, held_out = ours - theirs.view(len(ours), -1).mean(1), min(held_out, len(theirs))
    error = float(gains.std().nan_to_num(torch.inf)) / (held_out * len(ours) / len(theirs)) ** 0.5
    densities = float(ours.mean()), float(theirs.mean())
    return FitReport(*densities, error, trained_on, held_out, never_seen, examples.error.tolist())


def _terms(flow: Flow, functions: Tensor, cuts: Tensor) -> Tensor:
    """Each value's log density, given those before it and that it lies between a pair of `cuts`."""
    finite, leaf = cuts.isfinite()[:, None], functions.detach().requires_grad_()
    x = (
        torch.cat([leaf[None], cuts[:, None].where(finite, functions)])
        if finite.any()
        else leaf[None]
    )
    for layer in reversed([flow.units, *flow.output]):
        x = layer.inverse(x)[0]
    factor, slopes = flow.colour.factor, torch.autograd.grad(x[0].sum(), leaf)[0]
    with torch.no_grad():
        sd, innovations = factor.sd()[factor.rank], factor.whiten(x[0])
        white, terms = innovations + (x - x[0]) / sd, (slopes / sd).log()
        for level in flow.levels:
            spline = Spline(level.conditioner(innovations[:, level.source]))
            white[..., level.target], log_slopes = spline.inverse(white[..., level.target])
            terms[:, level.target] += log_slopes.expand(len(white), *functions.shape[:1], -1)[0]
        ends = white[1:].where(finite, cuts[:, None]) if finite.any() else cuts[:, None]
        # Each is taken from the tail that is nearer, where floats resolve it.
        chance = sum(
            torch.where(a > 0, _below(-a) - _below(-b), _below(b) - _below(a))
            for a, b in (ends[:2], ends[2:])
        )
        return terms + white_log_prob(white[0, ..., None]) - chance.clamp(min=1e-300).log()  # type: ignore[union-attr]


def _below(white: Tensor) -> Tensor:
    return torch.special.log_ndtr(white).exp()
