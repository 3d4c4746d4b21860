"""Seeds that leave the caller's random state alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's random stream and Pyro's stack of handlers are each one for the whole process.
_TURN = threading.RLock()


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run on a private random stream, and one thread at a time.

    Without a seed, one is drawn from torch's own stream.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _TURN:
        seed = int(torch.randint(2**62, (), device="cpu") if seed is None else seed)
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            yield
