"""The way from one domain to another."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.arrays import DomainError
from pyro_opflow.domains.domain import Domain, check_domain, globe_among, rounded
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.points import Points
from pyro_opflow.domains.sizes import check_size


class Resampling:
    """Interpolates each channel of a flat function from the `old` domain to the `new`.

    :ivar new: With what it left unsaid taken from the old one: names, periods, sphere and mask.
    :ivar positions: Its points, as the old one's `unit_points` are.
    """

    def __init__(self, old: Domain, new: Domain) -> None:
        check_domain(new)
        _check_axes(old, new)
        check_size(new.size)
        self.old, self.new = old, _like(old, new)
        places = _places(old, self.new)
        try:
            self.stencil = old.stencil(list(places.T.contiguous()), torch.device("cpu"))
        except DomainError as error:
            raise ValueError(f"{new} must lie in the domain of {old}: {error}") from None
        self.positions = rounded(old.unit(places))

    def __call__(self, values: Tensor) -> Tensor:
        return self.stencil(values.unflatten(-1, (-1, self.old.size))).flatten(-2)


def _check_axes(old: Domain, new: Domain) -> None:
    swapped = new.names != old.names and set(new.names) == set(old.names)
    globes = [own.globe or globe_among(own.names) for own in (old, new)]
    swapped |= all(globes) and globes[0] != globes[1] and new.is_named
    suits = [c.dtype for c in new.coords] == [c.dtype for c in old.coords] and not swapped
    if isinstance(old, Grid) and isinstance(new, Grid):
        pairs = zip(new.coords, old.coords, old.periods, strict=True)
        if not suits or not all(period or _same_ends(a, b) for a, b, period in pairs):
            raise ValueError(
                f"{new} must span the domain of {old}: the same axes, in the same order, with the "
                "same ends"
            )
    elif not suits:
        raise ValueError(f"{new} must have the axes of {old}, in the same order")


def _same_ends(ours: np.ndarray, theirs: np.ndarray) -> bool:
    slack = np.ptp(theirs) * 1e-6
    return abs(ours.min() - theirs.min()) <= slack and abs(ours.max() - theirs.max()) <= slack


def _like(old: Domain, new: Domain) -> Domain:
    """`new`, with the names, periods, sphere and mask of `old` where it states none."""
    names = new.names if new.is_named else old.names
    if not isinstance(new, Grid):
        sphere = new.sphere or (old.sphere and new.ndim == 2)
        return Points(new.points, sphere, names).aliased(new.aliases)
    changes: dict = {"names": names, "sphere": new.sphere or old.sphere}
    if isinstance(old, Grid):
        # An axis that stays as it is keeps the examples' names for its points.
        pairs = zip(old.aliases, new.coords, old.coords, strict=True)
        new = new.aliased([own if np.array_equal(a, b) else None for own, a, b in pairs])
        periods = [None if axis in old.globe else own for axis, own in enumerate(old.periods)]
        changes |= {} if any(new.periods) else {"periods": old.stated(periods)}
    if old.mask is not None and new.mask is None:
        changes["mask"] = old.covers(list(_places(old, new).T.contiguous())).view(new.shape)
    return new.replace(**changes).clocked(old.clock)


def _places(old: Domain, new: Domain) -> Tensor:
    """The new points along the old axes."""
    points = new.points
    for axis, (ours, theirs) in enumerate(zip(new.coords, old.coords, strict=True)):
        if ours.dtype.kind != "f":
            points[:, axis] += (ours[0] - theirs[0]) / np.timedelta64(1, "s")
        if isinstance(old, Grid) and isinstance(new, Grid) and not old.periods[axis]:
            points[:, axis].clamp_(*old.axes[axis].aminmax())  # Their ends may differ by rounding.
    return points
