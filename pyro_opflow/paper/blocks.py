"""The paper's two architectures: a latent process, and the blocks that lead from it to data."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from pyro_opflow.domains.kernels import Kernel
from pyro_opflow.flows.layers import ActNorm, Layer
from pyro_opflow.paper.fourier import FourierOperator
from pyro_opflow.paper.partitions import (
    ChannelHalves,
    Checkerboard,
    MixChannels,
    operator_coupling,
)
from pyro_opflow.paper.settings import PaperFlow
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.opflow import latent_on
from pyro_opflow.training.examples import Examples

PADDING = 0.25


def latent_for(examples: Examples, recipe: PaperFlow | None, paired: bool) -> MaternGP:
    """The latent process. The default flow whitens it at once, so there it does not matter."""
    grid, lengthscale, nu = examples.grid, examples.grid.extent.new_tensor(0.1), 0.5
    if recipe and None in (recipe.lengthscale, recipe.nu):
        kernels = list(_kernels(examples))
        lengthscale = torch.stack([own.lengthscale for own in kernels]).log().mean(0).exp()
        nu = min(1.5, *(own.nu for own in kernels)) if recipe.partition == "codomain" else nu
    return latent_on(
        grid,
        (((recipe and recipe.lengthscale) or lengthscale) * grid.extent).tolist(),
        nu=(recipe and recipe.nu) or nu,
        channels=2 if paired else examples.channels,
        dtype=examples.dtype,
        device=examples.values.device,
    )


def _kernels(examples: Examples) -> Iterator[Kernel]:
    """The likeliest kernel of each channel. Constant channels are skipped, unless all are."""
    parts = examples.values, examples.noise * examples.scale, examples.atoms.varies
    for values, noise, varies in zip(
        *(p.split(examples.grid.size, -1) for p in parts), strict=True
    ):
        if varies.any() or not examples.atoms.varies.any():
            yield Kernel.fit(values, examples.grid.unit_points, noise.max())


def blocks(recipe: PaperFlow, latent: MaternGP) -> list[Layer]:
    """From latent to data, so the smallest squares come first."""
    grid, channels = latent.grid, latent.channel_count
    count = recipe.blocks or (14 if (recipe.partition, grid.ndim) == ("domain", 1) else 10)
    fourier = partial(
        FourierOperator,
        axes=grid.ndim,
        width=recipe.width,
        modes=recipe.modes or min(max(max(grid.shape) // 4, 8), 64 if grid.ndim == 1 else 8),
        depth=recipe.depth,
        padding=PADDING,
    )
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
        if recipe.partition == "codomain":
            layers.append(MixChannels(channels))
    return layers
