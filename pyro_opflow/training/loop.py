"""Gradient descent that stops by itself, and can be cut short and resumed."""

import copy
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pyro_opflow.seeding import seeded
from pyro_opflow.training.checkpoint import Checkpoint
from pyro_opflow.training.processes import ProcessGroup
from pyro_opflow.training.progress import Progress

ROUND, PATIENCE = 25, 10  # Steps between validations, and rounds without gain before stopping.
TOLERANCE = 1e-4  # nats per value
AVERAGING = 0.995
INTERRUPT = "an interrupt"
ADAMW = partial(torch.optim.AdamW, fused=True)

Batch = Sequence[Tensor]  # Each with one row for each function.


@dataclass(frozen=True)
class Objective:
    """
    :ivar batches: Draws that many.
    :ivar validate: The held-out loss. Without it, all `steps` are taken.
    :ivar time_share: How much of the time that is left it may take.
    """

    name: str
    loss: Callable[[Any, Batch], Tensor]
    batches: Callable[[int], Iterable[Batch]]
    validate: Callable[[Any], float] | None
    steps: int
    rate: float
    weight_decay: float
    time_share: float = 1.0
    optimiser: Callable[..., torch.optim.Optimizer] = ADAMW


class Trainer:
    """Minimises objectives until the `deadline` or an interrupt.

    :ivar ended_by: What cut an objective short, if anything did.
    :ivar stopped: Whether that ends all the training.
    :ivar stage: Tells apart the objectives of different flows, which have the same names.
    """

    def __init__(self, checkpoint: Checkpoint, group: ProcessGroup, deadline: float) -> None:
        self.checkpoint, self.group, self.deadline = checkpoint, group, deadline
        self.ended_by, self.stopped, self.stage = "", False, ""
        self.progress = Progress()

    def seeded(self, *names: object) -> AbstractContextManager:
        """A random stream of its own, which does not depend on what was done or skipped before."""
        return seeded((self.checkpoint.seed + zlib.crc32(repr(names).encode())) % 2**63)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self.group.size > 1:  # The others are at other steps, and would wait for ever.
                raise
            self.ended_by, self.stopped = INTERRUPT, True

    def minimise(self, module: nn.Module, objective: Objective) -> int:
        """Leave `module` at the running average of weights that validated best; return its step."""
        descent, began = _Descent(module, objective, self.group), time.monotonic()
        descent.restore(self.checkpoint.states.get(self.stage + objective.name))
        seconds = objective.time_share * (self.deadline - began)

        def share_of_time() -> float:
            if seconds == math.inf:
                return 0.0
            return self.group.agree((time.monotonic() - began) / max(seconds, 1e-9))

        with self.interruptible():
            while not (descent.finished or self.stopped):
                with self.seeded(objective.name, descent.step):
                    whole = descent.take_round(share_of_time)
                if not whole:
                    self.ended_by, self.stopped = "its time limit", objective.time_share == 1
                    break
                self.checkpoint.note(self.stage + objective.name, descent.state())
                self.progress.reach(descent.step / objective.steps)
        module.zero_grad()
        module.load_state_dict(descent.best_weights)
        return descent.best_step


class _Descent:
    """An optimiser on a module, with a running average of its weights."""

    COUNTERS = "step", "best_step", "last_gain", "best", "to_beat"

    def __init__(self, module: nn.Module, objective: Objective, group: ProcessGroup) -> None:
        self.module, self.average, self.objective, self.group = (
            module,
            copy.deepcopy(module).eval(),
            objective,
            group,
        )
        self.optimiser = objective.optimiser(
            module.parameters(), objective.rate, weight_decay=objective.weight_decay
        )
        self.step = self.best_step = self.last_gain = 0
        self.best = self.to_beat = self._score()
        self.best_weights = copy.deepcopy(module.state_dict())

    @property
    def finished(self) -> bool:
        stalled = self.step - self.last_gain >= max(PATIENCE * ROUND, self.last_gain // 2)
        return stalled or self.step >= self.objective.steps

    def take_round(self, share_of_time: Callable[[], float]) -> bool:
        """Whether there was time for all of it."""
        weights, averaged = list(self.module.parameters()), list(self.average.parameters())
        for batch in self.objective.batches(min(ROUND, self.objective.steps - self.step)):
            if (elapsed := share_of_time()) >= 1:
                break
            self.step += 1
            done = max(self.step / self.objective.steps, elapsed)
            self.optimiser.param_groups[0]["lr"] = self.objective.rate * min(1, 2 - 2 * done)
            self.optimiser.zero_grad()
            own, share = self.group.share(batch)
            (share * self.objective.loss(self.module, own)).backward()
            self.group.add_gradients(weights)
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            self.optimiser.step()
            decay = min(AVERAGING, 1 - 3 / (self.step + 2))
            get_ema_multi_avg_fn(decay)(averaged, weights, None)
        score = self._score()
        if score < self.best:
            self.best_weights = copy.deepcopy(self.average.state_dict())
            self.best, self.best_step = score, self.step
        if score < self.to_beat - TOLERANCE:
            self.to_beat, self.last_gain = score, self.step
        return elapsed < 1

    @torch.no_grad()
    def _score(self) -> float:
        validate = self.objective.validate
        return self.group.agree(validate(self.average)) if validate else -self.step

    def state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.COUNTERS}
        moments = {str(key): value for key, value in self.optimiser.state_dict()["state"].items()}
        weights = [[p.detach() for p in m.parameters()] for m in (self.module, self.average)]
        best = {name: self.best_weights[name] for name, _ in self.module.named_parameters()}
        running = {} if self.finished else copy.deepcopy({"weights": weights, "moments": moments})
        return state | running | {"best_weights": best}

    @torch.no_grad()
    def restore(self, state: dict[str, Any] | None) -> None:
        if not state:
            return
        vars(self).update({name: state[name] for name in self.COUNTERS})
        self.best_weights |= state["best_weights"]
        if not self.finished:
            for module, saved in zip((self.module, self.average), state["weights"], strict=True):
                for weight, value in zip(module.parameters(), saved, strict=True):
                    weight.copy_(value)
            moments = {int(key): value for key, value in copy.deepcopy(state["moments"]).items()}
            self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
