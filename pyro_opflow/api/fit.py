"""Learning a prior."""

import math
import time
import warnings
import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.domains.grid import Grid
from pyro_opflow.flows.flow import Colour, Flow, OpFlowTransform
from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.paper.settings import PaperFlow
from pyro_opflow.paper.training import latent_for, learn_blocks
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.seeding import seeded
from pyro_opflow.training.checkpoint import Checkpoint
from pyro_opflow.training.loop import Trainer
from pyro_opflow.training.processes import ProcessGroup
from pyro_opflow.training.recipe import learn_levels
from pyro_opflow.training.scaling import Limits
from pyro_opflow.training.settings import Training
from pyro_opflow.training.source import Source


def fit(
    data: Any,
    grid: Grid | None = None,
    *,
    limits: Limits | None = None,
    noise: Any = 0,
    groups: Any = None,
    partition: str | PaperFlow = "levels",
    dtype: torch.dtype | None = None,
    training: Training | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> OpFlow:
    """Learn a prior from example functions. An interrupt returns the best one so far.

    :param data: ``(n, *grid.shape)`` or ``(n, channels, *grid.shape)``, as a list, numpy, torch,
        pandas or xarray, with NaN for gaps. Labelled data bring their grid. Functions on their
        own points are a list of ``(x, y)`` tuples, or a long table indexed by function and axes.
        A memory map or a torch `Dataset` may be larger than memory.
    :param grid: Needed where channels and axes cannot be told apart. Unlabelled curves lie on
        [0, 1] without it.
    :param limits: ``(low, high)``, with None for no limit. No draw leaves them.
    :param noise: The sd of the examples' measurement error, which the prior leaves out: one, one
        per channel, or None to infer it.
    :param groups: A label for each example. Those that share one, such as the days of a week,
        are held out together.
    :param partition: ``"levels"``, from coarse to fine; or one of the paper's architectures:
        ``"domain"``, ``"codomain"``, or a `PaperFlow` with sizes of your own.
    :param dtype: By default torch's, whatever the data's.
    :param training: A time limit, a checkpoint, or several processes.
    :return: A frozen prior on the data's device. Its `report` compares it with the best Gaussian.
    """
    began, dtype = time.monotonic(), dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    if not isinstance(training := training or Training(), Training):
        raise TypeError(f"training must be a Training, not {type(training).__name__}")
    paper = partition if isinstance(partition, PaperFlow) else None
    paper = paper or (None if partition == "levels" else PaperFlow(str(partition)))
    source, group = Source(data, grid, groups, limits, noise), ProcessGroup(training.distributed)
    examples = source.examples
    if paper:
        examples.grid.check_even()
    error = None if source.error is None else source.error.tolist()
    settings = source.limits, error, dtype, paper and replace(paper, operator=None)
    job = f"{_checksum(examples.values)} {_checksum(source.kinds)} {examples.grid} {settings}"
    uneven = [axis for axis in examples.grid.axes if not axis.diff().allclose(axis[1] - axis[0])]
    job += "".join(f" {_checksum(axis)}" for axis in uneven)  # The grid's text has only their ends.
    checkpoint = Checkpoint(training.checkpoint, job, seed, group)
    trainer = Trainer(checkpoint, group, began + (training.seconds or math.inf))
    paired = bool(paper and paper.partition == "codomain" and examples.channel_count == 1)
    if paired and examples.channels:
        raise ValueError("for the codomain partition, give one channel without a dimension for it")

    layout, shown = "fit: {n_fmt} rounds [{elapsed}]", progress and not group.rank
    with (
        seeded(checkpoint.seed),
        torch.enable_grad(),
        tqdm(disable=not shown, bar_format=layout) as bar,
    ):
        trainer.on_round, material = bar.update, source.material(dtype)
        latent = latent_for(material, paper, paired)
        try:
            layers, report = (
                learn_blocks(material, latent, paper, trainer)
                if paper
                else learn_levels(material, trainer)
            )
        finally:
            checkpoint.write()
    if trainer.ended_by:
        warnings.warn(
            f"fit ended by {trainer.ended_by}, with its best prior after {checkpoint.steps} steps",
            stacklevel=2,
        )
    if shown:
        tqdm.write(str(report))
    flow = OpFlowTransform(latent.event_shape, layers)
    if not paper:
        place = [type(layer) for layer in layers].index(Colour)
        flow = Flow(flow.shape, layers[:place], *layers[place : place + 2], layers[place + 2 :])  # type: ignore
    return (PairedOpFlow if paired else OpFlow).assemble(latent, flow, report)


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().numpy(force=True).data)
