"""A domain that is any set of places, such as a network of stations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats
from pyro_opflow.devices import send
from pyro_opflow.domains.domain import Domain, globe_among, names_for
from pyro_opflow.domains.interpolation import Stencil, nearest, scattered
from pyro_opflow.domains.sizes import check_size

SAME = 2**-22  # Of the extent: points that are closer are one.
# Text such as 1,5 or 52N starts like a number. It is a coordinate, and is refused as one.
NUMERAL = re.compile(r"\s*[-+\N{MINUS SIGN}]?\.?\d")
ID = re.compile(
    r"(.*[\W_])?id|code|(station|stn|site|sensor)[\W_]?(id|code|no|number)?", re.IGNORECASE
)


class Points(Domain):
    """Any set of places, with one to three coordinates each. It serves wherever a `Grid` does.

    :param coords: ``(n, axes)``, all in one unit of length. A table brings the axes' names in its
        columns, and the places' labels in its index, or in a column of ids or of text.
    :param sphere: Whether they are latitudes and longitudes in degrees: the columns named so, or
        else in that order.
    :param names: The axes' names in results and plots.

    >>> Points([[52.5, 13.4], [48.9, 2.4], [51.5, -0.1]], sphere=True).shape
    (3,)
    """

    def __init__(
        self, coords: Any, sphere: bool = False, names: Sequence[str] | None = None
    ) -> None:
        table = _labelled(_table(coords))
        if sphere and table.shape[1] > 2 and (globe := globe_among(table.columns)):
            table = table.iloc[:, list(globe)]
        if sphere and table.shape[1] != 2:
            raise ValueError(
                f"on a sphere each point needs a latitude and a longitude, not {table.shape[1]} "
                "coordinates"
            )
        is_bare = not all(isinstance(name, str) for name in table.columns)
        self.names = names_for(["lat", "lon"] if sphere and is_bare else [*table.columns], names)
        self.coords = tuple(as_floats(own, "coords").double().numpy() for _, own in table.items())
        self.zoned, self.periods = (False,) * self.ndim, (None,) * self.ndim
        self.sphere, labels = bool(sphere), table.index
        has_labels = labels.name is not None or not labels.equals(pd.RangeIndex(len(labels)))
        self.aliases = (decoded(labels) if has_labels else None,)
        self._check()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.coords[0].shape

    @property
    def labels(self) -> pd.Index:
        """Of the points: their own, or else their positions."""
        return pd.RangeIndex(self.size) if (alias := self.aliases[0]) is None else alias

    @property
    def dims(self) -> dict[str, np.ndarray]:
        labels, name = self.labels, self.labels.name
        is_plain = labels.dtype.kind in "iuf"
        labels = np.asarray(labels) if is_plain else np.array([*map(str, labels)])
        return {name if isinstance(name, str) and name not in self.names else "point": labels}

    @property
    def points(self) -> Tensor:
        return torch.stack(self.axes, 1)

    @property
    def steps(self) -> Tensor:
        return self.spacing[0] * self.extent

    def stencil(self, columns: list[Tensor], device: torch.device, check: bool = True) -> Stencil:
        """The domain reaches as far beyond the points as they are wide."""
        places = torch.stack([send(column, device).double() for column in columns])
        points, unit = send(self.unit(self.points), device), self.unit(places.T)
        inside = self._on_globe([*places], check) & unit.isfinite().all(1)
        corners, weights = scattered(points, unit.nan_to_num(0, 0, 0), self.ndim)
        inside = inside & ((points[corners[0]] - unit).norm(dim=1) <= 1)
        if check:
            ranges = (f"{n} from {c.min():g} to {c.max():g}" for n, c in self._by_name.items())
            self._refuse_outside(~inside, columns, f"its points have {' and '.join(ranges)}")
        return Stencil(corners, weights.where(inside, torch.nan), places)

    def part(self, points: Tensor) -> Points:
        return Points(self.points[points.cpu()], self.sphere, self.names)

    def describe(self, point: int) -> str:
        ((name, labels),) = self.dims.items()
        return f"{name} = {labels[point]}"

    @property
    def _by_name(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, self.coords, strict=True))

    @property
    def _isotropic(self) -> Sequence[int]:
        return range(self.ndim)

    def _check(self) -> None:
        if self.size < 2:
            raise ValueError(f"coords must be (n, axes) with at least 2 points, not {self.size}")
        check_size(self.size)
        if (lacking := ~self.points.isfinite().all(1)).any():
            raise ValueError(f"{self.describe(int(lacking.nonzero()[0]))} lacks a coordinate")
        if self.labels.has_duplicates:
            raise ValueError(
                f"two points have the label {self.labels[self.labels.duplicated()][0]}"
            )
        self._check_globe()
        points = self.embed(self.points)
        pairs = nearest(points, points, 2)
        reach = SAME * self.extent.max() + 1e-12 * self.sphere
        if (same := points[pairs].diff(dim=1).norm(dim=2)[:, 0] <= reach).any():
            first, second = pairs[same][0].sort().values.tolist()
            place = ", ".join(f"{own[first]:g}" for own in self.coords)
            raise ValueError(
                f"a point is repeated: {self.describe(first)} and {self.describe(second)} are the "
                f"same place, ({place}). Keep one of them, or average their readings"
            )

    def __repr__(self) -> str:
        return f"Points({self.size} in {', '.join(self.names)}{', on the sphere' * self.sphere})"


def decoded(labels: pd.Index) -> pd.Index:
    """With text in place of the bytes that netCDF files hold."""
    labels = labels.to_flat_index()
    return labels.map(bytes.decode) if labels.inferred_type == "bytes" else labels


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Columns of ids or of text are no coordinates. One labels the rows, if nothing else does."""
    ids = [name for name in table if ID.fullmatch(str(name))]
    texts = [
        name
        for name, own in table.items()
        if own.notna().any()
        and pd.to_numeric(own, errors="coerce").isna().all()
        and not all(NUMERAL.match(str(text)) for text in own.dropna())
    ]
    if not (others := list(dict.fromkeys(ids + texts))) or len(others) == table.shape[1]:
        return table
    index = table.index
    if index.name is None and index.dtype.kind == "i":
        # Numbers that remain from a filter give way to ids, but may be ids beside mere names.
        choices = others if ids or index.equals(pd.RangeIndex(len(index))) else []
        names = [name for name in choices if table[name].is_unique]
        if len(rivals := [name for name in names if name in ids]) > 1:
            raise ValueError(
                f"the columns {rivals} could each label the points: choose one with set_index"
            )
        if ids and not names:
            raise ValueError(
                f"the column {ids[0]!r} cannot label the points, as its values repeat: drop it, or "
                "choose other labels with set_index"
            )
        if names:
            table = table.set_index(names[0], drop=False)
    return table.drop(columns=others)


def _table(coords: Any) -> pd.DataFrame:
    if isinstance(coords, xr.Dataset):
        coords = coords.reset_coords().to_dataframe()
    if isinstance(coords, xr.DataArray):
        coords = coords.to_pandas()
    if isinstance(coords, Mapping):
        coords = {n: c.to_pandas() if isinstance(c, xr.DataArray) else c for n, c in coords.items()}
    elif not isinstance(coords, pd.Series | pd.DataFrame):
        coords = as_floats(coords, "coords").numpy(force=True)
        if coords.ndim not in (1, 2):
            raise ValueError(f"coords must be (n, axes), not {coords.shape}")
    return pd.DataFrame(coords)
