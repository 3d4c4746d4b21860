"""The Matérn process that best explains gappy readings, from which EM starts."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.data.observations import Observations
from pyro_opflow.domains.kernels import likeliest, matern
from pyro_opflow.training.marginal import gaussian

KERNEL_READINGS, KERNEL_NUMBERS, MAX_VALUES = 32, 300_000, 2**22


class MaternFit(NamedTuple):
    """One channel's Matérn process in the unit cube, and the `white` variance that it leaves."""

    lengthscale: Tensor
    nu: float
    variance: Tensor
    white: Tensor

    def covariance(self, points: Tensor) -> Tensor:
        """Without the `nugget`."""
        return self.variance * matern(points, self.lengthscale, self.nu)

    def nugget(self, infers: bool) -> Tensor:
        """If the model `infers` the noise, the white variance is noise and not the function's."""
        return 1e-9 * self.variance + (0 if infers else self.white)


def fit_matern(observations: Observations, channel: int, noise: Tensor) -> MaternFit:
    """By maximum likelihood, on a sample of the readings. `noise` is their known variance."""
    grid = observations.grid
    rows = (~observations.nearest.split(grid.size, 1)[channel].isnan()).any(1).nonzero()[:, 0]
    most = min(KERNEL_READINGS, int(observations.counts.max()))
    rows = rows[torch.randperm(len(rows), device=rows.device)[: KERNEL_NUMBERS // most**2]]
    readings = observations.readings(rows[: MAX_VALUES // observations.size])
    corners, weights, _ = readings.stencil
    present = readings.present & (corners[0] // grid.size == channel)
    places = (weights[..., None] * grid.unit_points.to(noise)[corners % grid.size]).sum(0)
    # Readings near a random place show the smoothness, and a few far ones show the range.
    nearness = (places - torch.rand_like(places[:, :1])).norm(dim=-1) ** grid.ndim
    remoteness = (nearness * torch.rand_like(nearness)).where(present, torch.inf)
    chosen = remoteness.argsort(1)[:, :most]
    places = places.take_along_dim(chosen[..., None], 1)
    present = present.gather(1, chosen)
    values = readings.values.gather(1, chosen) * present

    def loss(logs: Tensor, nu: float) -> Tensor:
        logs = logs.to(noise)
        kernel = logs[-2].exp() * matern(places, logs[:-2].exp(), nu)
        white = (noise + logs[-1].exp() + 1e-9 * logs[-2].exp()).where(present, 1).diag_embed()
        return (
            -gaussian(values, kernel * present[:, None] * present[..., None] + white).sum()
            / present.sum()
        )

    logs, nu = likeliest(loss, places.shape[-1], [0.0, -4.0], [(-8.0, 5.0), (-20.0, 2.0)])
    logs = logs.to(noise)
    return MaternFit(logs[:-2].exp(), nu, *logs[-2:].exp())
