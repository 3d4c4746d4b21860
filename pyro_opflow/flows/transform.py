"""The stack of layers as a Pyro transform."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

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
        for flat in self._parts(x):
            for layer in self.layers:
                flat = layer(flat)
            parts.append(flat)
        return torch.cat(parts).reshape(x.shape)

    def pull(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """From data to latent, and the log-determinant of that, in one pass."""
        if not y.numel():
            return y, y.flatten(-len(self.shape)).sum(-1)
        parts, totals = [], []
        for flat in self._parts(y):
            total = flat.new_zeros(len(flat))
            for layer in reversed(self.layers):
                flat, log_det = layer.inverse(flat)
                total = total + log_det
            parts.append(flat)
            totals.append(total)
        batch = y.shape[: -len(self.shape)]
        return torch.cat(parts).reshape(y.shape), torch.cat(totals).reshape(batch)

    def _parts(self, x: Tensor) -> Sequence[Tensor]:
        """Flattened functions, a few at a time, as networks hold many numbers for each value."""
        size = math.prod(self.shape)
        return x.reshape(-1, size).split(max(1, capacity(x.device) * VALUES_AT_ONCE // size))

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
