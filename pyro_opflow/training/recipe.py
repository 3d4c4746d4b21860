"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

from dataclasses import replace

from torch import Tensor

from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.flow import Flow
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.comparison import compare
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.levels import Levels
from pyro_opflow.training.loop import Trainer
from pyro_opflow.training.standard import Standard
from pyro_opflow.training.validation import HELD_OUT_SHARE

# With more examples, those held out are not missed; and with more values, a second pass is slow.
PLENTY, MANY_VALUES = 5000, 2**23


def learn_levels(examples: Examples, trainer: Trainer) -> tuple[Flow, FitReport]:
    """The flow from white noise to data, and how it did on held-out examples."""
    held_out, data = examples.held_out, Standard(examples)

    def part(rows: Tensor) -> Levels:
        return Levels(data.values[rows], data.seen[rows], data.noise, data.sites, data.factor(rows))

    def refreshed(training: Levels) -> Levels:
        if not examples.more:
            return training
        values, seen = examples.more(None)
        return replace(training, values=data.of(values), seen=seen[:, data.order])

    training, learned = part(~held_out), []
    unseen = replace(training, values=data.values[held_out], seen=data.seen[held_out])
    with trainer.interruptible():
        for level in levels(examples.size):
            if trainer.stopped:
                break
            with trainer.seeded(level.start):
                if found := refreshed(training).learn(level, unseen, trainer):
                    learned.append((level, *found))
    flow = judged = data.flow(training.factor, [coupling for _, coupling, _ in learned])

    # Validation has said how long to train, so now all the examples can serve.
    few = sum(examples.counts[:2]) < min(PLENTY, MANY_VALUES / examples.size) and not examples.more
    if (few or not learned) and not trainer.stopped:
        with trainer.interruptible(), trainer.seeded("again"):
            everything = part(held_out | True)
            couplings = [
                everything.relearn(level, round(steps / (1 - HELD_OUT_SHARE)), trainer)
                for level, _, steps in learned
            ]
            flow = judged if trainer.stopped else data.flow(everything.factor, couplings)
    return flow, compare(judged, data)
