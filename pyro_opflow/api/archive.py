"""Many functions with gaps, beside their prior: what `impute`, `fill` and the like read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.data.covariates import matched_rows
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.observations import Observations, Readings
from pyro_opflow.data.sequence import Links
from pyro_opflow.domains.detail import Detail
from pyro_opflow.ppl.problems import Knowledge, missed_by_each
from pyro_opflow.priors.base import FunctionPrior, check_single
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.training.gaussian import covariance_of

MOMENT_DRAWS, BLOCK_VALUES = 16_384, 2**21


@dataclass(frozen=True)
class Archive:
    """:ivar covariates: A row for each function, if the prior follows any."""

    prior: Any
    observations: Observations
    covariates: Tensor | None = None

    @classmethod
    def read(cls, prior: Any, data: Any, covariates: Any) -> Archive:
        check_single(prior)
        observations = read_functions(data, prior.grid, prior.channels)
        if observations.size != math.prod(prior.packed_shape) or not len(observations.values):
            raise ValueError(
                f"data must hold functions of shape {tuple(prior.event_shape)}, but hold "
                f"{len(observations.values)} with {observations.channel_count} channels"
            )
        if covariates is not None:
            if not isinstance(prior, OpFlow):
                raise ValueError("a MaternGP takes no covariates")
            covariates = matched_rows(covariates, prior.needed(), data, observations.labels)
            covariates = covariates.to(prior.device)
        elif isinstance(prior, OpFlow) and prior.response:
            prior.flow.check_given()  # type: ignore[operator]
        return cls(prior, observations.to(prior.device), covariates)

    def __len__(self) -> int:
        return len(self.observations.values)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self), device=self.prior.device)

    @cached_property
    def given(self) -> Any:
        """The prior, with a row for each function if it has covariates."""
        return self.prior if self.covariates is None else self.prior.at_rows(self.covariates)

    @property
    def usual_noise(self) -> Tensor:
        """Each channel's measurement error in the prior's examples, which the prior leaves out."""
        sd = self.prior.noise or [0.0] * self.prior.channel_count
        return torch.tensor(sd, dtype=torch.float64, device=self.prior.device)

    def earlier(self) -> Tensor:
        """For a prior with lags, the position of the function before each, or -1."""
        covariates = self.prior.needed() if self.covariates is not None else []
        own = self.observations.labels, covariates, self.covariates, self.prior.transition.step
        return Links.of(*own).earlier.to(self.prior.device)

    def knowledge(self, noise: Tensor, is_series: bool = False) -> Knowledge:
        return Knowledge(self.prior, self.observations, noise, is_series)

    def select(self, rows: Tensor) -> Archive:
        covariates = None if self.covariates is None else self.covariates[rows]
        return replace(self, observations=self.observations.select(rows), covariates=covariates)

    def blocks(self, rows: Tensor) -> Iterator[tuple[Tensor, Archive]]:
        """Some of the functions, in parts whose working copies take little memory."""
        for own in rows.split(1 + BLOCK_VALUES // self.observations.size) if len(rows) else ():
            yield own, self.select(own)


def with_residual(detail: Detail, readings: Readings) -> Readings:
    """Each reading gets the variance of what interpolation misses, as if they were independent."""
    return readings._replace(missed=missed_by_each(detail, readings.stencil))


def drawn(prior: FunctionPrior, count: int = 0, points: Tensor | slice = slice(None)) -> Tensor:
    """Flat draws at some of the `points`, by default enough for their `moments`."""
    count, most = count or MOMENT_DRAWS, min(1024, 1 + BLOCK_VALUES // prior.grid.size)
    counts = (min(most, count - done) for done in range(0, count, most))
    parts = (prior.grid.flatten(prior.pooled(own))[..., points] for own in counts)
    return torch.cat([own.flatten(1) for own in parts])


def moments(draws: Tensor) -> tuple[Tensor, Tensor]:
    return draws.mean(0, dtype=torch.float64), covariance_of(draws)
