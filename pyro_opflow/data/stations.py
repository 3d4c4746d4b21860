"""Matching a dimension of stations to `Points`, by their coordinates or their labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyro_opflow.data.labelled import Dim, brief, label_text
from pyro_opflow.domains.domain import globe_among
from pyro_opflow.domains.interpolation import nearest
from pyro_opflow.domains.points import Points, decoded

TOLERANCE = 0.01  # Of the usual distance between points.
AGREEING = 0.9  # Labels count if more of the rounded coordinates than this agree with them.
PLANES = ("x", "y", "z"), ("x", "y"), ("easting", "northing")


def own_points(dim: Dim) -> Points | None:
    """The `Points` of a dimension of stations, if it has coordinates beside its labels."""
    if dim.places is None:
        return None
    names = list(dim.places)
    globe, known = globe_among(names), {str(name).lower(): name for name in names}
    choices = [[names[i] for i in globe]]
    choices += [[known[name] for name in own] for own in PLANES if set(own) <= set(known)]
    if not (chosen := next(filter(None, choices), None)) or not dim.places[chosen].std().any():
        return None
    if dim.labels is not None and dim.labels.dtype.kind in "fmM":
        return None  # It is an axis, such as the way along a transect.
    labels = pd.RangeIndex(len(dim.places)) if dim.labels is None else dim.labels
    return Points(dim.places[chosen].set_axis(labels.to_flat_index().rename(dim.name)), bool(globe))


def among(dim: Dim, points: Points) -> np.ndarray | None:
    """The position among `points` of each entry of `dim`. None if they can only go by order."""
    closest, is_near = _by_place(dim, points)
    if closest is not None and is_near.all() and len(set(closest)) == len(closest):
        return closest
    if dim.labels is not None and (found := by_label(dim.labels, points)) is not None:
        if len(set(found)) < len(found):
            raise ValueError(f"the label {dim.labels[dim.labels.duplicated()][0]!r} stands twice")
        if closest is None or (closest == found).mean() > AGREEING:
            return found
    if has_places(dim, points):
        raise ValueError(f"the data's coordinates along {dim.name!r} are not those of {points}")
    if dim.labels is not None and (has_labels(points) or len(dim.labels) != points.size):
        raise ValueError(
            f"the data's labels {brief(dim.labels)} are not those of the points, "
            f"{brief(points.labels)}. A table's index labels its Points, so try set_index. To go "
            "by position, pass bare values"
        )
    return None


def alias_of(dim: Dim, points: Points) -> pd.Index | None:
    """What examples call the points, if they have no labels of their own."""
    if has_labels(points) or dim.labels is None or len(dim.labels) != points.size:
        alias = points.aliases[0]
        return points.labels.rename(dim.name) if alias is None and dim.name else alias
    found, labels = among(dim, points), decoded(dim.labels).rename(dim.name)
    if labels.has_duplicates:
        raise ValueError(f"the label {labels[labels.duplicated()][0]!r} stands twice")
    return labels if found is None else labels[found.argsort()]


def has_places(dim: Dim, points: Points) -> bool:
    return coordinates_of(dim, points) is not None


def has_labels(points: Points) -> bool:
    return not points.labels.equals(pd.RangeIndex(points.size))


def by_label(labels: Any, points: Points) -> np.ndarray | None:
    """The position of each label among the points, or None unless all are known.

    A number matches its text, as a file's header has it.
    """
    labels = labels.values if isinstance(labels, xr.DataArray) else labels
    codes, distinct = pd.factorize(decoded(pd.Index(labels)), use_na_sentinel=False)
    found = points.labels.map(label_text).get_indexer(distinct.map(label_text))[codes]
    return found if (found >= 0).all() else None


def coordinates_of(dim: Dim, points: Points) -> pd.DataFrame | None:
    """A dimension's coordinates along the axes of the `points`, if it has them all."""
    if dim.places is None:
        return None
    names = list(dim.places)
    if points.sphere and (globe := globe_among(names)):
        return dim.places.iloc[:, [globe[i] for i in points.globe]].astype(float)
    return dim.places[list(points.names)].astype(float) if set(points.names) <= set(names) else None


def _by_place(dim: Dim, points: Points) -> tuple[Any, Any]:
    """The nearest of the points to each entry, and whether it is the very same place."""
    if (table := coordinates_of(dim, points)) is None or table.isna().any(axis=None):
        return None, None
    own, known = points.unit(torch.from_numpy(table.to_numpy(copy=True))), points.unit_points
    found = nearest(known, own, 1)[:, 0]
    return found.numpy(), (known[found] - own).norm(dim=1) <= TOLERANCE * points.spacing[0]
