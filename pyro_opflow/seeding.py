"""Seeds that leave the caller's random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run on a private random stream. Without a seed, one is drawn from torch's own stream."""
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(int(seed))
        if gpus:
            torch.cuda.manual_seed_all(int(seed))
        yield
