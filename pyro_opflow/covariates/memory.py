"""What the functions before one say of it: a shift of its mean, and a code for its shape."""

import torch
from torch import Tensor, nn

CODED = 8  # Leading components of the earlier functions, and as many of their effect.


class Memory(nn.Module):
    """A linear autoregression, whose inputs and output are standardised, flat functions.

    :param basis: ``(lag * value, component)``, with the latest function last.
    :param coefficients: ``(component, value)``.
    :param persistence: The share that carries over of what the `basis` misses of the latest.
    :param summary: ``(component, code)``. `span` is the range of the examples' codes.
    """

    tag = "memory"
    basis: Tensor
    coefficients: Tensor
    summary: Tensor
    span: Tensor

    def __init__(
        self, basis: Tensor, coefficients: Tensor, persistence: float, summary: Tensor, span: Tensor
    ) -> None:
        super().__init__()
        self.persistence = persistence
        self.register_buffer("basis", basis)
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("summary", summary)
        self.register_buffer("span", span)

    @property
    def lags(self) -> int:
        return len(self.basis) // self.coefficients.shape[1]

    def forward(self, before: Tensor) -> tuple[Tensor, Tensor]:
        """From ``(..., lag, value)`` to the shift and the code."""
        scores, size = before.flatten(-2) @ self.basis, before.shape[-1]
        missed = before[..., -1, :] - scores @ self.basis[-size:].T
        shift = scores @ self.coefficients + self.persistence * missed
        return shift, torch.clamp(scores @ self.summary, *self.span)
