"""The paper's Algorithm 1, which trains its two architectures."""

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from pyro_opflow.flows.layers import Colour, Layer, Rescale
from pyro_opflow.flows.limits import Limited
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.paper.blocks import blocks
from pyro_opflow.paper.settings import PaperFlow
from pyro_opflow.paper.soap import Soap
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.comparison import report_of
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.loop import Batch, Objective, Trainer
from pyro_opflow.training.scaling import MIN_NOISE
from pyro_opflow.training.standard import Standard

WEIGHT_DECAY = 1e-4
CURVE_STEPS, FIELD_STEPS = 1600, 2400
SQUEEZE = 10  # Times a constant's training noise, for what is one sd to the flow.
VALUES_PER_BATCH, VALIDATION_BATCHES, MAX_COMPARED = 8192, 8, 2**18
# Draws from latents with STRESS times their sd must stay within BLOW_UP times the data's reach.
STRESS, BLOW_UP = 1.2, 3.0


def learn_blocks(
    examples: Examples, latent: MaternGP, recipe: PaperFlow, trainer: Trainer
) -> tuple[OpFlowTransform, FitReport]:
    """The map from `latent` to data. If it has twice the data's channels, they make pairs."""
    task = _Task(examples, latent, recipe)
    flow = OpFlowTransform([task.size], blocks(recipe, latent)).to(task.unseen)
    usual = CURVE_STEPS if examples.grid.ndim == 1 else FIELD_STEPS
    warm_up = usual if recipe.warm_up is None else recipe.warm_up
    gains, total = 0, max(warm_up + recipe.fine_tuning, 1)
    with trainer.interruptible():
        for name, weight, steps, rate, share in (
            ("warm-up", recipe.wasserstein, warm_up, recipe.rate, warm_up / total),
            ("fine-tuning", 0.0, recipe.fine_tuning, recipe.rate / 10, 1.0),
        ):
            loss = partial(task.loss, weight)
            objective = Objective(
                name, loss, task.batches, task.validate, steps, rate, WEIGHT_DECAY, share, Soap
            )
            with trainer.progress.part(share):
                gains += trainer.minimise(flow, objective)

    if gains == 0 and trainer.checkpoint.steps and not trainer.ended_by:
        warnings.warn(
            "training never improved the flow: try a lower PaperFlow(rate=...)", stacklevel=4
        )
    flow = OpFlowTransform(latent.event_shape, [*flow.parts["layers"], *task.to_data()])
    return flow, task.report(flow.colouring(latent.factor))


