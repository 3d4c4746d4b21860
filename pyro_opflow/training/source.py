"""The arguments of `fit`, checked, and the way to more examples if they do not fit in memory."""

import warnings
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.data.stream import Stream
from pyro_opflow.domains.grid import Grid
from pyro_opflow.domains.sizes import check_dense
from pyro_opflow.seeding import seeded
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.material import Material
from pyro_opflow.training.reading import channel_noise, read_examples
from pyro_opflow.training.scaling import Limits, checked_limits
from pyro_opflow.training.validation import MIN_EXAMPLES, group_numbers, kinds_of


class Source:
    """
    :ivar examples: Those in memory: all, or a fixed random sample of a `stream`.
    :ivar kinds: A number for each of them, which dependent ones share.
    """

    def __init__(
        self, data: Any, grid: Grid | None, groups: Any, limits: Limits | None, noise: Any
    ) -> None:
        self.stream = Stream(data) if Stream.suits(data) else None
        if self.stream:
            with seeded(0):
                rows = self.stream.choose()
            examples, labels = self._read(rows, grid), pd.RangeIndex(len(self.stream.rows))
        else:
            examples = read_examples(data, grid)
            rows, labels = torch.arange(len(examples.values), device="cpu"), examples.labels
        self.error = channel_noise(noise, examples)
        self.exact = self.error is not None and not self.error.any()
        self.limits = checked_limits(limits, examples, self.exact)
        self.groups = None if groups is None else group_numbers(groups, labels)
        self.rows, self.examples = rows[examples.counts.cpu() > 0], self._checked(examples)
        own = None if self.groups is None else self.groups[self.rows]
        self.kinds = kinds_of(self.examples.values, own)
        for channel, values in enumerate(self.examples.values.chunk(examples.channel_count, 1)):
            if (~values.isnan()).sum() < MIN_EXAMPLES:
                raise ValueError(f"channel {channel} has fewer than {MIN_EXAMPLES} readings")

    def material(self, dtype: torch.dtype) -> Material:
        material = Material.of(self.examples, self.kinds, self.limits, self.error, dtype)
        if not (stream := self.stream) or stream.fits:
            return material
        held_out = self.rows[material.held_out[: len(self.rows)].cpu()]
        kinds = stream.rows if self.groups is None else self.groups
        stream.rows = stream.rows[~torch.isin(kinds, kinds[held_out])]

        first, spare = self.examples.values, material.held_out[: len(self.rows)]
        # Functions that recur often, such as dry days, are on both sides already.
        unique = first[spare][~_among(first[spare], first[~spare])]

        def read(most: int | None) -> Examples:
            examples = self._read(stream.choose(most), self.examples.grid)
            checked_limits(self.limits, examples, self.exact)
            return self._checked(examples.select(~_among(examples.values, unique)))

        counts = len(stream.rows), *material.counts[1:]
        return replace(material.streaming(read, self.limits), counts=counts)

    def _read(self, rows: Tensor, grid: Grid | None) -> Examples:
        assert self.stream
        return replace(read_examples(self.stream.read(rows), grid), labels=pd.Index(rows.numpy()))

    def _checked(self, examples: Examples) -> Examples:
        if (empty := examples.counts == 0).any():
            warnings.warn(f"left out {int(empty.sum())} examples that hold no value", stacklevel=4)
            examples = examples.select(~empty)
        if not self.exact or examples.scattered or examples.values.isnan().any():
            check_dense(examples.size, "with gaps, noise or scattered readings, fit takes")
        return examples


def _among(functions: Tensor, others: Tensor) -> Tensor:
    """Which `functions` are copies of one of the `others`."""
    kinds = (
        torch.cat([functions, others]).nan_to_num(torch.inf).unique(dim=0, return_inverse=True)[1]
    )
    return torch.isin(*kinds.tensor_split([len(functions)]))
