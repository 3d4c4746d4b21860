"""What a GPU needs to be kept busy: large batches, few launches, and no waiting for it."""

import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

GPU_CAPACITY = 16
PLAIN_CALLS = 3  # A shape that comes up no more often is not worth recording.


def capacity(device: torch.device) -> int:
    """How many times the CPU's batches `device` takes."""
    return GPU_CAPACITY if device.type == "cuda" else 1


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without waiting for a GPU to finish its work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Recorded:
    """On a GPU, replays `function` and its gradient as CUDA graphs, one for each shape of input.

    A flow is thousands of small operations, which take far longer to launch than to run. The
    function must not read values back, and other tensors that it uses may change only in place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, Any] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        kind = tuple((part.shape, part.requires_grad) for part in inputs)
        self.calls[kind] += inputs[0].is_cuda
        if self.calls[kind] <= PLAIN_CALLS:
            return self.function(*inputs)
        if kind not in self.graphs:
            gc.collect()  # Old graphs sit in cycles, and freeing one would spoil the recording.
            own = tuple(part.detach().clone().requires_grad_(part.requires_grad) for part in inputs)
            self.graphs[kind] = torch.cuda.make_graphed_callables(self.function, own, 1)
        # The next replay overwrites a graph's outputs, and the gradients of its inputs.
        return tree_map(torch.clone, self.graphs[kind](*(_Fresh.apply(part) for part in inputs)))


class _Fresh(torch.autograd.Function):
    """The identity, with a copy for its gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> Tensor:
        return slopes[0].clone()
