"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

from dataclasses import replace

from torch import Tensor

import torch
from pyro_opflow.covariates.response import Context, Response
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.training.gating import Gating
from pyro_opflow.training.responding import Responses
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
    responses = Responses(data, trainer) if examples.covariates else None
    response, context = responses.judged() if responses else (None, None)

    def part(rows: Tensor, context: Context | None, like: Levels | None = None) -> Levels:
        own = data.values[rows], data.seen[rows], data.noise, data.sites
        factor = like.factor if like else data.factor(rows, context)
        return Levels(*own, factor, context and context.take(rows), like.gates if like else {})

    def refreshed(training: Levels) -> Levels:
        if not examples.more:
            return training
        values, seen, rows = examples.more(None)
        with torch.no_grad():
            context = response and response(rows)
        return replace(training, values=data.of(values), seen=seen[:, data.order], context=context)

    def gated(own: Levels, gating: Gating | None) -> Levels:
        return replace(own, gates=trainer.group.agree(gating.gates(own)) if gating else {})

    training, learned, gating = part(~held_out, context), {}, None
    with trainer.interruptible():
        with trainer.seeded("gates"):
            whole = part(held_out | True, context, training)
            gating = trainer.group.agree(Gating.best(whole, examples.kinds))
            training = gated(training, gating)
        unseen = part(held_out, context, training)
        for level in levels(examples.size):
            if trainer.stopped:
                break
            with trainer.seeded(level.start):
                if found := refreshed(training).learn(level, unseen, trainer):
                    learned[level.start] = found

    def assembled(own: Levels, couplings: dict[int, Coupling], response: Response | None) -> Flow:
        found = (couplings.get(level.start) or own.gated(level) for level in levels(examples.size))
        return data.flow(own.factor, [coupling for coupling in found if coupling], response)

    couplings = {start: coupling for start, (coupling, _) in learned.items()}
    judged = assembled(training, couplings, response)
    flow = assembled(training, couplings, response and responses and responses.completed(response))

    # Validation has said how long to train, so now all the examples can serve.
    few = sum(examples.counts[:2]) < min(PLENTY, MANY_VALUES / examples.size) and not examples.more
    if (few or not learned) and not trainer.stopped:
        with trainer.interruptible(), trainer.seeded("again"):
            stretch = 1 / (1 - HELD_OUT_SHARE)
            response, context = responses.relearned(stretch) if responses else (None, None)
            everything = gated(part(held_out | True, context), gating)
            couplings = {
                level.start: everything.relearn(level, round(stretch * learned[level.start][1]), trainer)
                for level in levels(examples.size)
                if level.start in learned
            }
            flow = flow if trainer.stopped else assembled(everything, couplings, response)
    return flow, compare(judged, data)
