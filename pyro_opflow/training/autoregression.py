"""Learning how each example follows the ones before it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.covariates.memory import CODED, Memory
from pyro_opflow.data.sequence import Links, ancestors
from pyro_opflow.data.source import MIN_EXAMPLES
from pyro_opflow.flows.layers import Rescale
from pyro_opflow.flows.transition import Standardise, Transition
from pyro_opflow.flows.warp import warp_among
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.kernel_regression import regress_on
from pyro_opflow.training.loop import Trainer
from pyro_opflow.training.recipe import learn_levels
from pyro_opflow.training.validation import hold_out

MAX_RANK, SAMPLE = 256, 2**23
RIDGES = torch.logspace(-7, 3, 21, dtype=torch.float64, device="cpu")  # Of the greatest variance.
FEW_GAPS = 0.1  # Gaps are filled with no regard to the neighbours, so the gappiest pairs are left.
MAX_RADIUS, STEPS = 0.995, 200


class Pairs(NamedTuple):
    """The examples that follow another, with those that they follow.

    :ivar later: Those of the `examples` that follow another.
    :ivar earlier: For each of them, the rows of the examples before it, latest last; or -1.
    """

    examples: Examples
    later: Examples
    earlier: Tensor
    step: dict[str, float]

    @classmethod
    def of(cls, examples: Examples, links: Links, lags: int) -> Pairs:
        count, rows = len(examples.rows), examples.rows
        places = torch.full((len(links.earlier) + 1,), -1, device=rows.device)
        places[rows] = torch.arange(count, device=rows.device)
        earlier = ancestors(places[links.earlier.to(rows)[rows]], lags)
        gaps = 1 - examples.seen[:count].float().mean(1)
        gaps, kept = gaps.maximum(gaps[earlier[:, -1]]), earlier[:, -1] >= 0
        kept &= gaps <= gaps[kept].nanmedian().clamp(min=FEW_GAPS)
        if kept.sum() < MIN_EXAMPLES or len(examples.kinds[:count][kept].unique()) < 3:
            raise ValueError(
                f"lags= needs at least {MIN_EXAMPLES} examples that follow another, in 3 groups if "
                f"there are any, but {int(kept.sum())} do. A missing time breaks the chain"
            )
        later, earlier = examples.select(kept), earlier[kept]
        later = replace(later, held_out=hold_out(later.kinds[: len(earlier)]).repeat(later.copies))
        starts = count * torch.arange(later.copies, device=rows.device)[:, None, None]
        earlier = (earlier + starts).where(earlier >= 0, -1).flatten(0, 1)
        return cls(examples, later, earlier, links.step)


def learn_transition(pairs: Pairs, trainer: Trainer) -> Transition:
    """The flow learns what a linear autoregression leaves of examples that it has not seen."""
    examples, later, earlier, step = pairs
    warp = warp_among(examples.output)
    units = Rescale(later.values.mean(0, dtype=torch.float64), later.scale)
    standardise = Standardise(units, warp, torch.stack(examples.readings.aminmax(dim=0)).double())
    functions = standardise(examples.readings.double()).to(examples.dtype)
    before = functions[earlier].masked_fill_(earlier[..., None] < 0, 0)
    trainer.stage = "transition: "
    with trainer.seeded(trainer.stage):
        memory, correction = trainer.group.agree(_regressed(later, before, units))
        shift, code = memory(before)
        flow = learn_levels(replace(later, recalled=(shift + correction, code)), trainer)[0]
    return Transition(flow, standardise, memory, step)


def _regressed(pairs: Examples, before: Tensor, units: Rescale) -> tuple[Memory, Tensor]:
    """The autoregression, and how each example's shift would change if it were left out."""
    flat, size, copies = before.flatten(1), pairs.size, pairs.copies
    rank = min(MAX_RANK, flat.shape[1], len(flat) // copies // 2)
    basis = _leading(flat, rank)
    scores, values = flat @ basis, units.inverse(pairs.values)[0].to(flat)
    missed = before[:, -1] - scores @ basis[-size:].T
    persistence = float((missed * values).sum() / (missed.square().sum() + 1e-6 * missed.numel()))
    persistence = min(max(persistence, 0), 1)
    x, y = (
        own.unflatten(0, (copies, -1)).mean(0) for own in (scores, values - persistence * missed)
    )
    if pairs.covariates:
        # Only what the covariates leave of both counts (Robinson, 1988). They see the rest later.
        features, first = pairs.covariates.encoded()[0], slice(len(x))
        both = torch.cat([y, x], 1) - torch.cat([y, x], 1).mean(0)
        own = features[first], both, pairs.kinds[first], pairs.held_out[first]
        regressed = regress_on(pairs.covariates.encoders, *own)
        y, x = (both - regressed.scores @ regressed.final.basis).split([size, rank], 1)
    coefficients, correction = (own.to(flat) for own in _ridge(x.double(), y.double()))
    effects = torch.linalg.svd(scores[: SAMPLE // size] @ coefficients, full_matrices=False).Vh
    summary = torch.cat([torch.eye(rank, CODED).to(flat), coefficients @ effects[:CODED].T], 1)
    summary = summary / (scores @ summary).std(0).clamp(min=1e-3 * scores.std(0)[0])
    span = torch.stack((scores @ summary).aminmax(dim=0))
    memory = Memory(basis, coefficients, persistence, summary, span)
    while (radius := _radius(memory)) > MAX_RADIUS:
        shrunk = 0.999 * MAX_RADIUS / radius
        memory.coefficients = shrunk * memory.coefficients
        memory.persistence = shrunk * memory.persistence
    return memory, correction.repeat(copies, 1)


def _ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients, and what leaving out each row changes in its fit.

    Each component of the residuals gets the ridge that suits it. So the first value after a seam,
    which the last one before it all but fixes, is not shrunk with the uncertain ones.
    """
    left, sizes, right = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    kept = sizes.square() / (sizes.square() + RIDGES.to(x)[:, None] * sizes[0].square() + 1e-30)
    leverages = (left.square() @ kept.T + 1 / len(x)).clamp(max=0.999)

    def solved(y: Tensor, each: bool) -> tuple[Tensor, Tensor, Tensor]:
        along = left.T @ y
        losses = torch.stack(
            [
                ((y - left * own @ along) / (1 - leverage[:, None])).square().sum(0)
                for own, leverage in zip(kept, leverages.T, strict=True)
            ]
        )
        best = losses.argmin(0) if each else losses.sum(1).argmin().expand(y.shape[1])
        along, leverage = kept[best].T * along, leverages[:, best]
        residuals = y - left @ along
        coefficients = right.T / sizes.clamp(min=1e-12) @ along
        return coefficients, -residuals * leverage / (1 - leverage), residuals

    y = y - y.mean(0)
    *shared, residuals = solved(y, each=False)
    basis = _leading(residuals, min(2 * MAX_RANK, *y.shape))
    pairs = zip(shared, solved(y @ basis, each=True), strict=False)
    coefficients, correction = (old + (new - old @ basis) @ basis.T for old, new in pairs)
    return coefficients, correction


def _leading(rows: Tensor, rank: int) -> Tensor:
    """Principal directions, as columns."""
    some = rows[: max(SAMPLE // rows.shape[1], rank)].double()
    return torch.svd_lowrank(some, rank)[2].to(rows).contiguous()


def _radius(memory: Memory) -> float:
    """By how much a disturbance grows at each step, in the long run."""
    state, logs = torch.randn_like(memory.basis[:, 0]).view(memory.lags, -1), []
    for _ in range(2 * STEPS):
        state = torch.cat([state[1:], memory(state)[0][None]])
        logs.append(state.norm().clamp(min=1e-30).log())
        state = state / logs[-1].exp()
    return float(torch.stack(logs[STEPS:]).mean().exp())
