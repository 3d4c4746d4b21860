"""The posterior of any Pyro model."""

import inspect
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pyro_opflow.api.results import Groups, container, groups_of, resume
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.seeding import ordinary_tensors, seeded

OPTIONS = "seed", "progress", "sampler"


@ordinary_tensors()
def sample(
    model: Callable[..., Any],
    /,
    *args: Any,
    seed: int | None = None,
    progress: bool = True,
    sampler: Sampler | None = None,
    **kwargs: Any,
) -> Any:
    """Sample the continuous latent sites of ``model(*args, **kwargs)``, written for one draw.

    Sampling goes on until the diagnostics pass. If its budget ends first, or it is interrupted,
    it returns the draws so far with a `ConvergenceWarning` that names the site.

    :return: ArviZ's container. Each latent and deterministic site keeps its name in `posterior`.
    """
    return container(sample_groups(bind(model, args, kwargs), seed, progress, sampler))


def bind(
    model: Callable[..., Any], args: tuple, kwargs: dict[str, Any], ours: tuple[str, ...] = OPTIONS
) -> Callable[[], Any]:
    """`model` with its arguments, none of which may be named like ours."""
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    bound = getattr(model, "keywords", {})
    for name in ours:
        if name in parameters and name not in bound:
            raise TypeError(
                f"the model's argument {name!r} clashes with the sampler's: rename it, or bind it "
                f"first with functools.partial(model, {name}=...)"
            )
    # Autograd cannot use a tensor that was made in inference mode.
    args = tuple(map(_ordinary, args))
    return partial(model, *args, **{name: _ordinary(value) for name, value in kwargs.items()})


def _ordinary(value: Any) -> Any:
    if not any(isinstance(leaf, Tensor) and leaf.is_inference() for leaf in tree_leaves(value)):
        return value
    return tree_map_only(Tensor, Tensor.clone, value)


def checked(sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler | None):
        raise TypeError(f"sampler must be a Sampler, not {type(sampler).__name__}")
    return sampler or Sampler()


def sample_groups(
    model: Callable[[], Any], seed: int | None, progress: bool, sampler: Sampler | None
) -> Groups:
    sampler = checked(sampler)
    # A resumed run must not replay its seed's noise.
    resumed = getattr(sampler.resume, "sampler_state", None)
    if seed is not None and resumed is not None:
        seed += zlib.crc32(resumed["position"].values.tobytes())
    with seeded(seed):
        sampling = Sampling(model, sampler)
        run = sampling.start() if sampler.resume is None else resume(sampling, sampler.resume)
        return groups_of(sampling, sampling.finish(run, progress))
