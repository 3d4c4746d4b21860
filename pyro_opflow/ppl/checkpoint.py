"""A run's state as named tensors, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from pyro_opflow.mcmc.driver import Progress, Run
from pyro_opflow.mcmc.gibbs import Gibbs
from pyro_opflow.mcmc.state import Info, State
from pyro_opflow.ppl.handlers import LogJoint
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.ppl.target import ModelTarget
from pyro_opflow.ppl.transports import with_surrogate
from pyro_opflow.transport.surrogate import Surrogate

VERSION = 2


def save(sampling: Sampling, run: Run) -> dict[str, Tensor]:
    """With the draws, all that `restore` needs."""
    target: Any = run.target
    saved = {
        "version": torch.tensor([VERSION]),
        "fingerprint": _fingerprint(sampling),
        "position": run.state.position,
        "beta": run.state.beta,
        "progress": torch.tensor([*run.progress, isinstance(target.kernel, Gibbs)]),
    }
    saved |= {
        f"tuning_{i}": torch.as_tensor(leaf) for i, leaf in enumerate(tree_leaves(run.tuning))
    }
    for number, name in enumerate(sampling.structure.latents):
        if surrogate := target.potential.surrogates.get(name):
            saved |= {f"site_{number}_{i}": part for i, part in enumerate(surrogate.parts)}
    return saved


def restore(sampling: Sampling, saved: dict[str, Tensor], draws: tuple[Tensor, Info] | None) -> Run:
    """`draws` are ``(chain, draw, ...)``, as in a result."""
    sampler, potential, walkers = sampling.sampler, sampling.potential, saved["position"].shape[1]
    if saved["position"].shape[2] != sampling.structure.size or not torch.allclose(
        saved["fingerprint"], _fingerprint(sampling), rtol=1e-6
    ):
        raise ValueError("resume= holds a run of another model, or on other data")
    if walkers % sampler.chains or (draws and len(draws[0]) != sampler.chains):
        raise ValueError("resume= holds a run with another number of chains")
    if sampler.walkers not in (None, walkers // sampler.chains):
        raise ValueError("a resumed run keeps its walkers: leave out walkers= or resume=")
    for number, name in enumerate(sampling.structure.latents):
        if parts := [saved[key] for key in sorted(saved) if key.startswith(f"site_{number}_")]:
            potential = with_surrogate(potential, name, Surrogate(*parts))
    *progress, by_element = saved["progress"].tolist()
    target = ModelTarget.of(potential, sampler, walkers, by_element)
    target, state = target.near(State.at(target, saved["position"], saved["beta"], gradient=False))
    run = Run.of(target, state, sampler)
    leaves, layout = tree_flatten(run.tuning)
    if len(leaves) != sum(key.startswith("tuning_") for key in saved):
        raise ValueError("resume= holds a run with other settings of the sampler")
    tuning = [saved[f"tuning_{i}"] for i in range(len(leaves))]
    tuning = [
        new if torch.is_tensor(old) else new.item() for old, new in zip(leaves, tuning, strict=True)
    ]
    length = run.progress.length
    run = run._replace(tuning=layout.unflatten(tuning), progress=Progress(*progress)).update(
        spent=0
    )
    if draws and not (run.progress.windows or run.progress.refits):
        values, *info = (
            part.flatten(0, 1).unflatten(0, (1, walkers, -1)).unbind(2)
            for part in (draws[0], *draws[1])
        )
        run = run._replace(
            draws=tuple((own, Info(*rest)) for own, *rest in zip(values, *info, strict=True))
        )
    return run.update(
        length=length if sampler.steps else min(run.progress.length, max(len(run.draws), length))
    )


def _fingerprint(sampling: Sampling) -> Tensor:
    """The sum of the finite terms at a fixed point, which tells one model and data from another."""
    program = sampling.program

    def function(leaf: Tensor, _: slice, stack: Any) -> Any:
        def read(joint: Any) -> Any:
            total = sum(
                term.nan_to_num(0, 0, 0).sum(dtype=torch.float64).to(leaf.device)
                for _, term in joint.terms
            )
            return total + joint.structure.pack(joint.values).nan_to_num(0, 0, 0).sum(), total[None]

        return sampling.potential._run(LogJoint, read, program.point(leaf), stack)

    return program.differentiate(function, program.probe, 1, False)[0].nan_to_num(0)
