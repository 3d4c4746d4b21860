"""A model that was written for one draw, run for many walkers at once."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from pyro_opflow.devices import capacity
from pyro_opflow.domains.interpolation import is_mapped
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.paper.paired import PairedOpFlow
from pyro_opflow.ppl.handlers import Batch, LogJoint, Point, Replay
from pyro_opflow.ppl.minibatches import depth, partition
from pyro_opflow.ppl.scoring import innermost
from pyro_opflow.ppl.structure import ModelError, is_failure, replaying
from pyro_opflow.ppl.tracing import MAX_RUNS, trace
from pyro_opflow.priors.matern import MaternGP
from pyro_opflow.priors.opflow import OpFlow
from pyro_opflow.seeding import seeded

WORK_PER_CALL = 12_000_000  # Numbers held for the backward pass at one time.
FEW = 16  # Fewer walkers at a time are slow enough to be worth four times the memory.

Evaluation = tuple[Tensor, Tensor | None, Tensor]


class Program:
    """It runs under `torch.vmap` where the model allows that, and else one walker at a time.

    :param poll: Called before each run of the model.
    :ivar probe: One position, the same in every run, at which the model works if it ever does.
    :ivar flows: The function priors that depend on no latent. They are run outside the model.
    :ivar batches: All the readings: stacks of minibatches, each with its share.
    """

    def __init__(self, model: Callable[[], Any], poll: Callable[[], object] = lambda: None) -> None:
        self.model, self.structure, self.poll = model, trace(model), poll
        self.flows: dict[str, OpFlowTransform] = {}
        self.batches = list(partition(self.structure))
        self.one_batch = [(1.0, tree_map(lambda stack: stack[:1], self.batches[0][1]))]
        self.loop_reason, self.maps_walkers, self.maps_batches = "", False, False
        with seeded(0), replaying():
            self._find_probe()
            self._try_vmap()
            self._check_padding()

    def point(self, position: Tensor) -> Point:
        noise = {name: latent.part(position) for name, latent in self.structure.latents.items()}
        return Point(noise, {}, {})

    def run(
        self, handler: Callable[..., Replay], read: Callable, point: Any, batches: Batch
    ) -> Any:
        """What `read` takes from the handler at each walker's point.

        With a stack of `batches` it must be a total, which is averaged, and then other things.
        """

        def one(point: Any, batch: Batch) -> Any:
            self.poll()
            with handler(self.structure, point, batch) as done:
                self.model()
            return read(done)

        def walkers(batch: Batch) -> Any:
            return mapped(partial(one, batch=batch), self.maps_walkers)(point)

        if not batches:
            return walkers({})
        total, others = mapped(walkers, self.maps_batches and depth(batches) > 1)(batches)
        return total.mean(0), others[0]

    def differentiate(
        self,
        function: Callable[[Tensor, slice, Batch], tuple[Tensor, Tensor]],
        x: Tensor,
        work: int,
        gradient: bool = True,
        batches: list[tuple[float, Batch]] | None = None,
    ) -> Evaluation:
        """A total for each row of `x`, its gradient, and other values; NaN where the model fails.

        :param function: Of some of the rows, which rows they are, and a stack of minibatches.
        :param work: The numbers that one row's gradient needs kept.
        :param batches: By default, all the readings.
        """
        totals: Any = 0
        grads: Any = 0
        room = capacity(x.device) * WORK_PER_CALL * (1 if gradient else 4) / work
        for share, stack in batches or self.batches:
            fitting = room / depth(stack)
            width = max(1, int(max(fitting, min(4 * fitting, FEW)))) if self.maps_walkers else 1
            parts = []
            with replaying():
                for start in range(0, len(x), width):
                    rows = slice(start, min(start + width, len(x)))
                    parts += self._rows(function, x, rows, stack, gradient)
            values = next((part[2] for part in parts if part), x[:, :1])
            like = x[:1, 0].double(), x[:1, : x.shape[1] * gradient], values[:1]
            failed = [torch.full_like(part, torch.nan) for part in like]
            total, grad, others = map(torch.cat, zip(*(p or failed for p in parts), strict=True))
            totals, grads = totals + share * total, grads + share * grad
        return totals, grads if gradient else None, others

    def _rows(
        self, function: Callable, x: Tensor, rows: slice, stack: Batch, gradient: bool
    ) -> list:
        leaf = x[rows].detach().requires_grad_(gradient)
        if not self.maps_walkers and not leaf.isfinite().all():
            return [None]
        try:
            total, others = function(leaf, rows, stack)
            grad = _gradient(total, leaf) if gradient else leaf[:, :0]
            return [(total.detach(), grad.detach(), others.detach())]
        except Exception as error:
            if not is_failure(error):
                raise
        if len(leaf) == 1:
            return [None]
        middle = rows.start + len(leaf) // 2  # Spare the walkers that did not cause it.
        halves = slice(rows.start, middle), slice(middle, rows.stop)
        return [part for half in halves for part in self._rows(function, x, half, stack, gradient)]

    def _total(self, handler: type[LogJoint], leaf: Tensor, _: Any, stack: Batch) -> Any:
        def read(joint: LogJoint) -> tuple[Tensor, Tensor]:
            return joint.total, torch.cat([term.sum()[None].to(leaf) for _, term in joint.terms])

        return self.run(partial(handler, designs={}), read, self.point(leaf), stack)

    def _find_probe(self) -> None:
        def evaluate() -> Evaluation:
            function = partial(self._total, LogJoint)
            return self.differentiate(function, self.probe, 1, False, self.one_batch)

        for _ in range(MAX_RUNS):
            self.probe, began = self.structure.white(1), time.monotonic()
            if not (first := evaluate())[0].isnan():
                break
        self.seconds_per_run = time.monotonic() - began
        if not all(torch.allclose(first[2], evaluate()[2], 1e-5, 0, True) for _ in range(2)):
            raise ModelError(
                "the model's density is random: it differs between two runs at one point. Draw "
                "with pyro.sample, and subsample with plate(..., subsample_size=...)"
            )

    def _check_padding(self) -> None:
        """The spare places in the last minibatches have no weight, but only inside their plate."""
        stack, function = self.batches[-1][1], partial(self._total, LogJoint)
        if all(weights.all() for _, weights in stack.values()):
            return
        other = {
            name: (index.where(weights > 0, torch.randint_like(index, total)), weights)
            for name, (index, weights) in stack.items()
            for total in self.structure.subsampled[name][:1]
        }
        first, second = [
            self.differentiate(function, self.probe, 1, False, [(1.0, s)])[0]
            for s in (stack, other)
        ]
        if not torch.allclose(first, second, rtol=1e-9, equal_nan=True):
            raise ModelError(
                "the model scores a minibatch outside its subsampled plate. Put that `sample` or "
                "`factor` inside the plate's `with` block, which scales it for you"
            )

    def _try_vmap(self) -> None:
        flows = {}

        class Fixed(LogJoint):
            def latent(self, msg: Any) -> Tensor:
                name, prior = msg["name"], innermost(msg["fn"])
                if flow := _fixed_flow(prior):
                    flows[name], self.point.held[name] = flow, flow.push(self.point.noise[name])
                return super().latent(msg)

        stack = tree_map(lambda batch: torch.cat([batch, batch]), self.one_batch[0][1])
        for flag in ("maps_walkers", "maps_batches")[: 1 + bool(stack)]:
            setattr(self, flag, True)
            try:
                leaf = self.probe.repeat(2, 1).requires_grad_()
                _gradient(self._total(Fixed, leaf, None, stack)[0], leaf)
            except Exception as error:
                setattr(self, flag, False)
                if not self.maps_walkers:
                    self.loop_reason = f"{type(error).__name__}: {error}".split(". ")[0]
        # A model that branches may choose its prior by a latent value.
        self.flows = flows if self.maps_walkers else {}


def _fixed_flow(prior: Any) -> OpFlowTransform | None:
    """The flow of a single function prior that depends on no walker."""
    if not isinstance(prior, OpFlow | MaternGP) or isinstance(prior, PairedOpFlow):
        return None
    if isinstance(prior, MaternGP) and prior.parameter_shape:
        return None
    flow = prior.flow
    return None if any(map(is_mapped, [*flow.buffers(), *flow.parameters()])) else flow


def _gradient(total: Tensor, leaf: Tensor) -> Tensor:
    """Zero, and no error, where `total` does not depend on `leaf` smoothly."""
    return torch.autograd.grad(total.sum() + leaf[:, :0].sum(), leaf)[0]


def mapped(function: Callable, vectorised: bool, **options: Any) -> Callable:
    """`function` over the first dimension of its arguments, by `torch.vmap` or by a loop."""
    if vectorised:
        return torch.vmap(function, **options)

    def loop(*args: Any) -> Any:
        leaves, structure = tree_flatten(args)
        rows = [function(*structure.unflatten(row)) for row in zip(*leaves, strict=True)]
        return tree_map(lambda *column: torch.stack(column), *rows)

    return loop