class _Task:
    """The examples in the flow's own units, and the losses on them.

    :ivar copies: How many examples make one function of the flow: 2 for pairs, and else 1.
    """

    def __init__(self, examples: Examples, latent: MaternGP, recipe: PaperFlow) -> None:
        self.examples, self.recipe, self.colour = examples, recipe, Colour(latent.factor)
        self.size = size = latent.event_shape.numel()
        self.copies = copies = size // examples.size
        self.batch_size = recipe.batch or min(max(VALUES_PER_BATCH // size, 8), 32)
        self.loc, self.scale, self.squeeze = _units(examples)
        held_out, self.training = (
            self.standard(examples.values[rows]) for rows in (examples.held_out, ~examples.held_out)
        )
        count = min(len(held_out), max(MAX_COMPARED // examples.size, 32)) // copies * copies
        chosen = torch.randperm(len(held_out), device=held_out.device)[:count]
        self.unseen = self.noisy(held_out[chosen].view(-1, size))
        white = torch.randn(VALIDATION_BATCHES * self.batch_size, size).to(held_out)
        self.stressed = STRESS * self.colour(white)
        self.bound = BLOW_UP * max(self.training.abs().max(), self.stressed.abs().max())

    def standard(self, values: Tensor) -> Tensor:
        return ((values - self.loc) / self.scale).to(self.examples.dtype)

    def to_data(self) -> list[Layer]:
        """The layers that lead back to the data's units and limits."""
        copies, limited = self.copies, cast(list[Limited], self.examples.output)
        return [
            Rescale(self.loc.repeat(copies), self.scale.repeat(copies)),
            *(type(layer)(layer.limits, layer.softness.repeat(copies)) for layer in limited),
        ]

    def noisy(self, functions: Tensor) -> Tensor:
        return functions + self.recipe.noise * self.colour(torch.randn_like(functions))

    def batches(self, count: int) -> Iterator[Batch]:
        wanted, more = (count, self.batch_size, self.copies), self.examples.more
        values = self.standard(more(math.prod(wanted))[0]) if more else self.training
        for rows in torch.randint(len(values), wanted, device=values.device):
            yield [self.noisy(values[rows].view(-1, self.size))]

    def loss(self, weight: float, flow: OpFlowTransform, batch: Batch) -> Tensor:
        """In nats per value, with the Wasserstein term at this `weight`."""
        latents, log_det = flow.pull(batch[0])
        white, whitening = self.colour.inverse(latents)
        total = -(white_log_prob(white) + whitening + log_det).mean()
        return (total + (weight and weight * wasserstein_term(latents, self.colour))) / self.size

    def validate(self, flow: OpFlowTransform) -> float:
        """The held-out likelihood cannot see where the flow sends latents that no example has."""
        if not flow(self.stressed).abs().max() <= self.bound:
            return math.inf
        return float(self.loss(0.0, flow, [self.unseen[: len(self.stressed)]]))

    def report(self, flow: OpFlowTransform) -> FitReport:
        """`flow`, from white noise, beside a Gaussian that learns from the same noisy examples."""
        examples = self.examples
        values = self.loc + self.scale * self.noisy(self.standard(examples.values))
        noise = (examples.noise * self.squeeze).clamp(max=MIN_NOISE)
        gaussian = Standard(replace(examples, values=values, noise=noise)).gaussian()
        with torch.no_grad():
            functions = copy.deepcopy(nn.Sequential(*self.to_data())).double()(self.unseen.double())
            ours, theirs = (_log_density(own, functions) for own in (flow, gaussian))
        return report_of(examples, ours / self.copies, theirs)


def _units(examples: Examples) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and sd that the first batch would set an actnorm to, and how constants shrink it."""
    by_channel = examples.values.unflatten(1, (examples.channel_count, -1))
    loc = by_channel.mean((0, 2), dtype=torch.float64).repeat_interleave(examples.grid.size)
    mean = examples.values.mean(0, dtype=torch.float64)
    scale = (mean - loc).square().view(examples.channel_count, -1).mean(1)
    scale = (scale.repeat_interleave(examples.grid.size) + examples.scale.square()).sqrt()
    # At a constant, the way back to the data's units squeezes whatever the flow makes.
    squeeze = (SQUEEZE * examples.noise).clamp(max=1).where(~examples.atoms.varies, 1)
    return mean.lerp(loc, squeeze), scale * squeeze, squeeze


def _log_density(flow: OpFlowTransform, functions: Tensor) -> Tensor:
    white, log_det = copy.deepcopy(flow).double().pull(functions.view(-1, *flow.shape))
    return white_log_prob(white, len(flow.shape)) + log_det


def wasserstein_term(latents: Tensor, colour: Colour) -> Tensor:
    """The paper's stand-in for the distance, ``(|m|² + |C - K|²) / points``, less ``|K|²``.

    It is summed over channels. m and C are the latents' first two moments, and K is the process's
    covariance. |m|² and |C|² come from pairs of different examples: a small batch's own moments
    would be mostly noise, and the term would then only shrink the latents.
    """
    count, points, fixed = len(latents), colour.factor.size, latents.detach()
    cross = ((2 * latents - fixed) * colour(colour.transposed(fixed))).sum() / count  # tr(CK)
    rows = latents.unflatten(1, (-1, points)).transpose(0, 1)
    products = (rows @ rows.mT).triu(1)
    own = (products + products.square()).sum() / max(count * (count - 1) / 2, 1)
    return (own - 2 * cross) / points
