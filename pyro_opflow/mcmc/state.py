"""What kernels act on. Tensors are ``(problem, walker, ...)``, and problems are independent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# From positions to the log likelihood, its gradient if asked for, and the values that a draw keeps.
# It takes the flags `gradient` and `exact`. Without `exact`, only the gradient will be used.
Potential = Callable[..., tuple[Tensor, Tensor | None, Tensor]]


class State(NamedTuple):
    """Walkers on the density ``N(position; 0, I) * exp(beta * log_likelihood)``.

    :ivar gradient: Of the log likelihood, or None until a kernel needs it.
    :ivar beta: The inverse temperature, ``(problem, 1)``.
    """

    position: Tensor
    log_likelihood: Tensor
    gradient: Tensor | None
    values: Tensor
    beta: Tensor

    @classmethod
    def at(cls, potential: Potential, position: Tensor, beta: Tensor, **flags: bool) -> State:
        """A log likelihood that is not finite counts as zero density, and such a gradient as 0.

        The Metropolis test corrects any force, so a missing gradient costs only time.
        """
        log_likelihood, gradient, values = potential(position, **flags)
        gradient = None if gradient is None else gradient.nan_to_num(0, 0, 0)
        return cls(position, log_likelihood.nan_to_num(*[-torch.inf] * 3), gradient, values, beta)

    @property
    def log_density(self) -> Tensor:
        return self.beta * self.log_likelihood - half_square(self.position)

    @property
    def score(self) -> Tensor:
        """The gradient of the log density."""
        assert self.gradient is not None
        return self.beta[..., None].to(self.position) * self.gradient - self.position

    def with_gradient(self, potential: Potential) -> State:
        if self.gradient is not None:
            return self
        estimate = State.at(potential, self.position, self.beta, exact=False)
        return self._replace(gradient=estimate.gradient)

    def select(self, walkers: Tensor) -> State:
        """The walkers at the indices `walkers`, ``(problem, walker)``."""
        rows = torch.arange(len(walkers), device=walkers.device)[:, None]
        chosen = tree_map_only(Tensor, lambda field: field[rows, walkers], self._replace(beta=None))  # type: ignore[arg-type]
        return chosen._replace(beta=self.beta)


class Info(NamedTuple):
    """What one move did to each walker, under ArviZ's names."""

    acceptance_rate: Tensor
    diverging: Tensor
    step_size: Tensor
    lp: Tensor


class Kernel(Protocol):
    """A Markov kernel. Its tuning is a tuple of tensors and numbers, which it never changes."""

    def init(self, potential: Any, state: State) -> Any:
        """A first tuning."""

    def adapt(self, potential: Any, state: State, tuning: Any, thorough: bool) -> tuple[State, Any]:
        """A few moves that improve the tuning. It is `thorough` once a quick one has failed."""

    def step(self, potential: Any, state: State, tuning: Any, move: int) -> tuple[State, Info]:
        """Move number `move`."""


def metropolis(state: State, proposal: State, log_ratio: Tensor) -> tuple[State, Tensor]:
    """Accept each walker's proposal or not. Also returns the probabilities."""
    probability = log_ratio.nan_to_num(-torch.inf).clamp(max=0).exp()
    accept = torch.rand_like(probability) < probability

    def choose(new: Tensor | None, old: Tensor | None) -> Any:
        if new is None or old is None:
            return None
        return torch.where(accept if new.ndim == 2 else accept[..., None], new, old)

    return State._make([*map(choose, proposal[:4], state[:4]), state.beta]), probability


def half_square(x: Tensor) -> Tensor:
    return x.square().sum(-1, dtype=torch.float64) / 2
