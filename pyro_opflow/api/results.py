"""A run as ArviZ data, and back."""

import json
import time
import warnings
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.notes import notes_of, rebuilt
from pyro_opflow.domains.points import Points
from pyro_opflow.mcmc.driver import Outcome, Run
from pyro_opflow.mcmc.state import Info
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl import checkpoint
from pyro_opflow.ppl.pointwise import observation_count, pointwise
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.ppl.structure import Site, Structure

MAX_POINTWISE = 25_000_000  # Draws times observations.
DRAW_DIMS = ("chain", "draw")

Groups = dict[str, xr.Dataset]


def groups_of(sampling: Sampling, outcome: Outcome) -> Groups:
    """Each chain lists its walkers' paths one after another."""
    structure, chains, run = sampling.structure, sampling.sampler.chains, outcome.run

    def in_chains(paths: Tensor) -> Tensor:
        return paths[0].flatten(0, 1).unflatten(0, (chains, -1))

    labels, stats = _Labels(structure), {}
    draws = run.state.values.new_empty(chains, 0, run.state.values.shape[-1])
    if run.draws:
        values, info = run.paths()
        draws = in_chains(values)
        stats = {n: (DRAW_DIMS, _numpy(in_chains(part))) for n, part in info._asdict().items()}
    posterior = {
        labels.names[n]: labels.array(n, v, structure.kept[n])
        for n, v in structure.unpack(draws).items()
    }
    groups = {"posterior": xr.Dataset(posterior), "sample_stats": xr.Dataset(stats)}
    groups["posterior"].attrs = {
        "inference_library": "pyro_opflow",
        "converged": int(outcome.converged),
        "ended_by": str(outcome.ending),
    }
    try:
        state = checkpoint.save(sampling, run)
        groups["sampler_state"] = xr.Dataset(
            {n: ([f"{n}_dim_{i}" for i in range(t.ndim)], _numpy(t)) for n, t in state.items()}
        )
        if run.draws and structure.observed and _wants_pointwise(sampling, outcome, draws):
            groups |= _pointwise_groups(sampling, draws, labels)
    except (Exception, KeyboardInterrupt) as error:  # The draws are worth more than these.
        lacking = "log likelihoods and predictions" + ", and cannot be resumed" * (len(groups) < 3)
        warnings.warn(f"the result lacks {lacking}: {error!r}", stacklevel=5)
    coords = {"chain": np.arange(chains), "draw": np.arange(draws.shape[1])}
    return {n: g.assign_coords(coords) if "draw" in g.dims else g for n, g in groups.items()}


def independent_groups(
    prior: Any, u: Tensor, lp: Tensor, y: Tensor, notes: dict[str, Tensor], chains: int
) -> Groups:
    """As `groups_of` gives for a regression, from exact draws. `notes` are by their groups."""
    sites = Site(u[0], {}, prior), Site(y, {0: "reading"}, None)
    labels = _Labels(Structure(kept={"u": sites[0]}, observed={"y": sites[1]}))
    u, lp = (own.unflatten(0, (chains, -1)) for own in (u, lp))
    info = Info(torch.ones_like(lp), torch.zeros_like(lp).bool(), torch.zeros_like(lp), lp)
    attrs = {"inference_library": "pyro_opflow", "converged": 1, "ended_by": str(Ending.EXACT)}
    groups = {
        "posterior": xr.Dataset({"u": labels.array("u", u, sites[0])}, attrs=attrs),
        "sample_stats": xr.Dataset({n: (DRAW_DIMS, _numpy(v)) for n, v in info._asdict().items()}),
    }
    for name, values in notes.items():
        groups[name] = xr.Dataset({"y": labels.array("y", values.unflatten(0, lp.shape), sites[1])})
    coords = {"chain": np.arange(chains), "draw": np.arange(lp.shape[1])}
    groups = {name: group.assign_coords(coords) for name, group in groups.items()}
    if notes:
        groups["observed_data"] = xr.Dataset({"y": labels.array("y", y, sites[1], ())})
    return groups


def container(groups: Groups) -> Any:
    """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x."""
    import arviz  # Slow to import, and 0.x writes a file when it is.

    tree = xr.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def resume(sampling: Sampling, result: Any) -> Run:
    structure = sampling.structure
    if not hasattr(result, "sampler_state"):
        raise ValueError("resume= needs a result of `sample` or `regress`, with its sampler_state")

    def tensors(group: str) -> dict[str, Tensor]:
        arrays = result[group].data_vars if hasattr(result, group) else {}
        return {name: torch.tensor(v.values, device=structure.device) for name, v in arrays.items()}

    state, draws, stats = map(tensors, ("sampler_state", "posterior", "sample_stats"))
    if (version := int(state.get("version", 1))) != checkpoint.VERSION:
        raise ValueError(
            f"resume= holds a sampler state of version {version}, and this release carries on only "
            f"from version {checkpoint.VERSION}. The result is unharmed: leave out resume="
        )
    if not stats:
        return checkpoint.restore(sampling, state, None)
    names = _Labels(structure).names
    shapes = {names[name]: site.value.shape for name, site in structure.kept.items()}
    if shapes != {name: part.shape[2:] for name, part in draws.items()}:
        raise ValueError("resume= holds a run of another model")
    values = torch.cat([draws[name][..., None].flatten(2) for name in shapes], 2)
    values = structure.filled(values, 0)
    return checkpoint.restore(sampling, state, (values, Info(*(stats[n] for n in Info._fields))))


