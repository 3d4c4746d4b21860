"""The file format: safetensors, with a JSON description that names each layer.

A module is described by its class and its constructor's arguments, which it keeps as attributes
of the same names, and by its parameters and buffers. Only the classes in `MODULES` are ever built.
"""

import hashlib
import inspect
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pyro_opflow.domain.grid import Grid
from pyro_opflow.flow.conditioners import LevelConditioner, Unconditional
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.fourier import FourierOperator
from pyro_opflow.flow.layers import ActNorm, Colour, Confine, Rescale
from pyro_opflow.flow.operator import NeuralOperator
from pyro_opflow.flow.partitions import ChannelHalves, Checkerboard, OperatorConditioner
from pyro_opflow.flow.sparse import SparseFactor
from pyro_opflow.flow.warp import Warp
from pyro_opflow.seeding import seeded

VERSION = 1
MODULES = {
    module.__name__: module
    for module in (
        *(ActNorm, Colour, Confine, Coupling, Rescale, Warp, DenseFactor, SparseFactor),
        *(LevelConditioner, NeuralOperator, Unconditional),
        *(OperatorConditioner, FourierOperator, Checkerboard, ChannelHalves),
    )
}
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}


def write(path: str | os.PathLike, contents: dict[str, Any], kind: str = "prior") -> None:
    tensors: dict[str, Tensor] = {}
    description = json.dumps(_describe(contents, tensors))
    metadata = {
        "format": f"pyro_opflow {kind}",
        "version": str(VERSION),
        "description": description,
        "sha256": _digest(description, tensors),
    }
    path = Path(path).resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike, kind: str = "prior") -> dict[str, Any]:
    Path(path).open("rb").close()  # Python names a missing or unreadable file better.
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved {kind}: {error}") from None
    if metadata.get("format") != f"pyro_opflow {kind}":
        raise ValueError(f"{path} is not a {kind} saved by pyro_opflow")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, and this release reads "
            f"version {VERSION}: upgrade pyro_opflow"
        )
    if metadata.get("sha256") != _digest(metadata.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        with seeded(0):  # Constructors draw initial weights.
            return _build(json.loads(metadata["description"]), tensors)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} describes no {kind} that this release knows: {error!r}") from None


def _digest(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()


def _describe(item: Any, tensors: dict[str, Tensor]) -> Any:
    """`item` as JSON. Its tensors are added to `tensors`, and named in their place."""
    if isinstance(item, Tensor):
        name = str(len(tensors))
        tensors[name] = item.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(item, nn.Module):
        if MODULES.get(type(item).__name__) is not type(item):
            raise TypeError(
                f"a flow that holds a {type(item).__name__} cannot be saved, as loading runs no "
                "code: keep its transform's state_dict"
            )
        arguments = {name: getattr(item, name) for name in inspect.signature(type(item)).parameters}
        state = {k: v for k, v in item.state_dict().items() if k.split(".")[0] not in arguments}
        parts = [_describe(part, tensors) for part in (arguments, state)]
        return {"module": [type(item).__name__, *parts]}
    if isinstance(item, Grid):
        axes = [(axis.dtype.str, axis.tolist()) for axis in item.coords]
        return {"grid": [item.names, axes, item.zoned]}
    if isinstance(item, torch.dtype):
        return {"dtype": str(item)}
    if isinstance(item, dict):
        return {"dict": {key: _describe(value, tensors) for key, value in item.items()}}
    if isinstance(item, list | tuple):
        return [_describe(value, tensors) for value in item]
    return item


def _build(item: Any, tensors: dict[str, Tensor]) -> Any:
    match item:
        case {"tensor": name}:
            return tensors[name]
        case {"module": [name, arguments, state]}:
            module = MODULES[name](**_build(arguments, tensors))
            module.load_state_dict(_build(state, tensors), strict=False, assign=True)
            return module
        case {"grid": [names, axes, zoned]}:
            grid = Grid.from_coords(*(np.array(axis, kind) for kind, axis in axes), names=names)
            grid.zoned = tuple(zoned)
            return grid
        case {"dtype": name}:
            return DTYPES[name]
        case {"dict": entries}:
            return {key: _build(value, tensors) for key, value in entries.items()}
        case list():
            return [_build(value, tensors) for value in item]
    return item
