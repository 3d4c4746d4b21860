"""Drawing a field: as cells with their coast, or as stations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from pyro_opflow.api.results import domain_of
from pyro_opflow.domains.domain import TURN, Domain
from pyro_opflow.domains.points import Points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, LAND = "#1b2430", "#d9d4c7"


class Map(NamedTuple):
    """:ivar names: Of all the axes, of which those named `across` and `down` are drawn."""

    names: list[str]
    across: str
    down: str
    x: np.ndarray
    y: np.ndarray
    is_scattered: bool = False
    turn: float | None = None

    @classmethod
    def on(cls, grid: Domain) -> Map:
        """Of its first two axes. Stations have their longitude or their first axis across."""
        is_scattered = isinstance(grid, Points)
        down, across = (grid.globe or (1, 0)) if is_scattered else (0, 1)
        names, (x, y) = list(grid.names), (plottable(grid.coords[i]) for i in (across, down))
        if is_scattered and grid.sphere and np.ptp(x % TURN) < np.ptp(x) - 1:
            x = x % TURN  # They lie on both sides of the date line.
        return cls(names, names[across], names[down], x, y, is_scattered, grid.turns[across])

    @classmethod
    def of(cls, functions: xr.DataArray, dims: list[str]) -> Map | None:
        """For the `dims` that are left of some functions. None if they are curves."""
        if "grid_places" in functions.attrs:
            return cls.on(grid) if (grid := domain_of(functions)).ndim > 1 else None
        if len(dims) == 1:
            return None
        y, x = (plottable(functions[dim].values) for dim in dims)
        turn = domain_of(functions).turns[1] if functions.attrs.get("grid_axes") == 2 else None
        return cls(dims, dims[1], dims[0], x, y, turn=turn)

    def draw(self, ax: Axes, image: np.ndarray, **style: Any) -> Any:
        if self.is_scattered:
            size = np.clip(5000 / len(image), 2, 60)
            return ax.scatter(self.x, self.y, size, image, linewidths=0, **style)
        if (absent := np.isnan(image)).any():
            ax.set_facecolor(LAND)
            ax.contour(self.x, self.y, absent, [0.5], colors=INK, linewidths=0.6)
        return ax.pcolormesh(self.x, self.y, image, **style)

    def mark(self, ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
        """Places that were read."""
        if self.turn and x.dtype.kind == "f" and self.x.dtype.kind == "f":
            start = (self.x.min() + self.x.max() - self.turn) / 2
            x = (x - start) % self.turn + start
        hollow = {"mfc": "none", "mec": INK, "ms": 9} if self.is_scattered else {}
        ax.plot(x, y, "o", **{"color": INK, "mec": "white", "ms": 4} | hollow)  # type: ignore[arg-type]


def plottable(labels: np.ndarray) -> np.ndarray:
    """Matplotlib has no axis for durations, so they are shown in hours."""
    return labels / np.timedelta64(1, "h") if labels.dtype.kind == "m" else labels
