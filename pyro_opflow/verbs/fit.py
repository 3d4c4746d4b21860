"""Learning a prior."""

import warnings
from typing import Any

import torch
from tqdm.auto import tqdm

from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import OpFlow, assemble
from pyro_opflow.domain.grid import Grid
from pyro_opflow.seeding import seeded
from pyro_opflow.training.reading import channel_noise, read_examples
from pyro_opflow.training.recipe import learn_layers
from pyro_opflow.training.scaling import Limits, checked_limits
from pyro_opflow.training.validation import MIN_EXAMPLES, group_numbers, kinds_of


def fit(
    data: Any,
    grid: Grid | None = None,
    *,
    limits: Limits | None = None,
    noise: Any = 0,
    groups: Any = None,
    dtype: torch.dtype | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> OpFlow:
    """Learn a prior from example functions.

    :param data: ``(n, *grid.shape)`` or ``(n, channels, *grid.shape)``, as a list, numpy, torch,
        pandas or xarray, with NaN for gaps. Labelled data bring their grid. Functions on their
        own points are a list of ``(x, y)`` tuples, or a long table indexed by function and axes.
    :param grid: Needed where channels and axes cannot be told apart. Unlabelled curves lie on
        [0, 1] without it.
    :param limits: ``(low, high)``, with None for no limit. No draw leaves them.
    :param noise: The sd of the examples' measurement error, which the prior leaves out: one, one
        per channel, or None to infer it.
    :param groups: A label for each example. Those that share one, such as the days of a week,
        are held out together.
    :param dtype: By default torch's, whatever the data's.
    :return: A frozen prior on the data's device. Its `report` compares it with the best Gaussian.
    """
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    examples = read_examples(data, grid)
    error = channel_noise(noise, examples)
    ends = checked_limits(limits, examples, exact=error is not None and not error.any())
    numbers = None if groups is None else group_numbers(groups, examples.labels)
    if (empty := examples.counts == 0).any():
        warnings.warn(f"left out {int(empty.sum())} examples that hold no value", stacklevel=2)
        examples = examples.select(~empty)
        numbers = None if numbers is None else numbers[~empty.cpu()]
    kinds = kinds_of(examples.values, numbers)
    for channel, values in enumerate(examples.values.chunk(examples.channel_count, 1)):
        if (~values.isnan()).sum() < MIN_EXAMPLES:
            raise ValueError(f"channel {channel} has fewer than {MIN_EXAMPLES} readings")
    with seeded(seed), torch.enable_grad():
        layers, report = learn_layers(examples, kinds, ends, error, dtype, progress)
    if progress:
        tqdm.write(str(report))
    grid, device = examples.grid, examples.values.device
    latent = MaternGP(
        grid, grid.extent / 10, 0.5, channels=examples.channels, dtype=dtype, device=device
    )
    return assemble(latent, layers, report)
