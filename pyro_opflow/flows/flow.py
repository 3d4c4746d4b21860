"""The default flow, with a name for each of its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.layers import Colour, Layer, Rescale, Whiten
from pyro_opflow.flows.transform import OpFlowTransform


class Flow(OpFlowTransform):
    """Maps white noise to data. With `whitening`, it maps a latent process to data.

    :param levels: Couplings that bend the innovations, from coarse to fine.
    :param colour: Turns innovations into a Gaussian's values.
    :param units: Restores their mean and scale.
    :param output: Layers that act on each value alone: a warp, and limits.
    """

    def __init__(
        self,
        shape: Sequence[int],
        levels: Sequence[Coupling],
        colour: Colour,
        units: Rescale,
        output: Sequence[Layer] = (),
        cache_size: int = 0,
    ) -> None:
        super().__init__(shape, [*levels, colour, units, *output], cache_size)
        self._first, self._depth = 0, len(levels)

    @property
    def levels(self) -> list[Coupling]:
        return list(self.layers)[self._first :][: self._depth]

    @property
    def colour(self) -> Colour:
        return self.layers[self._first + self._depth]

    @property
    def units(self) -> Rescale:
        return self.layers[self._first + self._depth + 1]

    @property
    def output(self) -> list[Layer]:
        return list(self.layers)[self._first + self._depth + 2 :]

    @property
    def parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("levels", "colour", "units", "output")}

    @property
    def is_linear(self) -> bool:
        return not (self.levels or self.output)

    def colouring(self, factor: Factor) -> OpFlowTransform:
        # Whitening undoes the latent process's colouring, so both are skipped.
        return Flow(self.shape, **self.parts) if self._first else super().colouring(factor)

    def whitening(self, factor: Factor) -> Flow:
        flow = Flow(self.shape, **self.parts)
        flow.layers.insert(0, Whiten(factor))
        flow._first = 1
        return flow
