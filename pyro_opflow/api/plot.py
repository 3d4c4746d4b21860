"""Pictures of priors and posteriors."""

from __future__ import annotations

import json
import math
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pyro_opflow.api.maps import INK, Map, plottable
from pyro_opflow.api.results import domain_of, on_domain
from pyro_opflow.data.gridded import on_grid
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.priors.series import Series
from pyro_opflow.seeding import seeded

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from torch import Tensor

PRIOR_DRAWS, BAND = 1000, 1.645  # A 90% band reaches this many sd.
TRUTH = "#d1495b"


def plot(
    source: Any,
    site: str = "u",
    *,
    truth: Any = None,
    draws: int = 5,
    select: dict[str, Any] | None = None,
    ax: Any = None,
    color: str = "#1f6fb2",
    seed: int = 0,
) -> Figure:
    """Draw a prior, or a function site of a posterior, with one row for each channel.

    A curve gets its mean, 50% and 90% bands and a few draws. A field gets panels of its mean,
    its sd and two draws at most, with its coast or its stations. The readings of a `regress`
    result are marked.

    :param source: A prior, or a result of `regress` or `sample`.
    :param truth: A function to show beside it.
    :param select: Labels by dimension, such as ``{"subjects": 3}``, to pick one function of a
        plate or a slice of a volume. A whole number that is no label is a position.
        By default a volume is cut across its last axis's middle.
    :param ax: The axes to draw on, one for each panel. By default a new figure is made.
    :return: The matplotlib figure.
    """
    functions, axes = _functions(source, site, seed)
    readings = getattr(source, "constant_data", {})
    known = None
    if truth is not None:
        grid = domain_of(functions)
        channels = (
            tuple(functions["channel"].values.tolist()) if "channel" in functions.dims else None
        )
        values = on_grid(truth, grid, channels, "truth").numpy(force=True)
        # In a plate, one function may stand for the one that is selected.
        if values.shape != functions.shape[1:][-max(values.ndim, len(axes)) :]:
            raise ValueError(f"truth must have shape {functions.shape[1:]}, not {values.shape}")
        known = functions[0].copy(data=np.broadcast_to(values, functions.shape[1:]))
    if len(places := _places(functions)) == 1:
        functions = _in_order(functions, places[0])
        known = None if known is None else _in_order(known, places[0])
        axes, functions.attrs = list(places), {}
    select = {dim: _position(functions, dim, pick) for dim, pick in (select or {}).items()}
    if len(axes) == 3 and not select.keys() & set(axes):
        select[axes[-1]] = functions.sizes[axes[-1]] // 2
    if select.keys() & set(axes):
        if len(axes) == 1:
            raise ValueError(f"select= leaves no function: {axes[0]!r} is its only dimension")
        axes, readings = [axis for axis in axes if axis not in select], {}
    functions, known = functions.isel(select), None if known is None else known.isel(select)
    chart = Map.of(functions, axes)
    rows = [dim for dim in functions.dims[1:] if dim not in axes]
    if len(rows) > 1 or (rows and functions.sizes[rows[0]] > 12):
        raise ValueError(f"{site!r} holds too many functions: pass select={{{rows[0]!r}: 0}}")

    columns = 1 if not chart else 2 + min(draws, 2) + (known is not None)
    panels = _panels(ax, functions.sizes[rows[0]] if rows else 1, columns)
    shown = np.random.default_rng(seed).permutation(len(functions))[:draws]
    for number, row in enumerate(panels):
        pick = dict.fromkeys(rows, number)
        one, true = functions.isel(pick), None if known is None else known.isel(pick)
        marks = _marks(readings, one, chart.names if chart else axes)
        label = _row_label(functions.get_index(rows[0]), number, site) if rows else site
        if not chart:
            _curve(row[0], one, shown, true, marks, color)
        else:
            _field(row, chart, one, shown[:2], true, marks)
        row[0].set_ylabel(f"{label}\n{chart.down}" if chart else label, parse_math=False)
    return panels[0, 0].get_figure(root=True)


