"""Learning a prior."""

from typing import Any

import torch
from tqdm.auto import tqdm

from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import OpFlow, assemble
from pyro_opflow.domain.grid import Grid
from pyro_opflow.seeding import seeded
from pyro_opflow.training.examples import read_examples
from pyro_opflow.training.recipe import learn_layers
from pyro_opflow.training.scaling import Limits


def fit(
    data: Any,
    grid: Grid | None = None,
    *,
    limits: Limits | None = None,
    dtype: torch.dtype | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> OpFlow:
    """Learn a prior from example functions.

    :param data: ``(n, *grid.shape)`` or ``(n, channels, *grid.shape)``, as a list, numpy, torch,
        pandas or xarray. Labelled data bring their grid.
    :param grid: Needed where channels and axes cannot be told apart. Unlabelled curves lie on
        [0, 1] without it.
    :param limits: ``(low, high)``, with None for no limit. No draw leaves them.
    :param dtype: By default torch's, whatever the data's.
    :return: A frozen prior on the data's device. Its `report` compares it with the best Gaussian.
    """
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    examples = read_examples(data, grid)
    with seeded(seed), torch.enable_grad():
        layers, report = learn_layers(examples, limits, dtype, progress)
    if progress:
        tqdm.write(str(report))
    grid, device = examples.grid, examples.values.device
    latent = MaternGP(
        grid, grid.extent / 10, 0.5, channels=examples.channels, dtype=dtype, device=device
    )
    return assemble(latent, layers, report)
