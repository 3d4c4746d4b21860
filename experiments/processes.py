"""The processes that the experiments learn, and their true posteriors."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import pyro_opflow as opflow

NOISE = 0.1


@dataclass(frozen=True)
class Matern:
    """A Matérn process with a length scale of 0.5, less the paths that leave ±`bound`."""

    shape: tuple[int, ...]
    nu: float = 1.5
    bound: float = math.inf

    @property
    def name(self):
        return f"matern-{'x'.join(map(str, self.shape))}-{self.nu}-{self.bound}"

    def examples(self, count):
        """To learn from, with their groups."""
        return self.sample(count), None

    def sample(self, count):
        process = self._process()
        return self._within_bounds(lambda: process.sample((250,)), count)

    def posterior(self, read, y, count):
        """Exact draws given noisy values at the flat indices `read`."""
        process = self._process()
        covariance = process.correlation(process.grid.points)
        gram = covariance[read][:, read] + NOISE**2 * torch.eye(len(read))
        gain = torch.linalg.solve(gram, covariance[read]).float()

        def draw():
            paths = process.sample((1000,)).flatten(1)
            misfit = y - paths[:, read] - NOISE * torch.randn(len(paths), len(read))
            return (paths + misfit @ gain).view(-1, *self.shape)

        return self._within_bounds(draw, count)

    def _process(self):
        return opflow.MaternGP(opflow.Grid(self.shape), 0.5, self.nu)

    def _within_bounds(self, draw, count):
        kept = []
        while sum(map(len, kept)) < count:
            paths = draw()
            kept.append(paths[paths.flatten(1).abs().amax(1) <= self.bound])
        return torch.cat(kept)[:count]


@dataclass(frozen=True)
class Waveforms:
    """A file's records, in units of their sd. Those of every fifth group are the unseen truth."""

    path: Path

    @property
    def name(self):
        return self.path.stem

    @cached_property
    def records(self):
        with np.load(self.path) as file:
            values = torch.tensor(file["values"]).float()
            groups = file["group"] if "group" in file else np.arange(len(values))
        return values / values.std(), torch.tensor(np.unique(groups, return_inverse=True)[1])

    @property
    def shape(self):
        return tuple(self.records[0].shape[1:])

    def examples(self, count):
        return tuple(part[self.records[1] % 5 > 0][:count] for part in self.records)

    def sample(self, count):
        unseen = self.records[0][self.records[1] % 5 == 0]
        return unseen[torch.randperm(len(unseen))[:count]]
