"""How a model is sampled: by which kernel, with how many walkers, and for how long."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_opflow.devices import capacity
from pyro_opflow.flows.layers import Colour
from pyro_opflow.mcmc.cycle import Cycle
from pyro_opflow.mcmc.gibbs import Gibbs
from pyro_opflow.mcmc.redraw import Redraw
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import Kernel, State
from pyro_opflow.paper.langevin import PlainLangevin
from pyro_opflow.ppl import transports
from pyro_opflow.ppl.plates import separate
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.program import WORK_PER_CALL, Evaluation
from pyro_opflow.ppl.regressions import places_on
from pyro_opflow.ppl.structure import ModelError, Structure
from pyro_opflow.priors.opflow import OpFlow

MIN_WALKERS, MAX_WALKERS = 8, 128
BUDGET = 10_000  # Evaluations after warm-up. A costly one counts as several.
POOL, GRADIENTS_PER_RUN = 128, 200
FEW_SHARED = 4
DENSE_SIZE = 192  # With more coordinates, the elements of a plate each get a metric.


@dataclass(frozen=True)
class ModelTarget:
    """A `Target` for the driver.

    :ivar cost: Of one gradient of all walkers, where as many as a model can afford cost 1.
    """

    potential: ModelPotential
    sampler: Sampler
    kernel: Kernel
    cost: float

    @classmethod
    def of(
        cls, potential: ModelPotential, sampler: Sampler, walkers: int, by_element: bool
    ) -> ModelTarget:
        cost = walkers / (Sampler.chains * _affordable(potential, Sampler.chains))
        return cls(potential, sampler, _kernel(potential, sampler, by_element), cost)

    def __call__(self, position: Tensor, **flags: bool) -> Evaluation:
        return self.potential(position, **flags)

    @property
    def pool(self) -> int:
        is_cheap = self.potential.program.maps_walkers
        return max(2, min(int(8 / self.cost), POOL)) if is_cheap else 2

    @property
    def budget(self) -> float:
        return math.inf if self.sampler.seconds else BUDGET / max(self.cost, 1)

    def near(self, state: State) -> tuple[ModelTarget, State]:
        if not self.potential.structure.subsampled:
            return self, state
        potential = self.potential.anchored(state.position[0])
        return replace(self, potential=potential), state._replace(gradient=None)

    def refit(self, state: State) -> tuple[ModelTarget, Tensor] | None:
        found = transports.refitted(self.potential, state.position[0], state.log_likelihood[0])
        if not found:
            return None
        kernel = _kernel(found[0], self.sampler, isinstance(self.kernel, Gibbs))
        return replace(self, potential=found[0], kernel=kernel), found[1][None]

    def take(self, problems: Tensor) -> ModelTarget:
        return self


def walkers_per_chain(potential: ModelPotential, sampler: Sampler) -> int:
    if sampler.walkers:
        return sampler.walkers
    if sampler.seconds and not potential.program.maps_walkers:
        seconds = 2 * GRADIENTS_PER_RUN * sampler.chains * potential.program.seconds_per_run
        return min(max(int(sampler.seconds / seconds), 2), MIN_WALKERS)
    return min(max(int(_affordable(potential, sampler.chains)) // 4 * 4, MIN_WALKERS), MAX_WALKERS)


def _affordable(potential: ModelPotential, chains: int) -> float:
    """The walkers a chain for which one gradient takes tens of milliseconds on two cores."""
    if not potential.program.maps_walkers:
        return MIN_WALKERS
    structure = potential.structure
    # A move reads all the minibatches once, but with no gradient.
    passes = max([1, *(total / size / 8 for total, size in structure.subsampled.values())])
    return capacity(structure.device) * WORK_PER_CALL / (chains * potential.work * passes)


def _kernel(potential: ModelPotential, sampler: Sampler, by_element: bool) -> Kernel:
    structure, flows = potential.structure, potential.program.flows
    if not sampler.precondition:
        return _plain_langevin(structure, sampler)
    schedule = None if sampler.step_size is None else sampler.angle
    learned = [name for name, flow in flows.items() if not flow.is_linear]

    def places(names: list[str]) -> Tensor:
        places = torch.full((structure.size,), torch.nan, device=structure.device)
        for name in names:
            latent, prior = structure.latents[name], structure.kept[name].prior
            places[latent.span] = places_on(prior, latent.like.numel())
        return places

    mapped = [name for name in learned if name in potential.maps]
    if by_element and (plate := separate(potential, learned)):
        of_elements = Cycle((), places(learned)[plate[0][0]], schedule)
        # A gradient in a shared site runs back through every function's map.
        is_few = len(plate[1]) <= FEW_SHARED and mapped == learned and not schedule
        return Gibbs(*plate, of_elements, Redraw() if is_few else Cycle(schedule=schedule))
    blocks = structure.blocks() if structure.size > DENSE_SIZE else []
    return Cycle(blocks, places(mapped) if mapped else None, schedule, bool(structure.subsampled))


def _plain_langevin(structure: Structure, sampler: Sampler) -> PlainLangevin:
    if structure.subsampled:
        raise ModelError("a model with a subsampled plate needs precondition=True")
    priors = [(latent.span, structure.kept[n].prior) for n, latent in structure.latents.items()]
    colours = [(span, Colour(p.base_dist.factor)) for span, p in priors if isinstance(p, OpFlow)]
    return PlainLangevin(colours, sampler)
