"""Observations, their log likelihoods, and posterior predictions of them."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_opflow.devices import capacity
from pyro_opflow.inference.handlers import Batch, Pointwise
from pyro_opflow.inference.minibatches import partition
from pyro_opflow.inference.target import WORK_PER_CALL, Target, mapped, replaying

Notes = dict[tuple[str, str], Tensor]


def observation_count(target: Target) -> int:
    """How many numbers the model observes, with subsampled plates at their full size."""
    count, plates = 0, target.survey.subsampled
    for site in target.survey.observed.values():
        sizes = [plates[name] for name in site.plates.values() if name in plates]
        count += site.value.numel() * sizes[0][0] // sizes[0][1] if sizes else site.value.numel()
    return count


def pointwise(target: Target, records: Tensor) -> Notes:
    """For ``(draw, value)`` records, a ``(draw, ...)`` tensor for each ArviZ group and site."""
    plates = target.survey.subsampled
    with replaying():
        if not plates:
            return _replay(target, records, {})
        everything = target.survey.all_readings
        pieces = [
            _replay(
                target,
                records,
                {n: (i[row], torch.ones_like(w[row])) for n, (i, w) in stack.items()},
            )
            for _, stack in partition(everything, plates, target.dtype)
            for row in range(len(next(iter(stack.values()))[0]))
        ]
    notes = pieces[0].copy()
    for group, name in notes:
        for dim, plate in target.survey.observed[name].plates.items():
            if plate in plates:
                size, subsample = plates[plate]
                whole = torch.cat([piece.pop((group, name)) for piece in pieces], dim + 1)
                if group == "log_likelihood":
                    whole *= subsample / size  # The plate scaled each term up.
                notes[group, name] = whole.narrow(dim + 1, 0, size)
    return notes


def _replay(target: Target, records: Tensor, batch: Batch) -> Notes:
    def one(record: Tensor) -> Notes:
        with Pointwise(target.survey, batch, target.survey.unpack(record)) as replay:
            target.model()
        return {key: note.detach() for key, note in replay.notes.items()}

    def one_of_many(record: Tensor) -> Notes:
        with _OwnNoise(record):
            return one(record)

    def many(rows: Tensor) -> Notes:
        if target.maps_walkers:
            # Some distributions cannot draw under vmap, though they can be scored.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return mapped(one_of_many, True, randomness="different")(rows)
        return mapped(one, False)(rows)

    width = max(1, capacity(target.device) * WORK_PER_CALL // target.work)
    parts = [many(rows) for rows in records.split(width)]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


class _OwnNoise(TorchFunctionMode):
    """Distributions draw by filling an empty tensor, which vmap allows only if it is mapped."""

    FILLERS = (Tensor.cauchy_, Tensor.exponential_, Tensor.normal_, Tensor.uniform_)

    def __init__(self, like: Tensor) -> None:
        self.like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.FILLERS:
            args = self.like.new_empty(args[0].shape, dtype=args[0].dtype), *args[1:]
        return func(*args, **kwargs or {})
