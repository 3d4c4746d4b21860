"""What the covariates say of a function: its mean, its spread, and a code for its shape."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.covariates.regression import KernelRegression
from pyro_opflow.data.covariate import Covariate
from pyro_opflow.domains.interpolation import weighted_sums
from pyro_opflow.domains.resampling import Resampling

LEADING, MIXED, DONORS, MAX_LOG_SCALE = 4, 8, 32, 4.0
NUMBERS_AT_ONCE = 2**22


class Context(nn.Module):
    """What covariates or earlier functions give a flow: a mean, a scale and a code.

    `loc` and `scale` are ``(..., value)``, in standard units and in coarse-to-fine order.
    """

    tag = "context"
    loc: Tensor
    scale: Tensor
    code: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, code: Tensor) -> None:
        super().__init__()
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale)
        self.register_buffer("code", code)

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.loc, self.scale, self.code

    def take(self, rows: Tensor) -> Context:
        """`rows` count through the flattened batch."""
        return Context(*(part.reshape(-1, part.shape[-1])[rows] for part in self.parts))


class Predictors(NamedTuple):
    """What a `Refiner` works from.

    :ivar local: ``(..., point, channel)``: the covariates that are functions on the grid.
    :ivar scores: The components of the kernel regression's mean, and `mean_variance` its variance.
    """

    features: Tensor
    local: Tensor
    scores: Tensor
    mean_variance: Tensor


class Refiner(nn.Module):
    """A network for each value's mean and spread. It reads the covariates around that value.

    :param near: ``(value, neighbour)``: the grid points nearest to each value.
    :param places: ``(value, feature)``, which say where it lies.
    :param unit: The sd that the regression leaves at each value.
    :param channels: Of the covariates on the grid; and `code`, the length of the others' code.
    """

    tag = "refiner"
    near: Tensor
    places: Tensor
    unit: Tensor

    def __init__(
        self, near: Tensor, places: Tensor, unit: Tensor, channels: int, code: int, width: int
    ) -> None:
        super().__init__()
        self.channels, self.code, self.width = channels, code, width
        self.register_buffer("near", near)
        self.register_buffer("places", places)
        self.register_buffer("unit", unit)
        self.mixing = nn.Parameter(torch.eye(channels, min(channels, MIXED)))
        self.whole = nn.Linear(code, width)
        self.place = nn.Linear(places.shape[1], width)
        self.around = nn.Linear(near.shape[1] * min(channels, MIXED) + 1, width)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, 2)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(
        self, code: Tensor, local: Tensor, mean: Tensor, values: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """A better `mean` at some `values`, and the log of the spread in `unit`."""
        around = (local @ self.mixing)[..., self.near[values], :].flatten(-2)
        own = self.around(torch.cat([around, mean[..., None]], -1))
        inputs = own + self.whole(code)[..., None, :] + self.place(self.places[values])
        shift, log_scale = self.head(silu(self.hidden(silu(inputs)))).unbind(-1)
        return mean + self.unit[values] * shift, MAX_LOG_SCALE * (log_scale / MAX_LOG_SCALE).tanh()


class Response(nn.Module):
    """Maps rows of covariates to their `Context`.

    :param examples: A sample of the examples' rows.
    :param span: ``(2, code)``: the examples' range. Networks see nothing outside it.
    :param centre: With `sd`, the moments of what is left of the examples, in units of their scales.
    :param corners: With `weights`, the `Stencil` from coarse-to-fine order to the prior's grid.
    """

    tag = "response"
    examples: Tensor
    span: Tensor
    centre: Tensor
    sd: Tensor
    corners: Tensor
    weights: Tensor

    def __init__(
        self,
        encoders: Sequence[Encoder],
        regression: KernelRegression,
        refiner: Refiner | None,
        examples: Tensor,
        span: Tensor,
        centre: Tensor,
        sd: Tensor,
        corners: Tensor,
        weights: Tensor,
    ) -> None:
        super().__init__()
        self.encoders: Any = nn.ModuleList(encoders)
        self.regression, self.refiner = regression, refiner
        self.register_buffer("examples", examples)
        self.register_buffer("span", span)
        self.register_buffer("centre", centre)
        self.register_buffer("sd", sd)
        self.register_buffer("corners", corners)
        self.register_buffer("weights", weights)

    @property
    def covariates(self) -> list[Covariate]:
        return [encoder.covariate for encoder in self.encoders]

    def forward(self, rows: Tensor) -> Context:
        flat, parts = rows.reshape(-1, rows.shape[-1]).to(self.span.device), []
        for own in flat.split(self.rows_at_once(rows.shape[-1])):
            is_known = not torch.func.debug_unwrap(self.unknown(own)).any()
            parts.append((self._known(own) if is_known else self._borrowed(own)).parts)
        whole = map(torch.cat, zip(*parts, strict=True))
        return Context(*(part.view(*rows.shape[:-1], part.shape[-1]) for part in whole))

    def unknown(self, rows: Tensor) -> Tensor:
        columns = rows.split([covariate.width for covariate in self.covariates], -1)
        return torch.cat(
            [e.unknown(own) for e, own in zip(self.encoders, columns, strict=True)], -1
        )

    def _known(self, rows: Tensor) -> Context:
        features, local = encoded(self.encoders, rows)
        return self.context(Predictors(features, local, *self.regression(features)))

    def _borrowed(self, rows: Tensor) -> Context:
        """The context of rows with gaps, averaged over fillings from the most similar examples."""
        donors, unknown = self.examples.to(rows), self.unknown(rows)
        own, theirs = (encoded(self.encoders, part)[0] for part in (rows, donors))
        # A missing covariate must not count. Its features are zero, except for its last, a flag.
        flags = np.cumsum([encoder.size for encoder in self.encoders]) - 1
        weights = self.regression.relevance[0].to(own) * (own != 0)
        weights[:, flags] = 0
        distances = weights.square() @ theirs.square().T - 2 * (weights.square() * own) @ theirs.T
        distances = distances + 1e9 * (unknown.to(own) @ self.unknown(donors).T.to(own))
        chosen = distances.detach().argsort(dim=1, stable=True)[:, :DONORS]
        contexts = [
            self._known(donors[turn].where(unknown, rows)).parts for turn in chosen.unbind(1)
        ]
        loc, scale, code = map(torch.stack, zip(*contexts, strict=True))
        variance = scale.square().mean(0) + loc.var(0) / self.sd.square()
        return Context(loc.mean(0), variance.sqrt(), code.mean(0))

    def rows_at_once(self, width: int) -> int:
        size = 64 * max(len(self.centre), width) + 4 * len(self.regression.centres)
        return 1 + NUMBERS_AT_ONCE // size

    def context(self, predictors: Predictors) -> Context:
        code = code_of(predictors).to(self.span).clamp(*self.span)
        loc = predictors.scores.to(code) @ self.regression.basis
        scale = (1 + predictors.mean_variance).sqrt().to(code)
        if self.refiner:
            loc, log_scale = self.refiner(code, predictors.local.to(code), loc)
            scale = scale * log_scale.exp()
        return Context(loc + scale * self.centre, scale.expand_as(loc), code)

    def placed(self, values: Tensor) -> Tensor:
        return weighted_sums(values, self.corners, self.weights)

    def on(self, move: Resampling) -> Response:
        """The response on another grid. Covariates stay on the grid that it learned from."""
        new, (corners, weights, _) = copy.deepcopy(self), move.stencil
        starts = torch.arange(0, self.corners.shape[1], move.old.size)[:, None]
        corners = (corners[:, None] + starts).flatten(1)
        new.corners = self.corners[:, corners].flatten(0, 1)
        new.weights = (self.weights[:, corners] * weights.repeat(1, len(starts))).flatten(0, 1)
        return new


def encoded(encoders: Sequence[Encoder], rows: Tensor) -> tuple[Tensor, Tensor]:
    """The features of ``(function, number)`` rows, and the covariates that lie on the grid."""
    columns = rows.double().split([encoder.covariate.width for encoder in encoders], -1)
    pairs = [encoder(own) for encoder, own in zip(encoders, columns, strict=True)]
    features = torch.cat([pair[0] for pair in pairs], -1)
    curves = [
        filled.unflatten(-1, (-1, encoder.covariate.points)).mT
        for encoder, (_, filled) in zip(encoders, pairs, strict=True)
        if encoder.covariate.points > 1
    ]
    return features, torch.cat(curves or [features[:, None, :0]], -1).float()


def code_of(predictors: Predictors) -> Tensor:
    return torch.cat(
        [predictors.features.to(predictors.scores), predictors.scores[..., :LEADING]], -1
    )
