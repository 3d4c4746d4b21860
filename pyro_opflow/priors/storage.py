"""The file format: safetensors, with a JSON description that names each layer.

A module is described by its `tag`, which never changes; by its constructor's arguments, which it
keeps as attributes of the same names; and by its other parameters and buffers. Any change to these
needs a new format version, with its step in `migration`.
"""

import hashlib
import inspect
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pyro_opflow.domains.domain import Domain
from pyro_opflow.domains.notes import notes_of, rebuilt
from pyro_opflow.priors.migration import MIGRATIONS
from pyro_opflow.seeding import seeded

VERSION = 1 + len(MIGRATIONS)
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


def read(path: str | os.PathLike, kind: str, modules: Sequence[Any] = ()) -> dict[str, Any]:
    """What `write` wrote, in today's format. Only the classes in `modules` are built."""
    Path(path).open("rb").close()  # Python names a missing or unreadable file better.
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved {kind}: {error}") from None
    if metadata.get("format") != f"pyro_opflow {kind}":
        raise ValueError(f"{path} is not a {kind} saved by pyro_opflow")
    if (version := metadata.get("version", "")) not in [str(n + 1) for n in range(VERSION)]:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}: upgrade pyro_opflow"
        )
    steps = MIGRATIONS[int(version) - 1 :]
    if steps and kind != "prior":
        raise ValueError(
            f"{path} is a {kind} of format version {version}, which this release cannot carry on "
            "from. It is unharmed: name another file, or finish with the release that wrote it"
        )
    if metadata.get("sha256") != _digest(metadata.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        description = json.loads(metadata["description"])
        for migrate in steps:
            description = migrate(description)
        with seeded(0):  # Constructors draw initial weights.
            return _build(description, tensors, {module.tag: module for module in modules})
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
    if isinstance(item, list | tuple | nn.ModuleList):
        return [_describe(value, tensors) for value in item]
    if isinstance(item, nn.Module):
        if "tag" not in vars(type(item)) or not type(item).__module__.startswith("pyro_opflow."):
            raise TypeError(
                f"a flow that holds a {type(item).__name__} cannot be saved, as loading runs no "
                "code: keep its transform's state_dict"
            )
        arguments = {name: getattr(item, name) for name in inspect.signature(type(item)).parameters}
        parts = [_describe(part, tensors) for part in (arguments, _state(item, arguments))]
        return {"module": [item.tag, *parts]}
    if isinstance(item, Domain):
        axes = [(axis.dtype.str, axis.tolist()) for axis in item.coords]
        return {"grid": [item.names, axes, notes_of(item)]}
    if isinstance(item, torch.dtype):
        return {"dtype": str(item)}
    if isinstance(item, dict):
        return {"dict": {key: _describe(value, tensors) for key, value in item.items()}}
    return item


def _state(module: nn.Module, arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {k: v for k, v in module.state_dict().items() if k.split(".")[0] not in arguments}


def _build(item: Any, tensors: dict[str, Tensor], modules: dict[str, Any]) -> Any:
    match item:
        case {"tensor": name}:
            return tensors[name]
        case {"module": [tag, *parts]}:
            arguments, state = _build(parts, tensors, modules)
            module = modules[tag](**arguments)
            if odd := state.keys() ^ _state(module, arguments).keys():
                raise KeyError(f"the weights {sorted(odd)} of a {tag}")
            module.load_state_dict(state, strict=False, assign=True)
            return module
        case {"grid": [names, axes, notes]}:
            return rebuilt([np.array(axis, kind) for kind, axis in axes], names, **notes)
        case {"dtype": name}:
            return DTYPES[name]
        case {"dict": entries}:
            return {key: _build(value, tensors, modules) for key, value in entries.items()}
        case list():
            return [_build(value, tensors, modules) for value in item]
    return item
