"""What a user may say about learning."""

import math
from dataclasses import dataclass
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a long `fit` is run. None of these is needed for a good prior.

    :param seconds: A time limit for the networks' training, counted from the start of `fit`.
    :param checkpoint: A file that progress is written to. A `fit` that finds it carries on from it.
    :param distributed: Share each batch between the processes of `torch.distributed`'s default
        group. All must make the same call, and all get the same prior.
    """

    seconds: float | None = None
    checkpoint: str | PathLike | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise ValueError(f"seconds must be positive and finite; got {self.seconds}")
