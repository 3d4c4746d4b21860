"""The paper's two architectures, and its Algorithm 1."""

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.flows.layers import ActNorm, Colour, Layer, Rescale
from pyro_opflow.flows.limits import Limited
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.paper.fourier import FourierOperator
from pyro_opflow.paper.partitions import ChannelHalves, Checkerboard, operator_coupling
from pyro_opflow.paper.settings import PaperFlow
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.opflow import latent_on
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.comparison import report_of
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.loop import Batch, Objective, Trainer
from pyro_opflow.training.scaling import MIN_NOISE
from pyro_opflow.training.standard import Standard

WEIGHT_DECAY = 1e-4
SQUEEZE = 10  # Times a constant's training noise, for what is one sd to the flow.
VALIDATION_BATCHES, MAX_COMPARED = 2, 2**18


def latent_for(examples: Examples, recipe: PaperFlow | None, paired: bool) -> MaternGP:
    """The latent process. The default flow whitens it at once, so there it does not matter."""
    grid, lengthscale, nu = examples.grid, examples.grid.extent.new_tensor(0.1), 0.5
    if recipe and recipe.partition == "codomain" and None in (recipe.lengthscale, recipe.nu):
        noise = (examples.noise * examples.scale)[: grid.size].max()
        kernel = Kernel.fit(examples.values[:, : grid.size], grid.unit_points, noise)
        lengthscale, nu = kernel.lengthscale, min(kernel.nu, 1.5)
    return latent_on(
        grid,
        (((recipe and recipe.lengthscale) or lengthscale) * grid.extent).tolist(),
        nu=(recipe and recipe.nu) or nu,
        channels=2 if paired else examples.channels,
        dtype=examples.dtype,
        device=examples.values.device,
    )


def learn_blocks(
    examples: Examples, latent: MaternGP, recipe: PaperFlow, trainer: Trainer
) -> tuple[OpFlowTransform, FitReport]:
    """The map from `latent` to data. If it has twice the data's channels, they make pairs."""
    size = latent.event_shape.numel()
    copies, colour = size // examples.size, Colour(latent.factor)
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
        wanted = count, recipe.batch, copies
        values = standard(examples.more(math.prod(wanted))[0]) if examples.more else training
        for rows in torch.randint(len(values), wanted, device=loc.device):
            yield [noisy(values, rows)]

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
    checked = [unseen[: VALIDATION_BATCHES * recipe.batch]]
    flow = OpFlowTransform([size], blocks(recipe, latent)).to(unseen)
    gains, total = 0, max(recipe.warm_up + recipe.fine_tuning, 1)
    with trainer.interruptible():
        for name, weight, steps, rate, share in (
            ("warm-up", recipe.wasserstein, recipe.warm_up, recipe.rate, recipe.warm_up / total),
            ("fine-tuning", 0.0, recipe.fine_tuning, recipe.rate / 10, 1.0),
        ):
            objective = partial(loss, weight), batches, lambda flow: float(loss(0.0, flow, checked))
            gains += trainer.minimise(
                flow, Objective(name, *objective, steps, rate, WEIGHT_DECAY, share)
            )

    if gains == 0 and trainer.checkpoint.steps and not trainer.ended_by:
        warnings.warn(
            "training never improved the flow: try a lower PaperFlow(rate=...)", stacklevel=3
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


def blocks(recipe: PaperFlow, latent: MaternGP) -> list[Layer]:
    """From latent to data, so the smallest squares come first."""
    grid, channels = latent.grid, latent.channel_count
    count = recipe.blocks or (14 if (recipe.partition, grid.ndim) == ("domain", 1) else 10)
    fourier = partial(FourierOperator, axes=grid.ndim, width=recipe.width, modes=recipe.modes)
    layers: list[Layer] = []
    sizes = (max(grid.shape) - 1).bit_length()  # A square as large as the grid would split nothing.
    for block in range(count):
        partition: nn.Module = ChannelHalves(swap=bool(block % 2))
        if recipe.partition == "domain":
            partition = Checkerboard(2 ** (block // 2 % sizes), swap=bool(block % 2))
        operator = (recipe.operator or fourier)(channels + grid.ndim, 2 * channels)
        if any(weight.is_complex() for weight in operator.parameters()):
            raise ValueError(
                "an operator's weights must be real: hold complex ones by view_as_real"
            )
        layers += operator_coupling(partition, operator, (channels, *grid.shape)), ActNorm(channels)
    return layers


def wasserstein_term(latents: Tensor, colour: Colour) -> Tensor:
    """The paper's stand-in for the distance, ``(|m|² + |C - K|²) / points``, less ``|K|²``.

    It is summed over channels. m and C are the latents' first two moments, and K is the process's
    covariance. |C|² comes from pairs of different examples: a small batch's own C would be mostly
    noise, and the term would then only shrink the latents.
    """
    count, points, fixed = len(latents), colour.factor.size, latents.detach()
    cross = ((2 * latents - fixed) * colour(colour.transposed(fixed))).sum() / count  # tr(CK)
    rows = latents.unflatten(1, (-1, points)).transpose(0, 1)
    own = (rows @ rows.mT).triu(1).square().sum() / max(count * (count - 1) / 2, 1)
    return (latents.mean(0).square().sum() + own - 2 * cross) / points
