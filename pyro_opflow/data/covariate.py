"""One covariate: what kind it is, and how its values become numbers with no units."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.arrays import as_floats, tensors_in
from pyro_opflow.data.labelled import Labelled, brief, label_text
from pyro_opflow.data.matching import along
from pyro_opflow.data.points import Times
from pyro_opflow.data.stations import among, coordinates_of, has_places
from pyro_opflow.domains.coordinates import DATE, ZONED, as_coordinates, kind_of
from pyro_opflow.domains.domain import Domain, globe_among
from pyro_opflow.domains.interpolation import is_mapped
from pyro_opflow.domains.points import Points

MAX_CATEGORIES, MAX_NUMBERS = 500, 2**18
FAR = 0.5  # Of the examples' range: a value that lies further beyond it gets a warning.
EPOCH, DAY = pd.Timestamp("1970-01-01"), pd.Timedelta(1, "D")


@dataclass(frozen=True)
class Covariate:
    """The description of one covariate, as a saved prior holds it.

    :ivar kind: "number", "duration", "category" or "date". A category is read as its position
        in `categories`, and a date as days on the wall clock of its `zone`.
    :ivar shape: Of one function's value. `names` and `labels` are those of its dimensions.
    :ivar points: The grid's size for a function on the grid, and otherwise 1.
    :ivar mask: That grid's, flattened, if it has one.
    :ivar places: Its stations' coordinates, if it came with any.
    :ivar loc: With `scale`, `low` and `high`, one for each channel or entry of a vector.
    """

    name: str
    kind: str
    shape: list[int] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    labels: list[list[str] | None] = field(default_factory=list)
    points: int = 1
    mask: list[bool] | None = None
    places: dict[str, list[float]] | None = None
    categories: list[str] = field(default_factory=list)
    zone: str | None = None
    loc: list[float] = field(default_factory=lambda: [0.0])
    scale: list[float] = field(default_factory=lambda: [1.0])
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, values: Any, grid: Domain) -> Covariate:
        """From the examples' `values`."""
        if tensors_in(values):
            values = as_floats(values, f"covariate {name!r}").detach().cpu()
        if isinstance(values, list | tuple) and values and not np.ndim(values[0]):
            values = pd.Series(values)
        if not np.ndim(values):
            raise ValueError(f"covariate {name!r} needs a value for each example, not {values!r}")
        if np.ndim(values) > 1:
            own = cls(name, "number")._shaped(Labelled.of(values, f"covariate {name!r}"), grid)
        else:
            own = cls._single(name, _listed(values))
        numbers = own.read(values)[0].detach().unflatten(-1, (-1, own.points)).numpy(force=True)
        if np.isnan(numbers).all():
            raise ValueError(f"covariate {name!r} has no value")
        if own.kind == "category":
            return own
        if own.kind == "date":  # Whole days, which float32 keeps exact.
            return replace(own, loc=[float(np.floor(np.nanmean(numbers)))])
        known = np.ma.masked_invalid(numbers)
        parts = (f(known, (0, 2)) for f in (np.ma.mean, np.ma.std, np.ma.min, np.ma.max))
        loc, sd, low, high = (part.filled(0) for part in parts)
        scale = np.where(high > low, sd, 1)
        return replace(own, **_lists(loc=loc, scale=scale, low=low, high=high))

    @classmethod
    def _single(cls, name: str, values: pd.Index) -> Covariate:
        present = values.dropna()
        if isinstance(values.dtype, pd.CategoricalDtype):
            kind = "category"
        else:
            present = pd.Index(present.tolist()) if present.dtype == object else present
            kind = {"m": "duration", "M": "date"}.get(present.dtype.kind, "number")
            if present.dtype.kind not in "biufmM" and len(present):
                kind = _kind_of_text(name, present.unique())
        if kind != "category":
            zone = getattr(present, "tz", None)
            return cls(name, kind, zone=zone and _name_of(zone))
        categories = sorted(set(map(_spelled, present.unique())))
        if len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"covariate {name!r} has {len(categories):,} categories, and may have "
                f"{MAX_CATEGORIES}: {brief(pd.Index(categories))}. If they are numbers or dates, "
                "convert them; if they name the examples, pass them as groups="
            )
        return cls(name, kind, categories=categories)

    def _shaped(self, values: Labelled, grid: Domain) -> Covariate:
        """A function on the grid takes the grid's order. Any other array is a vector."""
        dims, shape = values.dims[1:], list(values.values.shape[1:])
        if not 0 < math.prod(shape) <= MAX_NUMBERS:
            raise ValueError(
                f"covariate {self.name!r} may hold up to {MAX_NUMBERS:,} numbers a row"
            )
        found = [dim.name for dim in dims]
        if set(grid.alias_names) <= set(found):
            turns = [i for i, name in enumerate(found) if name not in grid.alias_names]
            turns += map(found.index, grid.alias_names)
            dims, shape = [dims[i] for i in turns], [shape[i] for i in turns]
        places = None
        labels, points, mask = [dim.labels for dim in dims], 1, None
        if tuple(shape[-(count := len(grid.shape)) :]) == grid.shape:
            try:
                orders = [along(dim, grid, axis) for axis, dim in enumerate(dims[-count:])]
            except ValueError:  # Its labels are not the grid's, though there are as many.
                orders = []
            for axis, order in enumerate(orders, -count):
                if order is not None and (own := labels[axis]) is not None:
                    labels[axis] = own[order.argsort()]
                if (
                    isinstance(grid, Points)
                    and (table := coordinates_of(dims[-1], grid)) is not None
                ):
                    places = table.iloc[order.argsort()].to_dict("list")  # type: ignore[union-attr]
                points = grid.size
                mask = None if grid.mask is None else grid.mask.ravel().tolist()
        return replace(
            self,
            shape=shape,
            names=[None if dim.name is None else str(dim.name) for dim in dims],
            labels=[None if own is None else list(map(_spelled, own)) for own in labels],
            points=points,
            mask=mask,
            places=places,
        )

    @property
    def width(self) -> int:
        return math.prod(self.shape) // len(self.mask or range(self.points)) * self.points

    @property
    def _stations(self) -> Points:
        return Points(self.places, sphere=bool(globe_among(list(self.places or ()))))

    def read(self, values: Any) -> tuple[Tensor, pd.Index | None]:
        """``(..., width)``, with NaN where one is missing; and the labels of its rows, if any."""
        rows = None
        if self.shape:
            numbers, rows = self._array(values)
        else:
            numbers = self._numbers(values)[..., None, None]
            if isinstance(values, pd.Series | xr.DataArray) and values.ndim == 1:
                is_series = isinstance(values, pd.Series)
                rows = values.index if is_series else values.indexes.get(values.dims[0])
        if not is_mapped(numbers):  # One member of a batch can neither raise nor warn.
            self._screen(numbers.detach())
        loc, scale = (numbers.new_tensor(own)[:, None] for own in (self.loc, self.scale))
        return ((numbers - loc) / scale).flatten(-2), rows

    def _array(self, values: Any) -> tuple[Tensor, pd.Index | None]:
        """An array covariate as ``(..., channel, point)``, and the labels of its rows."""
        if isinstance(values, xr.DataArray) and set(self.names) <= set(values.dims):
            values = values.transpose(..., *self.names)
        numbers, dims = Labelled.of(
            np.nan if values is None else values, f"covariate {self.name!r}"
        )
        if not numbers.ndim and (self.width == 1 or numbers.isnan()):
            return numbers.double().expand(self.width // self.points, self.points), None
        count = len(self.shape)
        if list(numbers.shape[-count:]) != self.shape:
            raise ValueError(
                f"covariate {self.name!r} has shape {tuple(self.shape)} for each function, but "
                f"the values have shape {tuple(numbers.shape)}"
            )
        labels = list(self.labels)
        if self.places and has_places(dims[-1], points := self._stations):
            order = among(dims[-1]._replace(labels=None), points).argsort()  # type: ignore[union-attr]
            numbers, labels[-1] = numbers[..., torch.from_numpy(order).to(numbers.device)], None
        for dim, known in enumerate(labels, -count):
            if known and (own := dims[dim].labels) is not None:
                own = pd.Index(list(map(_spelled, own)))
                if set(own) != set(known) or own.has_duplicates:
                    raise ValueError(
                        f"covariate {self.name!r} has the labels {brief(pd.Index(known))}, not "
                        f"{brief(own)}. To go by position, pass bare values"
                    )
                numbers = numbers.index_select(dim, torch.from_numpy(own.get_indexer(known)))
        rows = values.index if isinstance(values, pd.DataFrame) else dims[0].labels
        numbers = numbers.double().flatten(-count)
        if self.mask:
            cells = torch.from_numpy(np.flatnonzero(self.mask)).to(numbers.device)
            return numbers.unflatten(-1, (-1, len(self.mask)))[..., cells], rows
        return numbers.unflatten(-1, (-1, self.points)), rows

    def _numbers(self, values: Any) -> Tensor:
        what = f"covariate {self.name!r}"
        if self.kind == "number":
            if tensors_in(values):
                return as_floats(values, what).double()
            return as_floats(_listed(values), what).double().view(np.shape(values))
        if isinstance(values, Times) and self.kind != "category":
            if self.kind == "duration":
                return values.seconds
            if values.origin is None:
                raise ValueError(f"{what} holds dates, so Times needs an origin")
            return self._numbers(values.origin) + values.seconds / DAY.total_seconds()
        codes, distinct = pd.factorize(_listed(values))
        if self.kind == "category":
            own = pd.Index(list(map(_spelled, distinct)), dtype=object)
            numbers = pd.Index(self.categories).get_indexer(own)
            if (numbers < 0).any():
                raise ValueError(
                    f"{what} has no category {brief(own[numbers < 0])}: the examples had "
                    f"{brief(pd.Index(self.categories))}. Give None for one that is not known"
                )
        else:
            numbers = self._times(distinct) if len(distinct) else np.zeros(0)
        return torch.from_numpy(np.append(numbers, np.nan)[codes]).view(np.shape(values))

    def _times(self, distinct: pd.Index) -> np.ndarray:
        """Durations in seconds, and dates in days."""
        times = as_coordinates(distinct)
        if self.kind == "duration" and times.dtype.kind == "m":
            return np.array(times / pd.Timedelta(1, "s"))
        if self.kind != "date" or kind_of(times) not in (DATE, ZONED):
            raise ValueError(
                f"covariate {self.name!r} holds {self.kind}s, not {brief(distinct)}. Numbers need "
                "a unit, as in opflow.Times(x, 'D', origin='2020-01-01')"
            )
        if kind_of(times) == ZONED:
            own = [pd.Timestamp(time) for time in distinct]
            moved = (
                t if self.zone in (None, _name_of(t.tz)) else t.tz_convert(self.zone) for t in own
            )
            times = pd.DatetimeIndex([time.tz_localize(None) for time in moved])
        return np.array((times - EPOCH) / DAY)

    def _screen(self, numbers: Tensor) -> None:
        if numbers.isinf().any():
            raise ValueError(f"covariate {self.name!r} is infinite: use NaN where it is not known")
        if self.low:
            low, high = (numbers.new_tensor(own)[:, None] for own in (self.low, self.high))
            if (far := (numbers - numbers.clamp(low, high)).abs() > FAR * (high - low)).any():
                place = tuple(far.nonzero()[0].tolist())
                warnings.warn(
                    f"covariate {self.name!r} is {numbers[place]:.4g}, far outside the examples' "
                    f"range of {self.low[place[-2]]:.4g} to {self.high[place[-2]]:.4g}. The prior "
                    "knows little there: check its units",
                    stacklevel=2,
                )


def _listed(values: Any) -> pd.Index:
    """Flat, with blank text and masked entries as missing."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else values
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data.astype(object))
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        is_plain = values is None or isinstance(values, list | tuple | date | timedelta)
        values = np.asarray(values, object if is_plain else None).ravel()
    own = pd.Index(
        values.astype(float) if values.dtype == np.float16 else values, tupleize_cols=False
    )
    return own.where(~own.isin(["", " "])) if pd.api.types.is_string_dtype(own.dtype) else own


def _kind_of_text(name: str, distinct: pd.Index) -> str:
    """Whole numbers may be codes. Many numbers or dates with a stray word are a mistake."""
    if kind_of(as_coordinates(distinct)) in (DATE, ZONED):
        return "date"
    text = pd.Index(list(map(str, distinct)))
    are_numbers = pd.to_numeric(text, errors="coerce").notna()
    if are_numbers.all():
        is_text = all(isinstance(label, str) for label in distinct)
        return "category" if is_text and not text.str.contains(".", regex=False).any() else "number"
    alike = are_numbers | text.str.match(r"\d+[-/.]\d+[-/.]\d")
    if 0 < 4 * (~alike).sum() < alike.sum():
        raise ValueError(
            f"covariate {name!r} holds numbers or dates, but also {brief(text[~alike])}: use NaN "
            "where it is not known, or make it a pandas categorical"
        )
    return "category"


def _name_of(zone: Any) -> str:
    """A time zone's name that pandas reads back. Dateutil's zones know only their files."""
    return (
        f"dateutil/{zone._filename.split('zoneinfo/')[-1]}"
        if hasattr(zone, "_filename")
        else str(zone)
    )


def _spelled(label: Any) -> str:
    """To seven digits, so that a number matches in float32 and in float64."""
    return label_text(label, ".7g")


def _lists(**arrays: np.ndarray) -> dict[str, Any]:
    return {name: array.tolist() for name, array in arrays.items()}
