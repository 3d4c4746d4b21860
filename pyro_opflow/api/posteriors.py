"""Sampling an archive: each function by the cheapest method that passes its diagnostics."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.archive import Archive
from pyro_opflow.api.surprise import Surprise, SurpriseWarning
from pyro_opflow.data.labelled import brief
from pyro_opflow.data.sequence import ancestors, successors
from pyro_opflow.mcmc.driver import OutOfTime
from pyro_opflow.mcmc.importance import FITTED, Weighted
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.stopping import Ending
from pyro_opflow.ppl import regressions
from pyro_opflow.ppl.advice import ConvergenceWarning
from pyro_opflow.ppl.pieces import grouped, pieces_of
from pyro_opflow.ppl.problems import Knowledge, most_gaps
from pyro_opflow.ppl.regressions import Regressions
from pyro_opflow.priors.opflow import OpFlow

DRAWS = 64
# MCMC's evaluations after warm-up: at most for one function; and times values, for each function of
# an archive on average. A small archive counts as FEW.
BUDGET, WORK, FEW = 4000, 60_000, 40
GLANCE = 8  # Proposals for each effective draw, in the first round of a run with a time budget.


def deadline_after(seconds: float | None) -> float:
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise ValueError(f"seconds must be a positive number; got {seconds!r}")
    return time.monotonic() + (seconds or math.inf)


class Posteriors:
    """A run over an archive, and what it found of each function.

    :param keep: Takes the positions of some functions and their draws, ``(function, chain, draw,
        value)``. It first gets the exact readings alone, as one draw, and may get a function again
        with better draws.
    :ivar done: Which functions have draws, or need none.
    :ivar approximate: Which have the draws of their transport map alone.
    :ivar ended_by: What cut the run short, if anything did.
    """

    def __init__(
        self,
        archive: Archive,
        noise: Tensor,
        keep: Callable[[Tensor, Tensor], object],
        deadline: float = math.inf,
        ess: float = Sampler.ess,
    ) -> None:
        self.archive, self.noise, self.keep = archive, noise, keep
        self.deadline, self.wanted_ess = deadline, ess
        masks = archive.rows.new_zeros(5, len(archive)).bool()
        self.done, self.converged, self.surprising, self.is_held, self.approximate = masks
        self.gaps = torch.zeros_like(archive.rows)
        self.rhat, self.ess = noise.new_full((2, len(archive)), torch.nan)
        self.ended_by: Ending | None = None

    def run(self, progress: bool, wanted: Tensor | bool = True, linked: bool = True) -> None:
        """For the functions of a mask. If they are `linked`, a prior's lags count."""
        is_series = linked and isinstance(self.archive.prior, OpFlow) and self.archive.prior.lags
        for rows, block in self.archive.blocks(self.archive.rows):
            knowledge = block.knowledge(self.noise)
            self.keep(rows, knowledge.exact[:, None, None])
            self.done[rows], self.gaps[rows] = ~knowledge.exact.isnan().any(1), knowledge.gaps
            self.is_held[rows] = knowledge.rest.counts == 0
        if not is_series:
            self.done |= ~torch.as_tensor(wanted, device=self.done.device)
        self.converged |= self.done
        total = int((~self.done).sum())
        with tqdm(total=total, desc="impute", unit="function", disable=not progress) as bar:
            try:
                for count in (self._series() if is_series else self._singles()) if total else ():
                    bar.update(count)
            except (OutOfTime, KeyboardInterrupt) as reason:
                self.ended_by = Ending.TIME if isinstance(reason, OutOfTime) else Ending.INTERRUPT

    def warn(self, where: str) -> None:
        """`where` says how to find all the functions that a warning names."""

        def named(rows: Tensor, what: str) -> str:
            labels = self.archive.observations.labels
            own = labels[rows.numpy(force=True)]
            return f"{len(own)} of {len(labels)} functions {what}: {brief(own)}"

        if not self.done.all():
            text = named(
                ~self.done, f"were not reached before {self.ended_by}, and keep their gaps"
            )
            warnings.warn(f"{text}. {where}.", ConvergenceWarning, stacklevel=4)
        if self.approximate.any():
            text = named(self.approximate, "are large, and have draws of a Gaussian approximation")
            advice = "With seconds=, MCMC corrects them"
            warnings.warn(f"{text}. {advice}. {where}.", ConvergenceWarning, stacklevel=4)
        if (failed := self.done & ~self.converged & ~self.approximate).any():
            cause = f" before {self.ended_by}" * bool(self.ended_by)
            text = named(failed, f"did not converge{cause}")
            warnings.warn(f"{text}. {where}.", ConvergenceWarning, stacklevel=4)
        if self.surprising.any():
            text = named(self.surprising, "have readings unlike anything that the prior knows")
            warnings.warn(
                f"{text}. Their intervals may be too narrow: check their units, their clocks and "
                f"the noise. {where}.",
                SurpriseWarning,
                stacklevel=4,
            )

    def _singles(self) -> Iterator[int]:
        """All get one method before any gets the next, so that a time budget goes furthest."""
        count = int((~self.converged).sum())
        if self.deadline < math.inf:
            yield from self._round(partial(regressions.weighed, proposals=GLANCE))
        yield from self._round(regressions.weighed)
        # The hardest functions get the work that the others did not need.
        share = max(count, FEW) / max(int((~self.converged).sum()), 1)
        budget = min(share * WORK / self.archive.observations.size, BUDGET)
        budget = BUDGET if self.deadline < math.inf else budget
        # A few gaps have had a proposal fitted to all of them, on which MCMC does not gain.
        yield from self._round(partial(regressions.sampled, budget=budget), FITTED)

    def _round(self, method: Callable[..., regressions.Found], few_gaps: int = -1) -> Iterator[int]:
        """Apply `method` to the functions that have not converged.

        :param few_gaps: For MCMC, which passes over those with so few. It would take minutes for a
            large function, so that needs a time budget.
        """
        for rows, block in self.archive.blocks((~self.converged).nonzero()[:, 0]):
            knowledge = block.knowledge(self.noise)
            left = block.rows[knowledge.gaps > min(few_gaps, knowledge.rest.size - 1)]
            if few_gaps >= 0 and self.deadline == math.inf:
                self.approximate[rows] = knowledge.is_large
                left = left[~knowledge.is_large[left]]
            for batch in regressions.batches(knowledge, left):
                own = block.given.take(batch), knowledge.problems(batch), self.deadline
                for done, found in method(Regressions.of(*own), self.wanted_ess, DRAWS):
                    yield self._note(rows, block, knowledge, batch[done], found)

    def _series(self) -> Iterator[int]:
        prior, earlier = self.archive.prior, self.archive.earlier()
        before, later = ancestors(earlier, prior.lags), successors(earlier)
        pieces = pieces_of(~self.done, self.gaps > 0, earlier, prior.lags)
        size = self.archive.observations.size
        for method, group in grouped(pieces, self.gaps, self.is_held, size, prior.lags):
            own = earlier.new_tensor([row for piece in group for row in piece])
            rows = torch.cat([own, before[own].flatten(), later[own]]).unique()
            rows = rows[rows >= 0]
            places = dict(zip(rows.tolist(), range(len(rows)), strict=True))
            links = rows.new_tensor([places.get(row, -1) for row in earlier[rows].tolist()])
            block = self.archive.select(rows)
            knowledge = block.knowledge(self.noise, is_series=True)
            if (gaps := int(knowledge.gaps.max())) > (most := most_gaps(size)):
                raise ValueError(
                    f"in a series, a function may have {most:,} values that are not read exactly, "
                    f"not {gaps:,}: learn the prior without lags"
                )
            smoother = method(prior, block.covariates, knowledge, links, self.deadline)
            group = [[places[row] for row in piece] for piece in group]
            for found in smoother(group, self.wanted_ess, DRAWS):
                for batch in regressions.batches(knowledge, rows.new_tensor(list(found))):
                    parts = zip(*(found[row] for row in batch.tolist()), strict=True)
                    yield self._note(
                        rows, block, knowledge, batch, Weighted(*map(torch.stack, parts))
                    )

    def _note(
        self, rows: Tensor, block: Archive, knowledge: Knowledge, own: Tensor, found: Weighted
    ) -> int:
        """Record what was `found` of some functions, and count the newly converged ones.

        They are at the positions `own` in `block`, which holds these `rows` of the archive.
        """
        exact = knowledge.exact[own, None, None].to(found.draws)
        surprise = Surprise.given(block.given, knowledge, own, found.draws)
        has_gaps, rows = exact.isnan().flatten(1).any(1), rows[own]
        self.keep(rows, found.draws.where(exact.isnan(), exact))
        gained = int((found.converged & ~self.converged[rows]).sum())
        self.done[rows], self.converged[rows] = True, found.converged | ~has_gaps
        self.surprising[rows] = surprise.is_great & has_gaps
        self.rhat[rows], self.ess[rows] = found.rhat.to(self.rhat), found.ess.to(self.ess)
        return gained
