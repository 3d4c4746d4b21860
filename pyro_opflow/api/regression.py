"""The readings of one function, checked, and the Pyro model that they make."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import pad

from pyro_opflow.api.results import storable_name
from pyro_opflow.arrays import first_index
from pyro_opflow.data.averages import Averages, points_of
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.points import locate
from pyro_opflow.data.readings import (
    listed,
    own_rows,
    read_correlation,
    read_noise,
    read_values,
    stencil_for,
)
from pyro_opflow.data.screening import check_finite, check_reach
from pyro_opflow.domains.coordinates import NUMBER
from pyro_opflow.domains.interpolation import Stencil
from pyro_opflow.domains.sizes import check_dense
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.priors.errors import CorrelatedNormal, Errors, IndependentNormal
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.seeding import seeded

TYPICAL_NOISE, NOISE_LOG_SD = 0.1, 1.5
USUAL_LOG_SD = 0.5  # Around the noise of a prior's examples, if that is more than typical.
REACH_NUMBERS = 2**16  # In the draws that show how far a prior's functions reach.
BAD_CORRELATION = "correlation must be symmetric and positive definite, with ones on its diagonal"
ONE_BLOCK, BLOCK = 1024, 256  # More readings are correlated only within blocks of neighbours,
BLOCK_NUMBERS = 2**23  # which shrink to fit in this many numbers.


class Regression:
    """The readings that are present, checked, in one flat list."""

    def __init__(self, prior: FunctionPrior, x: Any, y: Any, noise: Any, correlation: Any) -> None:
        check_single(prior)
        self.prior: Any = prior
        grid, channels = prior.grid, prior.channels
        self.averaging = x.over(grid, prior.device) if isinstance(x, Averages) else None
        columns = [*self.averaging.stencil.places] if self.averaging else locate(grid, x)
        values = read_values(x := points_of(x, grid), y, channels, "y")[0].to(prior.device)
        shape = (prior.channel_count, len(columns[0]))
        if torch.atleast_2d(values).shape != shape:
            raise ValueError(
                f"y must have shape {shape[not channels :]} to match x and the prior, not "
                f"{tuple(values.shape)}"
            )
        values, rows = values.reshape(shape), own_rows(x, y, channels)
        if values.isinf().any():
            first = first_index(values.isinf())[1]
            raise ValueError(f"y is infinite at reading {first}; use NaN for a gap")
        if values.isnan().all():
            raise ValueError("y holds no reading; for draws from the prior, call prior.sample")
        stencil = self.averaging.stencil if self.averaging else stencil_for(grid, columns, values)
        self.readings, self.channel, self.column = listed(grid, stencil, values)
        self.points = torch.stack([own.double() for own in columns], 1).detach().to(prior.device)
        self.y, self.noise = self.readings.values.to(prior.dtype), None
        if noise is not None:
            self.noise = read_noise(x, noise, ~values.isnan(), channels, rows).to(self.y)
        is_between = bool(self.readings.stencil.off_grid.any())
        correlated = correlation is not None or is_between
        self.detail: Any = prior.detail if correlated or noise is None else None
        if is_between and not (grid.is_box or self.averaging):
            self.readings = self.readings._replace(stencil=self._kriged(stencil))
        stencil = self.readings.stencil
        self.stencil = stencil._replace(weights=stencil.weights.to(prior.dtype))
        self.noise_prior: Any = self._noise_prior() if noise is None else None
        self.errors = self._errors(self._correlation(correlation, rows)) if correlated else None

    def screen(self) -> None:
        owners, sd = torch.zeros_like(self.channel), self.noise
        own = self.prior.grid, self.prior.channels, pd.Index([None])
        if sd is not None:
            sd = sd.new_zeros(self.prior.channel_count).scatter_reduce(0, self.channel, sd, "amax")
        screen(self.prior, Observations.listing(owners, self.readings, *own), sd)

    def model(self) -> None:
        u = pyro.sample("u", self.prior)
        scales = pyro.sample("noise", self.noise_prior).reshape(-1) if self.noise is None else None
        with nullcontext() if self.errors else pyro.plate("reading", len(self.y)):
            pyro.sample("y", self.likelihood(u, scales), obs=self.y)

    def likelihood(self, u: Tensor, scales: Tensor | None = None) -> Any:
        """:param scales: ``(..., channel)``: the noise, if it was not given."""
        mean = self.stencil(self.prior.flatten(u))
        if self.errors:
            scales = self.y.new_ones(self.prior.channel_count) if scales is None else scales
            scale = scales[..., self.channel[self.errors.index[:, :1]]]
            return CorrelatedNormal(mean, scale, self.errors)
        noise: Any = self.noise if scales is None else scales[..., self.channel]
        return IndependentNormal(mean, noise)

    def misfit(self, u: Tensor, scales: Tensor | None = None) -> Tensor:
        """The sum of the squared errors, in their own sd."""
        own = self.likelihood(u, scales)
        return own.whiten(self.y - own.loc).double().square().sum(-1)

    def table(self) -> xr.Dataset:
        """Where and what each reading is, in the user's units."""
        grid, columns = self.prior.grid, {"reading_value": self.y.numpy(force=True)}
        for name, axis, place in zip(
            grid.names, grid.coords, self.points[self.column].T, strict=True
        ):
            place = place.numpy(force=True)
            timed = axis.dtype.kind != "f"
            columns[f"at_{storable_name(name)}"] = (
                axis[0] + (place * 1e9).round().astype("m8[ns]") if timed else place
            )
        if self.noise is not None:
            columns["reading_noise"] = self.noise.numpy(force=True)
        if self.prior.channels:
            columns["at_channel"] = np.array(self.prior.channels)[self.channel.numpy(force=True)]
        return xr.Dataset({name: ("reading", column) for name, column in columns.items()})

    def _kriged(self, stencil: Stencil) -> Stencil:
        size, numbers = self.prior.grid.size, range(self.prior.channel_count)
        parts = [
            self.detail.kriged(own, stencil.take(self.column[self.channel == own])).shifted(
                own * size
            )
            for own in numbers
            if (self.channel == own).any()
        ]
        return Stencil(*(torch.cat(own, 1) for own in zip(*parts, strict=True)))

    def _noise_prior(self) -> Any:
        typical = TYPICAL_NOISE * self.detail.sd
        usual = typical.new_tensor(self.prior.noise or [0.0])
        loc = typical.maximum(usual).log().to(self.y)
        spread = torch.where(usual > typical, USUAL_LOG_SD, NOISE_LOG_SD).to(loc)
        loc, spread = (loc, spread) if self.prior.channels else (loc[0], spread[0])
        return dist.LogNormal(loc, spread).to_event(loc.ndim)

    def _errors(self, correlation: Tensor | None) -> Errors:
        """In blocks that each hold readings of one channel, in the order of their cells."""
        stencil = self.readings.stencil.shifted(-self.channel * self.prior.grid.size)
        count, by_cell = len(self.y), stencil.corners[0].argsort(stable=True)
        most = min(BLOCK, math.ceil(BLOCK_NUMBERS / count))
        most = count if correlation is not None or count <= ONE_BLOCK else most
        reader = self.averaging.take(self.column) if self.averaging else stencil
        channels = [by_cell[self.channel[by_cell] == own] for own in self.channel.unique()]
        side = min(most, max(map(len, channels)))
        blocks = [pad(own, (0, -len(own) % side), value=-1).view(-1, side) for own in channels]
        missed = [
            self.detail.missed(int(self.channel[i[0, 0]]), reader.take(i))
            for own in blocks
            for i in own.split(max(1, ONE_BLOCK**2 // side**2))
        ]
        index = torch.cat(blocks)
        noise = torch.eye(index.shape[1]).to(self.points).expand(len(index), -1, -1)
        if correlation is not None:
            columns = self.column[index]
            noise = correlation[columns[..., None], columns[:, None]]
        if self.noise is not None:
            noise = self.noise[index][..., None] * noise * self.noise[index][:, None]
        try:
            return Errors(index, noise, torch.cat(missed), self.prior.dtype)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            raise ValueError(BAD_CORRELATION) from None

    def _correlation(self, correlation: Any, rows: pd.Index | None) -> Tensor | None:
        if correlation is None:
            return None
        check_dense(count := len(self.points), "correlated noise takes", "readings")
        if isinstance(correlation, MaternGP):
            timed = [[kind != NUMBER for kind in p.grid.kinds] for p in (correlation, self.prior)]
            if timed[0] != timed[1]:
                raise ValueError("a MaternGP for correlation needs axes of the prior's kinds")
            matrix = correlation.correlation(self.points)
            matrix = (matrix + 1e-6 * torch.eye(count).to(matrix)) / (1 + 1e-6)
        else:
            matrix = read_correlation(correlation, rows).to(self.points)
        if matrix.shape != (count, count):
            raise ValueError(
                f"correlation must have shape {count, count}, not {tuple(matrix.shape)}"
            )
        read = matrix[self.column.unique()][:, self.column.unique()]
        if not ((read.diagonal() - 1).abs().max() < 1e-4 and read.allclose(read.T, atol=1e-6)):
            raise ValueError(BAD_CORRELATION)
        return matrix


def screen(prior: FunctionPrior, observations: Observations, noise: Tensor | None) -> None:
    """Refuse readings that no function of the prior comes near, as they are mistakes."""
    check_finite(observations)
    with seeded(0):
        draws = prior.pooled(max(16, REACH_NUMBERS // prior.event_shape.numel()))
    check_reach(observations, prior.flatten(draws), prior.limits, noise)
