"""Many learned functions in a plate, moved and accepted one by one.

One Metropolis test for hundreds of functions would allow only tiny steps. Given the shared sites
the functions are independent, so each is a problem of its own, and the shared sites take turns
with them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.langevin import Outcome, Walkers
from pyro_opflow.inference.target import Target

MIN_ELEMENTS, PROBES = 8, 16
SHARED_MOVES = 3  # They are cheap, as they do not run the flow.
REFRESHES = 6
SLACK = 1e-4


class Entangled(Exception):
    """A term reads several elements after all, as a constraint that seldom binds would."""


class Plate(NamedTuple):
    elements: Tensor  # (element, coordinate)
    shared: Tensor  # The other coordinates.
    owners: Tensor  # The element that each term of the excess reads, or their count for none.

    @classmethod
    def of(cls, target: Target) -> Plate | None:
        """The plate that holds all the model's flows, if no term reads two of its elements."""
        survey = target.survey
        if not target.maps_walkers or survey.subsampled or target.temperature != 1:
            return None
        flows = [survey.latents[name].index.flatten() for name in survey.flows]
        large = [index for index in survey.blocks if flows and len(index) >= MIN_ELEMENTS]
        index = next((i for i in large if torch.isin(torch.cat(flows), i).all()), None)
        if index is None:
            return None
        base, other = (survey.push(target.white(1, PROBES))[0] for _ in range(2))
        failures, terms = target.failures, target.termwise(base[:, :1], pushed=True).record
        if target.failures > failures:
            return None
        termwise = partial(target.termwise, count=terms.shape[-1], pushed=True)
        terms = termwise(base).record

        def changed(elements: Tensor) -> Tensor:
            places = index[elements].flatten()
            moved = base.index_copy(-1, places, other[..., places])
            after = termwise(moved).record
            return ~after.isclose(terms, 0, 0, equal_nan=True).all(1)[0]

        # Changing the elements by the bits of their numbers spells out each term's owner.
        numbers = torch.arange(len(index), device=index.device)
        bits = 2 ** numbers[: (len(index) - 1).bit_length(), None]
        ones, zeros = (
            torch.stack([changed(row) for row in (numbers & bits > 0) == b]) for b in (1, 0)
        )
        if (ones & zeros).any():
            return None
        owners = torch.where((ones | zeros).any(0), (ones * bits).sum(0), len(index))
        everything = torch.arange(survey.size, device=index.device)
        return cls(index, everything[~torch.isin(everything, index)], owners)


class PlateEnsemble(Ensemble):
    target: Target
    hasty_growth, hasty_rounds, strides = 2.0, 2, False

    def __init__(self, target: Target, populations: int, size: int, plate: Plate) -> None:
        super().__init__(target, populations, size)
        self.weighs_modes, self.plate = False, plate
        self.elements, self.rest = _Elements(target, plate), _Shared(target, plate)
        self.apart = Ensemble(self.elements, populations, size, len(plate.elements))
        self.apart.least_refreshes = REFRESHES
        self.together = Ensemble(self.rest, populations, size)

    @property
    def gradients_per_move(self) -> int:
        return self.apart.gradients_per_move

    def move(self, angle: float | None = None) -> Outcome:
        return self._take_turns(lambda part: part.move(angle))

    def tune(self, moves: int) -> None:
        def tuned(part: Ensemble) -> Outcome:
            if not part.memory.numel():
                part.move_to(part.walkers.position)
            part.refit()
            return part.adapt()

        for _ in range(moves):
            self._take_turns(tuned)

    def move_to(self, position: Tensor) -> None:
        self.apart.memory = self.apart.memory[:, :, :0]
        super().move_to(position)

    def refit(self) -> None:
        self.settled = 0  # Only a resumed run gets here, and its parts have yet to be tuned.

    def _take_turns(self, step: Callable[[Ensemble], Outcome]) -> Outcome:
        index, shared, _ = self.plate
        for part in self.apart, self.together:
            part.beta, part.stamina = self.beta.expand(part.shape[0]), self.stamina
        self.elements.held = position = self.walkers.position.flatten(1, 2)
        own = self.walkers.position[0][..., index].movedim(2, 0)
        self.apart.walkers = self.apart.evaluate(own, gradient=False)
        unowned = self.walkers.excess - self.apart.walkers.excess.sum(0)
        rates = step(self.apart)
        position = self.elements.whole(self.apart.walkers.position.flatten(1, 2))

        self.rest.held, weights = self.target.survey.push(position)
        weight = sum(w.reshape(*self.shape, -1).sum(-1).double() for w in weights.values())
        self.together.walkers = self.together.evaluate(self.walkers.position[..., shared])
        expected = unowned + self.apart.walkers.excess.sum(0)
        if (
            (self.together.walkers.excess + weight - expected).abs()
            > SLACK * (1e3 + expected.abs())
        ).any():
            raise Entangled
        for _ in range(SHARED_MOVES if len(shared) else 0):
            step(self.together)
        values, excess, _, record = self.together.walkers
        position = position.reshape(self.walkers.position.shape).index_copy(-1, shared, values)
        self.walkers = Walkers(position, excess + weight, 0 * position, record)
        self.on_move()
        rate, diverging, size = (field.double().mean(0, keepdim=True) for field in rates[:3])
        return Outcome(rate, diverging > 0.5, size, self.walkers.log_density(self.beta))


class _Part:
    """Some coordinates of the walkers, with the others `held`."""

    held: Tensor
    maps_walkers = True

    def __init__(self, target: Target, plate: Plate, size: int) -> None:
        self.target, self.plate, self.size, self.device = target, plate, size, target.device
        self.blocks: list[Tensor] = []

    def white(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self.size, dtype=self.target.dtype, device=self.device)


class _Shared(_Part):
    places = None

    def __init__(self, target: Target, plate: Plate) -> None:
        super().__init__(target, plate, len(plate.shared))

    def __call__(self, position: Tensor, *, gradient: bool = True) -> Walkers:
        shared = self.plate.shared
        whole = self.target.centred(self.held.index_copy(-1, shared, position), gradient)
        return whole._replace(position=position, gradient=whole.gradient[..., shared])


class _Elements(_Part):
    def __init__(self, target: Target, plate: Plate) -> None:
        super().__init__(target, plate, plate.elements.shape[1])
        survey = target.survey
        self.places = survey.places(survey.flows)[plate.elements[0]]
        element = torch.arange(len(plate.elements), device=self.device)
        owner = torch.zeros(survey.size).to(element).index_put((plate.elements,), element[:, None])
        self.function_owners = {
            name: owner[survey.latents[name].index.flatten(-len(flow.shape))[..., 0].flatten()]
            for name, flow in survey.flows.items()
        }

    def whole(self, position: Tensor) -> Tensor:
        own = position.transpose(0, 1).flatten(1)[None]
        return self.held.index_copy(-1, self.plate.elements.flatten(), own)

    def __call__(self, position: Tensor, *, gradient: bool = True) -> Walkers:
        guided = [o for n, o in self.function_owners.items() if n in self.target.survey.guides]
        owners = torch.cat([self.plate.owners, *guided])
        whole = self.target.termwise(self.whole(position), gradient=gradient, count=len(owners))
        sums = whole.record.new_zeros(len(position) + 1, position.shape[1])
        excess = sums.index_add(0, owners, whole.record[0].T)[:-1]
        slope = whole.gradient[0][:, self.plate.elements]
        slope = slope.transpose(0, 1)
        excess = torch.where(excess.isfinite() & slope.sum(-1).isfinite(), excess, -torch.inf)
        return Walkers(position, excess, slope, position[..., :0])
