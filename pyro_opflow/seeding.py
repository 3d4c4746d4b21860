"""Seeds and modes that leave the caller's state alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's random stream and Pyro's stack of handlers are each one for the whole process.
_TURN = threading.RLock()


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Inference mode counts as `no_grad`, as autograd cannot use the tensors that it makes.

    As a decorator it adds a frame, which a warning's `stacklevel` must count.
    """
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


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
