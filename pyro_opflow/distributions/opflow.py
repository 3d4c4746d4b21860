"""The learned prior."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any

import torch
from pyro.distributions import TransformedDistribution
from torch import Tensor

from pyro_opflow.distributions import storage
from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.prior import FunctionPrior, check_size
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.interpolation import stencil
from pyro_opflow.flow.layers import Layer, Whiten
from pyro_opflow.flow.regrid import regrid
from pyro_opflow.flow.transform import OpFlowTransform


@dataclass(frozen=True)
class FitReport:
    """Mean log densities, in nats per function, of the examples that `fit` held out.

    :ivar never_seen: How many of a function's values were missing in every example.
    :ivar noise: Each channel's measurement error, as given or inferred.
    """

    flow: float
    gaussian: float
    gain_error: float
    trained_on: int
    held_out: int
    never_seen: int
    noise: list[float]

    @property
    def gain(self) -> float:
        return self.flow - self.gaussian

    def __str__(self) -> str:
        notes = f". Noise left out: {', '.join(f'{sd:.3g}' for sd in self.noise)}" * any(self.noise)
        if self.never_seen:
            notes += f". {self.never_seen} values were never seen, and follow their neighbours"
        return (
            f"Log density of {self.held_out} held-out functions: flow {self.flow:.1f}, best "
            f"Gaussian {self.gaussian:.1f} (a gain of {self.gain:.1f} ± {self.gain_error:.1f} nats)"
        ) + notes


class OpFlow(FunctionPrior, TransformedDistribution):  # type: ignore[misc]
    """A `MaternGP` pushed through an `OpFlowTransform`. `fit` and `load` make one.

    :ivar transform: The flow, a module that holds all the weights.
    :ivar report: What the flow gained over a Gaussian, as measured by `fit`.
    """

    base_dist: MaternGP

    def __init__(
        self, latent: MaternGP, transform: OpFlowTransform, report: FitReport | None = None
    ) -> None:
        standard = (latent.loc == 0).all() and (latent.scale == 1).all()
        if not standard or getattr(transform.layers[0], "factor", None) is not latent.factor:
            raise ValueError("the transform must start by whitening this very latent process")
        TransformedDistribution.__init__(self, latent, [transform])
        self.transform, self.report = transform, report
        self.grid, self.channels = latent.grid, latent.channels
        self.dtype, self.device = latent.dtype, latent.device

    # The flow's first layer undoes the latent process's colouring, so both are skipped.

    def from_white(self, white: Tensor) -> Tensor:
        return self.transform.push(white, start=1)

    def to_white(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform.pull(value, start=1)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> OpFlow:
        new = copy.copy(self)
        new.base_dist, new._batch_shape = (
            self.base_dist.expand(batch_shape),
            torch.Size(batch_shape),
        )
        return new

    def on(self, grid: Grid) -> OpFlow:
        """The prior on another grid of the same domain, with its own exact density.

        On a grid that contains this one, the shared points keep their distribution. New points
        are kriged, and levels finer than the new grid are left out.
        """
        ends = [[(axis.min(), axis.max()) for axis in g.coords] for g in (grid, self.grid)]
        if grid.ndim != self.grid.ndim or not all(map(_same_ends, *ends)):
            raise ValueError(f"{grid} must span the domain of {self.grid}")
        check_size(grid.size * len(self.channels or [0]))
        latent = MaternGP(grid, **self._latent(), dtype=self.dtype, device=self.device)
        points = self.grid.points.amin(0) + grid.unit_points * self.grid.extent
        corners, weights = stencil(self.grid, points, self.device)
        interpolate = weights.new_zeros(self.grid.size, grid.size).scatter_add(0, corners, weights)
        layers = copy.deepcopy(list(self.transform.layers)[1:])
        return assemble(latent, regrid(layers, self.grid, grid, interpolate), None)

    def to(self, *args: Any, **kwargs: Any) -> OpFlow:
        """A copy on another device or in another dtype; the arguments are `Tensor.to`'s."""
        like = self.base_dist.loc.to(*args, **kwargs)
        latent = MaternGP(self.grid, **self._latent(), dtype=like.dtype, device=like.device)
        transform = copy.deepcopy(self.transform).to(like)
        transform.layers[0].factor = latent.factor
        return OpFlow(latent, transform, self.report).expand(self.batch_shape)

    def save(self, path: str | PathLike) -> None:
        """Write the prior to one file. An existing file survives a failed write."""
        contents = {
            "grid": self.grid,
            "latent": self._latent(),
            "layers": list(self.transform.layers)[1:],
            "dtype": self.dtype,
            "report": self.report and asdict(self.report),
        }
        storage.write(path, contents)

    def _latent(self) -> dict[str, Any]:
        latent = self.base_dist
        return {"lengthscale": latent.lengthscale, "nu": latent.nu, "channels": self.channels}

    def __repr__(self) -> str:
        return f"OpFlow({self.grid}, {self.transform})"


def _same_ends(ours: tuple, theirs: tuple) -> bool:
    slack = (theirs[1] - theirs[0]) * 1e-6
    return ours[0].dtype == theirs[0].dtype and all(
        abs(a - b) <= slack for a, b in zip(ours, theirs, strict=True)
    )


def assemble(latent: MaternGP, layers: Sequence[Layer], report: FitReport | None) -> OpFlow:
    """The frozen prior whose flow whitens `latent` and then applies `layers`."""
    whiten = Whiten(latent.factor, len(latent.channels or [0]))
    transform = OpFlowTransform(latent.event_shape, [whiten, *layers])
    return OpFlow(latent, transform.to(latent.loc).requires_grad_(False), report)


def load(path: str | PathLike) -> OpFlow:
    """Read a prior that `OpFlow.save` wrote, onto the CPU. No code in the file is run."""
    contents = storage.read(path)
    latent = MaternGP(contents["grid"], **contents["latent"], dtype=contents["dtype"])
    report = contents["report"] and FitReport(**contents["report"])
    return assemble(latent, contents["layers"], report)
