"""A kernel that carries a walker from its own mode to the same place in another walker's."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.mcmc.metric import Metric
from pyro_opflow.mcmc.state import Potential, State, half_square, metropolis

DIRECTIONS, COMPONENTS = 4, 128


class Modes(NamedTuple):
    """A mixture of round Gaussians, in the few directions in which walkers' paths lie apart.

    :ivar basis: ``(problem, coordinate, direction)``, in the metric's coordinates.
    :ivar centres: ``(problem, component, direction)``, each the mean of one walker's path.
    :ivar scales: ``(problem, component, 1)``.
    """

    basis: Tensor
    centres: Tensor
    scales: Tensor

    @classmethod
    def fit(cls, paths: Tensor, metric: Metric) -> Modes:
        """From positions, ``(problem, walker, move, coordinate)``."""
        y = metric.to_standard(paths)
        means = y.mean(2)
        rank = min(DIRECTIONS, *means.shape[1:])
        basis = torch.svd_lowrank(means - means.mean(1, keepdim=True), rank)[2]
        y = y[:, :: -(-y.shape[1] // COMPONENTS)] @ basis[:, None]
        scales = y.var(2).mean(-1, keepdim=True).sqrt().clamp(min=1e-6)
        return cls(basis, y.mean(2), scales)

    def log_densities(self, points: Tensor) -> Tensor:
        """Of each component, ``(problem, walker, component)``, up to a constant."""
        standard = (points[:, :, None] - self.centres[:, None]) / self.scales[:, None]
        return -half_square(standard) - points.shape[-1] * self.scales.mT.log()


def jump(potential: Potential, state: State, metric: Metric, modes: Modes) -> tuple[State, Tensor]:
    """Pick the walker's component by its responsibility, and map that onto a random one.

    The Metropolis ratio is then that of the target over the mixture, as in an independence
    sampler, but the walker keeps its place within its mode. Also returns the probabilities.
    """
    y = metric.to_standard(state.position)
    here = y @ modes.basis
    shares = modes.log_densities(here)
    own = (shares - torch.empty_like(shares).exponential_().log()).argmax(-1, keepdim=True)
    other = torch.randint_like(own, shares.shape[-1])
    centre, new_centre = (modes.centres.take_along_dim(index, 1) for index in (own, other))
    scale, new_scale = (modes.scales.take_along_dim(index, 1) for index in (own, other))
    there = new_centre + new_scale / scale * (here - centre)
    position = metric.from_standard(y + (there - here) @ modes.basis.mT)
    proposal = State.at(potential, position, state.beta, gradient=False)
    mixture = shares.logsumexp(-1) - modes.log_densities(there).logsumexp(-1)
    return metropolis(state, proposal, proposal.log_density - state.log_density + mixture)
