"""Choosing and fitting the transport maps of a model's sites.

A site whose readings are Gaussian gets its map from the start. Any other map might hide a mode, so
it is fitted after tempering, and kept only if it suits the walkers.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_opflow.flows.factor import DenseFactor
from pyro_opflow.flows.flow import Flow
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.structure import Structure
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.seeding import seeded
from pyro_opflow.transport.fitting import following
from pyro_opflow.transport.flow import MAX_HEAD
from pyro_opflow.transport.surrogate import MAX_NUMBERS, Surrogate, is_quadratic

MAX_LEADERS, SAMPLE, PROBES = 12, 256, 16
MAX_DENSE_WORK = 2**23  # Operations for one walker's dense map.
LARGE_PROCESS = 1024  # With more values a Gaussian needs a map, as the metric cannot cope.
MIN_GAIN = 0.3  # Nats.


def from_the_start(potential: ModelPotential, walkers: int) -> ModelPotential:
    leaders = _leaders(potential.structure)
    for name in _sites(potential):
        position = potential.structure.white(min(walkers, SAMPLE if len(leaders) else PROBES))
        gradient, x = _probe(potential, name, position[:PROBES])
        if is_quadratic(gradient, x):
            potential = _fitted(potential, name, position) or potential
    return potential


def refitted(
    potential: ModelPotential, position: Tensor, log_likelihood: Tensor
) -> tuple[ModelPotential, Tensor] | None:
    """With the maps that suit the walkers better, if any do, and the walkers' new positions."""
    first, is_alone = potential, len(potential.structure.latents) == 1
    has_leaders = len(_leaders(potential.structure)) > 0
    for name in _sites(potential):
        flow = potential.program.flows.get(name)
        is_linear = flow and flow.is_linear and math.prod(flow.shape) <= LARGE_PROCESS
        if is_linear and not has_leaders:
            continue
        sample = position[torch.randperm(len(position), device=position.device)[:SAMPLE]]
        is_settled = is_alone and name in potential.surrogates
        if is_settled and is_quadratic(*_probe(potential, name, sample[:PROBES])):
            continue
        if candidate := _fitted(potential, name, sample):
            carried = potential.carry(position, candidate, name)
            new_log_likelihood = candidate(carried[None], gradient=False)[0][0]
            # The mean log likelihood is the walkers' divergence from the map, up to a constant.
            if (
                new_log_likelihood.isfinite().all()
                and (log_likelihood - new_log_likelihood).mean() > MIN_GAIN
            ):
                potential, position, log_likelihood = candidate, carried, new_log_likelihood
    return None if potential is first else (potential, position)


def with_surrogate(potential: ModelPotential, name: str, surrogate: Surrogate) -> ModelPotential:
    maps = potential.maps
    if isinstance(flow := potential.program.flows.get(name), Flow):
        with seeded(0):  # A resumed run must build the same map.
            channels = potential.structure.kept[name].prior.channel_count  # type: ignore[union-attr]
            maps = maps | {name: following(flow, surrogate, channels)}
    return replace(potential, surrogates=potential.surrogates | {name: surrogate}, maps=maps)


def _fitted(potential: ModelPotential, name: str, position: Tensor) -> ModelPotential | None:
    dense = potential.structure.latents[name].dense_dims > 0
    gradient, x = _probe(potential, name, position)
    surrogate = Surrogate.fit(gradient, x, position, _leaders(potential.structure), dense)
    if surrogate is None or not all(part.isfinite().all() for part in surrogate.parts):
        return None
    is_costly = surrogate.design.numel() * x.shape[-1] > MAX_DENSE_WORK
    if is_costly and name not in potential.program.flows:
        return None
    return with_surrogate(potential, name, surrogate)


def _probe(potential: ModelPotential, name: str, position: Tensor) -> tuple:
    """The gradient in a site, and the site's values, with its correlated dimensions as one."""
    x, dims = potential.free(position)[name], potential.structure.latents[name].dense_dims
    x = x.flatten(-dims) if dims else x.reshape(len(x), -1)
    return potential.gradient_in(name, position), x


def _leader_names(structure: Structure) -> list[str]:
    """The smallest root sites. The largest site of all is left to follow them."""
    latents, names, count = structure.latents, [], 0
    for name in sorted(latents, key=lambda n: (latents[n].like.numel(), latents[n].is_real))[:-1]:
        if latents[name].is_root and count + latents[name].like.numel() <= MAX_LEADERS:
            names.append(name)
            count += latents[name].like.numel()
    return names


def _leaders(structure: Structure) -> Tensor:
    spans = [structure.latents[name].span for name in _leader_names(structure)]
    places = [place for span in spans for place in range(span.start, span.stop)]
    return torch.tensor(places, dtype=torch.long, device=structure.device)


def _sites(potential: ModelPotential) -> list[str]:
    """Those that can have a map, children first."""
    structure, leaders = potential.structure, _leader_names(potential.structure)

    def suits(name: str) -> bool:
        latent, prior = structure.latents[name], structure.kept[name].prior
        size = math.prod(latent.like.shape[latent.like.ndim - latent.dense_dims :])
        if latent.like.device != structure.device:
            return False
        if flow := potential.program.flows.get(name):
            functions = latent.like.numel() // size
            return isinstance(flow, Flow) and functions * min(size, MAX_HEAD) ** 2 <= MAX_NUMBERS
        if prior and not (isinstance(prior, MaternGP) and isinstance(prior.factor, DenseFactor)):
            return False
        follows = name not in leaders and bool(leaders or not latent.is_root)
        return follows and latent.like.numel() * size <= MAX_DENSE_WORK // 8

    # A temperature acts on the density of the prior's own coordinates.
    names = reversed(structure.latents) if potential.temperature == 1 else ()
    return [name for name in names if structure.latents[name].like.numel() and suits(name)]
