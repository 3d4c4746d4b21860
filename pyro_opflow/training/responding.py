"""Learning how the examples' mean and spread follow their covariates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import dropout, one_hot
from torch.special import ndtr

from pyro_opflow.covariates.regression import KernelRegression
from pyro_opflow.covariates.response import Context, Predictors, Refiner, Response, code_of
from pyro_opflow.domains.interpolation import nearest
from pyro_opflow.training.kernel_regression import regress_on
from pyro_opflow.training.loop import Batch, Objective, Trainer
from pyro_opflow.training.standard import Standard
from pyro_opflow.training.validation import is_clear_gain

WIDTH, NEIGHBOURS, WAVES = 64, 7, 8
MAX_STEPS, LEARNING_RATE, WEIGHT_DECAY = 3000, 5e-3, 0.1
DROPOUT = 0.3  # Of the code. A long one would soon tell the examples apart.
ROWS_PER_BATCH, VALUES_PER_ROW, VALUES_PER_CHECK = 128, 24, 60_000
SHUFFLED_VALUES, SHUFFLED_ROWS = 2**18, 256
KEPT_ROWS, KEPT_NUMBERS, ENOUGH_WHOLE = 512, 2**20, 20


class Responses:
    """A kernel regression, and a network that refines it where that pays.

    The flow learns from residuals, which must be as large as those of new functions will be. So
    each example's mean comes from a regression that did not see it, or others of its kind.
    """

    def __init__(self, data: Standard, trainer: Trainer) -> None:
        examples = data.examples
        assert examples.covariates
        self.data, self.trainer, self.encoders = data, trainer, examples.covariates.encoders
        features, local = examples.covariates.encoded()
        # An example's copies would pass for a fine pattern in the features, so their mean serves.
        copies, first = examples.copies, slice(len(features) // examples.copies)
        values = data.values.unflatten(0, (copies, -1)).mean(0)
        own = features[first], values, examples.kinds[first], examples.held_out[first]
        self.regressed = regressed = trainer.group.agree(regress_on(self.encoders, *own))
        self.basis, self.trust = regressed.final.basis, regressed.trust.repeat(copies, 1)
        unseen = (part.repeat(copies, 1) for part in (regressed.scores, regressed.mean_variance))
        self.predictors = Predictors(features, local, *unseen)
        self.code = code_of(self.predictors)
        rows = examples.covariates.rows
        self.sample = rows[: min(KEPT_ROWS, 1 + KEPT_NUMBERS // rows.shape[1])].clone()
        self.steps = 0

    def judged(self) -> tuple[Response, Context]:
        """The response learned without the held-out examples, and the context of all examples."""
        held_out = self.data.examples.held_out
        refiner = self._refiner()
        rows = held_out.nonzero()[: VALUES_PER_CHECK // VALUES_PER_ROW, 0]
        values = self._some_values(VALUES_PER_CHECK // len(rows))
        unseen = self._batch(rows, values)

        @torch.no_grad()
        def losses(refiner: Refiner) -> Tensor:
            return _losses(refiner, unseen)

        before = losses(refiner)
        objective = self._objective(~held_out, MAX_STEPS, lambda own: losses(own).mean().item())
        steps = self.trainer.minimise(refiner, objective)
        gain = before - losses(refiner)
        if self.trainer.group.agree(is_clear_gain(gain)):
            self.steps = steps
        return self._response(self.regressed.judged, refiner if self.steps else None)

    def full(self, judged: Response) -> Response:
        """With the regression on all the examples, which needs no more training."""
        parts = (
            judged.examples,
            judged.span,
            judged.centre,
            judged.sd,
            judged.corners,
            judged.weights,
        )
        return Response(self.encoders, self.regressed.final, judged.refiner, *parts)

    def relearned(self, stretch: float) -> tuple[Response, Context]:
        """From all the examples, with `stretch` times as many steps as suited the `judged` one."""
        refiner = self._refiner() if self.steps else None
        if refiner:
            everything = self.data.examples.held_out | True
            self.trainer.minimise(
                refiner, self._objective(everything, round(stretch * self.steps), None)
            )
        return self._response(self.regressed.final, refiner)

    @torch.no_grad()
    def _response(
        self, regression: KernelRegression, refiner: Refiner | None
    ) -> tuple[Response, Context]:
        data, span = self.data, torch.stack(self.code.aminmax(dim=0))
        places = data.order.argsort()[None], torch.ones_like(data.noise)[None]
        response = Response(
            self.encoders,
            regression,
            refiner,
            self.sample,
            span,
            0 * data.noise,
            data.noise,
            *places,
        )
        parts = zip(*(own.split(response.rows_at_once(0)) for own in self.predictors), strict=True)
        contexts = [response.context(Predictors(*own)).parts for own in parts]
        loc, scale, code = map(torch.cat, zip(*contexts, strict=True))
        rows = data.examples.covariates.rows  # type: ignore[union-attr]
        lacking = response.unknown(rows).any(1)
        whole = ~lacking if (~lacking).sum() >= ENOUGH_WHOLE else lacking | True
        sd, response.centre = torch.std_mean((data.values - loc).div_(scale)[whole], 0)
        response.sd, loc = sd + data.noise, loc.addcmul_(scale, response.centre)
        if lacking.any():
            loc[lacking], scale[lacking], code[lacking] = response(rows[lacking]).parts
        return response, Context(loc, scale, code)

    def _refiner(self) -> Refiner:
        data, predictors, grid = self.data, self.predictors, self.data.examples.grid
        channels, position = predictors.local.shape[-1], data.sites[:, 1:]
        count = min(NEIGHBOURS if grid.ndim == 1 else 1 + 4 * grid.ndim, grid.size)
        near = nearest(grid.unit_points.to(position), position, count).sort(1).values
        waves = torch.cos(math.pi * position[..., None] * torch.arange(1, WAVES + 1).to(position))
        places = torch.cat([one_hot(data.sites[:, 0].long()), waves.flatten(1)], 1)
        some = slice(1 + 2**23 // len(position))
        misses = (data.values[some] - predictors.scores[some] @ self.basis) / (
            1 + predictors.mean_variance[some]
        ).sqrt()
        shares = self.trust[some, 0] / self.trust[some].sum()
        unit = (shares @ misses.square() + data.noise.square()).sqrt()
        refiner = Refiner(
            near[:, : count * bool(channels)], places, unit, channels, self.code.shape[1], WIDTH
        )
        return refiner.to(data.values)

    def _objective(self, rows: Tensor, steps: int, validate: Callable | None) -> Objective:
        rows = rows.nonzero()[:, 0]

        def batches(count: int) -> Iterable[Batch]:
            for own in rows[torch.randint(len(rows), (count, ROWS_PER_BATCH), device=rows.device)]:
                code, *rest = self._batch(own, self._some_values(VALUES_PER_ROW))
                yield dropout(code, DROPOUT), *rest

        name = "response" + " again" * (not validate)
        return Objective(
            name,
            lambda *a: _losses(*a).mean(),
            batches,
            validate,
            steps,
            LEARNING_RATE,
            WEIGHT_DECAY,
            0.5,
        )

    def _some_values(self, count: int) -> Tensor:
        return torch.randperm(len(self.data.noise), device=self.code.device)[:count]

    def _batch(self, rows: Tensor, values: Tensor) -> Batch:
        data, predictors = self.data, self.predictors
        truth, seen = (own[rows[:, None], values] for own in (data.values, data.seen))
        truth = truth + data.noise[values] * torch.randn_like(truth)
        mean = predictors.scores[rows] @ self.basis[:, values]
        widening = (1 + predictors.mean_variance[rows]).sqrt()
        local = predictors.local[rows].to(truth)
        places, weights = values.expand(len(rows), -1), seen * self.trust[rows]
        return self.code[rows], local, mean, places, widening, truth, weights


def _losses(refiner: Refiner, batch: Batch) -> Tensor:
    code, local, mean, values, widening, truth, weights = batch
    loc, log_scale = refiner(code, local, mean, values[0])
    unit = refiner.unit[values[0]]
    miss, scale = (truth - loc) / unit, widening * log_scale.exp()
    return (crps(miss, scale) * weights).mean(1)


def crps(miss: Tensor, sd: Tensor) -> Tensor:
    """The CRPS of a Gaussian forecast with this `sd`, whose mean is off by `miss`."""
    z = miss / sd
    bell = (-z.square().clamp(max=60) / 2).exp() * (2 / math.pi) ** 0.5
    return miss * (2 * ndtr(z) - 1) + sd * (bell - math.pi**-0.5)


@torch.no_grad()
def importances(response: Response, data: Standard) -> dict[str, list[float]]:
    """For each covariate, how much shuffling it raises the held-out CRPS, and the error."""
    examples = data.examples
    assert examples.covariates
    rows = examples.held_out.nonzero()[:, 0]
    rows = rows.repeat(1 + SHUFFLED_ROWS // len(rows))[: max(32, SHUFFLED_VALUES // examples.size)]
    table, values, seen = examples.covariates.rows[rows], data.values[rows], data.seen[rows]

    def losses(table: Tensor) -> Tensor:
        context = response(table)
        return (crps(values - context.loc, context.scale * spread) * seen).sum(1)

    context = response(table)
    spread = ((values - context.loc) / context.scale).square().mean(0).sqrt() + data.noise
    base, found, start = losses(table), {}, 0
    kinds = examples.kinds[rows].unique(return_inverse=True)[1]
    for covariate in response.covariates:
        own, start = slice(start, start + covariate.width), start + covariate.width
        others = torch.randint(len(examples.values), (len(rows),), device=rows.device)
        shuffled = table.clone()
        shuffled[:, own] = examples.covariates.rows[others, own]
        rises = (losses(shuffled) - base) / base.sum()
        error = kinds.bincount(rises - rises.mean()).norm()
        found[covariate.name] = [float(rises.sum()), float(error)]
    return found
