"""Simulation-based calibration (Talts et al., 2018)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.sample import OPTIONS, bind
from pyro_opflow.devices import follow
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.ppl.advice import ConvergenceWarning
from pyro_opflow.ppl.sampling import Sampling
from pyro_opflow.ppl.scoring import innermost
from pyro_opflow.ppl.structure import ModelError
from pyro_opflow.ppl.tracing import trace
from pyro_opflow.seeding import ordinary_tensors, seeded

LEVEL = 0.01


@dataclass(frozen=True)
class Calibration:
    """Where simulated truths fell among their posteriors' draws.

    :ivar ranks: For each latent site, ``(simulation, *shape)`` shares of draws below the truth.
        They are uniform on [0, 1] when sampling is right. A run whose time ended during warm-up
        has none.
    :ivar converged: Whether each simulation's diagnostics passed.
    """

    ranks: dict[str, np.ndarray]
    converged: np.ndarray

    @property
    def p_values(self) -> dict[str, float]:
        """For each site, Kolmogorov-Smirnov tests of bias and of spread, Bonferroni-corrected."""
        from scipy.stats import kstest  # Slow to import.

        tested = {
            name: np.stack([ranks, abs(2 * ranks - 1)], 1).reshape(len(ranks), -1)
            for name, ranks in self.ranks.items()
        }
        tested = {name: own[:, ~np.isnan(own[0])] for name, own in tested.items()}  # Masked cells.
        return {
            name: min(1.0, float(kstest(r, "uniform", axis=0).pvalue.min()) * r.shape[1])
            for name, r in tested.items()
        }

    @property
    def passed(self) -> bool:
        """A right sampler fails one time in a hundred at most."""
        return min(self.p_values.values()) * len(self.ranks) > LEVEL

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {p:.3g}" for name, p in self.p_values.items())
        return (
            f"Calibration {'passed' if self.passed else 'FAILED'}; p-values: {figures}. "
            f"{self.converged.sum()} of {len(self.converged)} runs converged."
        )


@ordinary_tensors()
def calibrate(
    model: Callable[..., Any],
    /,
    *args: Any,
    simulations: int = 100,
    seed: int | None = None,
    progress: bool = True,
    sampler: Sampler | None = None,
    **kwargs: Any,
) -> Calibration:
    """Check `sample` on ``model(*args, **kwargs)``, with data simulated from the model itself.

    The model's own observations give only the shapes. Each simulation costs one `sample`.
    """
    if simulations < 2:
        raise ValueError(f"calibration needs at least 2 simulations, not {simulations}")
    bound = bind(model, args, kwargs, ours=(*OPTIONS, "simulations"))
    sampler = replace(sampler or Sampler(), resume=None)
    ranks: dict[str, list[np.ndarray]] = {}
    converged = []
    with seeded(seed), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The result counts them.
        device = trace(bound).device
        for _ in tqdm(range(simulations), desc="calibrate", disable=not progress):
            with poutine.block(), _Simulate(device) as world:
                bound()
            sampling = Sampling(poutine.condition(bound, world.data), sampler)
            try:
                outcome = sampling.finish_or_raise(sampling.start())
            except TimeoutError:  # It has no draws to rank, and counts as not converged.
                converged.append(False)
                continue
            draws = sampling.structure.unpack(outcome.run.paths()[0].flatten(0, 2))
            for name in sampling.structure.latents:
                below, tied = (
                    r(draws[name], world.truth[name]).double().mean(0) for r in (torch.lt, torch.eq)
                )
                tied = tied.masked_fill(world.truth[name].isnan(), torch.nan)
                ranks.setdefault(name, []).append(
                    (below + tied * torch.rand_like(tied)).numpy(force=True)
                )
            converged.append(bool(outcome.converged))
    if not ranks:
        raise TimeoutError("every run's time ended during warm-up: raise Sampler(seconds=...)")
    return Calibration({name: np.stack(rows) for name, rows in ranks.items()}, np.array(converged))


class _Simulate(Messenger):
    """Draws every site, observed or not, from its distribution."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.truth: dict[str, Tensor] = {}
        self.data: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg) or isinstance(innermost(fn), Delta):
            return
        if isinstance(innermost(fn), Unit) or (torch.as_tensor(msg["scale"]) != 1).any():
            raise ModelError(
                f"site {name!r} is a factor, scaled or subsampled: it cannot be simulated"
            )
        if msg["value"] is None:
            msg["value"] = self.truth[name] = follow(fn.sample(), self.device)
        else:
            shape = torch.broadcast_shapes(msg["value"].shape, fn.shape())
            data = fn.expand(shape[: len(shape) - fn.event_dim]).sample()
            msg["value"] = self.data[name] = data.to(msg["value"].device)
