"""The stack of layers as a Pyro transform."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, cast

from pyro.distributions import constraints
from pyro.distributions.torch_transform import TransformModule
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_opflow.flow.layers import Confine, Layer


class OpFlowTransform(TransformModule):
    """The invertible map from a latent function to data. It caches nothing.

    :param shape: The event shape of a function.
    :param layers: From latent to data. The first whitens the latent Gaussian process.
    """

    bijective = True

    def __init__(self, shape: Sequence[int], layers: Iterable[Layer]) -> None:
        super().__init__(cache_size=0)
        self.shape = tuple(shape)
        self.layers = nn.ModuleList(layers)

    @property
    def domain(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.independent(constraints.real, len(self.shape))

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        last = self.layers[-1]
        values: constraints.Constraint = constraints.real
        if isinstance(last, Confine):
            if last.high is None:
                values = constraints.greater_than_eq(last.low)
            elif last.low is None:
                values = _AtMost(last.high)
            else:
                values = constraints.interval(last.low, last.high)
        return constraints.independent(values, len(self.shape))

    def push(self, x: Tensor, start: int = 0) -> Tensor:
        """`x` through the layers from `start` on."""
        flat = x.flatten(-len(self.shape))
        for layer in list(self.layers)[start:]:
            flat = layer(flat)
        return flat.reshape(x.shape)

    def pull(self, y: Tensor, start: int = 0) -> tuple[Tensor, Tensor]:
        """The inverse of `push` and its log-determinant, in one pass."""
        flat = y.flatten(-len(self.shape))
        total = flat.new_zeros(flat.shape[:-1])
        for layer in reversed(list(self.layers)[start:]):
            flat, log_det = cast(Layer, layer).inverse(flat)
            total = total + log_det
        return flat.reshape(y.shape), total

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


class _AtMost(constraints.less_than):
    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


biject_to.register(_AtMost, lambda limit: biject_to(constraints.less_than(limit.upper_bound)))
