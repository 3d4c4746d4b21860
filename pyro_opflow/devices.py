"""What a GPU needs to be kept busy: large batches, and no waiting for it."""

import torch
from torch import Tensor

GPU_CAPACITY = 16


def capacity(device: torch.device) -> int:
    """How many times the CPU's batches `device` takes."""
    return GPU_CAPACITY if device.type == "cuda" else 1


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without waiting for a GPU to finish its work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def follow(value: Tensor, device: torch.device) -> Tensor:
    """A scalar from the CPU, on `device`. Once broadcast, it would not mix with a GPU's tensors."""
    return value.to(device) if value.is_cpu and not value.ndim else value


def check_float64(device: torch.device) -> None:
    """Covariances are factored, and densities summed, in float64."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        raise ValueError(
            f"the device {device.type!r} has no float64, which pyro_opflow needs: keep the data "
            "and the prior on the CPU, or use CUDA"
        ) from None
