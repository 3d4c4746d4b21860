"""Many functions in any container, as observations."""

from __future__ import annotations

from typing import Any

import pandas as pd

from pyro_opflow.data.gridded import read_gridded
from pyro_opflow.data.labelled import named_among
from pyro_opflow.data.log import Log
from pyro_opflow.data.matching import Channels
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.tables import from_long, from_pairs, is_long, is_pairs
from pyro_opflow.domains.coordinates import DURATION
from pyro_opflow.domains.domain import Domain, check_domain

USE_LOG = "to cut time-stamped readings into days, pass opflow.Log(data)"


def read_functions(
    data: Any,
    grid: Domain | None,
    channels: Channels = None,
    learns: bool = False,
    strict: bool = True,
) -> Observations:
    """On a prior's `grid` and `channels`; or if it `learns`, on those that the data bring.

    :param strict: Whether a value in a masked cell is refused, or else passed over.
    """
    if grid is not None:
        check_domain(grid)
    if isinstance(data, Log):
        return data.observations(grid, channels, learns)
    if grid and isinstance(data, pd.Series | pd.DataFrame):
        names = [*data.index.names, data.columns.name if data.ndim == 2 else None]
        if (first := names[0]) in [*grid.dims] and first not in names[1:]:
            raise ValueError(
                f"a table's first index level names its functions, but {first!r} is an axis: "
                "transpose the table, or swap its levels"
            )
    if isinstance(data, pd.Series) and isinstance(data.index, pd.DatetimeIndex):
        raise ValueError(USE_LOG)
    if is_pairs(data):
        return from_pairs(data, channels).observations(grid, strict)
    if is_long(data, grid):
        return from_long(data, channels).observations(grid, strict)
    try:
        return read_gridded(data, grid, channels, learns, strict)
    except ValueError as error:
        if not _is_like_a_log(data, grid):
            raise
        raise ValueError(f"{USE_LOG}. If each row is a function: {error}") from None


def _is_like_a_log(data: Any, grid: Domain | None) -> bool:
    """Whether its rows are times, and its columns are no coordinates."""
    if not isinstance(data, pd.DataFrame) or not isinstance(data.index, pd.DatetimeIndex):
        return False
    suits = grid is None or grid.kinds == [DURATION]
    return suits and (data.shape[1] == 1 or bool(named_among(data.columns).all()))
