"""The way back: users' own containers, with other numbers in their cells."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.data.labelled import extras, joined, padding
from pyro_opflow.data.log import Log
from pyro_opflow.data.tables import is_long, is_pairs
from pyro_opflow.domains.domain import Domain

# Maps a block of cells, and a mask of its gaps, to a new block.
Edit = Callable[[np.ndarray, np.ndarray], np.ndarray]


def numbered_gaps(data: Any, grid: Domain) -> tuple[Any, int]:
    """A twin of `data` whose gaps hold their own numbers and whose other cells NaN; and how many.

    Reading it shows where each gap lies, by the very rules that read the data.
    """
    count = 0

    def number(cells: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        nonlocal count
        twin = np.full(cells.shape, np.nan)
        twin[gaps] = count + np.arange(gaps.sum())
        count += int(gaps.sum())
        return twin

    return _edited(data, grid, number), count


def filled(data: Any, grid: Domain, values: np.ndarray) -> Any:
    """A copy of `data` with `values` in its gaps, in the order of `numbered_gaps`."""
    count = 0

    def fill(cells: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        nonlocal count
        cells = cells.copy()
        cells[gaps] = values[count : count + gaps.sum()]
        count += int(gaps.sum())
        return cells

    return _edited(data, grid, fill, keeps=True)


def _edited(data: Any, grid: Domain, edit: Edit, keeps: bool = False) -> Any:
    """If it `keeps` them, blocks with no gap stay as they are, in their own dtype."""

    def block(cells: Any, rows: Any = True, columns: Any = None) -> Any:
        if isinstance(cells, xr.Dataset):
            return cells.assign({name: block(own) for name, own in cells.data_vars.items()})
        if isinstance(cells, Mapping):
            return {name: block(own) for name, own in cells.items()}
        if joined(cells) is not cells:
            return type(cells)(map(block, cells))
        if isinstance(cells, pd.DataFrame):
            table = cells.copy()
            for i in range(table.shape[1]) if columns is None else np.flatnonzero(columns):
                table.isetitem(i, block(cells.iloc[:, i], rows).array)
            return table
        old = as_floats(cells, "data").numpy(force=True)
        gaps = np.isnan(old) & rows
        new = edit(old, gaps)
        if isinstance(cells, pd.Series):
            if keeps and not gaps.any():
                return cells.copy()
            nullable = isinstance(cells.dtype, pd.api.extensions.ExtensionDtype)
            return pd.Series(pd.array(new) if nullable else new, cells.index, name=cells.name)
        if isinstance(cells, xr.DataArray):
            return cells.copy(data=new)
        if isinstance(cells, Tensor):
            return torch.from_numpy(new).to(cells.device, cells.dtype if keeps else None)
        if isinstance(cells, list | tuple):
            return type(cells)(new.tolist())
        return np.ma.masked_invalid(new) if isinstance(cells, np.ma.MaskedArray) else new

    if isinstance(data, Log):
        return block(data.table) if keeps else data.holding(block(data.table))
    if is_pairs(data):
        return type(data)(type(pair)((pair[0], block(pair[1]))) for pair in data)
    if not isinstance(data, pd.Series | pd.DataFrame):
        return block(data)
    # A blank line names no function and no point, so it has no gaps.
    unnamed = data.index.to_frame(index=False).isna().to_numpy()
    if is_long(data, grid) or isinstance(data, pd.Series):
        return block(data, ~unnamed.any(1), ~padding(pd.DataFrame(data)))
    blank = unnamed.all(1) & data.isna().all(axis=1).to_numpy()
    return block(data, ~blank, ~np.logical_or(*extras(data)))
