"""A Gaussian mixture of the coarse innovations, as a gate for each of their levels.

A few hundred examples starve a network, but not EM. Cross-validation chooses the count of
components, how much each level's covariances shrink, and the levels that gain.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_opflow.domains.ordering import levels
from pyro_opflow.flows.gate import Gate
from pyro_opflow.training.levels import Levels, bins_of
from pyro_opflow.training.mixture import Mixture, leading_scores, memberships
from pyro_opflow.training.validation import shuffled

GATED_VALUES, KNOTTED_VALUES, DECIDING_VALUES, MAX_ROWS = 80, 4, 8, 16_000
COUNTS, LEAST_MEMBERS, MAX_RUNS = (2, 4, 8, 16, 32), 10, 4
FOLDS, ENOUGH_VALIDATION = 5, 1500
# How many examples a component's covariance borrows from the pooled one, and from a diagonal one.
BORROWINGS = (1, 0), (8, 0), (64, 0), (1e4, 0), (8, 8), (0, 64), (0, 512), (0, 1e5)


class Forecasts(NamedTuple):
    """Each component's linear regression of each innovation on those of earlier levels."""

    slopes: Tensor
    intercepts: Tensor
    variances: Tensor

    @classmethod
    def of(cls, mixture: Mixture, earlier: Tensor) -> Forecasts:
        """For each of the `BORROWINGS`. `earlier` masks the innovations that each one follows."""
        counts, means, own = (part.double() for part in mixture)
        counts, eye = counts[:, None], torch.eye(len(earlier)).to(own)
        pooled = (counts[..., None] * own).sum(0) / counts.sum() + 1e-6 * eye
        variances = own.diagonal(0, 1, 2)
        sizes = ((counts * variances / pooled.diagonal() + 2) / (counts + 2)).sqrt()
        alike = pooled * sizes[:, None] * sizes[..., None]
        diagonal = ((counts * variances + 2) / (counts + 2)).diag_embed()
        a, b = own.new_tensor(BORROWINGS).T[..., None, None, None]
        blend = (counts[..., None] * own + a * alike + b * diagonal) / (counts[..., None] + a + b)
        tril = torch.linalg.cholesky(blend + 1e-5 * eye)
        slopes = torch.linalg.solve_triangular(tril, tril * earlier, upper=False, left=False)
        intercepts = means - (slopes @ means[..., None])[..., 0]
        parts = slopes, intercepts, (tril * ~earlier).square().sum(-1)
        return cls(*(part.to(mixture.means) for part in parts))

    def log_densities(self, innovations: Tensor, level: slice) -> Tensor:
        """``(borrowing, component, function)``."""
        slopes, intercepts, variances = (part[:, :, level] for part in self)
        misses = innovations.T[level] - slopes @ innovations.T - intercepts[..., None]
        distances = (1 / variances[..., None, :] @ misses.square())[..., 0, :]
        return -(distances + variances.log().sum(-1, keepdim=True)) / 2

    def gate(self, counts: Tensor, level: slice, bins: int) -> Gate:
        coarser = slice(level.start)
        sd, eye = self.variances[:, coarser].sqrt(), torch.eye(level.start).to(counts)
        white = (eye - self.slopes[:, coarser, coarser]) / sd[..., None]
        weight = torch.cat([white, self.slopes[:, level, coarser]], 1).permute(2, 0, 1)
        bias = torch.cat([-self.intercepts[:, coarser] / sd, self.intercepts[:, level]], 1)
        logits = counts.log()[:, None] - sd.log().sum(1, keepdim=True)
        weight = weight.masked_fill(weight.abs() < 1e-12, 0).contiguous()
        return Gate(weight, bias, logits, self.variances[:, level].contiguous(), bins)


