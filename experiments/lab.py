"""The models that the experiments compare, each trained once, and their sizes."""

import time
import warnings
from dataclasses import replace
from functools import cache

import pyro_opflow as opflow
from experiments.gano import Gano
from pyro_opflow.seeding import seeded

QUIET = {"seed": 0, "progress": False}
UNLIMITED = 10**6
# The authors' settings, by partition and grid: width, modes, blocks, batch, rate and steps.
PUBLISHED = {
    ("domain", "short"): (64, 32, 14, 512, 1e-4, 2320, 580),
    ("domain", "long"): (64, 64, 14, 512, 1e-4, 23_200, 2900),
    ("codomain", "short"): (64, 64, 10, 512, 5e-5, 34_800, 2900),
    ("codomain", "long"): (64, 64, 10, 512, 5e-5, 34_800, 2900),
    ("domain", "field"): (32, 16, 10, 256, 1e-4, 23_400, 3900),
    ("domain", "small field"): (32, 16, 10, 256, 1e-4, 15_600, 3900),
    ("codomain", "field"): (64, 16, 8, 128, 5e-5, 37_200, 4650),
}


class Lab:
    """With `full`, the paper's sizes. Otherwise small models, which each train for `seconds`."""

    def __init__(self, full, seconds, waveforms=None):
        self.full, self.seconds, self.waveforms = full, seconds, waveforms
        self.data, self._trained = cache(self._data), cache(self._train)

    def _data(self, process):
        counts = (30_000, 20_000) if self.full else (10_000, 2000)
        with seeded(1):  # Not the stream that the experiments draw their truths from.
            return process.examples(counts[len(process.shape) - 1])

    def default(self, process):
        return self._trained(process, "levels")[0]

    def paper(self, process, partition, latent, wasserstein=1.0):
        """`latent` is the length scale and ν."""
        return self._trained(process, self._recipe(process, partition, latent, wasserstein))[0]

    def gano(self, process, latent):
        """At full size, trained for as long as the domain partition was."""
        seconds = self._trained(process, self._recipe(process, "domain", latent, 1.0))[1]
        return self._trained(process, "GANO", seconds if self.full else self.seconds)[0]

    def _recipe(self, process, partition, latent, wasserstein):
        field = len(process.shape) == 2
        recipe = opflow.PaperFlow(
            partition, lengthscale=latent[0], nu=latent[1], wasserstein=wasserstein
        )
        if not self.full:
            sizes = {"width": 8, "modes": 6, "batch": 8} if field else {"batch": 16}
            return replace(recipe, warm_up=5 * UNLIMITED, fine_tuning=UNLIMITED, **sizes)
        kind = "short" if process.shape[0] <= 128 else "long"
        kind = kind if not field else "small field" if process.shape[0] <= 32 else "field"
        names = "width", "modes", "blocks", "batch", "rate", "warm_up", "fine_tuning"
        return replace(recipe, **dict(zip(names, PUBLISHED[partition, kind], strict=True)))

    def _train(self, process, kind, seconds=None):
        (data, groups), began = self.data(process), time.perf_counter()
        if kind == "GANO":
            width, batch = (16, 128) if self.full else (8, 32) if data.ndim == 2 else (4, 8)
            with seeded(0):
                return Gano(data, width, batch, seconds), seconds
        limit = opflow.Training(seconds=None if self.full else self.seconds)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fit ended by its time limit")
            grid = opflow.Grid(process.shape)
            prior = opflow.fit(data, grid, groups=groups, partition=kind, training=limit, **QUIET)
        return prior, time.perf_counter() - began
