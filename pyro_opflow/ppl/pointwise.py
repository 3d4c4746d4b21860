"""Observations, their log likelihoods, and posterior predictions of them."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_opflow.devices import capacity
from pyro_opflow.ppl.handlers import Batch, Replay
from pyro_opflow.ppl.minibatches import unstack
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.program import WORK_PER_CALL, mapped
from pyro_opflow.ppl.scoring import unmasked
from pyro_opflow.ppl.structure import Structure, replaying
from pyro_opflow.priors.errors import CorrelatedNormal

Notes = dict[tuple[str, str], Tensor]


def observation_count(structure: Structure) -> int:
    """How many numbers the model observes, with subsampled plates at their full size."""
    count, plates = 0, structure.subsampled
    for site in structure.observed.values():
        sizes = [plates[name] for name in site.plates.values() if name in plates]
        count += site.value.numel() * sizes[0][0] // sizes[0][1] if sizes else site.value.numel()
    return count


def pointwise(potential: ModelPotential, draws: Tensor) -> Notes:
    """For ``(draw, value)`` draws, a ``(draw, ...)`` tensor for each ArviZ group and site."""
    structure = potential.structure
    with replaying():
        if not structure.subsampled:
            return _replay(potential, draws, {})
        pieces = [
            _replay(potential, draws, {n: (i, torch.ones_like(w)) for n, (i, w) in batch.items()})
            for batch in unstack(potential.program.batches)
        ]
    notes = pieces[0].copy()
    for group, name in notes:
        for dim, plate in structure.observed[name].plates.items():
            if plate in structure.subsampled:
                size, subsample = structure.subsampled[plate]
                whole = torch.cat([piece.pop((group, name)) for piece in pieces], dim + 1)
                if group == "log_likelihood":
                    whole *= subsample / size  # The plate scaled each term up.
                notes[group, name] = whole.narrow(dim + 1, 0, size)
    return notes


def _replay(potential: ModelPotential, draws: Tensor, batch: Batch) -> Notes:
    program = potential.program

    def one(draw: Tensor) -> Notes:
        with _Pointwise(program.structure, program.structure.unpack(draw), batch) as replay:
            program.model()
        return {key: note.detach() for key, note in replay.notes.items()}

    def one_of_many(draw: Tensor) -> Notes:
        with _OwnNoise(draw):
            return one(draw)

    def many(rows: Tensor) -> Notes:
        if program.maps_walkers:
            # Some distributions cannot draw under vmap, though they can be scored.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop|An output with one")
                return mapped(one_of_many, True, randomness="different")(rows)
        return mapped(one, False)(rows)

    width = max(1, capacity(draws.device) * WORK_PER_CALL // potential.work)
    parts = [many(rows) for rows in draws.split(width)]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


class _Pointwise(Replay):
    """Replays a draw, and notes each observation, its log likelihood and a prediction of it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.notes: Notes = {}

    def latent(self, msg: Any) -> Tensor:
        return self.point[msg["name"]]

    def given(self, msg: Any) -> None:
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        if name not in self.structure.observed:
            return
        log_prob = self.log_prob(msg, value)
        shape, counted = log_prob.shape, unmasked(fn, msg["mask"]).to(log_prob.device)
        if isinstance(fn, CorrelatedNormal):
            log_prob = fn.given_the_rest(value)
        self.notes["log_likelihood", name] = log_prob
        self.notes["observed_data", name] = value.expand(shape + fn.event_shape)
        counted = counted if fn.event_shape else counted & ~value.isnan()
        self.notes["counted", name] = counted.expand(log_prob.shape)
        with contextlib.suppress(NotImplementedError):  # A likelihood need not be able to draw.
            self.notes["posterior_predictive", name] = fn.expand(shape).sample()


class _OwnNoise(TorchFunctionMode):
    """Distributions draw by filling an empty tensor, which vmap allows only if it is mapped."""

    FILLERS = (Tensor.cauchy_, Tensor.exponential_, Tensor.normal_, Tensor.uniform_)

    def __init__(self, like: Tensor) -> None:
        self.like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.FILLERS:
            args = self.like.new_empty(args[0].shape).to(args[0]), *args[1:]
        return func(*args, **kwargs or {})
