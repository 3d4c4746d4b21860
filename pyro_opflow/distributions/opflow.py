"""The learned prior."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any, Self

import torch
from pyro.distributions import TransformedDistribution, constraints
from torch import Tensor

from pyro_opflow.devices import check_float64
from pyro_opflow.distributions import storage
from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.prior import FunctionPrior, check_size
from pyro_opflow.distributions.report import FitReport
from pyro_opflow.domain.detail import Detail
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.kernels import Kernel
from pyro_opflow.flow.layers import ActNorm, Colour, Layer, Whiten
from pyro_opflow.flow.partitions import OperatorConditioner
from pyro_opflow.flow.regrid import detail_draws, regrid
from pyro_opflow.flow.support import Everywhere
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.seeding import seeded


class OpFlow(FunctionPrior, TransformedDistribution):  # type: ignore[misc]
    """A `MaternGP` pushed through an `OpFlowTransform`. `fit` and `load` make one.

    :param latent: One process, with mean 0 and variance 1.
    :param detail: What `residual` uses. By default it is fitted to the flow's draws.
    :ivar transform: The flow, a module that holds all the weights.
    :ivar report: What the flow gained over a Gaussian, as measured by `fit`.
    """

    base_dist: MaternGP

    def __init__(
        self,
        latent: MaternGP,
        transform: OpFlowTransform,
        report: FitReport | None = None,
        detail: Detail | None = None,
    ) -> None:
        if latent.batch_shape or (latent.loc != 0).any() or (latent.scale != 1).any():
            raise ValueError("the latent must be one process, with mean 0 and variance 1")
        if transform.shape != latent.event_shape:
            raise ValueError(
                f"the transform maps functions of shape {transform.shape}, but the latent's have "
                f"shape {tuple(latent.event_shape)}"
            )
        _check_layers(transform, (latent.channel_count, *latent.grid.shape))
        first = transform.layers[0]
        self._whitens = isinstance(first, Whiten)
        if isinstance(first, Whiten) and first.colour.factor is not latent.factor:
            raise ValueError("a transform that starts by whitening must whiten this very latent")
        TransformedDistribution.__init__(self, latent, [transform])
        self.transform, self.report = transform, report
        self.grid, self.channels = latent.grid, latent.channels
        self.dtype, self.device = latent.dtype, latent.device
        self._detail = detail and (detail, self._weights_sum())

    @property
    def detail(self) -> Detail:  # type: ignore[override]
        """Fitted to the flow's draws when first needed, and again whenever its weights change."""
        total = self._weights_sum()
        if not (self._detail and math.isclose(self._detail[1], total, rel_tol=1e-9)):
            with seeded(0):
                draws = self.expand(()).sample((detail_draws(self.grid.size),))
            self._detail = Detail.of(draws, self.grid), total
        return self._detail[0]

    def _weights_sum(self) -> float:
        numbers = self.transform.parameters()
        return sum(float(part.detach().abs().sum(dtype=torch.float64)) for part in numbers)

    @classmethod
    def assemble(
        cls, latent: MaternGP, layers: Sequence[Layer], whitens: bool, *notes: Any
    ) -> Self:
        """The frozen prior whose flow applies `layers` to `latent`, whitened first or not."""
        transform = OpFlowTransform(
            latent.event_shape, [Whiten(latent.factor)] * whitens + [*layers]
        )
        return cls(latent, transform.to(latent.loc).eval().requires_grad_(False), *notes)

    @property
    def flow(self) -> OpFlowTransform:
        # Whitening undoes the latent process's colouring, so both are skipped.
        colouring = [] if self._whitens else [Colour(self.base_dist.factor)]
        return OpFlowTransform(self.transform.shape, [*colouring, *self._layers])

    def from_white(self, white: Tensor) -> Tensor:
        return self.flow.push(white)

    def to_white(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.flow.pull(value)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        new = copy.copy(self)
        new.base_dist = self.base_dist.expand(batch_shape)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def on(self, grid: Grid) -> Self:
        """The prior on another grid of the same domain, with its own exact density.

        On a grid that contains this one, the default prior keeps its distribution at the shared
        points. New points are kriged, and levels finer than the new grid are left out.
        """
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a Grid, such as Grid((96,)), not {type(grid).__name__}")
        ends = [[(axis.min(), axis.max()) for axis in g.coords] for g in (grid, self.grid)]
        swapped = grid.names != self.grid.names and set(grid.names) == set(self.grid.names)
        if grid.ndim != self.grid.ndim or swapped or not all(map(_same_ends, *ends)):
            raise ValueError(
                f"{grid} must span the domain of {self.grid}: the same axes, in the same order, "
                "with the same ends"
            )
        if not grid.is_named:
            grid = copy.copy(grid)
            grid.names = self.grid.names
        check_size(grid.size * self.base_dist.channel_count)
        latent = MaternGP(grid, **self._latent(), dtype=self.dtype, device=self.device)
        with torch.device("cpu"):  # Whatever torch's default device is.
            layers = regrid(self._layers, self.grid, grid)
        return self.assemble(latent, layers, self._whitens).expand(self.batch_shape)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A copy on another device or in another dtype; the arguments are `Tensor.to`'s."""
        check_float64(self.base_dist.loc.float().to(*args, **kwargs).device)
        like = self.base_dist.loc.to(*args, **kwargs)
        latent = MaternGP(self.grid, **self._latent(), dtype=like.dtype, device=like.device)
        layers = [Whiten(latent.factor)] * self._whitens + copy.deepcopy(self._layers)
        transform = OpFlowTransform(latent.event_shape, layers).to(like)
        detail = self._detail and self.detail
        return type(self)(latent, transform, self.report, detail).expand(self.batch_shape)

    def save(self, path: str | PathLike) -> None:
        """Write the prior to one file. An existing file survives a failed write."""
        contents = {
            "grid": self.grid,
            "latent": self._latent(),
            "whitens": self._whitens,
            "paired": isinstance(self, PairedOpFlow),
            "layers": self._layers,
            "dtype": self.dtype,
            "report": self.report and asdict(self.report),
            "kernels": list(map(vars, self.detail.kernels)),
            "scales": [self.detail.scale, self.detail.sd],
        }
        storage.write(path, contents)

    @property
    def _layers(self) -> list[Any]:
        return list(self.transform.layers)[self._whitens :]

    def _latent(self) -> dict[str, Any]:
        latent = self.base_dist
        return {
            "lengthscale": latent.lengthscale.tolist(),
            "nu": latent.nu,
            "channels": latent.channels,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.grid}, {self.transform})"


