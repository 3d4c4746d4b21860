"""Which function follows which, by their labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.covariate import DAY, Covariate
from pyro_opflow.data.labelled import brief, is_default
from pyro_opflow.domains.coordinates import (
    DATE,
    NUMBER,
    TEXT,
    ZONED,
    as_coordinates,
    as_numbers,
    kind_of,
    numbered,
)

SLACK = 0.5  # Of a step. Months differ in length, and so do the days on which clocks change.
SECONDS = "seconds"


class Links(NamedTuple):
    """The order of some functions in time.

    :ivar earlier: For each function, the position of the one before it, or -1.
    :ivar step: From one label to the next, by its unit: seconds or plain numbers.
    """

    earlier: Tensor
    step: dict[str, float]

    @classmethod
    def of(
        cls,
        labels: pd.Index,
        covariates: Sequence[Covariate],
        table: Tensor | None,
        step: dict[str, float] | None = None,
    ) -> Links:
        """By the labels' times or numbers; else by a covariate's dates; else by their order.

        :param step: The examples', if these are not the examples.
        """
        places, unit, chains = _places(labels)
        order = np.lexsort([places, chains])
        if (twice := (np.diff(places[order]) == 0) & (np.diff(chains[order]) == 0)).any():
            raise ValueError(
                f"the labels {brief(labels[order[1:][twice]])} stand twice, so it is not clear "
                "which function follows which. Label several sensors' rows by sensor and time"
            )
        dates = _dates(covariates, table) if unit != SECONDS and not chains.any() else None
        if dates is not None:  # Several series may lie end to end, and share their dates.
            places, unit = dates, SECONDS
            order = dates.argsort() if len(np.unique(dates)) == len(dates) else order
        steps = np.diff(places[order])
        is_next = (np.diff(chains[order]) == 0) & (steps > 0)
        own = np.quantile(steps[is_next], 0.1, method="lower") if is_next.any() else 1.0
        if unit:
            own = (step or {}).get(unit, 1.0 if step is not None and unit == NUMBER else float(own))
        is_next &= np.abs(steps / own - 1) < SLACK
        earlier = np.full(len(labels), -1)
        earlier[order[1:][is_next]] = order[:-1][is_next]
        return cls(torch.from_numpy(earlier), {unit: own} if unit else {})


def ancestors(earlier: Tensor, count: int) -> Tensor:
    """``(function, count)``: the positions of those before each, with the latest last; or -1."""
    columns = [earlier]
    while len(columns) < count:
        columns.insert(0, earlier[columns[0]].where(columns[0] >= 0, -1))
    return torch.stack(columns, 1)


def successors(earlier: Tensor) -> Tensor:
    """For each function, the position of the one after it, or -1."""
    later, linked = torch.full_like(earlier, -1), (earlier >= 0).nonzero()[:, 0]
    return later.index_put((earlier[linked],), linked)


def latest(labels: pd.Index, step: dict[str, float], count: int) -> Tensor:
    """``(chain, count)``: the positions of each chain's last functions, or -1 past a break."""
    places, _, chains = _places(labels)
    last = torch.tensor(pd.Series(places).groupby(chains).idxmax().to_numpy())
    before = ancestors(Links.of(labels, [], None, step).earlier, count)
    return torch.cat([before[last, 1:], last[:, None]], 1)


def _places(labels: pd.Index) -> tuple[np.ndarray, str, np.ndarray]:
    """Where each lies in its chain, the unit of that if it has one, and the number of the chain."""
    levels = [labels.get_level_values(i) for i in range(labels.nlevels)]
    coordinates = [numbered(as_coordinates(own)) for own in levels]
    kinds = list(map(kind_of, coordinates))
    timed = max(range(len(kinds)), key=lambda i: (kinds[i] in (DATE, ZONED), kinds[i] != TEXT, i))
    if kinds[timed] != TEXT and kinds.count(kinds[timed]) > 1:
        raise ValueError(
            f"it is not clear which of the labels {list(labels.names)} counts the time: make that "
            "one dates, or the others text"
        )
    others = [own for i, own in enumerate(levels) if i != timed]
    chains = pd.MultiIndex.from_arrays(others).factorize()[0] if others else np.zeros(len(labels))
    if kinds[timed] == TEXT or is_default(labels):
        return pd.Series(chains).groupby(chains).cumcount().to_numpy(float), "", chains
    own = coordinates[timed]
    return as_numbers(own, own.min()), NUMBER if kinds[timed] == NUMBER else SECONDS, chains


def _dates(covariates: Sequence[Covariate], table: Tensor | None) -> np.ndarray | None:
    """Each function's date in seconds, if exactly one covariate is a date."""
    dated = [i for i, own in enumerate(covariates) if own.kind == "date"]
    if len(dated) != 1 or table is None:
        return None
    column = sum(own.width for own in covariates[: dated[0]])
    return table[:, column].numpy(force=True) * DAY.total_seconds()
