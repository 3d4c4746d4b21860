"""A kernel for a few coordinates whose gradient is dear: pCN around the walkers' own Gaussian."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.mcmc.state import Info, Potential, State, half_square, metropolis

ACCEPTANCE, MOVES = 0.3, 3
WIDER = 1.3  # Than the walkers, so that it reaches the tails, and follows a target that drifts.


class Tuning(NamedTuple):
    """:ivar angle: How far a move turns toward a fresh draw, which a right angle is."""

    centre: Tensor
    tril: Tensor
    angle: Tensor


class Redraw:
    def init(self, potential: Potential, state: State) -> Tuning:
        return _fitted(state.position, torch.full_like(state.beta, math.pi / 2))

    def adapt(
        self, potential: Potential, state: State, tuning: Tuning, thorough: bool
    ) -> tuple[State, Tuning]:
        positions = []
        for _ in range(MOVES * (1 + thorough)):
            state, rate = _move(potential, state, tuning)
            angle = tuning.angle * (2 * (rate.mean(1, keepdim=True) - ACCEPTANCE)).exp()
            tuning = tuning._replace(angle=angle.clamp(1e-4, math.pi / 2))
            positions.append(state.position)
        return state, _fitted(torch.cat(positions, 1), tuning.angle)

    def step(
        self, potential: Potential, state: State, tuning: Tuning, move: int
    ) -> tuple[State, Info]:
        for _ in range(MOVES):
            state, rate = _move(potential, state, tuning)
        return state, Info(rate, rate < 0, 0 * rate, state.log_density)


def _fitted(position: Tensor, angle: Tensor) -> Tuning:
    centre = position.double().mean(1, keepdim=True)
    covariance = (position - centre).mT @ (position - centre) / position.shape[1]
    covariance = covariance + (0.05 * covariance.diagonal(0, 1, 2) + 1e-12).diag_embed()
    return Tuning(centre, WIDER * torch.linalg.cholesky(covariance), angle)


def _move(potential: Potential, state: State, tuning: Tuning) -> tuple[State, Tensor]:
    centre, tril, angle = tuning
    y = torch.linalg.solve_triangular(tril.mT, state.position - centre, upper=True, left=False)
    turned = angle.cos()[..., None] * y + angle.sin()[..., None] * torch.randn_like(y)
    position = (centre + turned @ tril.mT).to(state.position)
    proposal = State.at(potential, position, state.beta, gradient=False)
    correction = half_square(turned) - half_square(y)
    return metropolis(state, proposal, proposal.log_density - state.log_density + correction)
