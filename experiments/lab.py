"""The models that the experiments compare. Each is trained once, and kept in a folder."""

import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import pyro_opflow as opflow
from experiments.gano import Gano
from experiments.processes import Matern
from pyro_opflow.seeding import seeded

QUIET = {"seed": 0, "progress": False}
DAY = 86_400  # GANO's seconds at full size.
# The authors' settings, by partition and grid: width, modes, blocks, batch and steps.
PUBLISHED = {
    ("domain", "short"): (64, 32, 14, 512, 2320, 580),
    ("domain", "long"): (64, 64, 14, 512, 23_200, 2900),
    ("codomain", "short"): (64, 64, 10, 512, 34_800, 2900),
    ("codomain", "long"): (64, 64, 10, 512, 34_800, 2900),
    ("domain", "field"): (32, 16, 10, 256, 23_400, 3900),
    ("domain", "small field"): (32, 16, 10, 256, 15_600, 3900),
    ("codomain", "field"): (64, 16, 8, 128, 37_200, 4650),
}


@dataclass(frozen=True)
class Lab:
    """With `full`, the paper's sizes. Otherwise the library's, with `seconds` for each curve."""

    folder: Path
    full: bool
    seconds: float
    waveforms: Path | None = None

    def sized(self, process):
        """The paper draws on finer grids than it regresses on. Here one model does both."""
        if self.full or not isinstance(process, Matern):
            return process
        return replace(process, shape=tuple(n // 2 for n in process.shape))

    def budget(self, process):
        return self.seconds * (1 if len(process.shape) == 1 else 1.5)

    def default(self, process):
        return self._prior(process, "default", "levels")

    def paper(self, process, partition, latent, wasserstein=1.0):
        """`latent` is the paper's length scale and ν."""
        recipe = opflow.PaperFlow(partition, wasserstein=wasserstein)
        # The codomain partition's own choice would be the true process, with nothing left to learn.
        if self.full or (partition == "codomain" and isinstance(process, Matern)):
            recipe = replace(recipe, lengthscale=latent[0], nu=latent[1])
        if self.full:
            sizes = (
                ("short", 128, "long") if len(process.shape) == 1 else ("small field", 32, "field")
            )
            kind = sizes[0] if process.shape[0] <= sizes[1] else sizes[2]
            names = "width", "modes", "blocks", "batch", "warm_up", "fine_tuning"
            published = dict(zip(names, PUBLISHED[partition, kind], strict=True))
            recipe = replace(recipe, depth=4, **published)
        return self._prior(process, partition + "-no-w2" * (not wasserstein), recipe)

    def gano(self, process):
        width, batch = (16, 128) if self.full else (8, 32) if len(process.shape) == 1 else (4, 8)
        with seeded(0):
            model, path = Gano(process.shape, width), self._path(process, "gano")
            if not path.exists():
                seconds = DAY if self.full else self.budget(process)
                steps = model.train(self._data(process)[0], batch, seconds)
                print(f"{path.name}: {steps} steps of the generator", flush=True)
                torch.save(model.generator.state_dict(), path)
        model.generator.load_state_dict(torch.load(path, weights_only=True))
        return model

    def _prior(self, process, name, partition):
        if not (path := self._path(process, name)).exists():
            (data, groups), began = self._data(process), time.perf_counter()
            limit = opflow.Training(seconds=None if self.full else 2.5 * self.budget(process))
            options = {"groups": groups, "partition": partition, "training": limit, **QUIET}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fit ended by its time limit")
                prior = opflow.fit(data, opflow.Grid(process.shape), **options)
            print(f"{path.name}: {time.perf_counter() - began:.0f} s. {prior.report}", flush=True)
            prior.save(path)
        return opflow.load(path)

    def _data(self, process):
        with seeded(1):  # Not the stream that the experiments draw their truths from.
            return process.examples(30_000 if len(process.shape) == 1 else 20_000)

    def _path(self, process, name):
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{process.name}-{name}"
