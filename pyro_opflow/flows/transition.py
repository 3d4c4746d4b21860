"""The flow of a function, given the ones before it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pyro_opflow.covariates.memory import Memory
from pyro_opflow.covariates.response import Context
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Rescale
from pyro_opflow.flows.warp import Warp


class Standardise(nn.Module):
    """Earlier functions as a `Memory` reads them. One that is NaN, as not known, is the mean.

    :param span: ``(2, value)``: the examples' range, beyond which a `warp` is too flat to invert.
    """

    tag = "standardise"
    span: Tensor

    def __init__(self, units: Rescale, warp: Warp | None, span: Tensor) -> None:
        super().__init__()
        self.units, self.warp = units, warp
        self.register_buffer("span", span)

    def forward(self, functions: Tensor) -> Tensor:
        values = functions.nan_to_num(0)
        if self.warp:
            values = self.warp.free(values.clamp(*self.span))
        return self.units.inverse(values)[0].masked_fill(functions.isnan(), 0)


class Transition(nn.Module):
    """A `flow` whose context is that of any covariates, moved by the `memory`.

    :param step: The time or the number from one function's label to the next one's, by its kind.
    """

    def __init__(
        self, flow: Flow, standardise: Standardise, memory: Memory, step: dict[str, float]
    ) -> None:
        super().__init__()
        self.flow, self.standardise, self.memory, self.step = flow, standardise, memory, step

    @property
    def lags(self) -> int:
        return self.memory.lags

    @property
    def parts(self) -> dict[str, Any]:
        """The constructor's arguments, with the flow's own in its place."""
        own = {name: getattr(self, name) for name in ("standardise", "memory", "step")}
        return {"flow": self.flow.parts, **own}

    def context(self, rows: Tensor | None) -> Context | None:
        """The context of the covariates alone. It is costly, and the same for any history."""
        return self.flow.response(rows) if self.flow.response else None

    def after(self, before: Tensor, context: Context | None) -> Flow:
        """:param before: ``(..., lag, value)``, with the latest last."""
        shift, code = self.memory(self.standardise(before))
        return self.flow.given(moved(context, shift[..., self.flow.colour.factor.order], code))


def moved(context: Context | None, shift: Tensor, code: Tensor) -> Context:
    """`context` with a `shift` of its mean, and with more `code` appended."""
    if context is None:
        return Context(shift, torch.ones_like(shift), code)
    loc = context.loc + shift
    codes = [own.expand(*loc.shape[:-1], -1) for own in (context.code, code)]
    return Context(loc, context.scale.expand_as(loc), torch.cat(codes, -1))
