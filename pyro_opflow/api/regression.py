"""The readings of one function, checked, and the Pyro model that they make."""

import math
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.arrays import as_floats, first_index
from pyro_opflow.data.labels import by_channel
from pyro_opflow.domains.detail import off_grid
from pyro_opflow.domains.interpolation import stencil
from pyro_opflow.domains.sizes import check_dense
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.priors.errors import CorrelatedNormal, Errors
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.seeding import seeded

TYPICAL_NOISE, NOISE_LOG_SD = 0.1, 1.5
REACH, REACH_NUMBERS = 5, 2**16  # In ranges of the prior's draws, and how many values those hold.
BAD_CORRELATION = "correlation must be symmetric and positive definite, with ones on its diagonal"
ONE_BLOCK, BLOCK = 1024, 256  # More readings are correlated only within blocks of neighbours,
BLOCK_NUMBERS = 2**23  # which shrink to fit in this many numbers.


class Observations:
    """The readings that are present, checked, in one flat list."""

    def __init__(self, prior: FunctionPrior, x: Any, y: Any, noise: Any, correlation: Any) -> None:
        check_single(prior)
        _check_pairing(x, y)
        self.prior: Any = prior
        points = torch.stack(prior.grid.locate(x), 1).detach().to(prior.device)
        y = as_floats(by_channel(y, prior.channels), "y").detach().to(prior.device)
        shape = (*prior.event_shape[: -prior.grid.ndim], len(points))
        if torch.atleast_1d(y).shape != shape:
            raise ValueError(
                f"y must have shape {shape} to match x and the prior, not {tuple(y.shape)}"
            )
        y = y.reshape(shape[0] if prior.channels else 1, len(points))
        if y.isinf().any():
            raise ValueError(
                f"y is infinite at reading {first_index(y.isinf())[1]}; use NaN for a gap"
            )
        seen = ~y.isnan()
        if not seen.any():
            raise ValueError("y holds no reading; for draws from the prior, call prior.sample")
        # A row with no reading may lack its position too.
        self.points = torch.where(seen.any(0)[:, None], points, points[seen.any(0)][0])
        corners, weights = stencil(prior.grid, self.points, prior.device)
        self.channel, self.column = seen.nonzero().unbind(1)
        corners, weights = corners[:, self.column], weights[:, self.column]
        self.places, self.weights = (
            corners + self.channel * prior.grid.size,
            weights.to(prior.dtype),
        )
        self.y = y[seen].to(prior.dtype)
        self.noise = None if noise is None else self._checked_noise(noise, seen)
        self.noise_prior: Any = self._noise_prior() if noise is None else None
        self.errors = None
        if correlation is not None or off_grid(weights).any():
            self.errors = self._errors(corners, weights, correlation)

    def model(self) -> None:
        u = pyro.sample("u", self.prior)
        values = u.flatten(-len(self.prior.event_shape))
        around = values.index_select(-1, self.places.flatten()).unflatten(-1, self.places.shape)
        mean = (around * self.weights).sum(-2)
        scales = self.y.new_ones(self.prior.channel_count)
        if self.noise is None:
            scales = pyro.sample("noise", self.noise_prior).reshape(-1)
        if self.errors:
            scale = scales[self.channel[self.errors.index[:, :1]]]
            pyro.sample("y", CorrelatedNormal(mean, scale, self.errors), obs=self.y)
        else:
            noise = scales[self.channel] if self.noise is None else self.noise
            with pyro.plate("reading", len(self.y)):
                pyro.sample("y", dist.Normal(mean, noise), obs=self.y)

    def table(self) -> xr.Dataset:
        """Where and what each reading is, in the user's units."""
        grid, columns = self.prior.grid, {"reading_value": self.y.numpy(force=True)}
        for name, axis, place in zip(
            grid.names, grid.coords, self.points[self.column].T, strict=True
        ):
            place = place.numpy(force=True)
            timed = axis.dtype.kind != "f"
            columns[f"at_{name}"] = (
                axis[0] + (place * 1e9).round().astype("m8[ns]") if timed else place
            )
        if self.noise is not None:
            columns["reading_noise"] = self.noise.numpy(force=True)
        if self.prior.channels:
            columns["at_channel"] = np.array(self.prior.channels)[self.channel.numpy(force=True)]
        return xr.Dataset({name: ("reading", column) for name, column in columns.items()})

    def _checked_noise(self, noise: Any, seen: Tensor) -> Tensor:
        noise = as_floats(by_channel(noise, self.prior.channels), "noise").detach().to(self.y)
        noise = noise[:, None] if noise.shape == seen.shape[:1] != seen.shape[1:] else noise
        if noise.ndim == 1 and 1 < len(noise) == seen.shape[0] == seen.shape[1]:
            raise ValueError(
                "noise may be per channel or per reading: shape it (channels, 1) or (1, m)"
            )
        try:
            noise = noise.expand(seen.shape)[seen]
        except RuntimeError:
            raise ValueError(
                f"noise must be one number, one per reading or (channels, 1); for "
                f"{seen.shape[1]} readings it has shape {tuple(noise.shape)}"
            ) from None
        wrong = ~(noise.isfinite() & (noise > 0))
        if wrong.any():
            raise ValueError(f"noise must be positive and finite, not {noise[wrong][0]:g}")
        return noise

    def _noise_prior(self) -> Any:
        loc = (TYPICAL_NOISE * self.prior.detail.sd).log().to(self.y)
        loc = loc if self.prior.channels else loc[0]
        return dist.LogNormal(loc, NOISE_LOG_SD).to_event(loc.ndim)

    def _errors(self, corners: Tensor, weights: Tensor, correlation: Any) -> Errors:
        """In blocks that each hold readings of one channel, in the order of their cells."""
        count, by_cell = len(self.y), corners[0].argsort(stable=True)
        most = min(BLOCK, math.ceil(BLOCK_NUMBERS / count))
        most = count if correlation is not None or count <= ONE_BLOCK else most
        channels = [by_cell[self.channel[by_cell] == own] for own in self.channel.unique()]
        side = min(most, max(map(len, channels)))
        blocks = [pad(own, (0, -len(own) % side), value=-1).view(-1, side) for own in channels]
        missed = [
            self.prior.detail.missed(int(self.channel[i[0, 0]]), corners[:, i], weights[:, i])
            for own in blocks
            for i in own.split(max(1, ONE_BLOCK**2 // side**2))
        ]
        index = torch.cat(blocks)
        noise = torch.eye(index.shape[1]).to(weights).expand(len(index), -1, -1)
        if correlation is not None:
            columns = self.column[index]
            noise = self._correlation(correlation)[columns[..., None], columns[:, None]]
        if self.noise is not None:
            noise = self.noise[index][..., None] * noise * self.noise[index][:, None]
        try:
            return Errors(index, noise, torch.cat(missed), self.prior.dtype)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            raise ValueError(BAD_CORRELATION) from None

    def _correlation(self, correlation: Any) -> Tensor:
        count = len(self.points)
        check_dense(count, "correlated noise takes", "readings")
        if isinstance(correlation, MaternGP):
            matrix = correlation.correlation(self.points.double())
            matrix = (matrix + 1e-6 * torch.eye(count).to(matrix)) / (1 + 1e-6)
        else:
            matrix = as_floats(correlation, "correlation").to(self.prior.device, torch.float64)
        if matrix.shape != (count, count):
            raise ValueError(
                f"correlation must have shape {count, count}, not {tuple(matrix.shape)}"
            )
        read = matrix[self.column.unique()][:, self.column.unique()]
        if not ((read.diagonal() - 1).abs().max() < 1e-4 and read.allclose(read.T, atol=1e-6)):
            raise ValueError(BAD_CORRELATION)
        return matrix


def check_reach(
    prior: FunctionPrior, values: Tensor, channel: Tensor, noise: Tensor | None
) -> None:
    """Refuse readings that no function of the prior comes near, as they are mistakes."""
    with seeded(0):
        draws = prior.sample((max(16, REACH_NUMBERS // prior.event_shape.numel()),))
    draws = draws.view(len(draws), -1, prior.grid.size)
    low, high = draws.amin((0, 2))[channel], draws.amax((0, 2))[channel]
    margin = REACH * (high - low + (0 if noise is None else noise))
    if (far := (values < low - margin) | (values > high + margin)).any():
        first = first_index(far)
        raise ValueError(
            f"a reading of {values[first]:g} is far from all the prior's functions, which run from "
            f"about {low[first]:.3g} to {high[first]:.3g}: check its units, and use NaN for a gap"
        )


def _check_pairing(x: Any, y: Any) -> None:
    """Points and readings are paired by position, which their labels must not contradict."""
    if not isinstance(y, pd.Series | pd.DataFrame):
        return
    if isinstance(x, pd.Series | pd.DataFrame):
        labels = x.index
    elif isinstance(x, list | pd.Index) and np.ndim(x) == 1 and y.index.dtype.kind not in "iuf":
        labels = pd.Index(x)
    else:
        return
    if len(labels) == len(y) and set(labels) == set(y.index) and not labels.equals(y.index):
        raise ValueError(
            "x and y have the same labels in different orders: reindex y, or pass y.values"
        )
