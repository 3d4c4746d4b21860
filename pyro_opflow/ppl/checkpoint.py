"""A run's state as named tensors, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from pyro_opflow.mcmc.driver import Progress, Run
from pyro_opflow.mcmc.gibbs import Gibbs
from pyro_opflow.mcmc.state import Info, State
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.ppl.target import ModelTarget
from pyro_opflow.ppl.transports import with_surrogate
from pyro_opflow.transport.surrogate import Surrogate

VERSION = 2
TOLERANCE, ROUNDING = 1e-2, 1e-6  # Another machine may round differently.


def save(sampling: Sampling, run: Run) -> dict[str, Tensor]:
    """With the draws, all that `restore` needs."""
    target: Any = run.target
    state = run.state
    if sampling.structure.subsampled:  # SGLD knows only an estimate of the log likelihood.
        state = State.at(target, state.position, state.beta, gradient=False)
    saved = {
        "version": torch.tensor([VERSION]),
        "fingerprint": _fingerprint(state),
        "position": run.state.position,
        "beta": run.state.beta,
        "progress": torch.tensor([*run.progress, isinstance(target.kernel, Gibbs)]),
    }
    for i, leaf in enumerate(tree_leaves(run.tuning)):
        saved[f"tuning_{i}"] = torch.as_tensor(leaf)
    for number, name in enumerate(sampling.structure.latents):
        if surrogate := target.potential.surrogates.get(name):
            saved |= {f"site_{number}_{i}": part for i, part in enumerate(surrogate.parts)}
    return saved


def restore(sampling: Sampling, saved: dict[str, Tensor], draws: tuple[Tensor, Info] | None) -> Run:
    """`draws` are ``(chain, draw, ...)``, as in a result."""
    sampler, potential, walkers = sampling.sampler, sampling.potential, saved["position"].shape[1]
    if saved["position"].shape[2] != sampling.structure.size:
        raise ValueError("resume= holds a run of another model")
    if walkers % sampler.chains or (draws and len(draws[0]) != sampler.chains):
        raise ValueError("resume= holds a run with another number of chains")
    if sampler.walkers not in (None, walkers // sampler.chains):
        raise ValueError("a resumed run keeps its walkers: leave out walkers= or resume=")
    for number, name in enumerate(sampling.structure.latents):
        if parts := [saved[key] for key in sorted(saved) if key.startswith(f"site_{number}_")]:
            potential = with_surrogate(potential, name, Surrogate(*parts))
    *progress, by_element = saved["progress"].tolist()
    target = ModelTarget.of(potential, sampler, walkers, by_element)
    state = State.at(target, saved["position"], saved["beta"], gradient=False)
    before = saved["fingerprint"]
    change = (_fingerprint(state) - before).abs()
    slack = TOLERANCE * before.std(-1) + ROUNDING * before.abs().mean(-1)
    if not change.isfinite().all() or (change.mean(-1) > slack).any():
        raise ValueError("resume= holds a run of another model, or on other data")
    run = Run.of(*target.near(state), sampler)
    leaves, layout = tree_flatten(run.tuning)
    if len(leaves) != sum(key.startswith("tuning_") for key in saved):
        raise ValueError("resume= holds a run with other settings of the sampler")
    for i, leaf in enumerate(leaves):
        leaves[i] = saved[f"tuning_{i}"] if torch.is_tensor(leaf) else saved[f"tuning_{i}"].item()
    length = run.progress.length
    run = run._replace(tuning=layout.unflatten(leaves), progress=Progress(*progress))
    if draws and not run.is_warming_up:
        paths = (part.flatten(0, 1).unflatten(0, (1, walkers, -1)) for part in tree_leaves(draws))
        moves = zip(*(path.unbind(2) for path in paths), strict=True)
        run = run._replace(draws=tuple((values, Info(*info)) for values, *info in moves))
    if not sampler.steps:
        length = min(run.progress.length, max(len(run.draws), length))
    return run.update(length=length, spent=0)


def _fingerprint(state: State) -> Tensor:
    """Each walker's log likelihood and the sum of its values, which other data would change."""
    return torch.cat([state.log_likelihood, state.values.double().nan_to_num(0, 0, 0).sum(-1)])
