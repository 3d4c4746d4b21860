"""Completing large functions, by stochastic EM with a sparse Gaussian.

Gaps are first drawn from the likeliest Matérn process. Then each part of the examples is drawn
again from the best Gaussian of the other parts, so that no example confirms its own guesses.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.sparse import SparseFactor, neighbour_count
from pyro_opflow.training.examples import sites_of
from pyro_opflow.training.gaussian import factor_of
from pyro_opflow.training.kriging import Kriging
from pyro_opflow.training.scaling import training_noise
from pyro_opflow.training.start import fit_matern
from pyro_opflow.training.validation import shuffled

HEAD, PARTS, VALUES_AT_ONCE = 256, 4, 2**18
LEFT, SWEEPS = 0.05, (1, 8)  # The share of the first guess that may be left; and limits on that.


class Completion:
    """Fills standardised `observations`, on the CPU and in coarse-to-fine order.

    :param known: The variance of each value's noise. If it `infers`, the rest is learned.
    :param design: ``(function, number)``: what the mean is linear in.
    """

    def __init__(
        self, observations: Observations, known: Tensor, design: Tensor, infers: bool
    ) -> None:
        grid, channels = observations.grid, observations.channel_count
        self.observations, self.infers, self.design = observations, infers, design
        noises = enumerate(known[:: grid.size])
        self.kernels = [fit_matern(observations, *own) for own in noises]
        self.lengthscale = self.kernels[0].lengthscale
        ordering = Ordering(grid, channels, self.lengthscale)
        self.order, self.edges = ordering.staged(ordering.coarse_to_fine(HEAD))
        self.sites = sites_of(grid, channels)[self.order]
        self.channel, self.known = self.order // grid.size, known[:: grid.size]
        self.white = torch.stack([fit.white for fit in self.kernels])
        self.least = self.known
        self.count = neighbour_count(grid.ndim, channels)
        self.values = observations.nearest.nan_to_num(0)[:, self.order].float()

    def run(self, copies: int) -> tuple[Tensor, Tensor]:
        """Draws, ``(copy, function, value)``, and the variance of each channel's noise."""
        rows, factor = torch.arange(len(self.values)), self._matern()
        sds = [factor.sd()[self.channel == own].median() for own in range(len(self.known))]
        least = training_noise(torch.stack(sds))
        self.least = self.known.maximum(least.square())
        self._redraw(rows, factor, self.design.new_zeros(self.design.shape[1], factor.size))
        gaps = self.observations.values.isnan().sum() / self.values.numel()
        share = float(gaps.clamp(0.5 * (self.infers or bool(self.known.any())) + 1e-9, 0.9))
        sweeps = min(max(math.ceil(math.log(LEFT) / math.log(share)), SWEEPS[0]), SWEEPS[1])
        draws, parts = self.values.new_empty(copies, *self.values.shape), shuffled(rows) % PARTS
        for left in reversed(range(sweeps)):
            for part in range(PARTS):
                others, own = rows[parts != part], rows[parts == part]
                design, values = self.design[others].float(), self.values[others]
                coefficients = torch.linalg.pinv(design, rtol=1e-4) @ values
                noise, layout = least[self.channel], (self.edges, self.lengthscale, self.count)
                values -= design @ coefficients
                factor = factor_of(values, self.sites, noise.float(), others, *layout, False)
                for copy in draws[: 1 if left else copies]:
                    self._redraw(own, factor, coefficients.double())
                    copy[own] = self.values[own][:, self.order.argsort()]
        return draws, self.least + self.white if self.infers else self.known

    def _matern(self) -> Factor:
        """The sparse factor of the starting process, whose channels are independent."""

        def covariance(index: Tensor) -> Tensor:
            total: Any = 0
            eye = torch.eye(index.shape[-1])
            for number, fit in enumerate(self.kernels):
                own = self.channel[index] == number
                kernel = fit.covariance(self.sites[index, 1:]) + fit.nugget(self.infers) * eye
                total = total + kernel * own[..., None] * own[..., None, :]
            return total

        tril = torch.linalg.cholesky(covariance(torch.arange(self.edges[0])))
        positions = self.sites[:, 1:] / self.lengthscale
        return SparseFactor.of(tril, positions, self.edges, self.count, covariance)

    def _redraw(self, rows: Tensor, factor: Factor, coefficients: Tensor) -> None:
        kriging, misses = Kriging(factor.whitening(), self.edges), []
        for own in rows.split(max(VALUES_AT_ONCE // factor.size, 16)):
            misses.append(self._draw(own, kriging, (self.design[own] @ coefficients).T))
        squares, counts = torch.stack(misses).sum(0)
        if self.infers:
            self.white = (squares / counts - self.least).clamp(min=0).where(counts > 0, self.white)

    def _draw(self, rows: Tensor, kriging: Kriging, mean: Tensor) -> Tensor:
        """Redraw some functions. Returns each channel's sum of squared errors, and their count."""
        from scipy.sparse import csr_array  # Slow to import.

        read = self.observations.select(rows)
        is_exact = ((self.known == 0) & (not self.infers)).repeat_interleave(read.grid.size)
        exact = read.values.where(is_exact, torch.nan)[:, self.order].T
        read = replace(read, values=read.values.where(~is_exact, torch.nan)).listed()
        stencil, values, _ = read.others
        channel = stencil.corners[0] // read.grid.size
        sd = (self.least[channel] + self.white[channel] * (stencil.off_grid | self.infers)).sqrt()
        columns = self.order.argsort()[stencil.corners] * len(rows) + read.owners
        index = torch.arange(len(values)).expand_as(columns).flatten(), columns.flatten()
        entries = (stencil.weights / sd).flatten().numpy(), tuple(own.numpy() for own in index)
        design = csr_array(entries, (len(values), mean.numel()))
        wanted = (values / sd).numpy() - design @ mean.flatten().numpy()
        start = exact.where(~exact.isnan(), self.values[rows].T) - mean
        draws = kriging.draw(
            np.ascontiguousarray(start),
            exact.isnan().contiguous().numpy(),
            design,
            wanted + torch.randn_like(values).numpy(),
            torch.randn_like(mean).contiguous().numpy(),
        )
        self.values[rows] = (mean + torch.from_numpy(draws)).T.float()
        errors = sd * torch.from_numpy(wanted - design @ draws.ravel())
        sums = (channel.bincount(own, len(self.known)) for own in (errors**2, 0 * errors + 1))
        return torch.stack([*sums]).double()
