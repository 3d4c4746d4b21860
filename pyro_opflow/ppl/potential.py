"""A Pyro model as a potential: its log density over a standard normal's, for many walkers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pyro_opflow.ppl.handlers import Batch, Locate, LogDensity, LogJoint, Point
from pyro_opflow.ppl.minibatches import random_batch, unstack
from pyro_opflow.ppl.program import Evaluation, Program
from pyro_opflow.ppl.structure import Structure, replaying
from pyro_opflow.transport.flow import FlowTransport
from pyro_opflow.transport.surrogate import Surrogate


@dataclass(frozen=True)
class ModelPotential:
    """Positions are ``(1, walker, coordinate)`` in a call, and ``(walker, coordinate)`` elsewhere.

    :ivar surrogates: For the sites that have a transport map. Each changes what its site's
        coordinates stand for.
    :ivar maps: Those of the program's `flows`. The others are built inside the model.
    :ivar anchor: For minibatches: a point of the sites' unconstrained values, and the gradient of
        the whole likelihood there.
    """

    program: Program
    temperature: float = 1.0
    surrogates: dict[str, Surrogate] = field(default_factory=dict)
    maps: dict[str, FlowTransport] = field(default_factory=dict)
    anchor: tuple[Tensor, Tensor] | None = None

    @property
    def structure(self) -> Structure:
        return self.program.structure

    @property
    def designs(self) -> dict[str, Tensor]:
        return {name: surrogate.design for name, surrogate in self.surrogates.items()}

    def __call__(
        self, position: Tensor, gradient: bool = True, exact: bool = True, termwise: bool = False
    ) -> Evaluation:
        """With an `anchor`, the gradient reads a few minibatches, and so does a value that need
        not be `exact`. With `termwise`, the values are the terms of the log likelihood."""
        function = partial(self._evaluate, termwise=termwise)
        evaluate = partial(self.program.differentiate, x=position[0], work=self.work)
        if self.anchor and gradient:
            batches = [(1.0, random_batch(self.structure))]
            tilt = self.anchor[1] - self._likelihood_gradient(self.anchor[0], batches)
            total, grad, values = evaluate(partial(function, tilt=tilt), batches=batches)
            total = evaluate(function, gradient=False)[0] if exact else total
        else:
            total, grad, values = evaluate(function, gradient=gradient)
        if values.shape[1] == 1 and not termwise:  # The model may have failed for all walkers.
            values = values.expand(-1, sum(s.value.numel() for s in self.structure.kept.values()))
        return total[None], None if grad is None else grad[None], values[None]

    @cached_property
    def work(self) -> int:
        """The count of numbers that one walker's gradient on one minibatch needs kept.

        Unlike a timing it is the same in every run, so what it sizes keeps a seed's result fixed.
        """
        program, sites = self.program, self.structure.kept | self.structure.observed
        sizes = [24 * self.structure.size, *(4 * site.value.numel() for site in sites.values())]

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.requires_grad)
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            program.differentiate(self._evaluate, program.probe, 1, True, program.one_batch)
        return sum(sizes)

    def anchored(self, position: Tensor) -> ModelPotential:
        """With control variates at the walkers' mean (Baker et al., 2019).

        A minibatch then estimates only the change in the gradient since there, whose noise does
        not grow with the number of readings. The anchor holds the sites' values, not coordinates,
        so that a flow's curvature adds no noise either.
        """
        centre = self._flat(position, "free").nanmean(0, keepdim=True)
        return replace(self, anchor=(centre, self._likelihood_gradient(centre, None)))

    def density(self, position: Tensor) -> Evaluation:
        """The log density of the sites' own values, in coordinates with no transport map."""

        def function(leaf: Tensor, _: slice, stack: Batch) -> Any:
            return self._run(LogDensity, self._read, self.program.point(leaf), stack)

        return self.program.differentiate(function, position, 3 * self.work)

    def free(self, position: Tensor) -> dict[str, Tensor]:
        """The sites' unconstrained values."""
        return self._unflattened(self._flat(position, "free"))

    def gradient_in(self, name: str, position: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The gradient of the rest of the model in a site's unconstrained value, as a function."""
        with torch.no_grad():
            point, like = self.point(position)[0], self.structure.latents[name].like

        def gradient(x: Tensor, walkers: Tensor) -> Tensor:
            def function(leaf: Tensor, rows: slice, stack: Batch) -> Any:
                own = tree_map(lambda part: part[walkers[rows].to(part.device)], point)
                own.held[name] = leaf.view(len(leaf), *like.shape)
                return self._run(LogJoint, _total_alone, own, stack)

            return self.program.differentiate(function, x.flatten(1), self.work)[1].view(x.shape)  # type: ignore[union-attr]

        return gradient

    @torch.no_grad()
    def carry(self, position: Tensor, other: ModelPotential, name: str) -> Tensor:
        """The same points in the coordinates of `other`, which has another map for one site."""
        latent, carried = self.structure.latents[name], position.clone()
        if name in self.program.flows:
            noise = latent.part(position)
            for potential, inverse in (self, False), (other, True):
                if name in potential.maps:
                    features = potential.surrogates[name].features(position)
                    noise = potential.maps[name].white(noise, features, inverse)
        else:
            white = self._flat(position, "white")
            noise = latent.part(other._flat(white, "noise", Locate, position))
        carried[:, latent.span] = noise.reshape(len(position), -1)
        return carried

    def locate(self, start: dict[str, Tensor]) -> Tensor:
        """The position of Pyro's unconstrained values, in coordinates with no transport map."""
        program = self.program
        point, batch = program.point(program.probe[0]), next(unstack(program.one_batch))
        with replaying(), Locate(self.structure, point, batch, designs={}, start=start) as found:
            program.model()
        return self._joined(found.noise).detach()

    def point(self, position: Tensor) -> tuple[Point, list[Tensor]]:
        """The walkers' point with the flows' functions held, and the terms that those add."""
        point, terms = self.program.point(position), []
        for name, flow in self.program.flows.items():
            noise = point.noise[name]
            if name in self.maps:
                u, term = self.maps[name](noise, self.surrogates[name].features(position))
            else:
                u, squares = flow.push(noise), noise.square().flatten(-len(flow.shape))
                term = (1 - 1 / self.temperature) / 2 * squares.sum(-1, dtype=torch.float64)
            point.held[name] = u
            overflow = 0 * u.detach().flatten(-len(flow.shape)).sum(-1)
            terms.append((term + overflow).reshape(len(position), -1).to(position.device))
        for name in self.surrogates.keys() - self.maps.keys():
            point.readings[name] = self.surrogates[name].readings(position)
        return point, terms

    def _evaluate(
        self,
        leaf: Tensor,
        _: slice,
        stack: Batch,
        termwise: bool = False,
        tilt: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def read(joint: LogJoint) -> tuple[Tensor, Tensor]:
            total = joint.total
            if termwise:
                return total, torch.cat([term.reshape(-1).to(total) for _, term in joint.terms])
            if tilt is not None:
                total = total + (tilt[0] * self._joined(joint.free)).sum()
            return total, self.structure.pack(joint.values)

        point, terms = self.point(leaf)
        total, values = self._run(LogJoint, read, point, stack)
        total = total + sum(term.sum(1) for term in terms)
        return total, torch.cat([values, *terms], 1) if termwise else values

    def _run(self, handler: type[LogJoint], read: Callable, point: Point, stack: Batch) -> Any:
        made = partial(handler, designs=self.designs, power=1 / self.temperature)
        return self.program.run(made, read, point, stack)

    def _read(self, joint: LogJoint) -> tuple[Tensor, Tensor]:
        return joint.total, self.structure.pack(joint.values)

    def _flat(
        self, x: Tensor, kind: str, handler: type[LogJoint] = LogJoint, at: Tensor | None = None
    ) -> Tensor:
        """One of the handler's tables of sites, end to end, with `x` as the noise at `at`."""

        def function(leaf: Tensor, rows: slice, stack: Batch) -> Any:
            point = self.point(leaf if at is None else at[rows])[0]
            point = point._replace(noise=self.program.point(leaf).noise)

            def read(joint: LogJoint) -> tuple[Tensor, Tensor]:
                return joint.total, self._joined(joint.point.noise | getattr(joint, kind))

            return self._run(handler, read, point, stack)

        return self.program.differentiate(function, x, self.work, False, self.program.one_batch)[2]

    def _joined(self, sites: dict[str, Tensor]) -> Tensor:
        like = self.program.probe
        return torch.cat([sites[name].reshape(-1).to(like) for name in self.structure.latents])

    def _unflattened(self, flat: Tensor) -> dict[str, Tensor]:
        structure = self.structure
        likes = {
            n: prior.pack(structure.kept[n].value)
            if (prior := structure.kept[n].prior)
            else latent.like
            for n, latent in structure.latents.items()
        }
        parts = flat.split([like.numel() for like in likes.values()], 1)
        return {
            n: part.view(len(flat), *like.shape).to(like)
            for (n, like), part in zip(likes.items(), parts, strict=True)
        }

    def _likelihood_gradient(self, free: Tensor, batches: list | None) -> Tensor:
        def function(leaf: Tensor, _: slice, stack: Batch) -> Any:
            return self._run(LogJoint, self._read, Point({}, self._unflattened(leaf), {}), stack)

        gradient: Any = self.program.differentiate(function, free, self.work, True, batches)[1]
        return gradient.nan_to_num(0, 0, 0)


def _total_alone(joint: LogJoint) -> tuple[Tensor, Tensor]:
    return joint.total, joint.total[None]
