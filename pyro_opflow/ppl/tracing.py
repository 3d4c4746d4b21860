"""Finding a model's structure, by running it a few times from its prior."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.distributions import Delta, Unit, constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_opflow.devices import check_float64, follow
from pyro_opflow.ppl.reparam import MATCHED, FunctionSite, Standard, reparameterize
from pyro_opflow.ppl.scoring import innermost, score, support_of
from pyro_opflow.ppl.structure import Latent, ModelError, Site, Structure, is_failure, replaying
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import seeded

RUNS, MAX_RUNS, DRAWS_PER_RUN = 4, 100, 128
HEAVY = 3.5  # The 99th percentile of the distance from the median, where a Gaussian's is 2.6 sd.


def trace(model: Callable[[], Any]) -> Structure:
    """An improper prior has no dtype. It takes float64 if the other sites have or need that."""
    tracer = _Tracer(torch.get_default_dtype())
    try:
        structure = tracer.run(model)
        sites = (structure.kept | structure.observed).values()
        if not tracer.guessed or all(site.value.dtype != torch.float64 for site in sites):
            return structure
    except RuntimeError:
        if not tracer.guessed:
            raise
    return _Tracer(torch.float64).run(model)


class _Elsewhere(ArithmeticError):
    """The run so far took the model to be on the CPU, and must be made again."""


class _Tracer(Messenger):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.guessed, self.structure = dtype, False, Structure()
        self.device = torch.device("cpu")
        self.draws: dict[str, list[Tensor]] = defaultdict(list)
        self.maps: dict[str, set[tuple]] = defaultdict(set)

    def run(self, model: Callable[[], Any]) -> Structure:
        found: list[Structure] = []
        with seeded(0), replaying():
            for attempt in range(MAX_RUNS):
                self.structure = Structure()
                try:
                    with self:
                        model()
                    found.append(self.structure)
                except Exception as error:
                    if not is_failure(error) or (not found and attempt == MAX_RUNS - 1):
                        raise
                if len(found) == RUNS:
                    break
        if not found[-1].size:
            raise ModelError("the model has no latent site to sample")
        return self._laid_out(found[-1])

    def _laid_out(self, structure: Structure) -> Structure:
        start, device, kept, latents = 0, structure.device, structure.kept.copy(), {}
        check_float64(device)
        for name, latent in structure.latents.items():
            # Under vmap a scalar is a batch, and no longer mixes with a GPU's tensors.
            is_moved = not latent.like.ndim and latent.like.device != device
            like = latent.like.to(device) if is_moved else latent.like
            kept[name] = replace(kept[name], value=kept[name].value.to(like.device))
            draws, is_root = self.draws[name], len(self.maps[name]) == 1
            standard = _standard(torch.cat(draws).to(like), latent.is_real) if draws else None
            latents[name] = Latent(
                like, latent.dense_dims, latent.is_real, start, standard, is_root, is_moved
            )
            start += like.numel()
        return replace(structure, latents=latents, kept=kept)

    def _pyro_sample(self, msg: Any) -> None:
        name, fn, structure = msg["name"], msg["fn"], self.structure
        self._note_device(msg)
        if site_is_subsample(msg):
            if msg["value"] is None and (fn.subsample_size or fn.size) < fn.size:
                structure.subsampled[name] = fn.size, fn.subsample_size
            return
        if name in structure.kept or name in structure.observed:
            raise ModelError(f"the model has two sites named {name!r}")
        thinned = [f for f in msg["cond_indep_stack"] if f.name in structure.subsampled]
        if len(thinned) > 1 or not all(frame.vectorized for frame in thinned):
            raise ModelError(f"site {name!r} may lie in one subsampled plate, entered by `with`")
        if isinstance(innermost(fn), Delta):
            msg["value"] = fn.rsample() if msg["value"] is None else msg["value"]
            if msg["value"].is_complex():
                raise ModelError(f"site {name!r} is complex: keep its real and imaginary parts")
            if not thinned:
                structure.kept[name] = _site(msg)
        elif msg["value"] is None:
            if thinned:
                raise ModelError(
                    f"latent site {name!r} lies in the subsampled plate {thinned[0].name!r}. "
                    "Only observations can be subsampled: give the site a full plate of its own"
                )
            value = self._draw(name, fn).detach()
            msg["value"] = follow(value, self.device)
            structure.kept[name] = _site(msg)
        elif not isinstance(innermost(fn), Unit):
            _check_observation(msg)
            structure.observed[name] = _site(msg)

    def _note_device(self, msg: Any) -> None:
        prior = innermost(msg["fn"])
        for part in msg["value"], prior, *vars(prior).values():
            device = getattr(part, "device", None)
            if isinstance(device, torch.device) and self.device.type == "cpu" != device.type:
                self.device = device
                self.draws.clear()
                self.maps.clear()
                check_float64(device)
                raise _Elsewhere

    def _draw(self, name: str, fn: Any) -> Tensor:
        support = support_of(fn)
        try:
            if support.is_discrete:
                raise ModelError(
                    f"latent site {name!r} is discrete, and Langevin dynamics needs gradients: "
                    "sum it out (for instance with MixtureSameFamily), or observe it"
                )
            site = reparameterize(fn)
        except NotImplementedError:
            raise ModelError(f"latent site {name!r} has no support that biject_to knows") from None
        prior, standard = site.prior, None
        if isinstance(site, FunctionSite):
            shape = *fn.shape()[: -len(prior.event_shape)], *prior.white_shape
            white = torch.randn(shape, dtype=prior.dtype, device=prior.device)
        else:
            shape, like = site.shape, site.loc + site.root.sum()
            self.maps[name].add((float(site.loc.detach().sum()), float(site.root.detach().sum())))
            if not site.is_exact and not isinstance(prior, MATCHED):
                try:
                    like = site.to_white(site.bijection.inv(fn.sample((DRAWS_PER_RUN,)))).detach()
                    self.draws[name].append(like)
                except NotImplementedError:
                    like = torch.zeros((), dtype=self.dtype, device=self.device)
                    self.guessed = True
                except RuntimeError as error:  # Its parents have made a parameter invalid.
                    raise ArithmeticError(f"at site {name!r}: {error}") from error
                else:
                    standard = _standard(like, False)
            white = torch.randn(shape, dtype=like.dtype, device=like.device)
            site = reparameterize(fn, standard)
        is_real = getattr(support, "base_constraint", support) is constraints.real
        self.structure.latents[name] = Latent(white, site.dense_dims, is_real)
        return site.bijection(site.from_white(white))


def _standard(draws: Tensor, is_real: bool) -> Standard:
    """By quartiles, which heavy tails do not disturb."""
    ordered = draws.sort(0).values
    low, middle, high = (ordered[len(draws) * quarter // 4] for quarter in (1, 2, 3))
    usable = (high - low).isfinite() & (high > low)
    loc, scale = torch.where(usable, middle, 0), torch.where(usable, (high - low) / 1.35, 1)
    return Standard(
        loc, scale, is_real and bool(((draws - loc).abs() > HEAVY * scale).double().mean() > 0.01)
    )


def _check_observation(msg: Any) -> None:
    name, value = msg["name"], msg["value"]
    if not isinstance(value, Tensor):
        raise ModelError(f"site {name!r} observes a {type(value).__name__}; Pyro needs a tensor")
    try:
        log_prob = score(msg["fn"], value, msg["mask"] is not None)
    except (ValueError, RuntimeError) as error:
        if is_failure(error):
            raise
        raise ModelError(f"at site {name!r}: {error}") from error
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
