"""A Pyro model as a log density over many walkers at once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from pyro_opflow.devices import capacity
from pyro_opflow.inference.handlers import Batch, LogDensity, LogJoint, LogLikelihood, Termwise
from pyro_opflow.inference.langevin import Walkers
from pyro_opflow.inference.sites import MISTAKES, ModelError, survey
from pyro_opflow.seeding import seeded

WORK_PER_CALL = 12_000_000  # Numbers held for the backward pass at one time.
FEW = 16  # Fewer walkers at a time are slow enough to be worth four times the memory.
MAX_ATTEMPTS = 300


class Target:
    """Evaluates a model that was written for one draw, under `torch.vmap` where it allows that.

    :ivar work: The count of numbers that one gradient needs kept. Unlike a timing it is the same
        in every run, so what is sized by it keeps a seed's result fixed.
    :ivar probed: One walker, the same in every run, at which the model works.
    :ivar failures: How often the model raised, which counts as zero density.
    """

    def __init__(self, model: Callable[[], Any], temperature: float = 1.0) -> None:
        began = time.monotonic()
        self.model, self.temperature = model, temperature
        self.survey = survey(model)
        latents = [latent.loc for latent in self.survey.latents.values()]
        self.dtype = reduce(torch.promote_types, [loc.dtype for loc in latents])
        self.device = self.survey.device
        self.failures = 0
        self.loop_reason = ""
        self.last_failure: Exception | None = None
        self.before_each_call: Callable[[], object] = lambda: None
        self._probe()
        self.setup_seconds = time.monotonic() - began

    def white(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self.survey.size, dtype=self.dtype, device=self.device)

    @property
    def blocks(self) -> list[Tensor]:
        return self.survey.blocks

    @property
    def places(self) -> Tensor | None:
        return self.survey.places(self.survey.guides) if self.survey.guides else None

    def __call__(
        self,
        position: Tensor,
        batches: Batch | None = None,
        *,
        gradient: bool = True,
        tilt: Tensor | None = None,
    ) -> Walkers:
        """Walkers at `position`, ``(group, walker, coordinate)``, given ``(group, size)`` batches.

        If there is one group of walkers and several batches, each walker gets their mean.
        `tilt` adds a term that is linear in each walker's record.
        """
        return self._in_parts(LogJoint, position, batches or {}, tilt, gradient)

    def likelihood(self, record: Tensor, batches: Batch) -> Walkers:
        """The same for the log likelihood, as a function of the sites' values."""
        return self._in_parts(LogLikelihood, record, batches, None, True, pushed=True)

    def density(self, position: Tensor, batches: Batch | None = None) -> Walkers:
        """The same for the log density of the sites' values, in unguided coordinates."""
        return self._in_parts(LogDensity, position, batches or {}, None, True, pushed=True)

    def centred(self, points: Tensor, gradient: bool = True) -> Walkers:
        """The same at `points`, which hold the flows' values in place of their coordinates."""
        return self._in_parts(LogJoint, points, {}, None, gradient, pushed=True)

    def termwise(
        self, points: Tensor, gradient: bool = False, count: int = 0, pushed: bool = False
    ) -> Walkers:
        """Walkers whose record holds the `count` terms of their excess, guides' weights last."""
        blank = points.new_full((count,), -torch.inf, dtype=torch.float64)
        return self._in_parts(Termwise, points, {}, None, gradient, blank, pushed)

    def _in_parts(
        self,
        handler: type[LogJoint],
        points: Tensor,
        batches: Batch,
        tilt: Tensor | None,
        gradient: bool,
        blank: Tensor | None = None,
        pushed: bool = False,
    ) -> Walkers:
        blank = self._blank if blank is None else blank
        groups = max([1, *(len(index) for index, _ in batches.values())])
        room = capacity(self.device) * WORK_PER_CALL * (1 if gradient else 4)
        fitting = room / (self.work * groups) if self.maps_walkers else 0
        width = max(1, int(max(fitting, min(4 * fitting, FEW))))

        def robustly(start: int, stop: int) -> Walkers:
            self.before_each_call()
            part = points[:, start:stop]
            try:
                if self.maps_walkers or part.isfinite().all():
                    own_tilt = None if tilt is None else tilt[:, start:stop]
                    return self._evaluate(
                        handler, part.detach().requires_grad_(gradient), batches, own_tilt, pushed
                    )
            except MISTAKES:
                raise
            except Exception as error:
                if part.shape[1] > 1:  # Spare the walkers that did not cause it.
                    middle = start + part.shape[1] // 2
                    return Walkers.join([robustly(start, middle), robustly(middle, stop)], 1)
                self.failures, self.last_failure = self.failures + 1, error
            excess = part.new_full(part.shape[:2], -torch.inf, dtype=torch.float64)
            return Walkers(part, excess, part * torch.nan, blank.expand(*excess.shape, -1))

        with replaying():
            return Walkers.join(
                [robustly(i, i + width) for i in range(0, points.shape[1], width)], 1
            )

    def _evaluate(
        self,
        handler: type[LogJoint],
        leaf: Tensor,
        batches: Batch,
        tilt: Tensor | None = None,
        pushed: bool = False,
    ) -> Walkers:
        def one(point: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            with handler(self.survey, batch, point) as run:
                self.model()
            return run.excess, run.record

        def group(walkers: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            return mapped(lambda point: one(point, batch), self.maps_walkers)(walkers)

        points, log_weights = (leaf, {}) if pushed else self.survey.push(leaf)
        if not batches:
            excess, record = (part[None] for part in group(points[0], {}))
        elif len(leaf) > 1:
            excess, record = mapped(group, self.maps_batches)(points, batches)
        else:
            excess, record = mapped(partial(group, points[0]), self.maps_batches)(batches)
            excess, record = excess.mean(0, keepdim=True), record[:1]
        for terms in log_weights.values():
            terms = terms.reshape(*excess.shape, -1).to(excess)
            excess = excess + terms.sum(-1)
            record = torch.cat([record, terms], -1) if handler is Termwise else record
        if tilt is not None:
            excess = excess + (tilt * record).nansum(-1, dtype=torch.float64)
        if self.temperature != 1 and handler is LogJoint:
            energy = leaf.square().sum(-1, dtype=torch.float64) / 2
            excess = (excess - energy) / self.temperature + energy
        slope = torch.autograd.grad(excess.sum(), leaf)[0] if leaf.requires_grad else leaf * 0
        sound = excess.isfinite() & slope.sum(-1).isfinite()
        excess = torch.where(sound, excess.detach(), -torch.inf)
        return Walkers(leaf.detach(), excess, slope, record.detach())

    def _probe(self) -> None:
        """Find a point where the model works, its cost there, and what can be vectorised."""
        batches = {
            name: (
                torch.arange(size, device=self.device)[None],
                torch.ones(1, size, dtype=self.dtype, device=self.device),
            )
            for name, (_, size) in self.survey.subsampled.items()
        }
        self.maps_walkers = self.maps_batches = False
        self._blank = self.survey.pack({n: site.value for n, site in self.survey.kept.items()})
        sizes: list[int] = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.requires_grad)
            return tensor.detach()

        with seeded(0), replaying():
            for attempt in range(MAX_ATTEMPTS):
                sizes.clear()
                began = time.monotonic()
                with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                    plain = self(self.white(1, 1) * (1 + attempt % 3), batches)
                if plain.excess.isfinite().all():
                    break
            else:
                raise ModelError(
                    f"the model has no finite log density and gradient at any of {MAX_ATTEMPTS} "
                    f"draws from its prior; {self._diagnosis(batches)}"
                ) from self.last_failure
            self.probed = plain
            self.seconds_per_gradient = time.monotonic() - began
            self.work = sum(sizes) + 24 * self.survey.size + len(self._blank)
            self.work += 4 * sum(site.value.numel() for site in self.survey.observed.values())
            for flag in ("maps_walkers", "maps_batches")[: 1 + bool(batches)]:
                setattr(self, flag, True)
                try:
                    self._evaluate(
                        LogJoint, plain.position.repeat(1, 2, 1).requires_grad_(), batches
                    )
                except Exception as error:
                    setattr(self, flag, False)
                    if not self.maps_walkers:
                        self.loop_reason = f"{type(error).__name__}: {error}".split(". ")[0]
        if not self.maps_walkers:  # Such a model may choose its prior by a latent value.
            self.survey.flows.clear()

    def _diagnosis(self, batches: Batch) -> str:
        if self.last_failure:
            return f"it raised {self.last_failure!r}"
        point = self.survey.push(self.white())[0]
        with LogJoint(self.survey, tree_map(lambda t: t[0], batches), point) as joint:
            trace = poutine.trace(self.model).get_trace()
        for name, site in trace.nodes.items():
            if name in joint.values and not joint.log_prob(site).isfinite().all():
                return f"site {name!r} is the first with none"
        return "the density is finite, so look for a root, log or `where` that spoils the gradient"


@contextmanager
def replaying() -> Iterator[None]:
    """Hide the model from the caller's handlers; validation would branch on mapped values."""
    with poutine.block(), pyro.validation_enabled(False), torch.enable_grad():
        yield


def mapped(function: Callable, vectorised: bool, **options: Any) -> Callable:
    """`function` over the first dimension of its arguments, by `torch.vmap` or by a loop."""
    if vectorised:
        return torch.vmap(function, **options)

    def loop(*args: Any) -> Any:
        leaves, structure = tree_flatten(args)
        rows = [function(*structure.unflatten(row)) for row in zip(*leaves, strict=True)]
        return tree_map(lambda *column: torch.stack(column), *rows)

    return loop
