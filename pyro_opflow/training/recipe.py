"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.distributions.opflow import FitReport
from pyro_opflow.distributions.prior import white_log_prob
from pyro_opflow.domain.ordering import levels
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.layers import Colour, Layer, Rescale
from pyro_opflow.flow.transform import OpFlowTransform
from pyro_opflow.training.examples import Examples
from pyro_opflow.training.gaps import complete
from pyro_opflow.training.gaussian import best_factor, telling_first
from pyro_opflow.training.levels import Course
from pyro_opflow.training.scaling import confinement, scale_and_noise
from pyro_opflow.training.validation import HELD_OUT_SHARE, hold_out
from pyro_opflow.training.warping import warping

PLENTY = 5000  # With more examples, those held out are not missed.


def learn_layers(
    examples: Examples,
    kinds: Tensor,
    limits: tuple[float, float],
    error: Tensor | None,
    dtype: torch.dtype,
    progress: bool,
) -> tuple[list[Layer], FitReport]:
    """The layers from white noise to data, and how they did on held-out examples.

    :param error: The sd of each channel's measurement error, or None to infer it.
    """
    held_out, seen = hold_out(kinds), ~examples.values.isnan()
    counts = int((~held_out).sum()), int(held_out.sum()), int((~seen.any(0)).sum())
    if error is None or error.any() or examples.scattered or not seen.all():
        copies, error = complete(examples, error, held_out)
        examples = replace(examples, values=copies.flatten(0, 1).clamp(*limits), scattered=None)
        held_out, kinds, seen = (
            torch.cat([part] * len(copies)) for part in (held_out, kinds, seen)
        )
    values = examples.values
    scale, noise = scale_and_noise(examples, dtype)
    confine = confinement(*limits, scale * noise)
    if confine:
        values = confine.inverse(confine.inside(values.double()))[0]
    warp, scores = warping(values, examples.grid, dtype) or (None, values)
    units = scale_and_noise(replace(examples, values=scores), dtype) if warp else (scale, noise)
    order = telling_first(scores[~held_out] / units[0], examples.order, seen.any(0))
    data, sites, seen = (
        _Standard(scores, *units, order, dtype),
        examples.sites[order],
        seen[:, order],
    )

    def course(data: _Standard, rows: Tensor) -> Course:
        tril = best_factor(data.values[rows], sites, data.noise, kinds[rows]).to(dtype)
        return Course(data.values[rows], seen[rows], data.noise, sites, DenseFactor(tril))

    def layers(course: Course, couplings: list[Coupling]) -> list[Layer]:
        placed = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
        colour = Colour(DenseFactor(course.factor.tril, order))
        return [*placed, colour, data.rescale, *filter(None, [warp, confine])]

    stages, small = levels(len(order)), sum(counts[:2]) < PLENTY
    with tqdm(total=(1 + small) * len(stages) + 1, desc="fit", disable=not progress) as bar:
        training = course(data, ~held_out)
        unseen = replace(training, values=data.values[held_out], seen=seen[held_out])
        bar.update()
        learned = []
        for level in stages:
            if found := training.learn(level, unseen):
                learned.append((level, *found))
            bar.update()
        flow = judged = layers(training, [coupling for _, coupling, _ in learned])
        # Validation has said how long to train, so now all the examples can serve.
        if small or not learned:
            everything, couplings = course(data, held_out | True), []
            for level, _, steps in learned:
                couplings.append(everything.relearn(level, round(steps / (1 - HELD_OUT_SHARE))))
                bar.update()
            flow = layers(everything, couplings)
        bar.update(bar.total - bar.n)

    gaussian = judged[len(learned) :]
    if warp:
        plain = _Standard(values, scale, noise, order, dtype)
        gaussian = [
            layers(course(plain, ~held_out), [])[0],
            plain.rescale,
            *filter(None, [confine]),
        ]
    noisy = (unseen.values + data.noise * torch.randn_like(unseen.values))[:, order.argsort()]
    ours, theirs = _log_densities(judged, gaussian, noisy, len(learned) + 1)
    gain_error = (ours - theirs).std().item() / counts[1] ** 0.5
    return flow, FitReport(
        ours.mean().item(), theirs.mean().item(), gain_error, *counts, error.tolist()
    )


class _Standard:
    """Values with no mean and no units, in coarse-to-fine order, and their training noise."""

    def __init__(
        self, values: Tensor, scale: Tensor, noise: Tensor, order: Tensor, dtype: torch.dtype
    ) -> None:
        self.rescale = Rescale(values.mean(0, dtype=torch.float64), scale)
        parts = (self.rescale.inverse(rows)[0].to(dtype)[:, order] for rows in values.split(2048))
        self.values, self.noise = torch.cat(list(parts)), noise[order].to(dtype)


@torch.no_grad()
def _log_densities(
    flow: list[Layer], gaussian: list[Layer], standard: Tensor, start: int
) -> list[Tensor]:
    """Under both, of the functions that are `standard` ahead of layer `start` of the flow."""
    ours, theirs = (
        OpFlowTransform(standard.shape[1:], copy.deepcopy(layers)).double()
        for layers in (flow, gaussian)
    )
    functions = ours.push(standard.double(), start)
    pulled = ours.pull(functions), theirs.pull(functions)
    return [white_log_prob(white) + log_det for white, log_det in pulled]
