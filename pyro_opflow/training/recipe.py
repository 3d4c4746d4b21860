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
from pyro_opflow.training.gaussian import best_factor
from pyro_opflow.training.levels import Course
from pyro_opflow.training.scaling import confinement, scale_and_noise
from pyro_opflow.training.validation import hold_out
from pyro_opflow.training.warping import warping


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
    held_out, order, seen = hold_out(kinds), examples.order, ~examples.values.isnan()
    counts = int((~held_out).sum()), int(held_out.sum()), int((~seen.any(0)).sum())
    if error is None or error.any() or examples.scattered or not seen.all():
        copies, error = complete(examples, error, held_out)
        examples = replace(examples, values=copies.flatten(0, 1).clamp(*limits), scattered=None)
        held_out, kinds, seen = (
            torch.cat([part] * len(copies)) for part in (held_out, kinds, seen)
        )
    values, seen = examples.values, seen[:, order]
    scale, noise = scale_and_noise(examples, dtype)
    confine = confinement(*limits, scale * noise)
    if confine:
        values = confine.inverse(confine.inside(values.double()))[0]
    plain = _Standard(values, scale, noise, order, dtype)
    warp, scores = warping(values, examples.grid, dtype) or (None, None)
    data = plain
    if scores is not None:
        scale, noise = scale_and_noise(replace(examples, values=scores), dtype)
        data = _Standard(scores, scale, noise, order, dtype)
    sites = examples.sites[order]

    def gaussian_of(data: _Standard, rows: Tensor) -> Tensor:
        return best_factor(data.values[rows], sites, data.noise, kinds[rows]).to(dtype)

    stages = levels(len(order))
    couplings: list[Coupling] = []
    with tqdm(total=len(stages) + 1, desc="fit", unit="level", disable=not progress) as bar:
        factor = DenseFactor(gaussian_of(data, ~held_out))
        masks = seen[~held_out], seen[held_out]
        course = Course(
            data.values[~held_out], data.values[held_out], masks, data.noise, sites, factor
        )
        bar.update()
        for level in stages:
            couplings += filter(None, [course.learn(level)])
            bar.update()

    placed = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
    ending = [*filter(None, [warp, confine])]
    flow = [*placed, Colour(DenseFactor(factor.tril, order)), data.rescale, *ending]
    gaussian = flow[len(placed) :]
    if warp:
        tril = gaussian_of(plain, ~held_out)
        gaussian = [Colour(DenseFactor(tril, order)), plain.rescale, *ending[1:]]
    unseen = course.held_out + data.noise * torch.randn_like(course.held_out)
    ours, theirs = _log_densities(flow, gaussian, unseen[:, order.argsort()], len(placed) + 1)
    means = (
        ours.mean().item(),
        theirs.mean().item(),
        (ours - theirs).std().item() / counts[1] ** 0.5,
    )
    report = FitReport(*means, *counts, error.tolist())
    if not couplings:  # With none that depends on it, the Gaussian can learn from all examples.
        flow[0] = Colour(DenseFactor(gaussian_of(data, held_out | True), order))
    return flow, report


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
