"""The readings of subsampled plates: all of them in parts, or a few at random."""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from pyro_opflow.ppl.handlers import Batch
from pyro_opflow.ppl.structure import Structure

READINGS_PER_CALL = 30_000


def partition(structure: Structure) -> Iterator[tuple[float, Batch]]:
    """Stacks of minibatches, with their shares, whose mean reads each index once.

    Pyro insists on the subsample size, so spare places are filled, with weight zero.
    """
    plates, like, stacks = structure.subsampled, structure.white(0), {}
    count = max((math.ceil(total / size) for total, size in plates.values()), default=1)
    for name, (total, size) in plates.items():
        index, spare = torch.arange(total, device=like.device), (0, count * size - total)
        weights = like.new_full((total,), count * size / total)
        stacks[name] = pad(index, spare).view(count, size), pad(weights, spare).view(count, size)
    stride = math.ceil(READINGS_PER_CALL / max(sum(size for _, size in plates.values()), 1))
    for start in range(0, count, stride):
        rows = slice(start, start + stride)
        stack = {name: (index[rows], weights[rows]) for name, (index, weights) in stacks.items()}
        yield min(stride, count - start) / count, stack


def depth(stack: Batch) -> int:
    """How many minibatches a stack holds. A model without subsampling has one, which is empty."""
    return max([1, *(len(index) for index, _ in stack.values())])


def unstack(batches: list[tuple[float, Batch]]) -> Iterator[Batch]:
    for _, stack in batches:
        for row in range(depth(stack)):
            yield {name: (index[row], weights[row]) for name, (index, weights) in stack.items()}


def random_batch(structure: Structure) -> Batch:
    """A stack of minibatches. Beside a test on all the readings, a thirtieth of them is cheap."""
    plates, like = structure.subsampled, structure.white(0)
    affordable = max(total // size for total, size in plates.values()) // 30
    count = max(1, min(affordable, READINGS_PER_CALL // sum(size for _, size in plates.values())))
    return {
        name: (torch.randint(total, (count, size), device=like.device), like.new_ones(count, size))
        for name, (total, size) in plates.items()
    }
