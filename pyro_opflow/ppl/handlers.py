"""Effect handlers that run a traced model at one walker's point."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.ppl.reparam import MATCHED, FunctionSite, reparameterize
from pyro_opflow.ppl.scoring import is_masked, on_device, score
from pyro_opflow.ppl.structure import ModelError, Structure

# For each subsampled plate, the indices to read and a weight for each.
Batch = dict[str, tuple[Tensor, Tensor]]


class Point(NamedTuple):
    """One walker's inputs to a run of the model.

    :ivar noise: Each latent site's coordinates.
    :ivar held: Sites whose unconstrained values are given instead. Their priors add nothing.
    :ivar readings: The values and precisions for the sites that have a surrogate.
    """

    noise: dict[str, Tensor]
    held: dict[str, Tensor]
    readings: dict[str, tuple[Tensor, Tensor]]


class Replay(Messenger):
    """Feeds subsampled plates from `batch`, and leaves latent and given sites to subclasses."""

    def __init__(self, structure: Structure, point: Any, batch: Batch) -> None:
        super().__init__()
        self.structure, self.point, self.batch = structure, point, batch

    def latent(self, msg: Any) -> Tensor:
        raise NotImplementedError

    def given(self, msg: Any) -> None:
        pass

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if name in self.batch:
                msg["value"] = self.batch[name][0]
        elif msg["value"] is None and name in self.structure.latents:
            if self.structure.latents[name].is_moved:
                msg["fn"] = on_device(msg["fn"], self.structure.device)
            msg["value"] = self.latent(msg).clone()  # The model may change it in place.
        elif msg["value"] is not None or name in self.structure.kept:
            msg["value"] = msg["fn"].rsample() if msg["value"] is None else msg["value"]
            self.given(msg)
        else:
            raise ModelError(f"latent site {name!r} must appear in every run of the model")

    def log_prob(self, msg: Any, value: Tensor) -> Tensor:
        scale, mask = msg["scale"], msg["mask"]
        log_prob = score(msg["fn"], value, mask is not None)
        if self.structure.is_filler(msg["name"]):
            # Its unused entries keep their plain prior, which integrates to one.
            return log_prob * torch.where(mask, scale, 1.0)
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.batch:
                log_prob = log_prob * self.batch[frame.name][1].reshape(-1, *[1] * (-frame.dim - 1))
        return scale_and_mask(log_prob, scale, mask)


class LogJoint(Replay):
    """Lists the `terms` of the log joint density over that of the standard normal noise.

    A Gaussian or a function prior is the image of that noise, so it adds nothing unless a
    transport map lies between them.

    :param designs: Of the surrogates.
    :param power: One over the temperature.
    """

    point: Point

    def __init__(self, *args: Any, designs: dict[str, Tensor], power: float = 1.0) -> None:
        super().__init__(*args)
        self.designs, self.power = designs, power
        self.terms: list[tuple[str, Tensor]] = []
        self.white: dict[str, Tensor] = {}
        self.free: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    @property
    def total(self) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self.structure.device)
        return sum((term.sum(dtype=zero.dtype).to(zero) for _, term in self.terms), zero)

    def latent(self, msg: Any) -> Tensor:
        name = msg["name"]
        site = reparameterize(msg["fn"], self.structure.latents[name].standard)
        free = self.point.held.get(name)
        if free is None:
            self.white[name] = self.to_white(name, site)
            free = self.from_white(name, site)
        value = msg["value"] = site.bijection(free)
        self.free[name], self.values[name] = free, value
        if name in self.white:
            self.add(name, *self.prior_terms(msg, site))
        if site.is_exact and not _is_plain(msg):
            terms = self.log_prob(msg, value), -site.prior.log_prob(value)
            self.add(name, *map(self.tempered, terms))
        return value

    def from_white(self, name: str, site: Any) -> Tensor:
        return site.from_white(self.white[name])

    def given(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]
        self.add(msg["name"], self.tempered(self.log_prob(msg, msg["value"])))

    def to_white(self, name: str, site: Any) -> Tensor:
        white, standard = self.point.noise[name], self.structure.latents[name].standard
        if standard and standard.is_heavy:  # Polynomial tails become exponential ones.
            self.add(name, torch.logaddexp(white, -white))
            white = white.sinh()
        if name in self.point.readings:
            transport = site.transport(self.designs[name], *self.point.readings[name])
            self.add(name, transport.log_det)
            white = transport(white.reshape(transport.shape)).reshape(white.shape)
        return white

    def prior_terms(self, msg: Any, site: Any) -> list[Tensor]:
        name, value = msg["name"], msg["value"]
        noise, white = self.point.noise[name], self.white[name]
        if not site.is_exact:
            if isinstance(site.prior, MATCHED) and _is_plain(msg):
                terms = [site.free_log_prob(self.free[name])]
            else:
                log_det = site.bijection.log_abs_det_jacobian(self.free[name], value)
                terms = [self.log_prob(msg, value), log_det]
            return [
                *map(self.tempered, terms),
                noise.square() / 2,
                site.log_det.to(noise).expand_as(noise),
            ]
        # The first term is zero at a temperature of 1, or NaN where a parameter is invalid.
        is_function = isinstance(site, FunctionSite)
        first = (
            0 * self.free[name] if is_function else (1 - self.power) * site.log_det.expand_as(white)
        )
        if white is noise and self.power == 1:
            return [first]
        return [first, (noise.square() - self.tempered(white.square())) / 2]

    def tempered(self, term: Tensor) -> Tensor:
        return term if self.power == 1 else self.power * term

    def add(self, name: str, *terms: Tensor) -> None:
        self.terms += [(name, term) for term in terms]


class LogDensity(LogJoint):
    """Lists the terms of the log joint density of the sites' own values."""

    def to_white(self, name: str, site: Any) -> Tensor:
        white = super().to_white(name, site)
        self.terms = [(other, term) for other, term in self.terms if other != name]
        return white

    def from_white(self, name: str, site: Any) -> Tensor:
        if not isinstance(site, FunctionSite):
            return super().from_white(name, site)
        free, density = site.prior.scored(self.white[name])
        self.add(name, density)
        return free

    def prior_terms(self, msg: Any, site: Any) -> list[Tensor]:
        if isinstance(site, FunctionSite):
            return []
        value = msg["value"]
        return [score(site.prior, value) if site.is_exact else self.log_prob(msg, value)]


