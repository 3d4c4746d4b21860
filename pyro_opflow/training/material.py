"""What every architecture learns from: complete examples, free of their limits, and split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_opflow.flows.limits import Confine
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.gaps import complete
from pyro_opflow.training.scaling import confinement, scale_and_noise
from pyro_opflow.training.validation import hold_out


@dataclass(frozen=True)
class Material:
    """A gappy example may appear several times over, each time filled in by another draw.

    :ivar seen: A mask of the values that were read.
    :ivar counts: Of examples to learn from, of those held out, and of values never seen.
    :ivar error: The sd of each channel's measurement error.
    :ivar scale: With `noise`, as `scale_and_noise` gives them.
    :ivar more: For data that do not fit in memory, draws other `values` and `seen` to learn from:
        as many as are asked for, or as fit.
    """

    examples: Examples
    seen: Tensor
    kinds: Tensor
    held_out: Tensor
    counts: tuple[int, int, int]
    error: Tensor
    scale: Tensor
    noise: Tensor
    confine: Confine | None
    dtype: torch.dtype
    more: Callable[[int | None], tuple[Tensor, Tensor]] | None = None

    @classmethod
    def of(
        cls,
        examples: Examples,
        kinds: Tensor,
        limits: tuple[float, float],
        error: Tensor | None,
        dtype: torch.dtype,
    ) -> Material:
        """`error` may be None, to infer it."""
        held_out, seen = hold_out(kinds), ~examples.values.isnan()
        counts = int((~held_out).sum()), int(held_out.sum()), int((~seen.any(0)).sum())
        examples, error = _completed(examples, error, held_out, limits)
        copies = len(examples.values) // len(seen)
        seen, kinds, held_out = (torch.cat([part] * copies) for part in (seen, kinds, held_out))
        scale, noise = scale_and_noise(examples, dtype)
        confine = confinement(*limits, scale * noise)
        examples = replace(examples, values=_freed(examples.values, confine))
        return cls(examples, seen, kinds, held_out, counts, error, scale, noise, confine, dtype)

    def streaming(
        self, read: Callable[[int | None], Examples], limits: tuple[float, float]
    ) -> Material:
        def more(most: int | None) -> tuple[Tensor, Tensor]:
            examples = read(most)
            seen, spare = ~examples.values.isnan(), hold_out(torch.arange(len(examples.values)))
            values = _completed(examples, self.error, spare.to(seen), limits)[0].values
            return _freed(values, self.confine), torch.cat([seen] * (len(values) // len(seen)))

        return replace(self, more=more)


def _completed(
    examples: Examples, error: Tensor | None, held_out: Tensor, limits: tuple[float, float]
) -> tuple[Examples, Tensor]:
    exact = error is not None and not error.any()
    if error is not None and exact and not examples.scattered and not examples.values.isnan().any():
        return examples, error
    copies, error = complete(examples, error, held_out)
    return replace(examples, values=copies.flatten(0, 1).clamp(*limits), scattered=None), error


def _freed(values: Tensor, confine: Confine | None) -> Tensor:
    if confine is None:
        return values
    return torch.cat([confine.free(v.double()) for v in values.split(256)])
