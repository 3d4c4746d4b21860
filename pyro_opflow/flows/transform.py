"""The stack of layers as a Pyro transform."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import constraints
from pyro.distributions.torch_transform import TransformModule
from torch import Tensor, nn

from pyro_opflow.devices import capacity
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.layers import Colour, Layer, Whiten
from pyro_opflow.flows.limits import Confine
from pyro_opflow.flows.support import Everywhere

VALUES_AT_ONCE = 2**18


class OpFlowTransform(TransformModule):
    """The invertible map from a latent function to data.

    :param shape: The event shape of a function.
    :param layers: From latent to data.
    :param cache_size: 1 to remember the last input and output, even once the weights change.
    """

    bijective = True

    def __init__(self, shape: Sequence[int], layers: Iterable[Layer], cache_size: int = 0) -> None:
        super().__init__(cache_size=cache_size)
        self.shape = tuple(shape)
        self.layers: Any = nn.ModuleList(layers)

    @property
    def domain(self) -> constraints.Constraint:  # type: ignore[override]
        return Everywhere(constraints.real, len(self.shape))

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        last = self.layers[-1]
        values = last.values(len(self.shape) - 1) if isinstance(last, Confine) else constraints.real
        return Everywhere(values, len(self.shape))

    @property
    def parts(self) -> dict[str, Any]:
        """The constructor's arguments after `shape`."""
        return {"layers": list(self.layers)}

    @property
    def batch_shape(self) -> torch.Size:
        """That of the rows of covariates which it was given."""
        return torch.Size()

    @property
    def is_linear(self) -> bool:
        return False

    def colouring(self, factor: Factor) -> "OpFlowTransform":
        """The map from white noise, where the latent process has this `factor`."""
        return OpFlowTransform(self.shape, [Colour(factor), *self.layers])

    def whitening(self, factor: Factor) -> Self:
        """The map from a latent process that has this `factor`."""
        first, *rest = self.layers
        return (
            type(self)(self.shape, [Whiten(factor), *rest]) if isinstance(first, Whiten) else self
        )

    def with_cache(self, cache_size: int = 1) -> Self:
        """The same map, which shares these weights."""
        if cache_size == self._cache_size:
            return self
        new = object.__new__(type(self))  # `copy.copy` would copy the weights.
        vars(new).update(vars(self), _cache_size=cache_size, _cached_x_y=(None, None), _inv=None)
        return new

    def push(self, x: Tensor) -> Tensor:
        """From latent to data, as a call does."""
        if not x.numel():  # Not every operator takes an empty batch: the FFT does not.
            return x
        parts = []
        for layers, flat in self._parts(x):
            for layer in layers:
                flat = layer(flat)
            parts.append(flat)
        return torch.cat(parts).reshape(self.forward_shape(x.shape))

    def pull(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """From data to latent, and the log-determinant of that, in one pass."""
        return self._scan(y, inverse=True)

    def scored(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`push`, and the log-determinant of the way back. Each network runs only once."""
        return self._scan(x, inverse=False)

    def _scan(self, y: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        if not y.numel():
            return y, y.flatten(-len(self.shape)).sum(-1)
        parts, totals = [], []
        for layers, flat in self._parts(y):
            total = flat.new_zeros(flat.shape[:-1])
            for layer in reversed(layers) if inverse else layers:
                flat, log_det = layer.inverse(flat) if inverse else layer.scored(flat)
                total = total + log_det
            parts.append(flat)
            totals.append(total)
        shape = self.forward_shape(y.shape)
        batch = shape[: -len(self.shape)]
        return torch.cat(parts).reshape(shape), torch.cat(totals).reshape(batch)

    def forward_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        batch = np.broadcast_shapes(shape[: -len(self.shape)], self.batch_shape)
        return torch.Size((*batch, *shape[-len(self.shape) :]))

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.forward_shape(shape)

    def take(self, rows: Tensor) -> Self:
        """The map for some rows of the flattened batch."""
        return self

    def _parts(self, x: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Flattened functions, a few at a time, as networks hold many numbers for each value."""
        size, batch = math.prod(self.shape), self.batch_shape
        most = max(1, capacity(x.device) * VALUES_AT_ONCE // size)
        if not batch:
            yield from zip(repeat(self.layers), x.reshape(-1, size).split(most))
            return
        x = x.expand(self.forward_shape(x.shape)).flatten(-len(self.shape))
        if x.shape[:-1].numel() <= most:
            yield self.layers, x
            return
        rows = torch.arange(batch.numel(), device=x.device).view(batch).expand(x.shape[:-1])
        for own, flat in zip(
            rows.flatten().split(most), x.reshape(-1, size).split(most), strict=True
        ):
            yield self.take(own).layers, flat

    def _call(self, x: Tensor) -> Tensor:
        return self.push(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.pull(y)[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.pull(y)[1]

    def __getstate__(self) -> dict[str, Any]:
        # `pyro.module` hangs weak references on parameters. They do not pickle; copies lack them.
        return super().__getstate__() | {"_modules": copy.deepcopy(self._modules)}

    def __repr__(self) -> str:
        return f"OpFlowTransform({', '.join(type(layer).__name__ for layer in self.layers)})"
