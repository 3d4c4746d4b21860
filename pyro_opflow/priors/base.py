"""What all priors over functions share."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import MultivariateNormal, constraints
from pyro.distributions.util import is_validation_enabled
from torch import Tensor

from pyro_opflow.data.averages import points_of, reader, stencil_of
from pyro_opflow.data.gridded import on_grid
from pyro_opflow.data.matching import Channels
from pyro_opflow.data.readings import read_values
from pyro_opflow.devices import send
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import is_mapped
from pyro_opflow.domains.sizes import check_dense
from pyro_opflow.flows.masking import Unmasked
from pyro_opflow.flows.support import Everywhere


class FunctionPrior:
    """A distribution over functions on `grid`, as an invertible map of white noise.

    A function is *packed* when it has no room for masked cells. Flows see it in that form.
    """

    grid: Domain
    channels: Channels
    dtype: torch.dtype
    device: torch.device
    batch_shape: torch.Size
    event_shape: torch.Size
    detail: Detail
    noise: Sequence[float] = ()
    has_rsample = True  # Not torch's property, which `has_rsample_` could not set.

    @property
    def channel_count(self) -> int:
        return len(self.channels or [0])

    @property
    def limits(self) -> np.ndarray:
        """``(channel, 2)``: the ends that no draw passes, infinite where there are none."""
        return np.tile([-np.inf, np.inf], (self.channel_count, 1))

    @property
    def packed_shape(self) -> torch.Size:
        return torch.Size((*self.event_shape[: -len(self.grid.shape)], *self.grid.flat_shape))

    @property
    def white_shape(self) -> torch.Size:
        """Of the noise that one function is made from."""
        return self.packed_shape

    @property
    def packed_support(self) -> Everywhere:
        return Everywhere(constraints.real, len(self.packed_shape))

    @property
    def support(self) -> constraints.Constraint:
        own = self.packed_support
        return own if self.grid.mask is None else Unmasked(own, self.grid)

    def pack(self, values: Tensor) -> Tensor:
        return values if self.grid.mask is None else self.grid.flatten(values)

    def unpack(self, values: Tensor) -> Tensor:
        return values if self.grid.mask is None else self.grid.unflatten(values)

    def flatten(self, values: Tensor) -> Tensor:
        """``(..., *event_shape)`` to ``(..., value)``."""
        return self.pack(values).flatten(-len(self.packed_shape))

    def unflatten(self, values: Tensor) -> Tensor:
        return self.unpack(values.unflatten(-1, self.packed_shape))

    def push(self, white: Tensor) -> Tensor:
        """`from_white`, packed."""
        raise NotImplementedError

    def pull(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """`to_white`, of a packed function."""
        raise NotImplementedError

    def from_white(self, white: Tensor) -> Tensor:
        """The function that standard normal noise stands for."""
        return self.unpack(self.push(white))

    def to_white(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `from_white`, and its log-determinant."""
        return self.pull(self.pack(value))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, *self.white_shape)
        return self.from_white(torch.randn(shape, dtype=self.dtype, device=self.device))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def overall(self) -> Self:
        """If it awaits covariates, the prior given a sample of its examples'."""
        return self

    def take(self, rows: Tensor) -> Self:
        """The prior for some of the rows of covariates that it was given."""
        return self

    def pooled(self, count: int) -> Tensor:
        """`count` draws, each for a random one of the rows of covariates that it was given."""
        return self.sample((count,))

    def log_prob(self, value: Any) -> Tensor:
        """The exact log density of the values on the grid."""
        value = self._function(value).to(self.device, self.dtype)
        # Under vmap, one member of a batch cannot raise.
        if self._validate_args and not is_mapped(value):  # type: ignore[attr-defined]
            if self.pack(value).isnan().any():
                raise ValueError("log_prob needs a value at every point: `impute` fills gaps")
            self._validate_sample(value)  # type: ignore[attr-defined]
        density = self._density(*self.to_white(value))
        has_gaps = self.flatten(value).isnan().any(-1)
        return density.where(self.support.check(value) | has_gaps, -torch.inf)  # type: ignore[attr-defined]

    def scored(self, white: Tensor) -> tuple[Tensor, Tensor]:
        """``push(white)`` and its log density, without the rounding of the inverse map."""
        packed = self.push(white)
        return packed, self._density(white, self.pull(packed)[1])

    def _density(self, white: Tensor, log_det: Tensor) -> Tensor:
        density = log_det + white_log_prob(white, len(self.white_shape))
        # torch's own broadcast_shapes imports sympy, which takes seconds.
        return density.expand(np.broadcast_shapes(density.shape, self.batch_shape))

    def at(self, u: Any, x: Any, index: Any = None) -> Tensor:
        """`u` interpolated linearly at the points `x`; differentiable in both.

        :param u: ``(..., *event_shape)``.
        :param x: ``(m,)`` on a line, else ``(m, axes)`` or columns by the axes' names. A time
            axis takes times, or `Times`. `Points` also take their labels. For averages over
            intervals or areas, pass `Averages`.
        :param index: ``(m,)``. With it, `u` is ``(..., functions, *event_shape)`` and point i is
            read from function ``index[i]``.
        :return: ``(..., m)``, or ``(..., channels, m)``.
        """
        flat = self.grid.flatten(self._function(u))
        # A sampler has run its model with validation, and must not wait for the checks again.
        check = is_validation_enabled() or not is_mapped(flat)
        stencil = stencil_of(reader(self.grid, x, flat.device, check))
        if index is not None:
            plate = -2 if self.channels is None else -3
            if flat.ndim < -plate:
                raise ValueError("index= needs a plate of functions, but u is a single one")
            index = _as_index(
                index, points_of(x, self.grid), stencil.corners.shape[1], flat.shape[plate], check
            )
            stencil = stencil.shifted(send(index, flat.device) * self.grid.size)
            flat = flat.movedim(plate, -2).flatten(-2)
        if isinstance(u, Tensor):
            return stencil(flat)
        # Data may have gaps beside the points that are read.
        gaps = flat.isnan()
        return stencil(flat.masked_fill(gaps, 0)).masked_fill(stencil(gaps.double()) > 0, torch.nan)

    def residual(self, x: Any) -> MultivariateNormal:
        """The Gaussian distribution of what `at` misses of a function at the points `x`.

        It is nothing at grid points, and correlated between close points. Its event shape is
        ``(m,)``, and its last batch dimension counts any channels.
        """
        stencil = reader(self.grid, x, self.device)
        check_dense(stencil_of(stencil).corners.shape[1], "residual takes", "points")
        detail, channels = self.detail, range(self.channel_count)
        covariance = torch.stack([detail.missed(channel, stencil) for channel in channels], -3)
        # Repeated points and grid points would make it singular.
        size = detail.scale.to(covariance).square().amax(-1, keepdim=True)
        jitter = 1e-6 * covariance.diagonal(0, -2, -1) + 1e-13 * size
        tril = torch.linalg.cholesky(covariance + jitter.diag_embed()).to(self.dtype)
        tril = tril if self.channels else tril[..., 0, :, :]
        return MultivariateNormal(tril.new_zeros(tril.shape[-1]), scale_tril=tril)

    def _function(self, values: Any) -> Tensor:
        values = on_grid(values, self.grid, self.channels, "a function")
        if values.shape[-len(self.event_shape) :] != self.event_shape:
            raise ValueError(
                f"a function of this prior has shape {tuple(self.event_shape)}, "
                f"but the values have shape {tuple(values.shape)}"
            )
        return values


def white_log_prob(white: Tensor, event_dims: int = 1) -> Tensor:
    return -0.5 * (white.square() + math.log(2 * math.pi)).flatten(-event_dims).sum(-1)


def check_single(prior: Any) -> None:
    if not isinstance(prior, FunctionPrior) or prior.batch_shape or not hasattr(prior, "flow"):
        batch = (
            f" with a batch shape of {tuple(prior.batch_shape)}"
            if isinstance(prior, FunctionPrior) and prior.batch_shape
            else ""
        )
        raise TypeError(f"prior must be one OpFlow or MaternGP, not {prior!r:.60}{batch}")


def _as_index(index: Any, x: Any, points: int, functions: int, check: bool) -> Tensor:
    index = index if isinstance(index, Tensor) else read_values(x, index, None, "index")[0]
    if index.shape != (points,):
        raise ValueError(f"index must have shape ({points},), like x, not {tuple(index.shape)}")
    checked = check and not is_mapped(index)
    if checked and not ((index >= 0) & (index < functions) & (index % 1 == 0)).all():
        raise ValueError(f"index must hold whole numbers from 0 to {functions - 1}")
    return index.long()
