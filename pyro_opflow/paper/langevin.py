"""Langevin steps with no preconditioner and no Metropolis test: the paper's Algorithm 2."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_opflow.flows.layers import Colour
from pyro_opflow.mcmc.hmc import sgld
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.state import Info, Potential, State


@dataclass(frozen=True)
class PlainLangevin:
    """Nothing is tuned. It is its own metric: a learned prior moves by its latent function."""

    colours: list[tuple[slice, Colour]]
    sampler: Sampler

    def init(self, *_: Any) -> tuple:
        return ()

    def adapt(self, potential: Potential, state: State, *_: Any) -> tuple[State, tuple]:
        return state, ()

    def step(self, potential: Potential, state: State, _: Any, move: int) -> tuple[State, Info]:
        return sgld(potential, state, self, torch.full_like(state.beta, self.sampler.angle(move)))  # type: ignore[arg-type]

    def to_standard(self, position: Tensor) -> Tensor:
        y = position.clone()
        for span, colour in self.colours:
            y[..., span] = colour(position[..., span])
        return y

    def from_standard(self, y: Tensor) -> Tensor:
        position = y.clone()
        for span, colour in self.colours:
            position[..., span] = colour.inverse(y[..., span])[0]
        return position

    @torch.enable_grad()
    def pull_gradient(self, score: Tensor) -> Tensor:
        y = torch.zeros_like(score, requires_grad=True)
        return torch.autograd.grad(self.from_standard(y), y, score)[0]
