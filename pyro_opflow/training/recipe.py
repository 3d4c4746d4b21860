"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.layers import Layer
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.comparison import compare
from pyro_opflow.training.levels import Levels
from pyro_opflow.training.loop import Trainer
from pyro_opflow.training.material import Material
from pyro_opflow.training.scaling import scale_and_noise
from pyro_opflow.training.standard import Standard
from pyro_opflow.training.validation import HELD_OUT_SHARE
from pyro_opflow.training.warping import scores_of, warp_for

# With more examples, those held out are not missed; and with more values, a second pass is slow.
PLENTY, MANY_VALUES = 5000, 2**23


def learn_levels(material: Material, trainer: Trainer) -> tuple[list[Layer], FitReport]:
    """The layers from white noise to data, and how they did on held-out examples."""
    held_out, examples = material.held_out, material.examples
    warp, scored = warp_for(examples.values, examples.grid, material.dtype), material
    if warp:
        examples = replace(examples, values=scores_of(warp, examples.values, examples.grid))
        scale, noise = scale_and_noise(examples, material.dtype)
        scored = replace(material, examples=examples, scale=scale, noise=noise)
    data, ending = Standard(scored), [layer for layer in (warp, material.confine) if layer]

    def course(rows: Tensor) -> Levels:
        return Levels(data.values[rows], data.seen[rows], data.noise, data.sites, data.factor(rows))

    def refreshed(course: Levels) -> Levels:
        if not material.more:
            return course
        values, seen = material.more(None)
        values = scores_of(warp, values, examples.grid) if warp else values
        return replace(course, values=data.of(values), seen=seen[:, data.order])

    def layers(course: Levels, couplings: list[Coupling]) -> list[Layer]:
        order = data.order
        placed = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
        return [*placed, *data.layers(course.factor), *ending]

    training, learned = course(~held_out), []
    unseen = replace(training, values=data.values[held_out], seen=data.seen[held_out])
    with trainer.interruptible():
        for level in levels(examples.size):
            if trainer.stopped:
                break
            with trainer.seeded(level.start):
                if found := refreshed(training).learn(level, unseen, trainer):
                    learned.append((level, *found))
    flow = judged = layers(training, [coupling for _, coupling, _ in learned])

    # Validation has said how long to train, so now all the examples can serve.
    few = sum(material.counts[:2]) < min(PLENTY, MANY_VALUES / examples.size) and not material.more
    if (few or not learned) and not trainer.stopped:
        with trainer.interruptible(), trainer.seeded("again"):
            everything = course(held_out | True)
            couplings = [
                everything.relearn(level, round(steps / (1 - HELD_OUT_SHARE)), trainer)
                for level, _, steps in learned
            ]
            flow = judged if trainer.stopped else layers(everything, couplings)

    noisy = (unseen.values + data.noise * torch.randn_like(unseen.values))[:, data.order.argsort()]
    gaussian = None if warp else judged[len(learned) :]
    return flow, compare(material, judged, noisy, judged[len(learned) + 1 :], gaussian)
