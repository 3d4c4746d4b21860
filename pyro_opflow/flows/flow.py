"""The default flow, with a name for each of its parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_opflow.covariates.response import Context, Response
from pyro_opflow.flows.conditioners import Given
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.layers import Colour, Layer, Rescale, Whiten
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.flows.warp import warp_among

ON_THE_FLOOR = 0.02  # A score that rounding may make of zero.


class Flow(OpFlowTransform):
    """Maps white noise to data. With `whitening`, it maps a latent process to data.

    :param levels: Couplings that bend the innovations, from coarse to fine.
    :param colour: Turns innovations into a Gaussian's values.
    :param units: Restores their mean and scale.
    :param output: Layers that act on each value alone: a warp, and limits.
    :param response: To covariates. A flow that has one maps nothing until it is `given` them.
    """

    def __init__(
        self,
        shape: Sequence[int],
        levels: Sequence[Coupling],
        colour: Colour,
        units: Rescale,
        output: Sequence[Layer] = (),
        cache_size: int = 0,
        response: Response | None = None,
    ) -> None:
        super().__init__(shape, [*levels, colour, units, *output], cache_size)
        self._first, self._depth = 0, len(levels)
        self.response = response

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
        names = "levels", "colour", "units", "output", "response"
        return {name: getattr(self, name) for name in names}

    @property
    def batch_shape(self) -> torch.Size:
        return self.units.loc.shape[:-1]

    @property
    def is_linear(self) -> bool:
        return not (self.levels or self.output)

    @property
    def order(self) -> Tensor:
        """The values in the order in which the levels make them."""
        order: Any = self.colour.factor.order
        size = self.units.loc.shape[-1]
        return order if self.levels else torch.arange(size, device=self.units.loc.device)

    def free(self, functions: Tensor) -> Tensor:
        """Where flat `functions` lie before the `output` layers. Gaps stay gaps."""
        values = functions.nan_to_num(0)
        for layer in reversed(self.output):
            values = layer.free(values)
        return values.where(~functions.isnan(), torch.nan)

    def floors(self, functions: Tensor) -> tuple[Tensor, Tensor]:
        """For each value that lies on a warp's floor, the floor and its depth. Else both are NaN.

        Such a reading is censored: it stands for any score beyond the floor. The depth is the
        signed distance from the floor to the furthest draws.
        """
        warp = warp_among(self.output)
        if warp is None:
            return (torch.full_like(functions[:1], torch.nan).expand_as(functions),) * 2
        side = warp.flat_side.repeat_interleave(functions.shape[-1] // len(warp.slopes))
        floor, under = nn.Sequential(*self.output)(torch.stack([0 * side, 3 * side]).to(functions))
        is_there = (self.free(functions).abs() < ON_THE_FLOOR) & (side != 0)
        return floor.where(is_there, torch.nan), (under - floor).where(is_there, torch.nan)

    def colouring(self, factor: Factor) -> OpFlowTransform:
        # Whitening undoes the latent process's colouring, so both are skipped.
        return Flow(self.shape, **self.parts) if self._first else super().colouring(factor)

    def whitening(self, factor: Factor) -> Flow:
        flow = Flow(self.shape, **self.parts)
        flow.layers.insert(0, Whiten(factor))
        flow._first = 1
        return flow

    def given(self, context: Context) -> Flow:
        """An ordinary flow, with the batch shape of the `context`."""
        units, loc, scale = self.units, *map(self._placed, (context.loc, context.scale))
        return self._with(context, Rescale(units.loc + units.scale * loc, units.scale * scale))

    def take(self, rows: Tensor) -> Flow:
        if not self.batch_shape:
            return self
        contexts = [own for own in self.modules() if isinstance(own, Context)]
        units = (own.flatten(0, -2)[rows] for own in (self.units.loc, self.units.scale))
        return self._with(contexts[0].take(rows) if contexts else None, Rescale(*units))

    def check_given(self) -> None:
        if self.response:
            names = [covariate.name for covariate in self.response.covariates]
            raise ValueError(
                f"this prior follows the covariates {names}, and has not been given them: use "
                "prior.given(...), or covariates= where a call takes it"
            )

    def _placed(self, values: Tensor) -> Tensor:
        """A context's values, moved from coarse-to-fine order to the grid's."""
        return (
            self.response.placed(values) if self.response else values[..., self.colour.factor.rank]
        )

    def _with(self, context: Any, units: Rescale) -> Flow:
        levels = []
        for level in self.levels:
            own = level.conditioner
            own = Given(own.conditioner if isinstance(own, Given) else own, context)
            levels.append(Coupling(level.source, level.target, own))
        flow = Flow(self.shape, levels, self.colour, units, self.output)
        return flow.whitening(self.layers[0].factor) if self._first else flow

    def _parts(self, x: Tensor) -> Iterator[tuple[Any, Tensor]]:
        self.check_given()
        return super()._parts(x)
