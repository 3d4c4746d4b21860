"""The learned prior."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Integral
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import TransformedDistribution
from torch import Tensor

from pyro_opflow.covariates.response import Context, Response
from pyro_opflow.data.covariate import Covariate
from pyro_opflow.data.covariates import read_rows
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.labelled import CONTAINERS
from pyro_opflow.data.log import Log
from pyro_opflow.data.points import with_units
from pyro_opflow.data.sequence import latest
from pyro_opflow.data.tables import is_long
from pyro_opflow.devices import check_float64
from pyro_opflow.domains.detail import Detail
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import is_mapped
from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.domains.sizes import check_size
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Layer, Whiten
from pyro_opflow.flows.limits import Confine
from pyro_opflow.flows.masking import Unflatten
from pyro_opflow.flows.support import Everywhere
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.flows.transition import Transition
from pyro_opflow.priors import storage
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.regrid import detail_draws, regrid
from pyro_opflow.priors.report import FitReport
from pyro_opflow.priors.series import Series, padded
from pyro_opflow.seeding import ordinary_tensors, seeded


class OpFlow(FunctionPrior, TransformedDistribution):  # type: ignore[misc]
    """A `MaternGP` pushed through an `OpFlowTransform`. `fit` and `load` make one.

    :param latent: One process, with mean 0 and variance 1.
    :param detail: What `residual` uses. Without it, or once the weights have changed, each call
        fits it to the flow's draws: `freeze` does that once.
    :param transition: How a function follows the ones before it, if it was learned with `lags`.
    :param noise: Each channel's measurement error, as `fit` was given it or was asked to infer it.
        Calls that take readings expect that much, unless they are given another.
    :ivar transform: The flow, a module that holds all the weights.
    :ivar report: What the flow gained over a Gaussian, as measured by `fit`.
    """

    tag = "single"
    base_dist: MaternGP

    def __init__(
        self,
        latent: MaternGP,
        transform: OpFlowTransform,
        report: FitReport | None = None,
        detail: Detail | None = None,
        transition: Transition | None = None,
        noise: Sequence[float] = (),
    ) -> None:
        if latent.batch_shape or (latent.loc != 0).any() or (latent.scale != 1).any():
            raise ValueError("the latent must be one process, with mean 0 and variance 1")
        if transform.shape != latent.packed_shape:
            raise ValueError(
                f"the transform maps functions of shape {transform.shape}, but the latent's have "
                f"shape {tuple(latent.packed_shape)}"
            )
        shape = latent.channel_count, *latent.grid.flat_shape
        for layer in transform.modules():
            if isinstance(layer, Layer) and not layer.suits(shape):
                name = type(layer).__name__
                raise ValueError(f"a {name} is not made for (channels, *grid) = {shape}")
            if isinstance(layer, Whiten) and layer.factor is not latent.factor:
                raise ValueError(
                    "a transform that starts by whitening must whiten this very latent"
                )
        transforms = _unpacking(transform, latent.grid)
        TransformedDistribution.__init__(self, latent.expand(transform.batch_shape), transforms)
        self.transform, self.report, self.transition = transform, report, transition
        self.grid, self.channels, self.noise = latent.grid, latent.channels, tuple(noise)
        self.dtype, self.device = latent.dtype, latent.device
        self._detail, self._checksum = detail, detail and self._weights_sum()

    @classmethod
    @ordinary_tensors()
    def assemble(
        cls,
        latent: MaternGP,
        flow: OpFlowTransform,
        report: FitReport | None = None,
        detail: Detail | None = None,
        transition: Transition | None = None,
        noise: Sequence[float] = (),
    ) -> Self:
        """The frozen prior that `flow` makes of `latent`."""
        transform = flow.whitening(latent.factor).to(latent.loc).eval().requires_grad_(False)
        transition = transition and transition.to(latent.loc).eval().requires_grad_(False)
        detail = detail or cls(latent, transform).detail
        return cls(latent, transform, report, detail, transition, noise)

    @ordinary_tensors()
    def freeze(self) -> Self:
        """A copy with fixed weights, and with `residual` fitted to them, as `fit` returns one."""
        latent, flow = self.base_dist.expand(()), copy.deepcopy(self.transform)
        new = self.assemble(latent, flow, self.report, None, self.transition, self.noise)
        return new.expand(self.batch_shape)

    @property
    def detail(self) -> Detail:  # type: ignore[override]
        """The one given, if the weights are as they were. Else it is fitted to draws, each time."""
        if self._detail and math.isclose(self._checksum or 0, self._weights_sum(), rel_tol=1e-9):
            return self._detail
        with seeded(0):
            draws = self.overall().pooled(detail_draws(self.grid.size))
        return Detail.of(self.pack(draws), self.grid)

    @property
    def response(self) -> Response | None:
        """How it follows its covariates, until it is given them."""
        return self.transform.response if isinstance(self.transform, Flow) else None

    @property
    def covariates(self) -> tuple[str, ...]:
        """The names of those that it must be `given`."""
        return tuple(own.name for own in self.response.covariates) if self.response else ()

    @ordinary_tensors()
    def given(self, rows: Any = None, /, **row: Any) -> Self:
        """The prior of functions that have these covariates: an ordinary one.

        With n rows its batch shape is ``(n,)``, and with single values it has none. A single
        value beside rows serves for all of them. Tensors keep their gradients, so a covariate may
        be a latent site; a latent date is a `Times`. None and NaN stand for what is not known.

        :param rows: As `fit`'s ``covariates``. Other columns are passed over.
        :param row: Covariates by name. They replace those of `rows`.
        """
        return self.at_rows(read_rows(rows, self.needed(), row)[0])

    def needed(self) -> list[Covariate]:
        if not self.response:
            raise ValueError(
                "this prior takes no covariates: it was learned without any, or has been given them"
            )
        return self.response.covariates

    def at_rows(self, rows: Tensor) -> Self:
        """`given`, for covariates that have been read."""
        assert isinstance(self.transform, Flow) and self.response
        new = self._mapping(self.transform.given(self.response(rows)))
        new.transition = None
        return new

    @property
    def lags(self) -> int:
        """How many of the functions before it each one depends on, in a `series`."""
        return self.transition.lags if self.transition else 0

    @ordinary_tensors()
    def series(self, n: int, covariates: Any = None, before: Any = None) -> Series:
        """The distribution of `n` consecutive functions. Its draws are forecasts.

        :param covariates: A row for each of them, as for `given`, if the prior follows any.
        :param before: The last functions that are known, ``(..., function, *event shape)``, with
            the latest last. They have no gaps. Any leading dimensions are a batch.
            Labelled rows and a `Log` go by their times, and their sensors are a batch.
        """
        if not isinstance(n, Integral) or int(n) < 1:
            raise ValueError(f"n must be a whole number, at least 1; got {n!r}")
        rows, history = self._rows(covariates), None if before is None else self._history(before)
        if rows is not None and rows.shape[:-1] not in ((), (n,)):
            raise ValueError(f"covariates needs {n} rows, not {tuple(rows.shape[:-1])}")
        return Series(self, int(n), rows if rows is None else rows.expand(n, -1), history)

    @ordinary_tensors()
    def after(self, before: Any, covariates: Any = None) -> Self:
        """The ordinary prior of the next function alone. The arguments are as for `series`."""
        rows = self._rows(covariates)
        assert self.transition
        new = self.following(
            padded(self._history(before), self.lags), self.transition.context(rows)
        )
        new._checksum = new._weights_sum()  # Its `detail` stays this prior's.
        return new

    def following(self, before: Tensor, context: Context | None) -> Self:
        """`after`, for what has been read."""
        assert self.transition
        new = self._mapping(self.transition.after(before, context).whitening(self.base_dist.factor))
        new.transition = new.report = None
        return new

    def _rows(self, covariates: Any) -> Tensor | None:
        if not self.transition:
            raise ValueError(
                "this prior has no lags: learn it with fit(..., lags=1), and give it any "
                "covariates in this call, not by `given`"
            )
        if covariates is None:
            self.transition.flow.check_given()
            return None
        return read_rows(covariates, self.needed())[0]

    def _history(self, before: Any) -> Tensor:
        is_table = isinstance(before, Log) or is_long(before, self.grid)
        known: Any = True
        values = None if is_table and len(self.grid.shape) == 1 else self._function(before)
        if values is None or (
            isinstance(before, CONTAINERS) and values.ndim == len(self.event_shape) + 1
        ):
            assert self.transition
            read = read_functions(before, self.grid, self.channels)
            rows = latest(read.labels, self.transition.step, self.lags).squeeze(0)
            known = (rows >= 0)[..., None].to(self.device)
            flat = read.nearest[rows].to(self.device, self.dtype).where(known, torch.nan)
        else:
            flat = torch.atleast_2d(self.flatten(values))[..., -self.lags :, :]
            flat = flat.to(self.device, self.dtype)
        if not flat.shape[-2] or not (is_mapped(flat) or (flat.isfinite() == known).all()):
            raise ValueError(
                "before needs at least one function, with no gaps. To forecast from gappy ones, "
                "add empty rows after them and call `impute`"
            )
        return flat

    def overall(self) -> Self:
        if not (response := self.response):
            return self
        return self.at_rows(response.examples[: detail_draws(self.grid.size)])

    def take(self, rows: Tensor) -> Self:
        own = self.transform.batch_shape
        turns = torch.arange(own.numel(), device=rows.device).view(own).expand(self.batch_shape)
        return self._mapping(self.transform.take(turns.flatten()[rows]) if own else self.transform)

    def pooled(self, count: int) -> Tensor:
        if not (rows := self.transform.batch_shape.numel()) > 1:
            return self._mapping(self.transform).sample((count,)).view(count, *self.event_shape)
        chosen = torch.randint(rows, (count,), device=self.device)
        return self._mapping(self.transform.take(chosen)).sample()

    def _mapping(self, transform: OpFlowTransform) -> Self:
        """A copy with another `transform`, which shares these weights and so needs no checks."""
        new = self.expand(transform.batch_shape)
        new.transform, new.transforms = transform, _unpacking(transform, self.grid)
        return new

    def _weights_sum(self) -> float:
        numbers = self.transform.layers.parameters()
        return sum(float(part.detach().abs().sum(dtype=torch.float64)) for part in numbers)

    @property
    def flow(self) -> OpFlowTransform:
        """The map from white noise."""
        return self.transform.colouring(self.base_dist.factor)

    @property
    def limits(self) -> np.ndarray:
        last, none = self.transform.layers[-1], super().limits
        stated = np.array(last.limits, float) if isinstance(last, Confine) else none
        return np.where(np.isnan(stated), none, stated)

    @property
    def packed_support(self) -> Everywhere:
        return self.transform.codomain  # type: ignore[return-value]

    def push(self, white: Tensor) -> Tensor:
        return self.flow.push(white)

    def pull(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        return self.flow.pull(packed)

    def scored(self, white: Tensor) -> tuple[Tensor, Tensor]:
        packed, log_det = self.flow.scored(white)
        return packed, self._density(white, log_det)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        new = copy.copy(self)
        new.base_dist = self.base_dist.expand(batch_shape)
        new._batch_shape = torch.Size(batch_shape)
        return new

    @torch.inference_mode(False)
    def on(self, grid: Domain) -> Self:
        """The prior on another `Grid` or other `Points` of its domain, with its own exact density.

        On a grid that contains this one, the default prior keeps its distribution at the shared
        points. New points are kriged, and levels finer than the new grid are left out. A grid
        with no periods, sphere or mask of its own gets this one's.
        """
        with torch.device("cpu"):  # Whatever torch's default device is.
            move = Resampling(self.grid, grid)
        if self.transition:
            warnings.warn("on another grid, the prior has no lags", stacklevel=3)
        check_size(move.new.size * self.base_dist.channel_count)
        settings = self._latent()
        if move.new.sphere:
            settings["lengthscale"] = [max(settings["lengthscale"])] * move.new.ndim
        latent = latent_on(move.new, **settings, dtype=self.dtype, device=self.device)
        with torch.device("cpu"):
            flow = regrid(self.transform, move, latent.packed_shape)
        return self.assemble(latent, flow, noise=self.noise).expand(self.batch_shape)

    @ordinary_tensors()
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A copy on another device or in another dtype; the arguments are `Tensor.to`'s."""
        check_float64(self.base_dist.loc.float().to(*args, **kwargs).device)
        like = self.base_dist.loc.to(*args, **kwargs)
        latent = latent_on(self.grid, **self._latent(), dtype=like.dtype, device=like.device)
        transform = copy.deepcopy(self.transform).whitening(latent.factor).to(like)
        detail = self._detail and self.detail
        transition = self.transition and copy.deepcopy(self.transition).to(like)
        new = type(self)(latent, transform, self.report, detail, transition, self.noise)
        return new.expand(self.batch_shape)

    def save(self, path: str | PathLike) -> None:
        """Write the prior to one file. An existing file survives a failed write."""
        detail = self.detail
        contents = {
            "grid": self.grid,
            "latent": self._latent(),
            "prior": self.tag,
            "flow": self.transform.parts,
            "transition": self.transition and self.transition.parts,
            "dtype": self.dtype,
            "report": self.report and asdict(self.report),
            "noise": self.noise,
            "kernels": list(map(vars, detail.kernels)),
            "scales": [detail.scale, detail.sd],
        }
        storage.write(path, contents)

    def _latent(self) -> dict[str, Any]:
        latent = self.base_dist
        return {
            "lengthscale": latent.lengthscale.tolist(),
            "nu": latent.nu,
            "channels": latent.channels,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.grid}, {self.transform})"


def latent_on(grid: Domain, lengthscale: list[float], **options: Any) -> MaternGP:
    """A latent process on `grid`, from a length scale in the units of `grid.axes`."""
    return MaternGP(grid, with_units(grid, lengthscale), **options)


def _unpacking(transform: OpFlowTransform, grid: Domain) -> list[Any]:
    if grid.mask is None:
        return [transform]
    return [Unflatten(transform.domain, grid).inv, transform, Unflatten(transform.codomain, grid)]