def _wants_pointwise(sampling: Sampling, outcome: Outcome, draws: Tensor) -> bool:
    """By default, if they are small, and replaying each draw respects the user's time."""
    if sampling.sampler.pointwise is not None:
        return sampling.sampler.pointwise
    program, count = sampling.program, draws.shape[:2].numel()
    seconds = 0 if program.maps_walkers else count * program.seconds_per_run
    has_time = (
        outcome.ending is not Ending.INTERRUPT and time.monotonic() + seconds < sampling.deadline
    )
    return has_time and count * observation_count(sampling.structure) <= MAX_POINTWISE


def _pointwise_groups(sampling: Sampling, draws: Tensor, labels: "_Labels") -> Groups:
    notes = pointwise(sampling.potential, draws.flatten(0, 1))
    groups: Groups = {}
    for (group, name), values in notes.items():
        if group == "counted":
            continue
        leading = () if group == "observed_data" else DRAW_DIMS
        values = values.unflatten(0, draws.shape[:2]) if leading else values[0]
        counted = notes["counted", name].any(0)
        if counted.all():
            array = labels.array(name, values, sampling.structure.observed[name], leading)
        else:  # Masked observations are no data. The rest keep their flat positions as labels.
            values = values[:, :, counted] if leading else values[counted]
            array = labels.array(name, values, Site(values, {}, None), leading)
            array[array.dims[len(leading)]] = np.flatnonzero(_numpy(counted))
        groups.setdefault(group, xr.Dataset())[labels.names[name]] = array
    return groups


class _Labels:
    """Names dimensions after plates and grids, and after the site where two would clash.

    :ivar names: Each site's name, in a form that xarray and netCDF can hold.
    """

    def __init__(self, structure: Structure) -> None:
        sites = [*structure.kept, *structure.observed]
        self.names: dict[str, str] = {}
        for site in sites:
            name = storable_name(site)
            while name in (*DRAW_DIMS, *self.names.values()) or (name != site and name in sites):
                name += "_"
            self.names[site] = name
        self.reserved = {*self.names.values(), *DRAW_DIMS}
        self.coords: dict[str, np.ndarray] = {}

    def array(
        self, name: str, values: Tensor, site: Site, leading: tuple[str, ...] = DRAW_DIMS
    ) -> xr.DataArray:
        name, shape = self.names[name], values.shape[len(leading) :]
        axes = [(site.plates.get(i, f"{name}_dim_{i}"), np.arange(n)) for i, n in enumerate(shape)]
        prior = site.prior if len(shape) == site.value.ndim else None
        if prior:
            own = list(prior.grid.dims.items())
            if prior.channels:
                own.insert(0, ("channel", np.array(prior.channels)))
            axes[-len(own) :] = own
        coords: dict[str, np.ndarray] = {}
        for dim, labels in axes:
            coords[self._claimed(dim, name, labels, coords)] = labels
        array = xr.DataArray(_numpy(values), coords, (*leading, *coords))
        if not prior:
            return array
        # Other points may have the same labels.
        return on_domain(
            array, prior.grid, lambda *own: self._claimed(own[0], name, own[1], coords)
        )

    def _claimed(self, dim: str, site: str, labels: np.ndarray, taken: Container[str]) -> str:
        dim = storable_name(dim)
        while (
            dim in self.reserved
            or dim in taken
            or not np.array_equal(self.coords.setdefault(dim, labels), labels)
        ):
            dim = f"{site}_{dim}"
        return dim


def on_domain(
    functions: xr.DataArray, grid: Domain, rename: Callable[[str, np.ndarray], str] | None = None
) -> xr.DataArray:
    """`functions` with the coordinates of any `Points`, and the attributes for `domain_of`."""
    attrs: dict[str, Any] = {"grid_axes": len(grid.shape)}
    # The array itself shows any mask, and has the labels of any points.
    implied = ["mask", *["aliases"] * isinstance(grid, Points)]
    if notes := {key: own for key, own in notes_of(grid).items() if key not in implied}:
        attrs["grid_notes"] = json.dumps(notes)
    names = list(map(str, functions.dims[-len(grid.shape) :]))
    if isinstance(grid, Points):
        names = []
        for name, own in zip(map(storable_name, grid.names), grid.coords, strict=True):
            name = f"u_{name}" if name in (*functions.coords, "u") else name
            names.append(rename(name, own) if rename else name)
            functions = functions.assign_coords({names[-1]: (functions.dims[-1], own)})
        attrs["grid_places"] = json.dumps(names)
    if names != list(grid.names):
        attrs["grid_names"] = json.dumps(grid.names)
    return functions.assign_attrs(attrs)


def domain_of(functions: xr.DataArray) -> Domain:
    attrs, dims = functions.attrs, functions.dims[-int(functions.attrs.get("grid_axes", 1)) :]
    names = json.loads(attrs["grid_places"]) if "grid_places" in attrs else list(map(str, dims))
    notes, own = (json.loads(attrs.get(key, "{}")) for key in ("grid_notes", "grid_names"))
    if "grid_places" in attrs:
        notes["aliases"] = [[str(dims[0]), functions[dims[0]].values.tolist()]]
    return rebuilt([functions[name].values for name in names], own or names, **notes)


def storable_name(name: Any) -> str:
    """A slash would stand for a group in a file."""
    return str(name).replace("/", ".") or "_"


def _numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return tensor.contiguous().numpy(force=True)