def gallery(prior: FunctionPrior, rows: dict[str, Tensor]) -> Figure:
    """Sets of flattened functions side by side, on one scale for each channel."""
    grid, channels = prior.grid, prior.channels or ["u"]
    sets = {
        name: grid.unflatten(own.reshape(len(own), len(channels), -1)).numpy(force=True)
        for name, own in rows.items()
    }
    if grid.ndim == 1:
        order = grid.coords[0].argsort()
        panels = _panels(None, len(channels), len(sets))
        for number, row in enumerate(panels):
            for ax, (name, values) in zip(row, sets.items(), strict=True):
                ax.plot(plottable(grid.coords[0])[order], values[:, number, order].T, lw=0.9)
                ax.sharey(row[0])
                ax.set_title(name)
                ax.set_xlabel(grid.names[0], parse_math=False)
            row[0].set_ylabel(str(channels[number]), parse_math=False)
        return panels[0, 0].get_figure(root=True)
    sets = {n: v[..., v.shape[-1] // 2] if v.ndim == 5 else v for n, v in sets.items()}
    chart = Map.on(grid)
    panels = _panels(None, len(channels) * len(sets), min(4, *map(len, sets.values())))
    for number, own in enumerate(panels.reshape(len(channels), len(sets), -1)):
        low, high = np.nanquantile([v[: own.shape[1], number] for v in sets.values()], [0.01, 0.99])
        for row, (name, values) in zip(own, sets.items(), strict=True):
            for ax, image in zip(row, values[:, number], strict=False):
                mesh = chart.draw(ax, image, vmin=low, vmax=high)
            row[0].set_ylabel(f"{channels[number]}: {name}", parse_math=False)
        own[0, 0].figure.colorbar(mesh, ax=own)
    return panels[0, 0].get_figure(root=True)


def contrasts(mean: xr.DataArray, error: xr.DataArray, ax: Any) -> Figure:
    """Changes from the first entry of the first dimension, with their standard errors."""
    name, axes = str(mean.dims[0]), [str(dim) for dim in mean.dims[1:] if dim != "channel"]
    labels = [f"{name} = {label}" for label in mean.indexes[name].astype(str)]
    both = xr.concat([mean, error], "figure")
    both = both.isel({axes.pop(): mean.shape[-1] // 2}) if len(axes) == 3 else both
    chart = Map.of(mean, axes)
    both = both if "channel" in both.dims else both.expand_dims(channel=[""])
    if not chart and "grid_places" in mean.attrs:
        (place,) = _places(mean)
        both, axes = _in_order(both, place), [place]
    channels, places = both["channel"].values, [plottable(both[axis].values) for axis in axes]
    values = both.transpose("channel", name, "figure", ...).values[:, 1:]
    panels = _panels(ax, *((math.prod(values.shape[:2]), 2) if chart else (len(channels), 1)))
    for rows, channel, own in zip(np.split(panels, len(channels)), channels, values, strict=True):
        title = f"{channel}: " * bool(str(channel)) + f"change from {labels[0]}"
        for number, (label, (change, sd)) in enumerate(zip(labels[1:], own, strict=True)):
            if not chart:
                color = rows[0, 0].plot(*places, change, lw=2, label=label)[0].get_color()
                band = change - BAND * sd, change + BAND * sd
                rows[0, 0].fill_between(*places, *band, color=color, alpha=0.2, lw=0)
                continue
            (left, right), most = rows[number], np.nanmax(abs(own[:, 0]))
            mesh = chart.draw(left, change, cmap="RdBu_r", vmin=-most, vmax=most)
            left.figure.colorbar(mesh, ax=left)
            left.figure.colorbar(chart.draw(right, sd, cmap="magma", vmin=0), ax=right)
            left.set_title(f"{label}\n{title}", parse_math=False)
            right.set_title("standard error")
        if not chart:
            rows[0, 0].axhline(0, color=INK, lw=0.8)
            rows[0, 0].set_ylabel(title, parse_math=False)
            _finish(rows[0, 0], both[axes[0]])
    return panels[0, 0].get_figure(root=True)


def labelled(prior: FunctionPrior, values: Tensor, name: str, labels: Any = None) -> xr.DataArray:
    """Functions along a first dimension, which has that `name` and any `labels`."""
    coords = {"channel": list(prior.channels)} if prior.channels else {}
    coords |= prior.grid.dims  # type: ignore[arg-type]
    name = f"{name}_value" if name in (*coords, *prior.grid.names) else name
    array = on_domain(xr.DataArray(values.numpy(force=True), coords, (name, *coords)), prior.grid)
    return array if labels is None else array.assign_coords({name: np.asarray(labels)})


def _places(functions: xr.DataArray) -> list[str]:
    """The names of their coordinates, if they lie on `Points`."""
    return json.loads(functions.attrs.get("grid_places", "[]"))


def _in_order(functions: xr.DataArray, place: str) -> xr.DataArray:
    """Functions on `Points` along a line, as curves."""
    return functions.swap_dims({functions.dims[-1]: place}).sortby(place)


def _row_label(labels: pd.Index, number: int, site: str) -> str:
    text = labels.astype(str)[number]
    return text if isinstance(labels[number], str) else f"{site} ({labels.name} {text})"


def _position(functions: xr.DataArray, dim: str, pick: Any) -> Any:
    labels = functions.get_index(dim)
    return pick if isinstance(pick, Integral) and pick not in labels else labels.get_loc(pick)


def _functions(source: Any, site: str, seed: int) -> tuple[xr.DataArray, list[str]]:
    """Draws along the first dimension, and the names of the grid's axes."""
    if isinstance(source, FunctionPrior):
        with seeded(seed):
            values = source.pooled(PRIOR_DRAWS).reshape(-1, *source.event_shape)
        if isinstance(source, Series):
            steps = [labelled(source, own, "sample") for own in values.unbind(1)]
            name = "function" if "step" in steps[0].coords else "step"
            functions = xr.concat(steps, pd.RangeIndex(len(steps), name=name))
            return functions.transpose(steps[0].dims[0], ...), list(source.grid.dims)
        return labelled(source, values, "sample"), list(source.grid.dims)
    if not hasattr(source, "posterior"):
        raise TypeError(f"plot takes a prior or a result with draws, not {type(source).__name__}")
    if site not in source.posterior:
        raise ValueError(
            f"no site is named {site!r}; choose from {list(source.posterior.data_vars)}"
        )
    functions = source.posterior[site]
    axes = functions.dims[2:][-int(functions.attrs.get("grid_axes", 1)) :]
    if not axes or not functions.size:
        raise ValueError(f"site {site!r} is no function, or its run ended before any draw")
    pooled = functions.stack(sample=("chain", "draw"), create_index=False)
    return pooled.transpose("sample", ...), list(axes)


def _marks(readings: Any, function: xr.DataArray, axes: list[str]) -> dict[str, np.ndarray]:
    """The readings of this function's channel."""
    if "reading_value" not in readings:
        return {}
    own = slice(None)
    if "at_channel" in readings:
        own = readings["at_channel"].values == function["channel"].values
    places = [
        name for name in readings.data_vars if name.startswith("at_") and name != "at_channel"
    ]
    names = dict(zip(axes, places, strict=True)) | {
        "value": "reading_value",
        "noise": "reading_noise",
    }
    return {key: readings[name].values[own] for key, name in names.items() if name in readings}


def _panels(ax: Any, rows: int, columns: int) -> np.ndarray:
    if ax is None:
        import matplotlib.pyplot as plt  # Slow to import.

        size = (8, 0.6 + 3.2 * rows) if columns == 1 else (3.2 * columns, 2.9 * rows)
        return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")[1]
    if np.size(ax) != rows * columns:
        raise ValueError(f"this plot has {rows} x {columns} panels, but ax holds {np.size(ax)}")
    return np.reshape(ax, (rows, columns))


def _curve(
    ax: Axes,
    functions: xr.DataArray,
    shown: np.ndarray,
    truth: xr.DataArray | None,
    marks: dict[str, np.ndarray],
    color: str,
) -> None:
    axis, values = str(functions.dims[1]), functions.values
    x = plottable(functions[axis].values)
    for share, alpha in (0.9, 0.14), (0.5, 0.26):
        low, high = np.quantile(values, [0.5 - share / 2, 0.5 + share / 2], axis=0)
        ax.fill_between(x, low, high, color=color, alpha=alpha, lw=0, label=f"{share:.0%} band")
    for line in (
        ax.plot(x, values[shown].T, color=color, alpha=0.45, lw=0.7)[:1] if len(shown) else []
    ):
        line.set_label("draws")
    ax.plot(x, values.mean(0), color=color, lw=2.2, label="mean")
    if truth is not None:
        ax.plot(x, truth.values, color=TRUTH, lw=1.6, label="truth")
    if marks:
        style: dict[str, Any] = {
            "fmt": "o",
            "color": INK,
            "mec": "white",
            "ms": 7 if len(marks[axis]) < 50 else 3,
        }
        ax.errorbar(
            plottable(marks[axis]),
            marks["value"],
            marks.get("noise"),
            label="readings",
            zorder=5,
            **style,
        )
    _finish(ax, functions[axis])


def _finish(ax: Axes, axis: xr.DataArray) -> None:
    ax.set_xlabel(str(axis.name) + " (hours)" * (axis.dtype.kind == "m"), parse_math=False)
    ax.margins(x=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    for text in ax.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)


def _field(
    row: np.ndarray,
    chart: Map,
    functions: xr.DataArray,
    shown: np.ndarray,
    truth: xr.DataArray | None,
    marks: dict[str, np.ndarray],
) -> None:
    down, across, values = chart.down, chart.across, functions.values
    images = [
        ("mean", values.mean(0)),
        ("sd", values.std(0)),
        *(("draw", values[i]) for i in shown),
    ]
    images += [] if truth is None else [("truth", truth.values)]
    low, high = np.nanquantile([image for title, image in images if title != "sd"], [0.002, 0.998])
    for ax, (title, image) in zip(row, images, strict=True):
        scale = {"cmap": "magma", "vmin": 0} if title == "sd" else {"vmin": low, "vmax": high}
        ax.figure.colorbar(chart.draw(ax, image, **scale), ax=ax)
        if marks and title in ("mean", "sd"):
            chart.mark(ax, plottable(marks[across]), plottable(marks[down]))
        ax.set_title(title)
        ax.set_xlabel(across, parse_math=False)
