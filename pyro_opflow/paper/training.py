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
SQUEEZE = 10  # Times a constant's training noise, for what is one sd to the flow.
VALUES_PER_BATCH, VALIDATION_BATCHES, MAX_COMPARED = 8192, 8, 2**18
# Draws from latents with STRESS times their sd must stay within BLOW_UP times the data's reach.
STRESS, BLOW_UP = 1.2, 3.0
RANGE_WEIGHT = 1.5  # Nats for each sd by which a drawn value leaves the examples' range.
HOPELESS = 100.0  # From further out than this, a draw's gradient may overflow.


def learn_blocks(
    examples: Examples, latent: MaternGP, recipe: PaperFlow, trainer: Trainer
) -> tuple[OpFlowTransform, FitReport]:
    """The map from `latent` to data. If it has twice the data's channels, they make pairs."""
    size = latent.event_shape.numel()
    copies, colour = size // examples.size, Colour(latent.factor)
    batch_size = recipe.batch or min(max(VALUES_PER_BATCH // size, 8), 32)
    # Data in these units are what the first batch would set the outermost actnorm to.
    by_channel = examples.values.unflatten(1, (examples.channel_count, -1))
    loc = by_channel.mean((0, 2), dtype=torch.float64).repeat_interleave(examples.grid.size)
    mean = examples.values.mean(0, dtype=torch.float64)
    scale = (mean - loc).square().view(examples.channel_count, -1).mean(1)
    scale = (scale.repeat_interleave(examples.grid.size) + examples.scale.square()).sqrt()
    # At a constant, the way back to the data's units squeezes whatever the flow makes.
    squeeze = (SQUEEZE * examples.noise).clamp(max=1).where(~examples.atoms.varies, 1)
    loc, scale = mean.lerp(loc, squeeze), scale * squeeze

    def standard(values: Tensor) -> Tensor:
        return ((values - loc) / scale).to(examples.dtype)

    def noisy(values: Tensor, rows: Tensor) -> Tensor:
        functions = values[rows].view(-1, size)
        return functions + recipe.noise * colour(torch.randn_like(functions))

    def batches(count: int) -> Iterator[Batch]:
        wanted = count, batch_size, copies
        values = standard(examples.more(math.prod(wanted))[0]) if examples.more else training
        for rows in torch.randint(len(values), wanted, device=loc.device):
            functions = noisy(values, rows)
            yield [functions, colour(torch.randn_like(functions))]

    def loss(weight: float, flow: OpFlowTransform, batch: Batch) -> Tensor:
        latents, log_det = flow.pull(batch[0])
        white, whitening = colour.inverse(latents)
        total = -(white_log_prob(white) + whitening + log_det).mean()
        return (total + (weight and weight * wasserstein_term(latents, colour))) / size

    held_out, training = (
        standard(examples.values[rows]) for rows in (examples.held_out, ~examples.held_out)
    )
    count = min(len(held_out), max(MAX_COMPARED // examples.size, 32)) // copies * copies
    unseen = noisy(held_out, torch.randperm(len(held_out), device=loc.device)[:count])
    checked = [unseen[: VALIDATION_BATCHES * batch_size]]
    stressed = STRESS * colour(torch.randn(VALIDATION_BATCHES * batch_size, size).to(unseen))
    bound = BLOW_UP * max(training.abs().max(), stressed.abs().max())

    low, high = training.view(len(training), examples.channel_count, -1).aminmax(dim=2)
    span = low.amin(0)[:, None], high.amax(0)[:, None]

    def training_loss(weight: float, flow: OpFlowTransform, batch: Batch) -> Tensor:
        # Couplings between channels could keep to the range only by shrinking every draw.
        strays = recipe.partition == "domain" and range_term(flow, batch[1], *span)
        return loss(weight, flow, batch) + RANGE_WEIGHT * strays

    def validate(flow: OpFlowTransform) -> float:
        """The held-out likelihood cannot see where the flow sends latents that no example has."""
        return float(loss(0.0, flow, checked)) if flow(stressed).abs().max() <= bound else math.inf

    flow = OpFlowTransform([size], blocks(recipe, latent)).to(unseen)
    gains, total = 0, max(recipe.warm_up + recipe.fine_tuning, 1)
    with trainer.interruptible():
        for name, weight, steps, rate, share in (
            ("warm-up", recipe.wasserstein, recipe.warm_up, recipe.rate, recipe.warm_up / total),
            ("fine-tuning", 0.0, recipe.fine_tuning, recipe.rate / 10, 1.0),
        ):
            own = partial(training_loss, weight)
            objective = Objective(
                name, own, batches, validate, steps, rate, WEIGHT_DECAY, share, Soap
            )
            with trainer.progress.part(share):
                gains += trainer.minimise(flow, objective)

    if gains == 0 and trainer.checkpoint.steps and not trainer.ended_by:
        warnings.warn(
            "training never improved the flow: try a lower PaperFlow(rate=...)", stacklevel=4
        )
    to_data: list[Layer] = [Rescale(loc.repeat(copies), scale.repeat(copies))]
    for layer in cast(list[Limited], examples.output):
        to_data.append(type(layer)(layer.limits, layer.softness.repeat(copies)))
    flow = OpFlowTransform(latent.event_shape, [*flow.parts["layers"], *to_data])
    # The Gaussian that the flow is compared with learns from the same noise.
    values = standard(examples.values)
    values = loc + scale * (values + recipe.noise * colour(torch.randn_like(values)))
    noise = (examples.noise * squeeze).clamp(max=MIN_NOISE)
    gaussian = Standard(replace(examples, values=values, noise=noise)).gaussian()
    with torch.no_grad():
        functions = copy.deepcopy(nn.Sequential(*to_data)).double()(unseen.double())
        ours, theirs = (
            _log_density(own, functions) for own in (flow.colouring(latent.factor), gaussian)
        )
    return flow, report_of(examples, ours / copies, theirs)


def _log_density(flow: OpFlowTransform, functions: Tensor) -> Tensor:
    white, log_det = copy.deepcopy(flow).double().pull(functions.view(-1, *flow.shape))
    return white_log_prob(white, len(flow.shape)) + log_det


def range_term(flow: OpFlowTransform, latents: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """How far the values that `latents` give lie outside each channel's range, on average."""

    def excess(own: Tensor) -> Tensor:
        values = flow(own).unflatten(1, (len(low), own.shape[1] // len(low)))
        return (values - values.clamp(low, high)).abs().mean((1, 2))

    with torch.no_grad():  # Few draws stray, and only those need a gradient.
        found = excess(latents)
    return excess(latents[(found > 0) & (found < HOPELESS)]).sum() / len(latents)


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
