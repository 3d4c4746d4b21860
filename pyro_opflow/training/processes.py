"""The processes that train together. One alone is a group too."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


class ProcessGroup:
    """All draw the same batches and keep the same weights. Each finds its share of a gradient."""

    def __init__(self, several: bool) -> None:
        if several and not distributed.is_initialized():
            raise ValueError("distributed=True needs torch.distributed.init_process_group() first")
        self.rank = distributed.get_rank() if several else 0
        self.size = distributed.get_world_size() if several else 1

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The first process's, as clocks and rounding differ between machines."""
        return self.gather(value)[0]

    def share(self, batch: Sequence[Tensor]) -> tuple[list[Tensor], float]:
        """This process's rows of a batch, and their weight."""
        count = len(range(self.rank, len(batch[0]), self.size))
        rows = slice(self.rank, None, self.size) if count else slice(2)
        return [part[rows] for part in batch], count / len(batch[0])

    def add_gradients(self, weights: Sequence[Tensor]) -> None:
        if self.size > 1:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total)
            for gradient, part in zip(
                gradients, total.split([s.numel() for s in gradients]), strict=True
            ):
                gradient.copy_(part.view_as(gradient))
