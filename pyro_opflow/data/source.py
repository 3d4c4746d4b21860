"""The examples that `fit` is given: read, screened, and fetched afresh if they are too many."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data import screening
from pyro_opflow.data.covariates import describe, matched_rows
from pyro_opflow.data.functions import read_functions
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.options import channel_limits, channel_noise, group_numbers
from pyro_opflow.data.sequence import Links
from pyro_opflow.data.stream import Stream
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid, spans_the_globe
from pyro_opflow.seeding import seeded

MIN_EXAMPLES = 10


class Source:
    """The examples of a `fit`, with their options, read and screened.

    :ivar observations: Those in memory: all, or a fixed random sample of a `stream`.
    :ivar rows: Their positions in the data.
    :ivar groups: A number for each example of the data, if there are groups.
    :ivar table: Likewise a row of numbers, if there are `covariates`.
    :ivar links: Between the examples of the data, if they are a series.
    """

    def __init__(
        self,
        data: Any,
        grid: Domain | None,
        groups: Any,
        limits: Any,
        noise: Any,
        covariates: Any = None,
        is_series: bool = False,
        is_box: bool = False,
    ) -> None:
        """:param is_box: Whether the grid must stay as it is, with no mask or sphere."""
        self.stream = Stream(data) if Stream.suits(data) else None
        if self.stream:
            with seeded(0):
                rows = self.stream.choose()
            read, labels = self._read(rows, grid), pd.RangeIndex(len(self.stream.rows))
        else:
            read = read_functions(data, grid, learns=True)
            rows, labels = torch.arange(len(read.values), device="cpu"), read.labels
        read = read if is_box else _on_own_domain(read, is_labelled=grid is None)
        self.noise, self.limits = channel_noise(noise, read), channel_limits(limits, read)
        self.groups = None if groups is None else group_numbers(groups, data, labels)
        self.covariates = (
            [] if covariates is None else describe(covariates, read.grid, data, labels)
        )
        self.table = None
        if self.covariates:
            self.table = matched_rows(covariates, self.covariates, data, labels).to(
                read.values.device
            )
        if is_series and self.stream and not self.stream.fits:
            raise ValueError("lags= needs the examples in memory: pass an array, or fewer of them")
        self.links = Links.of(labels, self.covariates, self.table) if is_series else None
        self.observations, kept = self._screened(read)
        self.rows = rows[kept.cpu()]
        if self.groups is not None and (lacking := self.groups[self.rows] < 0).any():
            raise ValueError(f"example {labels[int(self.rows[lacking][0])]} has no group")
        for number, values in enumerate(self.observations.nearest.split(read.grid.size, 1)):
            if len(values) >= MIN_EXAMPLES > (~values.isnan()).sum():
                name = (read.channels or [0])[number]
                raise ValueError(f"channel {name!r} has fewer than {MIN_EXAMPLES} readings")
        if len(kept) >= MIN_EXAMPLES:
            screening.warn_of_unread(self.observations)

    @property
    def is_exact(self) -> bool:
        return self.noise is not None and not self.noise.any()

    def more(self, most: int | None) -> Observations:
        """A fresh sample of the stream, labelled by their positions in it."""
        assert self.stream
        return self._screened(self._read(self.stream.choose(most), self.observations.grid))[0]

    def _read(self, rows: Tensor, grid: Domain | None) -> Observations:
        assert self.stream
        read = read_functions(self.stream.read(rows), grid, learns=True)
        return replace(read, labels=pd.Index(rows.numpy()))

    def _screened(self, read: Observations) -> tuple[Observations, Tensor]:
        """The examples to learn from, and their positions in `read`."""
        screening.check_finite(read)
        kept = torch.arange(len(read.values), device=read.values.device)

        def leave_out(rows: Tensor, reason: str) -> None:
            nonlocal read, kept
            left = screening.without(read, rows, reason)
            read, kept = (read.select(left), kept[left]) if rows.any() else (read, kept)

        leave_out(read.counts == 0, "with no value")
        if len(kept) >= MIN_EXAMPLES:
            leave_out(screening.totals(read), "that is the total of all the others")
            screening.check_examples(read, self.limits, self.noise)
            leave_out(screening.unlike(read), "unlike all the others")
        return read.averaged() if self.is_exact else read, kept


def _on_own_domain(read: Observations, is_labelled: bool) -> Observations:
    """A gridded field loses the cells that no example has, and a global one its seam."""
    grid = read.grid
    if not isinstance(grid, Grid) or grid.ndim < 2 or read.others.stencil.off_grid.any():
        return read
    if is_labelled and spans_the_globe(grid):
        read = replace(read, grid=(grid := grid.replace(sphere=True)))
    seen = (~read.nearest.isnan()).any(0).view(-1, grid.size).any(0)
    if grid.mask is not None or seen.all() or seen.sum() < 2:
        return read
    return read.within(seen.nonzero()[:, 0])
