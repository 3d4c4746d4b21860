"""A run as ArviZ data, and back."""

import warnings
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_opflow.inference.langevin import Outcome
from pyro_opflow.inference.pointwise import observation_count, pointwise
from pyro_opflow.inference.run import Run
from pyro_opflow.inference.sites import Site, Survey

MAX_POINTWISE = 25_000_000  # Draws times observations.
DRAW_DIMS = ("chain", "draw")

Groups = dict[str, xr.Dataset]


def groups_of(run: Run) -> Groups:
    """Each chain is one population, and lists its walkers' paths one after another."""
    survey, history, chains = run.target.survey, run.best_history, run.ensemble.shape[1]
    size = sum(site.value.numel() for site in survey.kept.values())
    records = history.records().flatten(1, 2) if history else torch.empty(chains, 0, size)
    labels = _Labels(survey)
    posterior = {n: labels.array(n, v, survey.kept[n]) for n, v in survey.unpack(records).items()}
    outcomes = history.outcomes()._asdict() if history else {}
    stats = {name: (DRAW_DIMS, _numpy(values.flatten(1))) for name, values in outcomes.items()}
    groups = {"posterior": xr.Dataset(posterior), "sample_stats": xr.Dataset(stats)}
    wanted = run.sampler.pointwise
    if wanted is None:
        small = records.shape[:2].numel() * observation_count(run.target) <= MAX_POINTWISE
        wanted = small and run.has_time_to_replay(records.shape[:2].numel())
    if wanted and history and survey.observed:
        groups |= _pointwise_groups(run, records, labels)
    draws = {"chain": np.arange(chains), "draw": np.arange(records.shape[1])}
    groups = {n: g.assign_coords(draws) if "draw" in g.dims else g for n, g in groups.items()}
    groups["posterior"].attrs = {
        "inference_library": "pyro_opflow",
        "converged": int(run.converged),
        "ended_by": str(run.ending),
    }
    groups["sampler_state"] = xr.Dataset(
        {n: ([f"{n}_{i}" for i in range(t.ndim)], _numpy(t)) for n, t in run.state().items()}
    )
    return groups


def container(groups: Groups) -> Any:
    """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x."""
    import arviz  # Slow to import, and 0.x writes a file when it is.

    tree = xr.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def resume(run: Run, result: Any) -> None:
    target, kept = run.target, run.target.survey.kept
    if not hasattr(result, "sampler_state"):
        raise ValueError("resume= needs a result of `sample` or `regress`, with its sampler_state")

    def tensors(group: str) -> dict[str, Tensor]:
        arrays = result[group].data_vars if hasattr(result, group) else {}
        return {name: torch.tensor(v.values, device=target.device) for name, v in arrays.items()}

    state, draws, stats = map(tensors, ("sampler_state", "posterior", "sample_stats"))
    shapes = {name: site.value.shape for name, site in kept.items()}
    same_sites = not stats or shapes == {name: draws[name].shape[2:] for name in draws}
    if not same_sites or state["position"].shape[1::2] != (run.sampler.chains, target.survey.size):
        raise ValueError("resume= holds a run of another model, or with another number of chains")
    if run.sampler.walkers not in (None, state["position"].shape[2]):
        raise ValueError("a resumed run keeps its walkers: leave out walkers= or resume=")
    if not torch.allclose(state["fingerprint"], run.fingerprint, rtol=1e-5):
        raise ValueError("resume= holds a run of another model, or on other data")
    if stats:
        records = torch.cat([draws[name][..., None].flatten(2) for name in kept], 2)
        run.restore(state, [records, *(stats[name] for name in Outcome._fields)])
    else:
        run.restore(state, [])


def _pointwise_groups(run: Run, records: Tensor, labels: "_Labels") -> Groups:
    try:
        notes = pointwise(run.target, records.flatten(0, 1))
    except (Exception, KeyboardInterrupt) as error:  # The draws are worth more than these.
        warnings.warn(f"the result lacks log likelihoods and predictions: {error!r}", stacklevel=5)
        return {}
    groups: Groups = {}
    for (group, name), values in notes.items():
        if group == "counted":
            continue
        leading = () if group == "observed_data" else DRAW_DIMS
        values = values.unflatten(0, records.shape[:2]) if leading else values[0]
        counted = notes["counted", name].any(0)
        if counted.all():
            array = labels.array(name, values, run.target.survey.observed[name], leading)
        else:  # Masked observations are no data. The rest keep their flat positions as labels.
            values = values[:, :, counted] if leading else values[counted]
            array = labels.array(name, values, Site(values, {}, None), leading)
            array[array.dims[len(leading)]] = np.flatnonzero(_numpy(counted))
        groups.setdefault(group, xr.Dataset())[name] = array
    return groups


class _Labels:
    """Names dimensions after plates and grids, and after the site where two would clash."""

    def __init__(self, survey: Survey) -> None:
        self.reserved = {*survey.kept, *survey.observed, *DRAW_DIMS}
        self.coords: dict[str, np.ndarray] = {}

    def array(
        self, name: str, values: Tensor, site: Site, leading: tuple[str, ...] = DRAW_DIMS
    ) -> xr.DataArray:
        shape = values.shape[len(leading) :]
        axes = [(site.plates.get(i, f"{name}_dim_{i}"), np.arange(n)) for i, n in enumerate(shape)]
        if site.prior and len(shape) == site.value.ndim:
            own = list(zip(site.prior.grid.names, site.prior.grid.coords, strict=True))
            if site.prior.channels:
                own.insert(0, ("channel", np.array(site.prior.channels)))
            axes[-len(own) :] = own
        coords: dict[str, np.ndarray] = {}
        for dim, labels in axes:
            while dim in self.reserved | coords.keys() or not np.array_equal(
                self.coords.setdefault(dim, labels), labels
            ):
                dim = f"{name}_{dim}"
            coords[dim] = labels
        attrs = {"grid_axes": site.prior.grid.ndim} if site.prior else {}
        return xr.DataArray(_numpy(values), coords, (*leading, *coords), attrs=attrs)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)
