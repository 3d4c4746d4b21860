"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_opflow.covariates.response import Context, Response
from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.coupling import Coupling
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.transition import moved
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.gating import Gating
from pyro_opflow.training.levels import Levels
from pyro_opflow.training.loop import Trainer
from pyro_opflow.training.responding import Responses
from pyro_opflow.training.standard import Standard
from pyro_opflow.training.validation import HELD_OUT_SHARE

# With more examples, those held out are not missed; and with more values, a second pass is slow.
PLENTY, MANY_VALUES = 5000, 2**23
STRETCH = 1 / (1 - HELD_OUT_SHARE)  # Of the steps, once no example is held out.
COVARIATE_SHARE, FIRST_PASS_SHARE = 1 / 4, 2 / 3  # Of the work, as the progress bar counts it.


def learn_levels(examples: Examples, trainer: Trainer) -> tuple[Flow, Flow, Standard]:
    """The flow from white noise to data; one that never saw the held-out examples; and the data."""
    held_out, everyone, data = examples.held_out, examples.held_out | True, Standard(examples)
    recalled = examples.recalled and (examples.recalled[0][:, data.order], examples.recalled[1])
    few = sum(examples.counts[:2]) < min(PLENTY, MANY_VALUES / examples.size) and not examples.more
    responses, response, context, part = None, None, None, trainer.progress.part
    stages = levels(examples.size)
    if examples.covariates:
        with part(COVARIATE_SHARE):
            responses = Responses(data.less(recalled[0]) if recalled else data, trainer)
            response, context = responses.judged()
    context = moved(context, *recalled) if recalled else context

    training, gating = _part(data, ~held_out, context), None
    couplings, steps = dict[int, Coupling](), dict[int, int]()
    with trainer.interruptible(), part(FIRST_PASS_SHARE if few else 1):
        with trainer.seeded("gates"), part(1 / (len(stages) + 1)):
            gating = Gating.best(_part(data, everyone, context, training), examples.kinds)
            gating = trainer.group.agree(gating)
            training = _gated(training, gating, trainer)
        unseen = _part(data, held_out, context, training)
        for done, level in enumerate(stages):
            if trainer.stopped:
                break
            with trainer.seeded(level.start), part(1 / (len(stages) - done)):
                if found := _refreshed(data, training, response).learn(level, unseen, trainer):
                    couplings[level.start], steps[level.start] = found
    flow = judged = data.flow(training.factor, training.in_order(couplings), response)
    if responses and response:
        flow = data.flow(training.factor, training.in_order(couplings), responses.full(response))

    # Validation has said how long to train, so now all the examples can serve.
    if (few or not steps) and not trainer.stopped:
        with trainer.interruptible(), trainer.seeded("again"):
            with part(COVARIATE_SHARE * bool(responses)):
                response, context = responses.relearned(STRETCH) if responses else (None, None)
            context = moved(context, *recalled) if recalled else context
            whole = _gated(_part(data, everyone, context), gating, trainer)
            for done, level in enumerate(own for own in stages if own.start in steps):
                with part(1 / (len(steps) - done)):
                    count = round(STRETCH * steps[level.start])
                    couplings[level.start] = whole.relearn(level, count, trainer)
            if not trainer.stopped:
                flow = data.flow(whole.factor, whole.in_order(couplings), response)
    return flow, judged, data


def _part(
    data: Standard, rows: Tensor, context: Context | None, like: Levels | None = None
) -> Levels:
    """The functions of a mask, with their own Gaussian or with the Gaussian and gates of `like`."""
    factor, gates = (like.factor, like.gates) if like else (data.factor(rows, context), {})
    own = context and context.take(rows)
    return Levels(data.values[rows], data.seen[rows], data.noise, data.sites, factor, own, gates)


def _gated(examples: Levels, gating: Gating | None, trainer: Trainer) -> Levels:
    return replace(examples, gates=trainer.group.agree(gating.gates(examples)) if gating else {})


def _refreshed(data: Standard, training: Levels, response: Response | None) -> Levels:
    """With other functions, if they come from a stream."""
    if not data.examples.more:
        return training
    values, seen, rows = data.examples.more(None)
    with torch.no_grad():
        context = response(rows) if response else None
    return replace(training, values=data.of(values), seen=seen[:, data.order], context=context)
