"""The mode of a model's density over its sites' own values."""

import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.inference.advice import ConvergenceWarning
from pyro_opflow.inference.langevin import Walkers
from pyro_opflow.inference.minibatches import read_chosen
from pyro_opflow.inference.sites import ModelError
from pyro_opflow.inference.target import Target

STARTS, DRAWS_PER_START = 8, 32
SHARED_STEPS, MAX_STEPS, MEMORY = 40, 500, 40
SLACK = 0.05  # Nats.
WALL = 1e6  # How much worse than the start a point of no density counts as.


def find_mode(target: Target) -> Walkers:
    """One walker. The best few prior draws climb side by side, and then the best alone."""
    density = target.density
    if plates := target.survey.all_readings:
        density = partial(read_chosen, target, target.density, plates)  # type: ignore[assignment]

    def best(position: Tensor, count: int) -> Tensor:
        heights = density(position).excess[0]
        if not heights.isfinite().any():
            raise ModelError("the model's log density is finite at none of the starting points")
        return position[:, heights.topk(min(count, int(heights.isfinite().sum()))).indices]

    def climb(start: Tensor, steps: int) -> tuple[Tensor, bool]:
        from scipy.optimize import minimize  # Slow to import.

        first = float(density(start).excess.sum())

        def depth(flat: np.ndarray) -> tuple[float, np.ndarray]:
            walkers = density(torch.from_numpy(flat).to(start).view(start.shape))
            if not walkers.excess.isfinite().all():
                return WALL, np.zeros_like(flat)
            slope = walkers.gradient.double().flatten().numpy(force=True)
            return first - float(walkers.excess.sum()), -slope

        options = {"maxiter": steps, "maxcor": MEMORY, "ftol": 0, "gtol": 1e-4, "maxls": 40}
        flat = start.double().flatten().numpy(force=True)
        found = minimize(depth, flat, method="L-BFGS-B", jac=True, options=options)
        left = found.jac @ found.hess_inv.matvec(found.jac) / 2  # By the search's own curvature.
        return torch.from_numpy(found.x).to(start).view(start.shape), left < SLACK

    count = STARTS if target.maps_walkers and not plates else 2
    starts = best(target.white(1, count * (1 if plates else DRAWS_PER_START)), count)
    position, settled = climb(best(climb(starts, SHARED_STEPS)[0], 1), MAX_STEPS)
    if not settled:
        warnings.warn(
            "the density was still rising where the search ended, so it may have no mode, as when "
            "a latent scale can shrink to nothing or a function can lie on a limit. `sample` "
            "needs none",
            ConvergenceWarning,
            stacklevel=3,
        )
    return density(position)
