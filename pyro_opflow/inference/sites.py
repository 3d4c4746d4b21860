"""A survey of a Pyro model: its sites, and where each lies in a walker's coordinates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit, constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_opflow.arrays import first_index
from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import OpFlow, PairedOpFlow
from pyro_opflow.distributions.prior import FunctionPrior
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.inference.refresh import places_on
from pyro_opflow.inference.scoring import innermost, score, support_of
from pyro_opflow.inference.steering import Steering
from pyro_opflow.seeding import seeded

RUNS, MAX_RUNS, DRAWS_PER_RUN = 6, 100, 64
LARGE_PROCESS = (
    1024  # With more values a `MaternGP` needs a guide, as the preconditioner cannot cope.
)


class ModelError(ValueError):
    """The model cannot be sampled as it is written."""


# Any other exception means that the model has no value at that point, as when a solver fails.
MISTAKES = (ModelError, AttributeError, ImportError, LookupError, MemoryError, NameError, TypeError)


@dataclass(frozen=True)
class Site:
    """What results need to know of a site. `plates` maps a dimension of `value` to its plate."""

    value: Tensor
    plates: dict[int, str]
    prior: FunctionPrior | None


@dataclass(frozen=True)
class Latent:
    """A site's unconstrained value is ``loc + scale * coordinates[index]``."""

    index: Tensor
    loc: Tensor
    scale: Tensor


