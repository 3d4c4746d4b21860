"""What a domain's names and coordinates leave out, in a form that JSON holds, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_opflow.domains.coordinates import as_coordinates
from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.points import Points


def notes_of(domain: Domain) -> dict[str, Any]:
    """The keywords of `rebuilt` that are not defaults. A mask is listed by where it changes."""
    is_points = isinstance(domain, Points)
    labels = [[*own.tolist()] if is_points else None for own in domain.dims.values()]
    aliases = [
        None if own is None else [own.name and str(own.name), plain or [*map(str, own)]]
        for own, plain in zip(domain.aliases, labels, strict=True)
    ]
    lists: dict[str, list] = {
        "zoned": list(domain.zoned),
        "aliases": aliases,
        "periods": list(domain.periods),
    }
    notes: dict[str, Any] = {name: own for name, own in lists.items() if any(own)}
    if domain.mask is not None:
        notes["mask"] = np.flatnonzero(np.diff(domain.mask.ravel(), prepend=False)).tolist()
    others = {"points": is_points, "sphere": domain.sphere, "clock": domain.clock}
    return notes | {name: own for name, own in others.items() if own}


def rebuilt(
    coords: Sequence[np.ndarray],
    names: Sequence[str],
    *,
    zoned: Sequence[bool] | None = None,
    aliases: Sequence[Any] | None = None,
    periods: Sequence[float | None] | None = None,
    mask: Sequence[int] | None = None,
    points: bool = False,
    sphere: bool = False,
    clock: str | None = None,
) -> Domain:
    if points:
        labels = aliases and pd.Index(aliases[0][1], name=aliases[0][0])
        return Points(np.stack(coords, 1), sphere, names).aliased([labels])
    grid = Grid.from_coords(*coords, names=names).clocked(clock)
    grid.zoned = tuple(zoned or grid.zoned)
    grid = grid.aliased([a and as_coordinates(a[1]).rename(a[0]) for a in aliases or grid.aliases])
    cells = None
    if mask is not None:
        cells = (np.searchsorted(mask, range(grid.size), "right") % 2).reshape(grid.shape)
    return grid.replace(periods=periods and grid.stated(periods), mask=cells, sphere=sphere)
