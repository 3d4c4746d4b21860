"""Numbers in the containers that users hold them in."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_opflow.devices import check_float64


class DomainError(ValueError, ArithmeticError):
    """A value outside a function's domain. To a sampler it is a point of no density."""


def as_floats(values: Any, what: str) -> Tensor:
    """`values` as a floating tensor that keeps their precision, with NaN where one is missing."""
    if isinstance(values, Tensor):
        check_float64(values.device)
        if values.is_complex():
            raise ValueError(f"{what} must be real, not complex")
        if values.is_inference() and not torch.is_inference_mode_enabled():
            values = values.clone()  # Autograd cannot use the original.
        return values if values.is_floating_point() else values.double()
    try:
        if tensors := tensors_in(values):  # They may be latent, so numpy must not see them.
            return torch.stack([as_floats(part, what).to(tensors[0].device) for part in values])
        array: Any = np.ma.asarray(
            values if isinstance(values, list | tuple) else np.asanyarray(values)
        )
        if array.dtype.kind in "cmM":
            raise TypeError(f"found {array.dtype}")
        if array.dtype == object:
            array = np.ma.where(pd.isna(array.data), np.nan, array)
        array = array.astype(np.float32 if array.dtype == np.float32 else np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{what} must be real numbers in rows of one length: {error}") from None
    return torch.from_numpy(array.filled(np.nan))


def tensors_in(values: Any) -> list[Tensor]:
    if not isinstance(values, list | tuple):
        return [values] if isinstance(values, Tensor) else []
    nested = any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, values)))
    return [tensor for part in values for tensor in tensors_in(part)] if nested else []


def first_index(mask: Tensor) -> tuple[int, ...]:
    """Where `mask` is first true, for error messages."""
    return tuple(mask.nonzero()[0].tolist())
