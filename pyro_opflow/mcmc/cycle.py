"""The default kernel: HMC in a cycle with pCN and jumps, and how each is adapted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.mcmc.hmc import hmc, sgld
from pyro_opflow.mcmc.jump import Modes, jump
from pyro_opflow.mcmc.metric import Metric, gaussian_score
from pyro_opflow.mcmc.pcn import pcn
from pyro_opflow.mcmc.state import Info, Potential, State

# The length of a trajectory, and the most steps in one. Beside pCN, it need not go as far.
QUICK, BESIDE_PCN, THOROUGH = (2.2, 12), (1.5, 12), (3.0, 32)
MAX_STEP = 0.8  # A longer one may suit most walkers, and yet strand those of a minor mode.
ACCEPTANCE, PCN_ACCEPTANCE, BLOCKED = 0.7, 0.3, 0.6
MOVES, MEMORY, TRAIL, JUMPS = 2, 1024, 8, 4
PCN_MOVES, PCN_COVER, WINDOW = 2, 1.5, (0.02, 4.0)
WIDE, COVER_ALONE = 0.5, 3.5  # A window with which pCN needs no help; and its cover then.


class Tuning(NamedTuple):
    """Tensors have a row for each problem. Counts are plain numbers, as a GPU is slow to ask.

    :ivar length: Of a trajectory. It shrinks if most of them end where the density is zero.
    :ivar memory: Recent positions and gradients, ``(problem, 2, sample, coordinate)``.
    :ivar trail: Each walker's recent positions, from which `modes` are found.
    :ivar steps: Of a trajectory. With none, pCN makes all the moves.
    """

    metric: Metric
    step_size: Tensor
    length: Tensor
    window: Tensor
    memory: Tensor
    trail: Tensor
    modes: Modes
    steps: int = 1
    redraws: int = 2
    has_walls: bool = False


@dataclass(frozen=True)
class Cycle:
    """
    :param blocks: Coordinates that get a metric of their own, each as ``(block, coordinate)``.
    :param places: For `pcn`, which makes most of the moves if they are given.
    :param schedule: The user's step size at each move, in place of the adapted one.
    :param minibatches: Whether an exact value costs many gradients. A scheduled move is then one
        step of SGLD, which needs none.
    """

    blocks: Sequence[Tensor] = ()
    places: Tensor | None = None
    schedule: Callable[[int], float] | None = None
    minibatches: bool = False

    def init(self, potential: Potential, state: State) -> Tuning:
        state, ones = state.with_gradient(potential), torch.ones_like(state.beta)
        metric = Metric.fit(state.position, state.score, self.blocks)
        trail, none = state.position[:, :, None][:, :, :0], state.position[:, :0]
        memory = _remember(none[:, None].expand(-1, 2, -1, -1), state)
        modes = Modes(none, none, none)
        return Tuning(metric, MAX_STEP * ones, 4 * ones, ones, memory, trail, modes)

    def step(
        self, potential: Potential, state: State, tuning: Tuning, move: int
    ) -> tuple[State, Info]:
        if self.schedule and self.minibatches:
            size = torch.full_like(tuning.step_size, self.schedule(move))
            return sgld(potential, state, tuning.metric, size)
        for _ in range(JUMPS if tuning.modes.centres.shape[1] else 0):
            state = jump(potential, state, tuning.metric, tuning.modes)[0]
        if self.places is not None and (move % (PCN_MOVES + 1) < PCN_MOVES or not tuning.steps):
            state, rate = self._redraw(potential, state, tuning)
            return state, Info(rate, rate < 0, 0 * rate, state.log_density)
        size = tuning.step_size.minimum(tuning.length)
        size = torch.full_like(size, self.schedule(move)) if self.schedule else size
        return hmc(potential, state, tuning.metric, size, tuning.steps, not self.schedule)[:2]

    def adapt(
        self, potential: Potential, state: State, tuning: Tuning, thorough: bool
    ) -> tuple[State, Tuning]:
        alone = THOROUGH if thorough else QUICK
        longest, most_steps = alone if self.places is None else BESIDE_PCN
        metric, step_size, length, window, memory, trail, modes, *_ = tuning
        if self._may_only_redraw(window) and not thorough:
            for _ in range(MOVES):
                state, rate = self._redraw(potential, state, tuning._replace(window=window))
                window = _nudge(window, 3 * (rate - PCN_ACCEPTANCE), *WINDOW)
            tuning = tuning._replace(window=window)
            if self._may_only_redraw(window):
                # Some windows must be small, to free a walker that fresh draws seldom beat.
                window, redraws = (
                    window.clamp(max=2),
                    math.ceil(COVER_ALONE / window.median().clamp(max=1)),
                )
                return state, tuning._replace(window=window, steps=0, redraws=redraws)
        position, gradient = memory.unbind(1)
        score = state.beta[..., None].to(gradient) * gradient - position
        if tuning.has_walls and position.shape[1] >= 4 * position.shape[2]:
            score = gaussian_score(position)
        metric, has_walls = Metric.fit(position, score, self.blocks), tuning.has_walls
        for _ in range(MOVES):
            if self.places is not None:
                state, rate = self._redraw(potential, state, tuning._replace(window=window))
                window = _nudge(window, 3 * (rate - PCN_ACCEPTANCE), *WINDOW)
            steps = _count(length.clamp(max=longest) / step_size, most_steps)
            state, info, blocked = hmc(potential, state, metric, step_size.minimum(length), steps)
            surplus = (info.acceptance_rate - ACCEPTANCE).masked_fill(blocked, 0)
            step_size = _nudge(step_size, 2 * surplus, 1e-6, MAX_STEP)
            length = _nudge(length, 3 * (BLOCKED - blocked.double()), 1e-6, 4.0)
            has_walls |= bool(blocked.double().mean() > BLOCKED / 2)
            memory = _remember(memory, state)
            if thorough:
                trail = torch.cat([trail[:, :, 1 - TRAIL :], state.position[:, :, None]], 2)
        modes = Modes.fit(trail, metric) if trail.shape[2] == TRAIL else modes
        steps = _count(length.clamp(max=longest) / step_size, most_steps)
        # Redraws are cheap beside a trajectory, so they may as well be as many as its steps.
        redraws = max(_count(PCN_COVER / window, most_steps), 1 if self.minibatches else steps)
        counts = steps, redraws, has_walls
        return state, Tuning(metric, step_size, length, window, memory, trail, modes, *counts)

    def _may_only_redraw(self, window: Tensor) -> bool:
        """Where pCN moves every coordinate, and much of a function at once, HMC adds only cost."""
        if self.places is None or self.schedule or self.minibatches:
            return False
        return bool((window.median() >= WIDE) & ~self.places.isnan().any())

    def _redraw(self, potential: Potential, state: State, tuning: Tuning) -> tuple[State, Tensor]:
        assert self.places is not None
        rates = []
        for _ in range(tuning.redraws):
            state, rate = pcn(potential, state, self.places, tuning.window)
            rates.append(rate)
        return state, torch.stack(rates).mean(0)


def _nudge(setting: Tensor, surplus: Tensor, least: float, most: float) -> Tensor:
    return (setting * surplus.mean(1, keepdim=True).exp()).clamp(least, most)


def _count(wanted: Tensor, most: int) -> int:
    """One count for all problems."""
    return min(math.ceil(wanted.median()), most)


def _remember(memory: Tensor, state: State) -> Tensor:
    """Several samples for each coordinate, from a few moves, in bounded memory."""
    assert state.gradient is not None
    count, size = state.position.shape[1:]
    size = min(max(8 * size, 2 * count, 128), MEMORY, 8 * count, max(MEMORY**2 // size, 256))
    newest = torch.stack([state.position, state.gradient], 1)
    return torch.cat([memory, newest], 2)[:, :, -size:]
