"""A Gaussian mixture's prediction of one level, given the coarser ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.special import ndtr, ndtri

from pyro_opflow.covariates.response import Context
from pyro_opflow.flows.bijections import MAX_LOG_SCALE, SPLINE_RANGE, Spline

KNOTS_REACH, TAIL = 1.6, 1e-4


class Forecast(NamedTuple):
    """A Gaussian mixture over a level's innovations.

    `weights` is ``(..., component)``, and the others are ``(..., component, target)``.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def parameters(self, bins: int) -> Tensor:
        """Those of the `Spline` with the mixture's mean and sd, and its quantiles at the knots."""
        shares = self.weights[..., None, :]
        mean = shares @ self.means
        offsets = self.means - mean
        variance = shares @ self.variances + shares @ offsets.square()
        log_sd = (variance.log() / 2).clamp(-0.9 * MAX_LOG_SCALE, 0.9 * MAX_LOG_SCALE)
        unsquashed = log_sd * (1 - (log_sd / MAX_LOG_SCALE).square()).rsqrt()
        affine = torch.cat([mean, unsquashed], -2).mT
        if not bins:
            return affine
        places = torch.linspace(-KNOTS_REACH, KNOTS_REACH, bins - 1, device=mean.device).to(mean)
        precisions = self.variances.rsqrt()
        ratios = precisions * variance.sqrt()
        z = (
            places[:, None, None] * ratios[..., None, :, :]
            - (offsets * precisions)[..., None, :, :]
        )
        shares = self.weights[..., None]
        # A share of a plain Gaussian keeps the knots apart, and inside the spline's range.
        below = (shares[..., None, :, :] * ndtr(z)).sum(-2).mT.lerp(ndtr(places), 100 * TAIL)
        bells = (
            ((shares * ratios)[..., None, :, :] * (z.square().clamp(max=40) / -2).exp()).sum(-2).mT
        )
        scores = ndtri(below)
        slopes = -scores.square() / 2 - bells.lerp((-places.square() / 2).exp(), 100 * TAIL).log()
        widths, heights = (_log_gaps(own) for own in (scores, places.expand_as(scores)))
        return torch.cat([affine, widths, heights, slopes], -1)


class Gate(nn.Module):
    """The coarser innovations say which component a function is from, and so what comes next.

    :param weight: ``(source, component, source + target)``. With `bias`, it maps the coarser
        innovations to each component's white noise for them, and to its means for the level.
    :param logits: ``(component, 1)``: its log share, less the log of its normalising constant.
    :param variances: ``(component, target)``.
    """

    tag = "gate"
    weight: Tensor
    bias: Tensor
    logits: Tensor
    variances: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor, logits: Tensor, variances: Tensor, bins: int
    ) -> None:
        super().__init__()
        self.bins = bins
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("logits", logits)
        self.register_buffer("variances", variances)

    def forward(self, innovations: Tensor, context: Context | None = None) -> Tensor:
        return self.forecast(innovations).parameters(self.bins)

    def forecast(self, innovations: Tensor) -> Forecast:
        known = len(self.weight)
        flat = innovations.reshape(innovations.shape[:-1].numel(), len(self.weight))
        white, means = (
            (flat @ self.weight[..., part].flatten(1))
            .add_(self.bias[:, part].flatten())
            .view(*innovations.shape[:-1], *self.bias[:, part].shape)
            for part in (slice(known), slice(known, None))
        )
        logits = self.logits[:, 0] - torch.linalg.vector_norm(white, dim=-1).square() / 2
        logits = (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=-30)
        return Forecast(logits.softmax(-1), means, self.variances)


class Gated(nn.Module):
    """A `network` that improves on a `gate`, whose shift and scale it sees."""

    tag = "gated"

    def __init__(self, gate: Gate, network: nn.Module) -> None:
        super().__init__()
        self.gate, self.network = gate, network

    def forward(self, innovations: Tensor, context: Context | None = None) -> Tensor:
        return improved(self.gate(innovations), self.network, innovations, context)


def improved(base: Tensor, network: nn.Module, *inputs: Any) -> Tensor:
    """A gate's parameters, `base`, as the `network` changes them."""
    shift, rest = network(*inputs, base[..., :2]).tensor_split([1], -1)
    change = torch.cat([Spline(base[..., :2]).scale[..., None] * shift, rest], -1)
    return change + pad(base, (0, change.shape[-1] - base.shape[-1]))


def _log_gaps(knots: Tensor) -> Tensor:
    ends = pad(pad(knots, (1, 0), value=-SPLINE_RANGE), (0, 1), value=SPLINE_RANGE)
    gaps = ends.diff().log()
    return gaps - gaps.mean(-1, keepdim=True)
