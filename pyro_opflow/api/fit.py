"""Learning a prior."""

import math
import time
import warnings
import zlib
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.data.sequence import Links
from pyro_opflow.data.source import Source
from pyro_opflow.domains.domain import Domain
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.transition import Transition
from pyro_opflow.paper.blocks import latent_for
from pyro_opflow.paper.edges import with_edges
from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.paper.partitions import check_even
from pyro_opflow.paper.settings import PaperFlow
from pyro_opflow.paper.training import learn_blocks
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.priors.report import FitReport
from pyro_opflow.seeding import ordinary_tensors, seeded
from pyro_opflow.training.autoregression import Pairs, learn_transition
from pyro_opflow.training.checkpoint import Checkpoint
from pyro_opflow.training.comparison import compare
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.loop import INTERRUPT, Trainer
from pyro_opflow.training.prepare import prepare
from pyro_opflow.training.processes import ProcessGroup
from pyro_opflow.training.progress import Progress
from pyro_opflow.training.recipe import learn_levels
from pyro_opflow.training.settings import Training

MAX_LAGS = 32
BAR = "fit: {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left"


@ordinary_tensors()
def fit(
    data: Any,
    grid: Domain | None = None,
    *,
    covariates: Any = None,
    lags: int = 0,
    limits: Any = None,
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
        Time-stamped readings are a `Log`. A memory map or a torch `Dataset` may be larger than
        memory.
    :param grid: A `Grid` or `Points`. It is needed where channels and axes cannot be told apart.
        Unlabelled curves lie on [0, 1] without it. A field with no mask of its own has the cells
        that no example has masked.
    :param covariates: What is known of each example, as a `DataFrame`, a `Dataset` or a dict of
        arrays by name: numbers, flags, categories, dates, vectors, or functions on the grid.
        Values may be missing. Labelled rows are matched to the examples by their labels. The
        prior must then be `given` covariates before it is used.
    :param lags: How many of the functions before it each one depends on. The prior then also has
        `series` and `after`, and `impute` fills consecutive functions jointly. Rows follow each
        other by their labels, or else by a date covariate or their order. A missing time breaks the
        chain.
    :param limits: ``(low, high)``, with None for no limit; or such a pair for each channel, as a
        list or by name. No draw leaves them.
    :param noise: The sd of the examples' measurement error, which the prior leaves out: one, one
        per channel, or None to infer it. The prior then expects as much in later readings.
    :param groups: A label for each example. Those that share one, such as the days of a week,
        are held out together. Groups with labels of their own are matched to the examples by them.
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
    if not isinstance(lags, Integral) or not 0 <= int(lags) <= MAX_LAGS:
        raise ValueError(f"lags must be a whole number from 0 to {MAX_LAGS}, not {lags!r}")
    if paper and (covariates is not None or lags):
        raise ValueError(
            "the paper's architectures take no covariates and no lags: leave partition as it is"
        )
    source = Source(data, grid, groups, limits, noise, covariates, lags > 0, is_box=bool(paper))
    observations, group = source.observations, ProcessGroup(training.distributed)
    if paper:
        check_even(observations.grid)
    error = None if source.noise is None else source.noise.tolist()
    settings = source.limits.tolist(), error, dtype, paper and replace(paper, operator=None)
    tables = (
        observations.nearest,
        source.groups,
        source.table,
        source.links and source.links.earlier,
    )
    sums = [_checksum(own) for own in tables if own is not None]
    job = f"{sums} {observations.grid} {settings}" + f" {lags} lags" * bool(lags)
    uneven = [
        axis for axis in observations.grid.axes if not axis.diff().allclose(axis[1] - axis[0])
    ]
    job += "".join(f" {_checksum(axis)}" for axis in uneven)  # The grid's text has only their ends.
    checkpoint = Checkpoint(training.checkpoint, job, seed, group)
    trainer = Trainer(checkpoint, group, began + (training.seconds or math.inf))
    paired = bool(paper and paper.partition == "codomain" and observations.channel_count == 1)
    if paired and observations.channels:
        raise ValueError("for the codomain partition, give one channel without a dimension for it")

    shown = progress and not group.rank
    with (
        seeded(checkpoint.seed),
        torch.enable_grad(),
        tqdm(total=1.0, disable=not shown, bar_format=BAR, smoothing=0, miniters=0) as bar,
    ):

        def show(done: float) -> None:
            spent = (time.monotonic() - began) / (training.seconds or math.inf)
            bar.update(min(max(done, spent, bar.n), 1.0) - bar.n)

        trainer.progress = Progress(show)
        ends = with_edges(source.limits, observations.nearest) if paper else source.limits
        examples = prepare(source, ends, dtype, warps=not paper)
        latent = latent_for(examples, paper, paired)
        try:
            flow, report, transition = (
                (*learn_blocks(examples, latent, paper, trainer), None)
                if paper
                else _learned(examples, source.links, int(lags), trainer)
            )
        finally:
            checkpoint.write()
        show(1.0)
    if trainer.ended_by:
        warnings.warn(
            f"fit ended by {trainer.ended_by}, with its best prior after {checkpoint.steps} steps",
            stacklevel=3,
        )
    if shown:
        tqdm.write(str(report))
    # The report may also count what interpolation misses, which is no error of measurement.
    kind, error = PairedOpFlow if paired else OpFlow, report.noise if error is None else error
    return kind.assemble(latent, flow, report, None, transition, error)


def _learned(
    examples: Examples, links: Links | None, lags: int, trainer: Trainer
) -> tuple[Flow, FitReport, Transition | None]:
    """A series needs two flows: one for its first function, and one for each that follows."""
    pairs, deadline = links and Pairs.of(examples, links, lags), trainer.deadline
    trainer.deadline = (time.monotonic() + deadline) / 2 if pairs else deadline
    with trainer.progress.part(1 / 2 if pairs else 1):
        flow, judged, data = learn_levels(examples, trainer)
    report = compare(judged, data)
    trainer.deadline, trainer.stopped = deadline, trainer.ended_by == INTERRUPT
    return flow, report, pairs and learn_transition(pairs, trainer)


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().numpy(force=True).data)
