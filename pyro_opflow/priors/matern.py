"""The Matérn Gaussian process."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_opflow.arrays import DomainError, as_floats
from pyro_opflow.data.gridded import on_grid
from pyro_opflow.data.points import Times, lengths
from pyro_opflow.devices import check_float64, send
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.domain import Domain, check_domain
from pyro_opflow.domains.interpolation import is_mapped
from pyro_opflow.domains.kernels import SMOOTHNESSES, Kernel, matern
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.domains.sizes import MAX_DENSE, check_size
from pyro_opflow.flows.factor import DenseFactor, Factor
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Colour, Rescale
from pyro_opflow.flows.sparse import DENSE_HEAD, SparseFactor, neighbour_count
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import ordinary_tensors

JITTER = 1e-10


class MaternGP(FunctionPrior, TorchDistribution):  # type: ignore[misc]
    """A Gaussian process on a grid, with covariance ``variance * k(√(2ν) r / lengthscale)``.

    `lengthscale`, `mean` and `variance` may be latent variables. The covariance is built and
    factored in float64, with 1e-10 added to the correlation's diagonal. Past 4,096 points, each
    of the finer ones depends on its nearest coarser neighbours alone, which is an approximation.
    There, give fixed length scales that differ between axes as a list, for "nearest" to heed.

    :param lengthscale: One number or one per axis, as a list or by name, in the grid's units. A
        time axis takes a duration, such as ``"3h"``, or `Times`. Round a period or on a sphere,
        distances are chords, and on a sphere they are in degrees of a great circle.
        For a batch of processes, ``(..., 1)`` or ``(..., axes)``.
    :param nu: 0.5, 1.5, 2.5 or ``math.inf``.
    :param mean: Broadcasts against ``(..., *event_shape)``, as does `variance`. Labelled
        values are matched to the grid and the channels.
    :param channels: The number or the names of independent channels.
    :param device: By default that of the parameters.

    >>> from pyro_opflow import Grid
    >>> MaternGP(Grid((8, 6)), lengthscale=0.3, nu=1.5).sample((5,)).shape
    torch.Size([5, 8, 6])
    """

    arg_constraints: ClassVar = {}  # type: ignore[misc]

    @ordinary_tensors()
    def __init__(
        self,
        grid: Domain,
        lengthscale: Any,
        nu: float,
        *,
        mean: Any = 0.0,
        variance: Any = 1.0,
        channels: int | Sequence[str | int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_domain(grid)
        if nu not in SMOOTHNESSES:
            raise ValueError(f"nu must be one of {SMOOTHNESSES}, not {nu}")
        check_size(grid.size)
        scale = lengthscale.values if isinstance(lengthscale, Times) else lengthscale
        given = [p.device for p in (scale, mean, variance) if isinstance(p, Tensor)]
        self.device = torch.device(device or (given[0] if given else torch.get_default_device()))
        check_float64(self.device)
        self.grid, self.nu, self.dtype = grid, float(nu), dtype or torch.get_default_dtype()
        labels = range(channels) if isinstance(channels, int) else channels
        self.channels = None if labels is None else tuple(labels)
        event_shape = grid.shape if labels is None else (len(labels), *grid.shape)

        lengthscale = lengths(grid, lengthscale)
        may_be_latent = not isinstance(lengthscale, list | tuple) or any(
            map(torch.is_tensor, lengthscale)
        )
        mean = on_grid(mean, grid, self.channels, "mean", partial=True)
        variance = on_grid(variance, grid, self.channels, "variance", partial=True)
        lengthscale = torch.atleast_1d(self._parameter(lengthscale, "lengthscale", above=0))
        if lengthscale.shape[-1] not in (1, grid.ndim):
            raise ValueError(
                f"lengthscale has shape {tuple(lengthscale.shape)}, but needs one number or one "
                "per axis in its last dimension; for a batch, pass lengthscale[..., None]"
            )
        if grid.sphere and lengthscale.shape[-1] > 1:
            north, east = (lengthscale[..., axis] for axis in grid.globe)
            if not is_mapped(north) and (north != east).any():
                raise ValueError("on a sphere, latitude and longitude share one lengthscale")
        self.lengthscale = lengthscale.expand(*lengthscale.shape[:-1], grid.ndim)
        self.loc = self._parameter(self._existing(mean, 0), "mean").to(self.dtype)
        self.scale = self._parameter(self._existing(variance, 1), "variance", above=0)
        self.scale = self.scale.sqrt().to(self.dtype)
        self.parameter_shape = self._batch_shape_of(event_shape)

        # A sparse factor's layout must not change with a latent value.
        metric = grid.extent if may_be_latent or lengthscale.ndim > 1 else lengthscale.cpu()
        self.factor = self._factor(metric if lengthscale.shape[-1] > 1 else torch.ones(grid.ndim))
        TorchDistribution.__init__(self, self.parameter_shape, torch.Size(event_shape))

    def _factor(self, metric: Tensor) -> Factor:
        grid, lengthscale = self.grid, self._embedded(self.lengthscale)
        points = send(grid.embed(grid.points), self.device)
        if self.channels and lengthscale.ndim > 1:
            lengthscale = lengthscale[..., None, :]

        def jittered(points: Tensor, lengthscale: Tensor) -> Tensor:
            eye = torch.eye(points.shape[-2], dtype=points.dtype, device=points.device)
            return matern(points, lengthscale, self.nu) + JITTER * eye

        def root(points: Tensor) -> Tensor:
            tril, failed = torch.linalg.cholesky_ex(jittered(points, lengthscale))
            return tril.to(self.dtype).masked_fill(failed[..., None, None] > 0, torch.nan)

        if grid.size <= MAX_DENSE:
            return DenseFactor(root(points))
        reach, metric = map(self._embedded, (metric.to(grid.extent) / grid.extent, metric))
        ordering = Ordering(grid, 1, reach)
        order, edges = ordering.staged(ordering.coarse_to_fine(DENSE_HEAD).to(self.device))
        points = points[order]
        return SparseFactor.of(
            root(points[:DENSE_HEAD]),
            points / metric.to(points),
            edges,
            neighbour_count(grid.ndim),
            lambda index: jittered(points[index], lengthscale[..., None, :]),
            order,
        )

    def _embedded(self, by_axis: Tensor) -> Tensor:
        return by_axis[..., self.grid.axis_of] if any(self.grid.turns) else by_axis

    def _existing(self, values: Tensor, filler: float) -> Tensor:
        """What a parameter holds in masked cells does not matter."""
        if self.grid.mask is None or values.shape[-self.grid.ndim :] != self.grid.shape:
            return values
        return values.where(torch.tensor(self.grid.mask, device=values.device), filler)

    def _packed(self, parameter: Tensor) -> Tensor:
        if self.grid.mask is None:
            return parameter
        return self.pack(parameter.expand(np.broadcast_shapes(parameter.shape, self.grid.shape)))

    def _parameter(self, value: Any, name: str, above: float = -torch.inf) -> Tensor:
        tensor = as_floats(value, name)
        valid = (tensor > above) & tensor.isfinite()
        if is_mapped(tensor):  # One member of a batch cannot raise.
            tensor = tensor.where(valid, torch.nan)
        elif not valid.all():
            raise DomainError(f"{name} must be finite{' and positive' * (above == 0)}; got {value}")
        return send(tensor, self.device).double()

    def _batch_shape_of(self, event_shape: tuple[int, ...]) -> torch.Size:
        shape = (*self.lengthscale.shape[:-1], *event_shape)
        try:  # Torch's own function takes a quarter of a second to import sympy.
            shape = np.broadcast_shapes(shape, self.loc.shape, self.scale.shape)
        except ValueError:
            raise ValueError(
                f"mean {tuple(self.loc.shape)} and variance {tuple(self.scale.shape)} must "
                f"broadcast against functions of shape {shape}"
            ) from None
        return torch.Size(shape[: -len(event_shape)])

    def correlation(self, points: Tensor) -> Tensor:
        """The correlation matrix of `points`, ``(m, axes)``."""
        return matern(self.grid.embed(points), self._embedded(self.lengthscale), self.nu)

    @property
    def detail(self) -> Detail:  # type: ignore[override]
        lengthscale = self._embedded(self.lengthscale / self.grid.extent.to(self.lengthscale))
        kernels = [Kernel(lengthscale, self.nu, torch.zeros(()))] * self.channel_count
        scale = self.scale.expand(np.broadcast_shapes(self.scale.shape, self.event_shape))
        batch = scale.shape[: -len(self.event_shape)]
        scale = self.pack(scale).reshape(*batch, len(kernels), -1).double()
        return Detail(self.grid, kernels, scale, scale.square().mean(-1).sqrt())

    @property
    def flow(self) -> Flow:
        """`from_white` as layers, if the parameters have no batch."""
        loc, scale = (self.flatten(own.expand(self.event_shape)) for own in (self.loc, self.scale))
        return Flow(self.packed_shape, [], Colour(self.factor), Rescale(loc, scale))

    @property
    def mean(self) -> Tensor:
        return self.unpack(self.pack(self.loc.expand(self.shape())))

    @property
    def variance(self) -> Tensor:
        return self.unpack(self.pack(self.scale.square().expand(self.shape())))

    def push(self, white: Tensor) -> Tensor:
        shape = self.grid.flat_shape
        standard = self.factor.colour(white.flatten(-len(shape))).unflatten(-1, shape)
        return self._packed(self.loc) + self._packed(self.scale) * standard

    def pull(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        shape, standard = self.grid.flat_shape, packed - self._packed(self.loc)
        white = self.factor.whiten((standard / self._packed(self.scale)).flatten(-len(shape)))
        scales = self.grid.flatten(self.scale.log().expand(self.shape()))
        log_det = -self.factor.log_det() - scales.sum(-1)
        return white.unflatten(-1, shape), log_det.sum(-1) if self.channels else log_det

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaternGP:  # type: ignore[override]
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def __repr__(self) -> str:
        return f"MaternGP({self.grid}, lengthscale={self.lengthscale.tolist()}, nu={self.nu})"
