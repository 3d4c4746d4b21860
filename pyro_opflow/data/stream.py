"""Examples that stay on disk: a memory map, or a torch `Dataset`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from pyro_opflow.arrays import as_floats

RESIDENT_VALUES = 2**25


class Stream:
    """Hands out random samples that fit in memory.

    :ivar rows: Those that are still to be drawn from.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, IterableDataset):
            raise TypeError("fit reads a Dataset by index, which an IterableDataset does not allow")
        self.source = source
        self.rows = torch.arange(len(self.source), device="cpu")
        first = self.read(self.rows[:1]) if len(self.rows) else []
        # Functions on their own points are small, and are read whole.
        self.count = RESIDENT_VALUES // first.numel() if torch.is_tensor(first) else len(self.rows)

    @staticmethod
    def suits(data: Any) -> bool:
        return isinstance(data, np.memmap | Dataset)

    @property
    def fits(self) -> bool:
        return len(self.source) <= self.count

    def exclude(self, rows: Tensor, groups: Tensor | None) -> None:
        """Never hand out these rows again, or the others of their groups."""
        kinds = torch.arange(len(self.source), device="cpu") if groups is None else groups
        self.rows = self.rows[~torch.isin(kinds[self.rows], kinds[rows])]

    def choose(self, most: int | None = None) -> Tensor:
        turns = torch.randperm(len(self.rows), device="cpu")[: self.count][:most]
        return self.rows[turns].sort().values

    def read(self, rows: Tensor) -> Any:
        if isinstance(self.source, np.memmap):
            return as_floats(self.source[rows.numpy()], "data")
        items = [self.source[row] for row in rows.tolist()]
        # A `TensorDataset` wraps each function in a tuple.
        items = [item[0] if isinstance(item, tuple) and len(item) == 1 else item for item in items]
        return items if not items or isinstance(items[0], tuple) else as_floats(items, "data")
