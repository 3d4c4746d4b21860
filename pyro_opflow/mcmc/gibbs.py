"""Metropolis within Gibbs, for many elements that are independent given a few shared coordinates.

One Metropolis test for hundreds of elements would allow only tiny steps. So each element is a
problem of its own, and the shared coordinates take turns with them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyro_opflow.mcmc.state import Info, Kernel, Potential, State

SLACK = 1e-4


class Entangled(Exception):
    """A term reads several elements after all, as a constraint that seldom binds would."""


@dataclass(frozen=True)
class Gibbs:
    """For one problem, whose potential gives each of its terms as its values if asked `termwise`.

    :param elements: Their coordinates, ``(element, coordinate)``.
    :param shared: The other coordinates.
    :param owners: The element that each term reads, or the count of elements for none.
    """

    elements: Tensor
    shared: Tensor
    owners: Tensor
    element_kernel: Kernel
    shared_kernel: Kernel

    def init(self, potential: Potential, state: State) -> tuple:
        tuning = self.element_kernel.init(*self._elements(potential, state))
        if not len(self.shared):
            return tuning, ()
        return tuning, self.shared_kernel.init(*self._shared(potential, state.position, state.beta))

    def adapt(
        self, potential: Potential, state: State, tuning: tuple, thorough: bool
    ) -> tuple[State, tuple]:
        return self._sweep(
            potential, state, tuning, lambda kernel, *at: kernel.adapt(*at, thorough)
        )

    def step(
        self, potential: Potential, state: State, tuning: tuple, move: int
    ) -> tuple[State, Info]:
        state, infos = self._sweep(potential, state, tuning, lambda k, *at: k.step(*at, move))
        rate, diverging, size = (field.double().mean(0, keepdim=True) for field in infos[0][:3])
        diverging = infos[1].diverging if infos[1] else diverging > 0.5
        return state, Info(rate, diverging, size, state.log_density)

    def _sweep(
        self, potential: Potential, state: State, tuning: tuple, turn: Callable
    ) -> tuple[State, tuple]:
        of_elements, before = self._elements(potential, state)
        after, first = turn(self.element_kernel, of_elements, before, tuning[0])
        position = self._with_elements(state.position, after.position)
        of_shared, shared = self._shared(potential, position, state.beta)
        expected = state.log_likelihood + (after.log_likelihood - before.log_likelihood).sum(0)
        if not shared.log_likelihood.allclose(expected, SLACK, 1e3 * SLACK):
            raise Entangled
        second = ()
        if len(self.shared):
            shared, second = turn(self.shared_kernel, of_shared, shared, tuning[1])
        position = position.index_copy(-1, self.shared, shared.position)
        return shared._replace(position=position, gradient=None), (first, second)

    def _with_elements(self, whole: Tensor, position: Tensor) -> Tensor:
        own = position.transpose(0, 1).flatten(1)[None]
        return whole.index_copy(-1, self.elements.flatten(), own)

    def _elements(self, potential: Potential, state: State) -> tuple[Potential, State]:
        def restricted(position: Tensor, **flags: bool) -> Any:
            whole = self._with_elements(state.position, position)
            _, gradient, terms = potential(whole, termwise=True, **flags)
            sums = terms.new_zeros(len(position) + 1, position.shape[1])
            if gradient is not None:
                gradient = gradient[0][:, self.elements].transpose(0, 1)
            return sums.index_add(0, self.owners, terms[0].T)[:-1], gradient, position[..., :0]

        position = state.position[0][:, self.elements].transpose(0, 1)
        beta = state.beta.expand(len(position), 1)
        return restricted, State.at(restricted, position, beta, gradient=False)

    def _shared(self, potential: Potential, whole: Tensor, beta: Tensor) -> tuple[Potential, State]:
        def restricted(position: Tensor, **flags: bool) -> Any:
            value, gradient, values = potential(
                whole.index_copy(-1, self.shared, position), **flags
            )
            return value, None if gradient is None else gradient[..., self.shared], values

        own = whole[..., self.shared]
        return restricted, State.at(restricted, own, beta, gradient=False)