@dataclass
class Survey:
    """
    :ivar kept: The sites whose draws are kept: latent and deterministic ones.
    :ivar subsampled: Each subsampled plate's size and subsample size.
    :ivar device: Where the walkers live. A scalar site such as ``Normal(0.0, 1.0)`` follows them.
    :ivar blocks: Coordinates that belong together, as ``(plate element, coordinate)`` indices.
    :ivar flows: The sites that have the same flow in every run. It is run outside the model, for
        all walkers at once.
    :ivar guides: The guides in use. Each changes what its site's coordinates stand for.
    :ivar settled: The guided sites whose readings are exactly as their guide has them.
    """

    latents: dict[str, Latent] = field(default_factory=dict)
    kept: dict[str, Site] = field(default_factory=dict)
    observed: dict[str, Site] = field(default_factory=dict)
    subsampled: dict[str, tuple[int, int]] = field(default_factory=dict)
    blocks: list[Tensor] = field(default_factory=list)
    flows: dict[str, OpFlowTransform] = field(default_factory=dict)
    guides: dict[str, Steering] = field(default_factory=dict)
    settled: set[str] = field(default_factory=set)
    device: torch.device = field(default_factory=torch.get_default_device)

    @property
    def size(self) -> int:
        return sum(latent.index.numel() for latent in self.latents.values())

    @property
    def all_readings(self) -> dict[str, Tensor]:
        """Every index of each subsampled plate."""
        plates = self.subsampled.items()
        return {name: torch.arange(size, device=self.device) for name, (size, _) in plates}

    def push(self, position: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """`position` with the flows' values in place of their noise; and guides' log weights."""
        log_weights = {}
        for name, flow in self.flows.items():
            index, like = self.latents[name].index, self.latents[name].loc
            start, stop = self.span(name)
            white = position[..., start:stop].unflatten(-1, index.shape).to(like)
            if steering := self.guides.get(name):
                values, log_weights[name] = steering.guide(white, steering.aim(position))
            else:
                values = flow.push(white)
            values = values.flatten(-index.ndim).to(position)
            position = torch.cat([position[..., :start], values, position[..., stop:]], -1)
        return position, log_weights

    def places(self, names: Iterable[str]) -> Tensor:
        """Where in its function, from 0 to 1, each coordinate of these sites lies; else NaN."""
        places = torch.full((self.size,), torch.nan, device=self.device)
        for name in names:
            start, stop = self.span(name)
            grid = cast(FunctionPrior, self.kept[name].prior).grid
            places[start:stop] = places_on(grid, stop - start, self.device)
        return places

    def span(self, name: str) -> tuple[int, int]:
        """Where a latent site's coordinates start and stop."""
        sizes = {n: latent.index.numel() for n, latent in self.latents.items()}
        start = sum(list(sizes.values())[: list(sizes).index(name)])
        return start, start + sizes[name]

    def pack(self, values: dict[str, Tensor]) -> Tensor:
        """A draw's record: the kept sites' values, end to end."""
        for name in self.kept.keys() - values.keys():
            raise ModelError(f"site {name!r} must appear in every run of the model")
        return torch.cat([values[name].reshape(-1).to(self.device) for name in self.kept])

    def split(self, record: Tensor) -> dict[str, Tensor]:
        """A draw's record, or anything laid out like one, in the shapes of the kept sites."""
        parts = record.split([site.value.numel() for site in self.kept.values()], -1)
        return {
            name: part.reshape((*part.shape[:-1], *site.value.shape))
            for (name, site), part in zip(self.kept.items(), parts, strict=True)
        }

    def unpack(self, record: Tensor) -> dict[str, Tensor]:
        """The kept sites' values."""
        return {n: part.to(self.kept[n].value) for n, part in self.split(record).items()}

    def locate(self, place: int) -> tuple[str, tuple[int, ...]]:
        """The site and the index within it of a place in the record."""
        marks = torch.arange(sum(site.value.numel() for site in self.kept.values())) == place
        return next((n, first_index(part)) for n, part in self.split(marks).items() if part.any())


def survey(model: Callable[[], Any]) -> Survey:
    """Run the model a few times from its prior, with validation on."""
    scout, found, successes = _Scout(), None, 0
    with seeded(0), torch.enable_grad(), pyro.validation_enabled(True), poutine.block():
        for attempt in range(MAX_RUNS):
            scout.survey = Survey()
            try:
                with scout:
                    model()
            except MISTAKES:
                raise
            except Exception:
                if found is None and attempt == MAX_RUNS - 1:
                    raise
                continue
            flows = scout.survey.flows.items()
            scout.survey.flows = {
                name: flow
                for name, flow in flows
                if not found or (name in found.flows and _same_map(found, scout.survey, name))
            }
            found, successes = scout.survey, successes + 1
            if successes == RUNS:
                break
    assert found is not None
    if not found.latents:
        raise ModelError("the model has no latent site to sample")
    _lay_out(found, scout.draws)
    return found


def _same_map(first: Survey, second: Survey, name: str) -> bool:
    """Priors that a plate expanded are copies, which share what makes their functions."""
    priors: list[Any] = [found.kept[name].prior for found in (first, second)]
    ours, theirs = (p.transform if isinstance(p, OpFlow) else p.factor for p in priors)
    return ours is theirs


def _lay_out(found: Survey, draws: dict[str, list[Tensor]]) -> None:
    start, plated = 0, defaultdict(list)
    devices = [site.value.device for site in found.kept.values()]
    found.device = next((device for device in devices if device.type != "cpu"), devices[0])
    for name, latent in found.latents.items():
        site, like = found.kept[name], latent.loc
        index = torch.arange(start, start + like.numel(), device=found.device).reshape(like.shape)
        start += like.numel()
        loc, scale = (like, latent.scale) if site.prior else _spread(torch.cat(draws[name]))
        if not like.ndim:  # Under vmap a scalar is a batch, and no longer mixes with a GPU's.
            loc, scale = loc.to(found.device), scale.to(found.device)
            found.kept[name] = replace(site, value=site.value.to(found.device))
        found.latents[name] = Latent(index, loc, scale)
        if site.plates and like.numel():
            dim = max(site.plates, key=lambda dim: index.shape[dim])
            plated[site.plates[dim], index.shape[dim]].append(index.movedim(dim, 0))
    found.blocks = [
        torch.cat([index.reshape(len(index), -1) for index in parts], 1)
        for parts in plated.values()
    ]


def _spread(draws: Tensor) -> tuple[Tensor, Tensor]:
    """A location and a scale that heavy tails do not disturb."""
    ordered = draws.sort(0).values
    low, middle, high = (ordered[len(draws) * quarter // 4] for quarter in (1, 2, 3))
    usable = (high - low).isfinite() & (high > low)
    return torch.where(usable, middle, 0), torch.where(usable, (high - low) / 1.35, 1)


class _Scout(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.survey = Survey()
        self.draws: dict[str, list[Tensor]] = defaultdict(list)

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if msg["value"] is None and (fn.subsample_size or fn.size) < fn.size:
                self.survey.subsampled[name] = fn.size, fn.subsample_size
            return
        if name in self.survey.kept or name in self.survey.observed:
            raise ModelError(f"the model has two sites named {name!r}")
        thinned = [f for f in msg["cond_indep_stack"] if f.name in self.survey.subsampled]
        if len(thinned) > 1 or not all(frame.vectorized for frame in thinned):
            raise ModelError(f"site {name!r} may lie in one subsampled plate, entered by `with`")
        if msg["value"] is None:
            if thinned:
                raise ModelError(
                    f"latent site {name!r} lies in the subsampled plate {thinned[0].name!r}. "
                    "Only observations can be subsampled: give the site a full plate of its own"
                )
            msg["value"] = self._draw(name, fn)
            self.survey.kept[name] = _site(msg)
        elif isinstance(innermost(fn), Delta):
            if not thinned:
                self.survey.kept[name] = _site(msg)
        elif not isinstance(innermost(fn), Unit):
            _check_observation(msg)
            self.survey.observed[name] = _site(msg)

    def _draw(self, name: str, fn: Any) -> Tensor:
        prior = innermost(fn)
        if isinstance(prior, FunctionPrior):
            shape = *fn.shape()[: -len(prior.event_shape)], *prior.white_shape
            white = torch.randn(shape, dtype=prior.dtype, device=prior.device)
            self.survey.latents[name] = Latent(white, white * 0, white * 0 + 1)
            if isinstance(prior, OpFlow) and not isinstance(prior, PairedOpFlow):
                self.survey.flows[name] = prior.flow
            large = prior.event_shape.numel() > LARGE_PROCESS
            if isinstance(prior, MaternGP) and large and not prior.parameter_shape:
                self.survey.flows[name] = prior.flow
            return prior.from_white(white).detach()
        support = support_of(fn)
        try:
            if support.is_discrete:
                raise ModelError(
                    f"latent site {name!r} is discrete, and Langevin dynamics needs gradients: "
                    "sum it out (for instance with MixtureSameFamily), or observe it"
                )
            bijection = biject_to(support)
        except NotImplementedError:
            raise ModelError(f"latent site {name!r} has no support that biject_to knows") from None
        try:
            draws = bijection.inv(fn.sample((DRAWS_PER_RUN,))).detach()
        except NotImplementedError:  # An improper prior.
            draws = torch.randn(DRAWS_PER_RUN, *bijection.inverse_shape(fn.shape()))
        loc, scale = _spread(draws)
        if getattr(support, "base_constraint", support) is not constraints.real:
            # A prior as vague as Gamma(0.001, 0.001) spans more than floats hold.
            draws = torch.where(scale < 8, draws, 2 * torch.randn_like(draws))
            loc, scale = _spread(draws)
        self.draws[name].append(draws)
        self.survey.latents[name] = Latent(loc, loc, scale)
        return bijection(loc + scale * torch.randn_like(loc)).detach()


def _check_observation(msg: Any) -> None:
    name, value = msg["name"], msg["value"]
    if not isinstance(value, Tensor):
        raise ModelError(f"site {name!r} observes a {type(value).__name__}; Pyro needs a tensor")
    try:
        log_prob = score(msg["fn"], value)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"at site {name!r}: {error}") from error
    unmasked = log_prob.isnan() & (True if msg["mask"] is None else msg["mask"])
    if value.isinf().any() or (value.isnan().any() and unmasked.any()):
        raise ModelError(f"site {name!r} observes NaN or infinite values: drop or mask them")
    if log_prob.numel() > max(value.numel(), math.prod(msg["fn"].batch_shape)):
        raise ModelError(
            f"site {name!r} compares observations of shape {tuple(value.shape)} with a "
            f"batch of shape {tuple(msg['fn'].batch_shape)}, each with each: match the shapes"
        )


def _site(msg: Any) -> Site:
    value, fn, prior = msg["value"], msg["fn"], innermost(msg["fn"])
    batch_dims = value.ndim - len(fn.event_shape)
    plates = {
        batch_dims + frame.dim: frame.name
        for frame in msg["cond_indep_stack"]
        if frame.vectorized and batch_dims + frame.dim >= 0
    }
    return Site(value.detach(), plates, prior if isinstance(prior, FunctionPrior) else None)
