"""Matching a dimension of stations to `Points`, by their coordinates or their labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyro_opflow.data.labelled import Dim, brief
from pyro_opflow.domains.coordinates import is_text
from pyro_opflow.domains.domain import globe_among
from pyro_opflow.domains.interpolation import nearest
from pyro_opflow.domains.points import Points

TOLERANCE = 0.01  # Of the usual distance between points.
PLANES = ("x", "y", "z"), ("x", "y"), ("easting", "northing")


def own_points(dim: Dim) -> Points | None:
    """Those of a dimension that has coordinates beside its labels."""
    if dim.places is None:
        return None
    names = list(dim.places)
    globe, known = globe_among(names), {str(name).lower(): name for name in names}
    choices = [[names[i] for i in globe]]
    choices += [[known[name] for name in own] for own in PLANES if set(own) <= set(known)]
    choices += [names * (len(names) <= 3 and (dim.labels is None or is_text(dim.labels)))]
    if not (chosen := next(filter(None, choices), None)):
        return None
    labels = pd.RangeIndex(len(dim.places)) if dim.labels is None else dim.labels
    return Points(dim.places[chosen].set_axis(labels.to_flat_index().rename(dim.name)), bool(globe))


def among(dim: Dim, points: Points) -> np.ndarray | None:
    """The position of each of a dimension's entries, unless nothing but their order says."""
    if (found := _by_place(dim, points)) is not None:
        return found
    if dim.labels is not None and (found := by_label(dim.labels, points)) is not None:
        if len(set(found)) < len(found):
            raise ValueError(f"the label {dim.labels[dim.labels.duplicated()][0]!r} stands twice")
        return found
    if has_places(dim, points):
        raise ValueError(f"the data's coordinates along {dim.name!r} are not those of {points}")
    if dim.labels is not None and (has_labels(points) or len(dim.labels) != points.size):
        raise ValueError(
            f"the data's labels {brief(dim.labels)} are not those of the points, "
            f"{brief(points.labels)}. To go by position, pass bare values"
        )
    return None


def alias_of(dim: Dim, points: Points) -> pd.Index | None:
    """What examples call the points, if they have no labels of their own."""
    if has_labels(points) or dim.labels is None or len(dim.labels) != points.size:
        alias = points.aliases[0]
        return points.labels.rename(dim.name) if alias is None and dim.name else alias
    found, labels = among(dim, points), dim.labels.to_flat_index().rename(dim.name)
    if labels.has_duplicates:
        raise ValueError(f"the label {labels[labels.duplicated()][0]!r} stands twice")
    return labels if found is None else labels[found.argsort()]


def has_places(dim: Dim, points: Points) -> bool:
    return _coordinates(dim, points) is not None


def has_labels(points: Points) -> bool:
    return not points.labels.equals(pd.RangeIndex(points.size))


def by_label(labels: Any, points: Points) -> np.ndarray | None:
    """None unless all of them are known. A number matches its text, as a file's header has it."""
    labels = labels.values if isinstance(labels, xr.DataArray) else labels
    codes, distinct = pd.factorize(pd.Index(labels).to_flat_index(), use_na_sentinel=False)
    found = points.labels.map(_spelled).get_indexer(distinct.map(_spelled))[codes]
    return found if (found >= 0).all() else None


def _spelled(label: Any) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _coordinates(dim: Dim, points: Points) -> np.ndarray | None:
    if dim.places is None:
        return None
    names = list(dim.places)
    if points.sphere and (globe := globe_among(names)):
        return dim.places.iloc[:, [globe[i] for i in points.globe]].to_numpy(float, copy=True)
    has_all = set(points.names) <= set(names)
    return dim.places[list(points.names)].to_numpy(float, copy=True) if has_all else None


def _by_place(dim: Dim, points: Points) -> np.ndarray | None:
    if (coordinates := _coordinates(dim, points)) is None or not np.isfinite(coordinates).all():
        return None
    own, known = points.unit(torch.from_numpy(coordinates)), points.unit_points
    found = nearest(known, own, 1)[:, 0]
    is_near = (known[found] - own).norm(dim=1) <= TOLERANCE * points.spacing[0]
    return found.numpy() if is_near.all() and len(found.unique()) == len(found) else None
