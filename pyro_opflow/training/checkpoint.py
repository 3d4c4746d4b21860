"""What a `fit` has done so far, and its checkpoint."""

import time
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from pyro_opflow.priors import storage
from pyro_opflow.training.processes import ProcessGroup

SECONDS_BETWEEN_WRITES = 10.0


class Checkpoint:
    """Each objective's state. The rest follows from the `seed`, so a resumed fit repeats it.

    :param job: Tells these data and settings from others.
    """

    def __init__(self, path: Any, job: str, seed: int | None, group: ProcessGroup) -> None:
        if len(set(group.gather((job, seed)))) > 1:
            raise ValueError("all processes must give fit the same data, settings and seed")
        self.path, self.job = Path(path) if path and not group.rank else None, job
        exists = self.path and self.path.exists()
        saved = group.agree(storage.read(path, "checkpoint") if exists else None)
        saved = saved if saved and saved["states"] else None  # An empty one has nothing to lose.
        if saved and (saved["job"] != job or seed not in (None, saved["seed"])):
            raise ValueError(
                f"{path} is the checkpoint of a fit with other data, settings or seed: "
                "delete it, or name another file"
            )
        seed = saved["seed"] if saved else seed
        self.seed = group.agree(int(torch.randint(2**62, ()) if seed is None else seed))
        self.states: dict[str, dict[str, Any]] = saved["states"] if saved else {}
        self.write()  # A path that cannot be written to should fail now.

    @property
    def steps(self) -> int:
        return sum(state["step"] for state in self.states.values())

    def note(self, name: str, state: dict[str, Any]) -> None:
        # Later objectives began where this one stood before.
        self.states = dict(takewhile(lambda item: item[0] != name, self.states.items()))
        self.states[name] = state
        if time.monotonic() - self.written > SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        if self.path:
            contents = {"job": self.job, "seed": self.seed, "states": self.states}
            storage.write(self.path, contents, "checkpoint")
        self.written = time.monotonic()
