"""The mode of a model's density over its sites' own values."""

import warnings

import numpy as np
import torch
from torch import Tensor

from pyro_opflow.ppl.advice import ConvergenceWarning, no_start
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.structure import ModelError

STARTS, DRAWS_PER_START = 8, 32
SHARED_STEPS, MAX_STEPS, MEMORY = 40, 500, 40
SLACK = 0.05  # Nats.
WALL = 1e6  # How much worse than the start a point of no density counts as.


def find_mode(potential: ModelPotential) -> tuple[Tensor, Tensor]:
    """A position and its values. The best few draws climb side by side, then the best alone."""
    density, structure = potential.density, potential.structure

    def best(position: Tensor, count: int) -> Tensor:
        log_densities = density(position)[0].nan_to_num(*[-torch.inf] * 3)
        if not log_densities.isfinite().any():
            raise ModelError(no_start(potential))
        return position[log_densities.topk(min(count, int(log_densities.isfinite().sum()))).indices]

    def climb(start: Tensor, steps: int) -> tuple[Tensor, bool]:
        from scipy.optimize import minimize  # Slow to import.

        first = float(density(start)[0].sum())

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            log_densities, gradient, _ = density(torch.from_numpy(flat).to(start).view(start.shape))
            if gradient is None or not log_densities.isfinite().all():
                return WALL, np.zeros_like(flat)
            flat_gradient = gradient.nan_to_num(0, 0, 0).double().flatten().numpy(force=True)
            return first - float(log_densities.sum()), -flat_gradient

        options = {"maxiter": steps, "maxcor": MEMORY, "ftol": 0, "gtol": 1e-4, "maxls": 40}
        flat = start.double().flatten().numpy(force=True)
        found = minimize(loss, flat, method="L-BFGS-B", jac=True, options=options)
        left = found.jac @ found.hess_inv.matvec(found.jac) / 2  # By the search's own curvature.
        return torch.from_numpy(found.x).to(start).view(start.shape), left < SLACK

    count = STARTS if potential.program.maps_walkers and not structure.subsampled else 2
    starts = best(structure.white(count * (1 if structure.subsampled else DRAWS_PER_START)), count)
    position, settled = climb(best(climb(starts, SHARED_STEPS)[0], 1), MAX_STEPS)
    _, gradient, values = density(position)
    if not settled or gradient is None or not gradient.isfinite().all():
        warnings.warn(
            "the density was still rising where the search ended, so it may have no mode, as when "
            "a latent scale can shrink to nothing or a function can lie on a limit. `sample` "
            "needs none",
            ConvergenceWarning,
            stacklevel=4,
        )
    return position[0], values[0]