class PairedOpFlow(OpFlow):
    """The first of two functions that a flow makes together, as the codomain partition needs two.

    Draws and posteriors are of one function. Only the pair has a density: `pair_log_prob`. So
    `from_white` takes noise for both, ``(2, *grid.shape)``, and there is no `to_white`.
    """

    def __init__(self, latent: MaternGP, *args: Any) -> None:
        super().__init__(latent, *args)
        self._event_shape, self.channels = torch.Size(self.grid.shape), None

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return Everywhere(self.transform.codomain.base_constraint, self.grid.ndim)  # type: ignore[attr-defined]

    @property
    def white_shape(self) -> torch.Size:
        return self.base_dist.event_shape

    def from_white(self, white: Tensor) -> Tensor:
        return super().from_white(white).select(-self.grid.ndim - 1, 0)

    def to_white(self, value: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(
            "a codomain flow of one channel has the density of a pair of functions only: call "
            "pair_log_prob(u, partner). For Pyro's NUTS and SVI, use opflow.whiten(model)"
        )

    def pair_log_prob(self, first: Any, second: Any) -> Tensor:
        """The exact joint log density of two functions."""
        pair = torch.broadcast_tensors(self._function(first), self._function(second))
        pair = torch.stack(pair, -self.grid.ndim - 1).to(self.device, self.dtype)
        return self._density(*self.flow.pull(pair))

    def log_prob_at(self, white: Tensor) -> Tensor:
        return self._density(white, self.flow.pull(self.flow.push(white))[1])


def _check_layers(transform: OpFlowTransform, shape: tuple[int, ...]) -> None:
    for module in transform.modules():
        wrong = isinstance(module, OperatorConditioner) and module.shape != shape
        if wrong or (isinstance(module, ActNorm) and module.channels != shape[0]):
            raise ValueError(
                f"a {type(module).__name__} is not made for (channels, *grid) = {shape}"
            )


def _same_ends(ours: tuple, theirs: tuple) -> bool:
    slack = (theirs[1] - theirs[0]) * 1e-6
    return ours[0].dtype == theirs[0].dtype and all(
        abs(a - b) <= slack for a, b in zip(ours, theirs, strict=True)
    )


def load(path: str | PathLike) -> OpFlow:
    """Read a prior that `OpFlow.save` wrote, onto the CPU. No code in the file is run."""
    saved = storage.read(path)
    latent = MaternGP(saved["grid"], **saved["latent"], dtype=saved["dtype"])
    report = saved["report"] and FitReport(**saved["report"])
    kernels = [Kernel(**kernel) for kernel in saved["kernels"]]
    detail = Detail(saved["grid"], kernels, *saved["scales"])
    kind = PairedOpFlow if saved["paired"] else OpFlow
    return kind.assemble(latent, saved["layers"], saved["whitens"], report, detail)
