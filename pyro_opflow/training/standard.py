"""Examples with no mean and no units, in coarse-to-fine order."""

import torch
from torch import Tensor

from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.domains.ordering import coarse_to_fine, staged
from pyro_opflow.flows.factor import DenseFactor, Factor
from pyro_opflow.flows.layers import Colour, Layer, Rescale
from pyro_opflow.flows.sparse import DENSE_HEAD, SparseFactor, neighbour_count
from pyro_opflow.training.gaussian import best_factor, local_covariances, telling_first
from pyro_opflow.training.material import Material

ROWS_AT_ONCE = 256


class Standard:
    def __init__(self, material: Material) -> None:
        examples, self.material = material.examples, material
        values, layout = examples.values, (examples.grid, examples.channel_count)
        dense = examples.size if examples.size <= 2 * DENSE_HEAD else DENSE_HEAD
        self.lengthscale = torch.ones(examples.grid.ndim)
        if dense < examples.size and examples.grid.ndim > 1:
            first, noise = values[:, : examples.grid.size], material.noise[0] * material.scale[0]
            self.lengthscale = Kernel.fit(first, examples.grid.unit_points, noise).lengthscale
        head = coarse_to_fine(*layout, dense, self.lengthscale).to(values.device)
        sample = values[:, head][~material.held_out] / material.scale[head]
        head = head[telling_first(sample, material.seen.any(0)[head])]
        self.order, self.edges = staged(*layout, head, self.lengthscale)
        self.rescale = Rescale(values.mean(0, dtype=torch.float64), material.scale)
        self.values, self.noise = self.of(values), material.noise[self.order].to(material.dtype)
        self.sites, self.seen = examples.sites[self.order], material.seen[:, self.order]

    def of(self, values: Tensor) -> Tensor:
        parts = (self.rescale.inverse(rows)[0] for rows in values.split(ROWS_AT_ONCE))
        return torch.cat([part.to(self.material.dtype)[:, self.order] for part in parts])

    def factor(self, rows: Tensor) -> Factor:
        """Of the best Gaussian for the functions of a mask."""
        values, kinds, head = self.values[rows], self.material.kinds[rows], slice(self.edges[0])
        tril = best_factor(values[:, head], self.sites[head], self.noise[head], kinds).to(values)
        if len(self.edges) == 1:
            return DenseFactor(tril)
        examples = self.material.examples
        count = neighbour_count(examples.grid.ndim, examples.channel_count)
        covariances = local_covariances(values, self.sites, self.noise, kinds)
        positions = self.sites[:, 1:] / self.lengthscale.to(self.sites)
        return SparseFactor.of(tril, positions, self.edges, count, covariances)

    def layers(self, factor: Factor) -> list[Layer]:
        """From white noise to that Gaussian, in the examples' units."""
        return [Colour(factor.leading(factor.size, self.order)), self.rescale]