class Locate(LogJoint):
    """The inverse: it takes each site's white noise as `noise`, and finds the coordinates.

    :param start: Unconstrained values to take instead.
    """

    def __init__(self, *args: Any, start: dict[str, Tensor] | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.start, self.noise = start, dict(self.point.noise)

    def to_white(self, name: str, site: Any) -> Tensor:
        noise = white = self.point.noise[name]
        if self.start is not None:
            if isinstance(site.prior, PairedOpFlow):
                raise ModelError(f"initial_params cannot place {name!r}, which is half of a pair")
            if name not in self.start or self.start[name].shape != white.shape:
                raise ModelError(f"initial_params needs {name!r}, of shape {tuple(white.shape)}")
            free = self.start[name].to(white)
            if isinstance(site, FunctionSite):  # Pyro unconstrains a function's limits too.
                free = torch.distributions.biject_to(site.prior.packed_support)(free)
            noise = white = site.to_white(free)
        if name in self.point.readings:
            transport = site.transport(self.designs[name], *self.point.readings[name])
            noise = transport.inverse(white.reshape(transport.shape)).reshape(white.shape)
        standard = self.structure.latents[name].standard
        self.noise[name] = noise.asinh() if standard and standard.is_heavy else noise
        return white


def _is_plain(msg: Any) -> bool:
    """Whether a site has neither a scale nor a mask."""
    is_scaled = torch.is_tensor(msg["scale"]) or msg["scale"] != 1
    return not is_scaled and msg["mask"] is None and not is_masked(msg["fn"])
