"""Consecutive functions, each of which depends on the ones before it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.covariates.response import Context
from pyro_opflow.domains.detail import Detail
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.support import Everywhere
from pyro_opflow.priors.base import FunctionPrior


class Series(FunctionPrior, TorchDistribution):  # type: ignore[misc]
    """What `OpFlow.series` returns. Its event shape is ``(n, *a function's shape)``.

    It has an exact density, and `at` reads all its functions, or with ``index=`` chosen ones.
    """

    arg_constraints: ClassVar = {}  # type: ignore[misc]

    def __init__(self, prior: Any, count: int, rows: Tensor | None, before: Tensor | None) -> None:
        """:param before: ``(..., lag, value)``. Without it, the first is a draw of `prior`."""
        self.prior, self.transition, self.before = prior, prior.transition, before
        self.grid, self.channels = prior.grid, prior.channels
        self.dtype, self.device = prior.dtype, prior.device
        self.context = self.transition.context(rows)
        self.first = None
        if before is None:
            self.first = (prior if rows is None else prior.at_rows(rows[0])).flow
        batch_shape = torch.Size() if before is None else before.shape[:-2]
        TorchDistribution.__init__(self, batch_shape, torch.Size((count, *prior.event_shape)))

    @property
    def packed_support(self) -> Everywhere:
        return Everywhere(self.prior.packed_support.base_constraint, len(self.packed_shape))

    @property
    def limits(self) -> np.ndarray:
        return self.prior.limits

    @property
    def detail(self) -> Detail:  # type: ignore[override]
        return self.prior.detail

    def push(self, white: Tensor) -> Tensor:
        steps = self._broadcast(white).unbind(-len(self.packed_shape))
        before, functions = self._history(steps[0]), []
        for step, noise in enumerate(steps):
            functions.append(self._flow(before, step).push(noise))
            before = appended(before, self._flat(functions[-1]))
        return torch.stack(functions, -len(self.packed_shape))

    def pull(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """All the steps at once, as their earlier functions are known."""
        value, dim = self._broadcast(packed), -len(self.packed_shape)
        first, rest = value.tensor_split([1], dim)
        history = self._history(first := first.squeeze(dim))
        white, log_det = self._flow(history, 0).pull(first)
        if not rest.shape[dim]:
            return white.unsqueeze(dim), log_det
        before = torch.cat([history, self._flat(value)], -2).unfold(-2, history.shape[-2], 1)
        others, log_dets = self._flow(before.mT[..., 1:-1, :, :], slice(1, None)).pull(rest)
        return torch.cat([white.unsqueeze(dim), others], dim), log_det + log_dets.sum(-1)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Series:  # type: ignore[override]
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def _flow(self, before: Tensor, steps: int | slice) -> Flow:
        if steps == 0 and self.first:
            return self.first
        context = self.context and Context(*(part[steps] for part in self.context.parts))
        return self.transition.after(before, context)

    def _history(self, like: Tensor) -> Tensor:
        """What came before the first, for a batch of functions `like` it."""
        none = self._flat(like)[..., None, :][..., :0, :]
        before = none if self.before is None else self.before.expand(*none.shape[:-2], -1, -1)
        return padded(before, self.transition.lags)

    def _broadcast(self, values: Tensor) -> Tensor:
        own = () if self.before is None else self.before.shape[:-2]
        batch = np.broadcast_shapes(values.shape[: -len(self.packed_shape)], own)
        return values.expand(*batch, *self.packed_shape)

    def _flat(self, functions: Tensor) -> Tensor:
        return functions.flatten(1 - len(self.packed_shape))

    def __repr__(self) -> str:
        return f"Series({self.event_shape[0]} of {self.prior})"


def padded(before: Tensor, lags: int) -> Tensor:
    """The last `lags` of ``(..., function, value)``, with NaN for any that it lacks."""
    before = before[..., -lags:, :]
    return pad(before, (0, 0, lags - before.shape[-2], 0), value=torch.nan)


def appended(before: Tensor, u: Tensor) -> Tensor:
    """A ``(..., lag, value)`` history one step later, once the flat function `u` has joined it."""
    return torch.cat([before[..., 1:, :], u[..., None, :]], -2)
