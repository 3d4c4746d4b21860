"""What a `fit` has done so far, and its checkpoint."""

import time
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from pyro_opflow.distributions import storage
from pyro_opflow.training.team import Team

SECONDS_BETWEEN_WRITES = 10.0


class Journal:
    """Each lesson's state. All else follows from the `seed`, so a resumed fit works it out again.

    :param job: Tells these data and settings from others.
    """

    def __init__(self, path: Any, job: str, seed: int | None, team: Team) -> None:
        if len(set(team.gather((job, seed)))) > 1:
            raise ValueError("all processes must give fit the same data, settings and seed")
        self.path, self.job = Path(path) if path and not team.rank else None, job
        exists = self.path and self.path.exists()
        saved = team.agree(storage.read(path, "checkpoint") if exists else None)
        saved = saved if saved and saved["lessons"] else None  # An empty one has nothing to lose.
        if saved and (saved["job"] != job or seed not in (None, saved["seed"])):
            raise ValueError(
                f"{path} is the checkpoint of a fit with other data, settings or seed: "
                "delete it, or name another file"
            )
        seed = saved["seed"] if saved else seed
        self.seed = team.agree(int(torch.randint(2**62, ()) if seed is None else seed))
        self.lessons: dict[str, dict[str, Any]] = saved["lessons"] if saved else {}
        self.write()  # A path that cannot be written to should fail now.

    @property
    def steps(self) -> int:
        return sum(state["step"] for state in self.lessons.values())

    def note(self, name: str, state: dict[str, Any]) -> None:
        # Later lessons began where this one stood before.
        self.lessons = dict(takewhile(lambda item: item[0] != name, self.lessons.items()))
        self.lessons[name] = state
        if time.monotonic() - self.written > SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        if self.path:
            contents = {"job": self.job, "seed": self.seed, "lessons": self.lessons}
            storage.write(self.path, contents, "checkpoint")
        self.written = time.monotonic()
