"""The joint posterior of a long run of gappy functions, by moves in many windows at once.

A Gaussian *sketch* of the series, with each innovation's own middle and sd, has a banded precision
over the gaps. Walkers start as its draws. Each move then holds a few functions fixed, which cuts
the series into independent windows. Each window proposes from the sketch, and is accepted or not
by the flow's exact density there.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Gamma

from pyro_opflow.devices import capacity
from pyro_opflow.flows.flow import Flow
from pyro_opflow.mcmc.diagnostics import diagnose
from pyro_opflow.mcmc.driver import OutOfTime
from pyro_opflow.mcmc.importance import Weighted
from pyro_opflow.ppl.regressions import CHAINS, VALUES_AT_ONCE, WALKERS, batches
from pyro_opflow.ppl.smoothing import Consecutive
from pyro_opflow.transport.precision import Precision, gram
from pyro_opflow.transport.sketch import innovations_under

ROUNDS, PILOT = 4, 8
LENGTHS = 1, 1, 2, 4, 8, 32  # Of the windows, in the moves between two draws.
WARM_UP, KEPT = 4, 12  # Draws of each walker.
FREEDOM = 8
# A second run is RETRY times as long. It is always made if only FEW functions need it.
RETRY, FEW = 3, 16
RENEWED = 4, 40  # About how many gaps' worth of a window one move draws afresh.


class Windows(Consecutive):
    """Samples pieces of a series in windows. All their readings must be held fixed.

    :ivar rows: Those of the run in hand, in order. Its gaps are the `values` at those `turns`.
    :ivar base: All functions before the output layers.
    """

    rows: Tensor
    turns: Tensor
    values: Tensor
    base: Tensor

    @torch.no_grad()
    def __call__(
        self, pieces: list[list[int]], ess: float, draws: int
    ) -> Iterator[dict[int, Weighted]]:
        """Each function's posterior. If only a few pieces fall short, they come again."""
        found = dict[int, Weighted]()
        for found in self._run(pieces, ess, draws, 1):
            yield found
        failed = [own for own in pieces if any(not found[r].converged for r in own if r in found)]
        if 0 < sum(map(len, failed)) <= max(sum(map(len, pieces)) / RETRY, FEW):
            *_, found = self._run(failed, ess, draws, RETRY)
            yield found

    def _run(
        self, pieces: list[list[int]], ess: float, draws: int, effort: int
    ) -> Iterator[dict[int, Weighted]]:
        """The sketch's draws come first, in case time runs out."""
        self.base = self.prior.flow.free(self.known.double()).to(self.known)
        later = self.later.tolist()
        rows = [row for own in pieces for row in (*own, later[own[-1]]) if row >= 0]
        self.rows = self.earlier.new_tensor(list(dict.fromkeys(rows)))
        self.turns, self.values = self.known[self.rows].isnan().nonzero().unbind(1)
        matrix, mean, precision = self._sketch()
        x = mean + precision.colour(torch.randn_like(mean.expand(CHAINS * draws, -1)))
        yield self._found(x.view(WALKERS, -1, len(mean)), None, draws)
        x, path = x[:WALKERS], []
        density = self._terms(x)[0]
        for _ in range(effort * (WARM_UP + KEPT)):
            for length in LENGTHS:
                x, density = self._move(x, density, matrix, mean, length)
            path.append(x.to(self.base))
        yield self._found(torch.stack(path[effort * WARM_UP :], 1), ess, draws)

    def _move(
        self, x: Tensor, density: Tensor, matrix: Any, mean: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """A Crank-Nicolson step under the sketch's distribution of each window, given the rest.

        That is given Student's tails (Kamatani, 2018), or a walker would stick where the flow's
        are heavier.
        """
        period, count = length + self.prior.lags, len(self.rows)
        phases = torch.arange(count, device=x.device) + int(torch.randint(period, ()))
        windows, free = phases // period, (phases % period < length)[self.turns].nonzero()[:, 0]
        if not len(free):
            return x, density
        own, chosen = windows[self.turns[free]], free.numpy(force=True)
        rows, blank = matrix[chosen], density.new_zeros(len(x), count + 1)
        local, sizes = rows[:, chosen].tocsc(), own.bincount(minlength=count + 1)
        precision = Precision(local)

        def squares(offsets: Tensor) -> Tensor:
            return FREEDOM + blank.index_add(1, own, offsets * _applied(local.dot, offsets))

        offsets = _applied(precision.solve, _applied(rows.dot, x - mean))
        before, shape = squares(offsets), ((sizes + FREEDOM) / 2).to(blank).expand_as(blank)
        variance = before / Gamma(shape, 0.5).sample()
        renewed = RENEWED[0] * (RENEWED[1] / RENEWED[0]) ** torch.rand_like(blank)
        share = (renewed / sizes).clamp(max=1)
        noise = (share * variance).sqrt()[:, own] * torch.randn_like(offsets)
        moved = (1 - share).sqrt()[:, own] * offsets + precision.colour(noise)
        proposal = x.index_add(1, free, moved - offsets)
        new = self._terms(proposal)[0]
        gains = (shape * (squares(moved) / before).log()).index_add(1, windows, new - density)
        accepted = (torch.rand_like(gains).log() < gains)[:, windows]
        return proposal.where(accepted[:, self.turns], x), new.where(accepted, density)

    def _sketch(self) -> tuple[Any, Tensor, Precision]:
        """The sketch's precision matrix, its mean, and the factored precision.

        Each round fits it to the last round's draws.
        """
        slopes = self._slopes()
        x = self.transition.flow.units.loc[self.values].double()[None]
        for done in range(ROUNDS + 1):
            _, residuals, sd = self._terms(x, sketches=True)
            offsets = residuals.flatten(1).T.numpy(force=True) - slopes @ x.T.numpy(force=True)
            # The first round's gaps are mere placeholders, which say nothing of the scales.
            variances = sd.square().mean(0).flatten().numpy(force=True) + offsets.var(1)
            weights = variances**-0.5 if done else np.ones_like(variances)
            # In SciPy's COO format, the product for a single gap would be a scalar.
            rows = slopes.multiply(weights[:, None]).tocsr()
            precision = Precision(matrix := gram(rows))
            pull = rows.T @ (weights * offsets.mean(1))
            mean = torch.from_numpy(-precision.solve(pull)).to(x)
            x = mean + precision.colour(torch.randn_like(mean.expand(PILOT, -1)))
        return matrix.tocsr(), mean, precision

    def _slopes(self) -> Any:
        """The sparse Jacobian of all the functions' innovations with respect to the gaps."""
        from scipy.sparse import csr_array  # Slow to import.

        size, lags, transition = self.known.shape[1], self.prior.lags, self.transition
        eye = torch.eye(lags * size).to(self.base).view(-1, lags, size)
        carried = transition.memory(eye)[0].view(lags, size, size) * transition.flow.units.scale
        carried = -carried.flip(0) / transition.standardise.units.scale[:, None]
        effects = torch.cat([torch.eye(size).to(carried)[None], carried])
        entries, parts = [], []
        for turns, flow in self._flows(self.known[None].nan_to_num(0)):
            scale = flow.units.scale.reshape(-1, size).expand(len(turns), -1)
            rows = self.rows[turns]
            for lag, sources in enumerate([rows, *self.before[rows].flip(1).T]):
                own, value = (self.known[sources].isnan() & (sources >= 0)[:, None]).nonzero().T
                entries.append(flow.colour.inverse(effects[lag, value] / scale[own])[0].flatten())
                index = turns[own, None] * size + torch.arange(size, device=own.device)
                columns = self._columns[sources[own], value, None].expand_as(index)
                parts.append(torch.stack([index, columns]).flatten(1))
        entry, places = torch.cat(entries).double(), torch.cat(parts, 1).numpy(force=True)
        shape = len(self.rows) * size, len(self.turns)
        return csr_array((entry.numpy(force=True), tuple(places)), shape)

    @property
    def _columns(self) -> Tensor:
        gaps = torch.arange(len(self.turns), device=self.turns.device)
        table = torch.zeros_like(self.known, dtype=torch.long)
        return table.index_put((self.rows[self.turns], self.values), gaps)

    def _functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``(walker, row, value)``: before the output layers, and after them."""
        free = self.base.repeat(len(x), 1, 1)
        free[:, self.rows[self.turns], self.values] = x.to(free)
        u = nn.Sequential(*self.prior.flow.output)(free.nan_to_num(0))
        return free, u.where(self.known.isnan() & ~free.isnan(), self.known)

    def _flows(self, u: Tensor) -> Iterator[tuple[Tensor, Flow]]:
        """Some of the `rows` at a time, by their turns, each given the functions before it."""
        turns, is_first = torch.arange(len(self.rows)).to(self.rows), self.earlier[self.rows] < 0
        if len(first := turns[is_first]):
            yield first, self.prior_of_first(self.rows[first]).flow
        most = 1 + capacity(u.device) * VALUES_AT_ONCE // u[:, 0].numel()
        for own in turns[~is_first].split(most):
            context = self.context_of(self.rows[own])
            yield own, self.transition.after(u[:, self.before[self.rows[own]]], context)

    def _terms(self, x: Tensor, sketches: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Each function's log density; and for `sketches`, its innovations' residuals and sd."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        free, u = self._functions(x)
        density = x.new_empty(len(x), len(self.rows))
        notes = x.new_empty(2, *density.shape, u.shape[-1] * sketches)
        for turns, flow in self._flows(u):
            standard, log_det = flow.units.inverse(free[:, self.rows[turns]])
            innovations = flow.colour.inverse(standard)[0]
            if sketches:
                middle, sd = innovations_under(flow, innovations)
                notes[:, :, turns] = torch.stack([innovations - middle, sd]).to(notes)
            for level in reversed(flow.levels):
                innovations, own = level.inverse(innovations)
                log_det = log_det + own
            density[:, turns] = (log_det - innovations.square().sum(-1) / 2).to(density)
        return density.nan_to_num(-1e30, -1e30, -1e30), notes[0], notes[1]

    def _found(self, paths: Tensor, ess: float | None, draws: int) -> dict[int, Weighted]:
        """From ``(walker, draw, gap)``. Without an `ess` to reach, nothing has converged."""
        kept = torch.linspace(0, paths.shape[1] - 1, CHAINS * draws // WALKERS).round().long()
        u, found = self._functions(paths[:, kept].flatten(0, 1))[1], dict[int, Weighted]()
        for rows in batches(self.knowledge, self.rows[self.knowledge.gaps[self.rows] > 0]):
            rhat, least = paths.new_full((2, len(rows)), torch.nan)
            passed = rhat > 0
            if ess:
                gaps = self.known[rows].isnan()
                slots = (~gaps).byte().argsort(stable=True)[:, : gaps.sum(1).max()]
                own = paths[..., self._columns[rows].gather(1, slots)] * gaps.gather(1, slots)
                own = own.movedim(2, 0)
                figures = diagnose(own, own[..., 0].isnan(), CHAINS)
                rhat, least = figures.rhat.amax(1), figures.ess.amin(1)
                passed = figures.shortfalls(ess, CHAINS).worst.amax(1) <= 1
            functions = u[:, rows].transpose(0, 1).unflatten(1, (CHAINS, -1))
            parts = zip(functions, rhat, least, passed, torch.nan * rhat, strict=True)
            found |= dict(zip(rows.tolist(), (Weighted(*own) for own in parts), strict=True))
        return found


def _applied(function: Callable[[np.ndarray], np.ndarray], rows: Tensor) -> Tensor:
    """Applies one of SciPy's functions, which takes columns, to the `rows` of a tensor."""
    return torch.from_numpy(function(rows.T.numpy(force=True)).T).to(rows)
