"""The readings of one function: points, values and error bars, matched row by row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.data.labelled import Dim, Labelled, is_default
from pyro_opflow.data.matching import Channels, channel_dim, in_channels, rows_for
from pyro_opflow.data.observations import Readings
from pyro_opflow.data.points import row_labels
from pyro_opflow.domains.coordinates import as_coordinates, is_text
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.interpolation import Stencil


def read_values(
    x: Any, y: Any, channels: Channels, what: str, rows: pd.Index | None = None
) -> tuple[Tensor, pd.Index | None]:
    """`y` in the order of `channels` and of the points `x`; and its channels' own names.

    :param rows: The labels to go by in place of `x`'s. Then `y` may have rows to spare.
    """
    data, has_channels, own = _rows_last(y, channels, what)
    values = data.values.detach()
    if rows is None and (points := row_labels(x)) is not None:
        if own is not None and len(own) > len(points):
            raise ValueError(f"{what} has {len(own)} rows, but there are {len(points)} points")
        rows = points
    elif rows is None and own is not None and not is_default(own):
        _check_order(x, own, what)
    if own is not None:
        values = values[..., rows_for(own, rows, what, "the points")]
    names = data.dims[0].labels if has_channels else None
    return in_channels(values, 0, names, channels), names


def own_rows(x: Any, y: Any, channels: Channels) -> pd.Index | None:
    """The labels of the readings, in the order that `read_values` gives them."""
    return _rows_last(y, channels, "y")[2] if row_labels(x) is None else row_labels(x)


def stencil_for(grid: Domain, columns: list[Tensor], y: Tensor) -> Stencil:
    """For the rows of `y`, ``(channel, row)``. One with no reading may lack its point too."""
    pairs, is_read = zip(columns, grid.points[0].tolist(), strict=True), (~y.isnan()).any(0)
    return grid.stencil([own.detach().to(y.device).where(is_read, x) for own, x in pairs], y.device)


def listed(grid: Domain, stencil: Stencil, y: Tensor) -> tuple[Readings, Tensor, Tensor]:
    """The readings that are present in `y`, with their channels and rows."""
    seen = ~y.isnan()
    channel, row = seen.nonzero().unbind(1)
    return Readings(stencil.take(row).shifted(channel * grid.size), y[seen]), channel, row


def read_noise(
    x: Any, noise: Any, seen: Tensor, channels: Channels, rows: pd.Index | None
) -> Tensor:
    """An sd for each reading that is `seen`, a ``(channel, row)`` mask."""
    sd = read_values(x, noise, channels, "noise", rows)[0].to(seen.device)
    if sd.ndim == 1 and 1 < len(sd) == seen.shape[0] == seen.shape[1] and row_labels(noise) is None:
        raise ValueError(
            "noise may be per channel or per reading: shape it (channels, 1) or (1, m)"
        )
    sd = sd[:, None] if sd.shape == seen.shape[:1] != seen.shape[1:] else sd
    try:
        sd = sd.expand(seen.shape)[seen]
    except RuntimeError:
        raise ValueError(
            f"noise must be one number, one per reading or (channels, 1); for "
            f"{seen.shape[1]} readings it has shape {tuple(sd.shape)}"
        ) from None
    if (wrong := ~(sd.isfinite() & (sd > 0))).any():
        raise ValueError(f"noise must be positive and finite, not {sd[wrong][0]:g}")
    return sd


def read_correlation(correlation: Any, rows: pd.Index | None) -> Tensor:
    """A matrix, with its rows and columns in the readings' order."""
    matrix, dims = Labelled.of(correlation, "correlation")
    if len(dims) == 2:
        down, across = (rows_for(dim.labels, rows, "correlation", "the points") for dim in dims)
        matrix = matrix[down][:, across]
    return matrix


def _rows_last(y: Any, channels: Channels, what: str) -> tuple[Labelled, bool, pd.Index | None]:
    """`y`; whether its first dimension is known to be channels; and its rows' labels."""
    if isinstance(y, Mapping) and not isinstance(y, xr.Dataset):
        if not any(row_labels(own) is not None for own in y.values()):
            values = torch.broadcast_tensors(*(as_floats(own, what) for own in y.values()))
            dims = [Dim("channel", pd.Index(list(y))), Dim()]
            return Labelled(torch.stack(values).reshape(len(y), -1), dims), True, None
        y = pd.DataFrame(
            {k: v.to_pandas() if isinstance(v, xr.DataArray) else v for k, v in y.items()}
        )
    name = getattr(y, "name", None)
    if isinstance(name, str) and name in (channels or ()) and y.ndim == 1:
        y = y.to_frame() if isinstance(y, pd.Series) else y.to_dataset()
    data = Labelled.of(y, what)
    channel = channel_dim(data, channels)
    if channel is None and len(data.dims) == 2:
        named = [dim.labels is not None and is_text(dim.labels) for dim in data.dims]
        channel = 1 if named[1] else 0 if named[0] else None
    if channel is not None and len(data.dims) == 1:
        return Labelled(data.values[:, None], [*data.dims, Dim()]), True, None
    if channel == 1:
        data = data.arranged([1, 0, *range(2, len(data.dims))])
    rows = data.dims[-1].labels if data.dims else None
    if isinstance(y, pd.Series) or (isinstance(y, pd.DataFrame) and channel == 1):
        rows = y.index
    return data, channel is not None, rows


def _check_order(x: Any, labels: pd.Index, what: str) -> None:
    """Bare points pair with `y` by position, unless it is labelled by the same in another order."""
    if (
        isinstance(x, list | np.ndarray | pd.Index | Tensor)
        and np.ndim(x) == 1
        and len(x) == len(labels)
    ):
        points, own = as_coordinates(x), as_coordinates(labels)
        counts = labels.name is None and set(own) == set(range(len(own)))
        if not counts and set(points) == set(own) and not points.equals(own):
            raise ValueError(
                f"x and {what} have the same labels in different orders: reindex, or pass values"
            )