class Gating(NamedTuple):
    """What cross-validation chose: a count of components, and for each level its borrowing."""

    components: int
    borrowings: list[int]
    gains: Tensor  # Over the Gaussian, as ``(level, function)``.

    @classmethod
    def best(cls, examples: Levels, kinds: Tensor) -> Gating | None:
        """None unless a mixture clearly gains."""
        scores, innovations = _sample(examples)
        fold = shuffled(kinds[:MAX_ROWS]) % FOLDS
        folds = min(int(fold.max()) + 1, math.ceil(ENOUGH_VALIDATION * FOLDS / len(scores)))
        masks = [fold == number for number in range(folds)]
        deciding = sum(own.stop <= DECIDING_VALUES for own in gated_levels(innovations.shape[1]))
        tried = []
        for count in COUNTS:
            if count * LEAST_MEMBERS <= len(scores):
                tried.append(cls._validated(count, scores, innovations, masks))
        totals = [own.gains.cumsum(0) for own in tried]
        clear = [(own.mean(1) > 2 * own.std(1) / own.shape[1] ** 0.5).any() for own in totals]
        # The coarse values decide, as they hold most of the variance.
        worth = [(float(own[deciding - 1].mean()), i) for i, own in enumerate(totals) if clear[i]]
        return tried[max(worth)[1]] if worth else None

    @classmethod
    def _validated(
        cls, count: int, scores: Tensor, innovations: Tensor, folds: list[Tensor]
    ) -> Gating:
        fits = [_fitted(scores[~own], innovations[~own], count) for own in folds]
        unseen = [innovations[own][:ENOUGH_VALIDATION] for own in folds]
        logits = [counts.log().log_softmax(0)[:, None] for counts, _ in fits]
        borrowings, gains = [], []
        for level in gated_levels(innovations.shape[1]):
            triples = zip(logits, fits, unseen, strict=True)
            joint = [own + fit[1].log_densities(rows, level) for own, fit, rows in triples]
            densities = torch.cat([own.logsumexp(1) for own in joint], 1)
            borrowings.append(best := int(densities.sum(1).argmax()))
            gains.append(densities[best] + torch.cat(unseen)[:, level].square().sum(1) / 2)
            logits = [own[best].log_softmax(0) for own in joint]
        return cls(count, borrowings, torch.stack(gains))

    def gates(self, examples: Levels) -> dict[int, Gate]:
        """By their levels' starts."""
        counts, forecasts = _fitted(*_sample(examples), self.components)
        own = list(zip(gated_levels(len(examples.noise)), self.borrowings, strict=True))
        chosen = Forecasts(*(torch.cat([p[i, :, level] for level, i in own], 1) for p in forecasts))
        return {
            level.start: chosen.gate(counts, level, bins_of(level) * (level.stop <= KNOTTED_VALUES))
            for (level, _), gain in zip(own, self.gains.mean(1), strict=True)
            if gain > 0
        }


def gated_levels(size: int) -> list[slice]:
    return [level for level in levels(size) if level.stop <= GATED_VALUES]


def _sample(examples: Levels) -> tuple[Tensor, Tensor]:
    """What EM works from, and the innovations of the gated levels."""
    rows = torch.arange(min(len(examples.values), MAX_ROWS), device=examples.values.device)
    innovations = examples.innovations(rows, gated_levels(len(examples.noise))[-1].stop)
    values = examples.factor.leading(innovations.shape[1]).colour(innovations)
    return leading_scores(values / values.var(0).mean().sqrt()), innovations


def _fitted(scores: Tensor, innovations: Tensor, count: int) -> tuple[Tensor, Forecasts]:
    """Several runs of EM are pooled, which evens out their luck."""
    runs = min(MAX_RUNS, COUNTS[-1] // count)
    members = torch.cat([memberships(scores, count) for _ in range(runs)], 1)
    mixture, own = Mixture.of(innovations, members), gated_levels(innovations.shape[1])
    starts = [level.start for level in own for _ in range(level.start, level.stop)]
    columns = torch.arange(len(starts), device=scores.device)
    return mixture.counts, Forecasts.of(mixture, columns < columns.new_tensor(starts)[:, None])
