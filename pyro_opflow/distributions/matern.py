"""The Matérn Gaussian process."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.distributions.prior import FunctionPrior, check_size
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.interpolation import is_mapped
from pyro_opflow.domain.kernels import SMOOTHNESSES, matern
from pyro_opflow.flow.factor import DenseFactor

JITTER = 1e-10


class MaternGP(FunctionPrior, TorchDistribution):  # type: ignore[misc]
    """A Gaussian process on a grid, with covariance ``variance * k(√(2ν) r / lengthscale)``.

    `lengthscale`, `mean` and `variance` may be latent variables. The covariance is built and
    factored in float64, with 1e-10 added to the correlation's diagonal.

    :param lengthscale: One number or one per axis, in the grid's units (seconds on a time axis).
        For a batch of processes, ``(..., 1)`` or ``(..., axes)``.
    :param nu: 0.5, 1.5, 2.5 or ``math.inf``.
    :param mean: Broadcasts against ``(..., *event_shape)``, as does `variance`.
    :param channels: The number or the names of independent channels.
    :param device: By default that of the parameters.

    >>> MaternGP(Grid((8, 6)), lengthscale=0.3, nu=1.5).sample((5,)).shape
    torch.Size([5, 8, 6])
    """

    arg_constraints: ClassVar = {}  # type: ignore[misc]
    has_rsample = True

    def __init__(
        self,
        grid: Grid,
        lengthscale: Any,
        nu: float,
        *,
        mean: Any = 0.0,
        variance: Any = 1.0,
        channels: int | Sequence[str | int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a Grid, not {type(grid).__name__}")
        if nu not in SMOOTHNESSES:
            raise ValueError(f"nu must be one of {SMOOTHNESSES}, not {nu}")
        check_size(grid.size)
        given = [p.device for p in (lengthscale, mean, variance) if isinstance(p, Tensor)]
        self.device = torch.device(device or (given[0] if given else torch.get_default_device()))
        self.grid, self.nu, self.dtype = grid, float(nu), dtype or torch.get_default_dtype()
        labels = range(channels) if isinstance(channels, int) else channels
        self.channels = None if labels is None else tuple(labels)
        event_shape = grid.shape if labels is None else (len(labels), *grid.shape)

        lengthscale = torch.atleast_1d(self._parameter(lengthscale, "lengthscale", above=0))
        if lengthscale.shape[-1] not in (1, grid.ndim):
            raise ValueError(
                f"lengthscale has shape {tuple(lengthscale.shape)}, but needs one number or one "
                "per axis in its last dimension; for a batch, pass lengthscale[..., None]"
            )
        self.lengthscale = lengthscale.expand(*lengthscale.shape[:-1], grid.ndim)
        self.loc = self._parameter(mean, "mean").to(self.dtype)
        self.scale = self._parameter(variance, "variance", above=0).sqrt().to(self.dtype)
        batch_shape = self._batch_shape_of(event_shape)

        correlation = self.correlation(grid.points.to(self.device))
        jitter = JITTER * torch.eye(grid.size, dtype=torch.float64, device=self.device)
        tril = torch.linalg.cholesky_ex(correlation + jitter).L.to(self.dtype)
        self.factor = DenseFactor(
            tril[..., None, :, :] if self.channels and tril.ndim > 2 else tril
        )
        TorchDistribution.__init__(self, batch_shape, torch.Size(event_shape))

    def _parameter(self, value: Any, name: str, above: float = -torch.inf) -> Tensor:
        tensor = as_floats(value, name).to(self.device, torch.float64)
        if not is_mapped(tensor) and not ((tensor > above) & tensor.isfinite()).all():
            raise ValueError(f"{name} must be finite{' and positive' * (above == 0)}; got {value}")
        return tensor

    def _batch_shape_of(self, event_shape: tuple[int, ...]) -> torch.Size:
        shape = (*self.lengthscale.shape[:-1], *event_shape)
        try:
            shape = torch.broadcast_shapes(shape, self.loc.shape, self.scale.shape)
        except RuntimeError:
            raise ValueError(
                f"mean {tuple(self.loc.shape)} and variance {tuple(self.scale.shape)} must "
                f"broadcast against functions of shape {shape}"
            ) from None
        return shape[: -len(event_shape)]

    def correlation(self, points: Tensor) -> Tensor:
        """The correlation matrix of `points`, ``(m, axes)``."""
        return matern(points, self.lengthscale, self.nu)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expand(self.shape())

    def from_white(self, white: Tensor) -> Tensor:
        standard = self.factor.colour(white.flatten(-self.grid.ndim))
        return self.loc + self.scale * standard.unflatten(-1, self.grid.shape)

    def to_white(self, value: Tensor) -> tuple[Tensor, Tensor]:
        white = self.factor.whiten(((value - self.loc) / self.scale).flatten(-self.grid.ndim))
        scales = self.scale.log().expand(self.shape()).flatten(-self.grid.ndim)
        log_det = -self.factor.log_det() - scales.sum(-1)
        return white.unflatten(-1, self.grid.shape), log_det.sum(-1) if self.channels else log_det

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaternGP:
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def __repr__(self) -> str:
        return f"MaternGP({self.grid}, lengthscale={self.lengthscale.tolist()}, nu={self.nu})"
