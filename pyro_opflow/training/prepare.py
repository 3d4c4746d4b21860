"""From observations to complete examples, free of their limits, and split for validation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.data.observations import Observations
from pyro_opflow.data.source import Source
from pyro_opflow.flows.layers import Layer
from pyro_opflow.flows.limits import Confine, Limited, Saturate
from pyro_opflow.training.atoms import Atoms, varying
from pyro_opflow.training.examples import Covariates, Examples, Fresh, freed
from pyro_opflow.training.gaps import complete
from pyro_opflow.training.kernel_regression import pilot_for
from pyro_opflow.training.scaling import scale_and_noise
from pyro_opflow.training.validation import among, arranged, hold_out
from pyro_opflow.training.warping import (
    MIN_SKEW,
    SERIES_SKEW,
    crowded_side,
    is_skewed,
    scores_of,
    warp_for,
)


def prepare(source: Source, limits: np.ndarray, dtype: torch.dtype, warps: bool) -> Examples:
    """If it `warps`, channels such as rain are mapped to normal scores."""
    groups = None if source.groups is None else source.groups[source.rows]
    order, kinds = arranged(source.observations.nearest, groups)
    observations, held_out = source.observations.select(order), hold_out(kinds)
    grid, known = observations.grid, observations.nearest
    seen, atoms = ~known.isnan(), Atoms.of(known, limits)
    counts = int((~held_out).sum()), int(held_out.sum()), int((~seen.any(0)).sum())

    covariates = pilot = None
    if source.table is not None:
        rows = source.table[source.rows.to(order)[order]]
        columns = rows.split([own.width for own in source.covariates], 1)
        covariates = Covariates(list(map(Encoder.of, source.covariates, columns)), rows)

    def is_whole(own: Observations, noise: Tensor | None) -> bool:
        return noise is not None and not noise.any() and own.is_complete

    def completed(
        own: Observations, noise: Tensor | None, spare: Tensor, design: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        if is_whole(own, noise):
            return atoms.impose(own.values), noise
        copies, noise = complete(own, noise, spare, design)
        return atoms.impose(copies.flatten(0, 1)), noise

    readings, error = completed(observations, source.noise, held_out)
    if covariates and not is_whole(observations, source.noise):
        # Gaps that are filled without the covariates water down their effects.
        pilot, design = pilot_for(covariates, readings, kinds, held_out)
        readings, error = completed(observations, source.noise, held_out, design)
    copies, varies = len(readings) // len(known), atoms.varies
    scale, noise = scale_and_noise(readings, grid, varies, dtype)
    confine = _limited(Confine, limits, scale * noise)
    values = freed(readings, confine)
    skew = (SERIES_SKEW if source.links else MIN_SKEW) if warps else None
    saturate = _limited(Saturate, _shown(values, atoms, limits, skew), scale * noise / 3)
    values, output = freed(values, saturate), saturate + confine
    warp = warp_for(values, grid, varies, dtype, skew) if skew else None
    if warp:
        values = scores_of(warp, values, grid, varies)
        scale, noise = scale_and_noise(values, grid, varies, dtype)

    more = None
    if (stream := source.stream) and not stream.fits:
        stream.exclude(source.rows[order[held_out].cpu()], source.groups)
        counts = len(stream.rows), *counts[1:]
        # Functions that recur often, such as dry days, are on both sides already.
        unique = known[held_out][~among(known[held_out], known[~held_out])]

        def more(most: int | None) -> Fresh:
            fresh = source.more(most)
            fresh = fresh.select((~among(fresh.nearest, unique)).nonzero()[:, 0])
            spare = hold_out(torch.arange(len(fresh.values), device=known.device))
            rows = None if source.table is None else source.table[fresh.labels.to_numpy(copy=True)]
            own = freed(completed(fresh, error, spare, pilot and pilot(rows))[0], output)
            own = scores_of(warp, own, grid, varies) if warp else own
            repeats = len(own) // len(spare), 1
            rows = None if rows is None else rows.repeat(repeats)
            return Fresh(own, (~fresh.nearest.isnan()).repeat(repeats), rows)

    return Examples(
        grid=grid,
        channels=observations.channels,
        readings=readings,
        values=values,
        output=[warp, *output] if warp else [*output],
        seen=seen.repeat(copies, 1),
        atoms=atoms,
        scale=scale,
        noise=noise,
        error=error,
        kinds=kinds.repeat(copies),
        held_out=held_out.repeat(copies),
        copies=copies,
        counts=counts,
        dtype=dtype,
        more=more,
        covariates=covariates and covariates._replace(rows=covariates.rows.repeat(copies, 1)),
        rows=source.rows.to(order)[order],
    )


def _shown(values: Tensor, atoms: Atoms, limits: np.ndarray, skew: float | None) -> np.ndarray:
    """The floors and ceilings of `values` that neither a stated limit nor the warp makes."""
    points, shown = values.shape[1] // len(limits), np.tile([-np.inf, np.inf], (len(limits), 1))
    ends = torch.stack([atoms.low, atoms.high], 1)[::points].numpy(force=True)
    unstated = ~np.isclose(ends, limits, rtol=1e-6, atol=0)
    for number, channel in enumerate(varying(values, atoms.varies, points)):
        for end in np.flatnonzero(unstated[number]):
            side = crowded_side(channel)
            if not (skew and (side == 2 * end - 1 if side else is_skewed(channel, skew))):
                shown[number, end] = float(channel.aminmax()[end])
    return shown


def _limited(kind: type[Limited], limits: np.ndarray, softness: Tensor) -> list[Layer]:
    if not np.isfinite(limits).any():
        return []
    widths = softness.new_tensor(np.diff(limits)[:, 0]).repeat_interleave(
        len(softness) // len(limits)
    )
    pairs = [tuple(end if np.isfinite(end) else None for end in own) for own in limits.tolist()]
    return [kind(pairs[:1] if len(set(pairs)) == 1 else pairs, softness.minimum(widths / 50))]
