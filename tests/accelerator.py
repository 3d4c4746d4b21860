"""A stand-in for a GPU: tensors that report another device, and compute on the CPU.

Torch's fake tensors have no values for a sampler to branch on. They can carry real ones along,
but only on a device that exists. So their rule for mixing devices is applied to real tensors.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

# Every build of torch knows this device, and runs its backward passes in the calling thread.
DEVICE = torch.device("lazy", 0)
CPU, aten = torch.device("cpu"), torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
FILLING = aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_


class Misplaced(BaseException):
    """What CUDA refuses. It is no `Exception`, so that no fallback hides it."""


class Remote(torch.Tensor):
    """A tensor on `DEVICE`, whose numbers are those of `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=DEVICE)
        self.local = local
        if local.is_conj():
            torch._C._set_conj(self, True)
        return self

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise Misplaced("a tensor has outlived its device")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        with no_dispatch():
            torch.Tensor.data.__set__(self, other)
        self.local = other.local

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise Misplaced("numpy cannot read a tensor on the device")
        return self.cpu().numpy(force=True)

    def __format__(self, spec):
        return format(self.local, spec)

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"Remote({self.local})"


@contextmanager
def accelerator(float64=True):
    """Within it, `DEVICE` exists. Without `float64` it refuses that type, as Apple's does."""
    # Else `torch.tensor` moves its result where no dispatch mode sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        with (
            # These list the devices that have the kernels. Here the CPU's kernels are run.
            patch("torch.optim.adam._device_dtype_check_for_fused"),
            patch("torch.nn.utils.clip_grad._device_has_foreach_support", return_value=True),
            patch("torch.utils.backend_registration._privateuse1_backend_name", DEVICE.type),
            _Dispatch(float64),
        ):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(False)


class _Dispatch(TorchDispatchMode):
    def __init__(self, float64):
        super().__init__()
        self.float64 = float64

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, {}
        target = kwargs.get("device")
        from_remote = Remote in types
        is_remote = target.type == DEVICE.type if target else from_remote
        if not (from_remote or is_remote):
            return op(*args, **kwargs)

        def unwrap(tensor):
            local = tensor.local if isinstance(tensor, Remote) else tensor
            given[id(local)] = tensor
            return local

        def wrap(local):
            if (tensor := given.get(id(local))) is not None:  # It was changed in place.
                if (tensor.shape, tensor.stride()) != (local.shape, local.stride()):
                    tensor.data = Remote(local)
                return tensor
            if is_remote and local.dtype == torch.float64 and not self.float64:
                raise TypeError("the device does not support float64")
            return Remote(local) if is_remote else local

        inputs = _map(unwrap, args)
        options = {name: _map(unwrap, value) for name, value in kwargs.items()}
        strays = [tensor for tensor in given.values() if not isinstance(tensor, Remote)]
        if from_remote and strays and not _may_mix(op, args, strays):
            shapes = [tuple(tensor.shape) for tensor in strays]
            raise Misplaced(f"{op} mixes the device's tensors with the CPU's, of shapes {shapes}")
        return _map(wrap, op(*inputs, **(options | {"device": CPU} if target else options)))


def _may_mix(op, args, strays):
    """CUDA takes copies and indices from the CPU, and scalars where it works value by value."""
    kind = op.overloadpacket
    if kind is aten.copy_:
        return True
    if kind in INDEXING:
        values = args[2] if kind is not aten.index else args[0]
        return isinstance(args[0], Remote) and (isinstance(values, Remote) or not values.ndim)
    if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu:
        return False
    by_value = torch.Tag.pointwise in op.tags or kind in (*FILLING, aten.floor_divide)
    return by_value and not any(tensor.ndim for tensor in strays)


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, part) for part in value) if value else value
    return function(value) if isinstance(value, torch.Tensor) else value
