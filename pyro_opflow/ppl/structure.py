"""A Pyro model's structure: its sites, and where each lies in a walker's position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import product

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_opflow.arrays import first_index
from pyro_opflow.ppl.reparam import Standard
from pyro_opflow.priors.base import FunctionPrior

VALIDATION_MESSAGES = "Expected parameter", "Expected value"  # Torch has no class for them.


class ModelError(ValueError):
    """The model cannot be sampled as it is written."""


@dataclass(frozen=True)
class Site:
    """What results need to know of a site. `plates` maps a dimension of `value` to its plate."""

    value: Tensor
    plates: dict[int, str]
    prior: FunctionPrior | None


@dataclass(frozen=True)
class Latent:
    """A latent site's coordinates in a position, and how they map to its value.

    :ivar like: Has the shape, dtype and device of the site's white noise.
    :ivar start: Of its coordinates in a position.
    :ivar dense_dims: How many of its last dimensions the prior correlates.
    :ivar is_root: Whether its map of white noise was the same in every run.
    :ivar is_moved: Whether it is a scalar that follows the walkers to their device.
    """

    like: Tensor
    dense_dims: int
    is_real: bool
    start: int = 0
    standard: Standard | None = None
    is_root: bool = False
    is_moved: bool = False

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.like.numel())

    @property
    def index(self) -> Tensor:
        return torch.arange(self.start, self.span.stop, device=self.like.device).view_as(self.like)

    def part(self, position: Tensor) -> Tensor:
        shape = *position.shape[:-1], *self.like.shape
        return position[..., self.span].reshape(shape).to(self.like)


@dataclass(frozen=True)
class Structure:
    """The sites and the subsampled plates of a model, as tracing found them.

    :ivar kept: The sites whose draws are kept: latent and deterministic ones.
    :ivar subsampled: Each subsampled plate's size and subsample size.
    """

    latents: dict[str, Latent] = field(default_factory=dict)
    kept: dict[str, Site] = field(default_factory=dict)
    observed: dict[str, Site] = field(default_factory=dict)
    subsampled: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(latent.like.numel() for latent in self.latents.values())

    @property
    def device(self) -> torch.device:
        devices = [site.value.device for site in (self.kept | self.observed).values()]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def white(self, *shape: int) -> Tensor:
        dtype = reduce(torch.promote_types, [latent.like.dtype for latent in self.latents.values()])
        return torch.randn(*shape, self.size, dtype=dtype, device=self.device)

    def blocks(self) -> list[Tensor]:
        """The coordinates of each plate that holds latents, as ``(element, coordinate)``."""
        plated = defaultdict(list)
        for name, latent in self.latents.items():
            if (plates := self.kept[name].plates) and latent.like.numel():
                dim = max(plates, key=lambda dim: latent.like.shape[dim])
                index = latent.index.to(self.device).movedim(dim, 0)
                plated[plates[dim], len(index)].append(index.reshape(len(index), -1))
        return [torch.cat(parts, 1) for parts in plated.values()]

    def is_filler(self, name: str) -> bool:
        """Whether Pyro's `obs_mask` made this site, for the entries that are not observed."""
        stem = name.removesuffix("_unobserved")
        return stem != name and stem in self.kept and f"{stem}_observed" in self.observed

    def pack(self, values: dict[str, Tensor]) -> Tensor:
        """The kept sites' values, end to end."""
        for name in self.kept.keys() - values.keys():
            raise ModelError(f"site {name!r} must appear in every run of the model")
        parts = (values[name].reshape(-1).to(self.device) for name in self.kept)
        packed = torch.cat([part if part.is_floating_point() else part.double() for part in parts])
        return self.filled(packed, 0)

    def filled(self, packed: Tensor, filler: float) -> Tensor:
        """`packed` with `filler` in masked cells: a constant for samplers, or NaN for users."""
        return packed if self._absent is None else packed.masked_fill(self._absent, filler)

    @cached_property
    def _absent(self) -> Tensor | None:
        """Which packed values lie in masked cells, in functions and sites made from them."""
        priors = [site.prior for site in self.kept.values() if site.prior]
        masks = [torch.tensor(own.grid.mask) for own in priors if own.grid.mask is not None]
        parts = [torch.zeros_like(site.value, dtype=torch.bool) for site in self.kept.values()]
        for mask, (site, part) in product(masks, zip(self.kept.values(), parts, strict=True)):
            absent = ~mask.to(part.device)
            if part.shape[-mask.ndim :] == mask.shape and site.value[..., absent].isnan().all():
                part |= absent
        return torch.cat([part.flatten().to(self.device) for part in parts]) if masks else None

    def split(self, packed: Tensor) -> dict[str, Tensor]:
        """Anything laid out as `pack` does it, in the shapes of the kept sites."""
        parts = packed.split([site.value.numel() for site in self.kept.values()], -1)
        return {
            name: part.reshape((*part.shape[:-1], *site.value.shape))
            for (name, site), part in zip(self.kept.items(), parts, strict=True)
        }

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """The inverse of `pack`."""
        parts = self.split(self.filled(packed, torch.nan))
        return {name: part.to(self.kept[name].value) for name, part in parts.items()}

    def label(self, place: int) -> str:
        """A packed value's name, such as ``u[3]``."""
        marks = torch.arange(sum(site.value.numel() for site in self.kept.values())) == place
        name, part = next((name, part) for name, part in self.split(marks).items() if part.any())
        return f"{name}{list(first_index(part)) or ''}"


@contextmanager
def replaying(validate: bool = False) -> Iterator[None]:
    """Hide the model from the caller's handlers. Validation would branch on mapped values."""
    with poutine.block(), pyro.validation_enabled(validate), torch.enable_grad():
        yield


def is_failure(error: Exception) -> bool:
    """Whether the model has no value at this point, as opposed to a mistake in it."""
    numerical = ArithmeticError, torch.linalg.LinAlgError, np.linalg.LinAlgError  # type: ignore[attr-defined]
    invalid = type(error) is ValueError and str(error).startswith(VALIDATION_MESSAGES)
    return invalid or isinstance(error, numerical)
