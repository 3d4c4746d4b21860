"""The posteriors of many functions, each with Gaussian readings of its own.

Each function is one problem of an `Ensemble`, and leaves it once its diagnostics pass.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_opflow.devices import capacity
from pyro_opflow.distributions.prior import FunctionPrior
from pyro_opflow.flow.aiming import aim_at
from pyro_opflow.flow.guide import MAX_HEAD, Guide
from pyro_opflow.inference.convergence import ROUGH_RHAT, diagnose
from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.langevin import Walkers
from pyro_opflow.inference.refresh import places_on

CHAINS, WALKERS, PATH_LENGTH, KEPT = 4, 16, 8, 4
MIN_ESS = 100
# Each round takes twice as many moves as the last. Large functions can afford fewer rounds.
ROUNDS, VALUE_MOVES = 3, 2000
VALUES_AT_ONCE, MATRIX_NUMBERS = 2**18, 2**23


class Posteriors(NamedTuple):
    draws: Tensor  # (function, chain, draw, value)
    rhat: Tensor  # The worst of each function's values,
    ess: Tensor  # and the least.

    @property
    def converged(self) -> Tensor:
        return (self.rhat <= ROUGH_RHAT) & (self.ess >= MIN_ESS)


def batch_size(prior: FunctionPrior, readings: int) -> int:
    """How many functions to sample at once, with up to `readings` each."""
    size = math.prod(prior.event_shape)
    by_matrices = MATRIX_NUMBERS // (max(size, readings) * max(min(size, MAX_HEAD), readings))
    return capacity(prior.device) * max(
        1, min(VALUES_AT_ONCE // (CHAINS * WALKERS * size), by_matrices)
    )


def sample_each(prior: FunctionPrior, design: Tensor, values: Tensor) -> Posteriors:
    """Function i has the log likelihood ``-|values[i] - design[i] @ u|² / 2``."""
    ensemble = _Brisk(_Regressions(prior, design, values), CHAINS, WALKERS, len(design))
    ensemble.warm_up()
    draws = design.new_empty(
        len(design), CHAINS, WALKERS * KEPT, design.shape[-1], dtype=prior.dtype
    )
    result = Posteriors(draws, *torch.zeros(2, len(design)).to(design))
    active = torch.arange(len(design), device=design.device)
    rounds = min(max(int(math.log2(1 + VALUE_MOVES / design.shape[-1])), 1), ROUNDS)
    for done in range(rounds):
        path = []
        for _ in range(PATH_LENGTH):
            for _ in range(2**done):
                ensemble.move()
            path.append(ensemble.walkers.record)
        records, stride = torch.stack(path, 3), PATH_LENGTH // KEPT
        figures = diagnose(records.movedim(0, 3).flatten(3))
        result.draws[active] = records[:, :, :, stride - 1 :: stride].flatten(2, 3)
        result.rhat[active] = figures.rhat.view(len(active), -1).amax(1).to(design)
        result.ess[active] = figures.ess.view(len(active), -1).amin(1).to(design)
        short = ~result.converged[active]
        if not short.any() or done == rounds - 1:
            break
        active = active[short]
        ensemble.keep(short, _Regressions(prior, design[active], values[active]))
    return result


class _Brisk(Ensemble):
    settling_rounds = hasty_rounds = moves_per_stage = 1
    most_steps, strides = 6, False


class _Regressions:
    maps_walkers = True

    def __init__(self, prior: Any, design: Tensor, values: Tensor) -> None:
        self.prior, self.device = prior, prior.device
        self.design, self.values = design.to(prior.dtype), values.to(prior.dtype)
        self.blocks: list[Tensor] = []
        self.guide = self.places = None
        flow = prior.flow
        if Guide.suits(flow):
            gaussian = aim_at(flow, design, values)
            self.guide, self.aim = Guide(gaussian), gaussian.aim
            self.places = places_on(prior.grid, design.shape[-1], self.device)

    def white(self, *shape: int) -> Tensor:
        size = self.prior.white_shape.numel()
        return torch.randn(*shape, size, dtype=self.prior.dtype, device=self.device)

    def __call__(self, position: Tensor, *, gradient: bool = True) -> Walkers:
        with torch.set_grad_enabled(gradient):
            leaf = position.detach().requires_grad_(gradient)
            white = leaf.transpose(0, 1).unflatten(-1, self.prior.white_shape)
            u, weight = (
                self.guide(white, self.aim) if self.guide else (self.prior.from_white(white), 0)
            )
            u = u.flatten(2).transpose(0, 1)
            misfit = (u @ self.design.mT - self.values[:, None]).square().sum(-1).T
            excess = (weight - misfit.double() / 2).T
            slope = torch.autograd.grad(excess.sum(), leaf)[0] if gradient else 0 * leaf
        sound = excess.isfinite() & slope.sum(-1).isfinite()
        return Walkers(position, excess.detach().where(sound, -torch.inf), slope, u.detach())
