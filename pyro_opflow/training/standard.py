"""Examples with no mean and no units, in coarse-to-fine order."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_opflow.covariates.response import Context, Response
from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Colour, Rescale
from pyro_opflow.flows.sparse import DENSE_HEAD, neighbour_count
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.gaussian import factor_of, pivots_first

ROWS_AT_ONCE = 256


class Standard:
    """Standardised `examples`, in the order that suits them or in the order of `like`."""

    def __init__(self, examples: Examples, like: Standard | None = None) -> None:
        self.examples = examples
        self.layout: tuple[Tensor, list[int], Tensor] = like.layout if like else _layout(examples)
        self.order = self.layout[0]
        self.rescale = Rescale(examples.values.mean(0, dtype=torch.float64), examples.scale)
        self.values, self.seen = self.of(examples.values), examples.seen[:, self.order]
        self.noise = examples.noise[self.order].to(examples.dtype)
        self.sites = examples.sites[self.order]

    def of(self, values: Tensor) -> Tensor:
        parts = (self.rescale.inverse(rows)[0] for rows in values.split(ROWS_AT_ONCE))
        return torch.cat([part.to(self.examples.dtype)[:, self.order] for part in parts])

    def less(self, shift: Tensor) -> Standard:
        new = copy.copy(self)
        new.values = self.values - shift
        return new

    def factor(self, rows: Tensor, context: Context | None = None, for_flow: bool = True) -> Factor:
        """The factor of the best Gaussian for the masked `rows`, less any `context`'s effect."""
        examples, (_, edges, lengthscale) = self.examples, self.layout
        values, noise = self.values[rows], self.noise
        if context:
            values = values.sub_(context.loc[rows]).div_(context.scale[rows])
            noise = noise * context.scale.pow(-2).mean(0).sqrt()
        layout = edges, lengthscale, neighbour_count(examples.grid.ndim, examples.channel_count)
        return factor_of(values, self.sites, noise, examples.kinds[rows], *layout, for_flow)

    def flow(
        self, factor: Factor, couplings: Sequence[Coupling] = (), response: Response | None = None
    ) -> Flow:
        """From white noise to the data, given parts that work in this order."""
        examples, order = self.examples, self.order
        shape = (examples.channel_count,) * bool(examples.channels) + examples.grid.flat_shape
        levels = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
        colour = Colour(factor.leading(factor.size, order))
        return Flow(shape, levels, colour, self.rescale, examples.output, response=response)

    def gaussian(self) -> Flow:
        """The best Gaussian for the examples that are not held out, as a flow."""
        return self.flow(self.factor(~self.examples.held_out, for_flow=False))


def _layout(examples: Examples) -> tuple[Tensor, list[int], Tensor]:
    """The order, the edges of a sparse factor's stages, and the length scales that they heed."""
    values, grid, channels = examples.values, examples.grid, examples.channel_count
    dense = examples.size if examples.size <= 2 * DENSE_HEAD else DENSE_HEAD
    lengthscale = torch.ones(len(grid.axis_of))
    if dense < examples.size and grid.ndim > 1:
        noise = (examples.noise * examples.scale)[: grid.size].max()
        lengthscale = Kernel.fit(values[:, : grid.size], grid.unit_points, noise).lengthscale
    ordering = Ordering(grid, channels, lengthscale)
    head = ordering.coarse_to_fine(dense).to(values.device)
    sample = values[:, head][~examples.held_out] / examples.scale[head]
    head = head[pivots_first(sample, examples.seen.any(0)[head])]
    return *ordering.staged(head), lengthscale
