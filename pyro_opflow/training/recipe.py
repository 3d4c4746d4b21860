"""The default flow: couplings from coarse to fine, the best Gaussian, and the data's units."""

import torch
from tqdm.auto import tqdm

from pyro_opflow.distributions.opflow import FitReport
from pyro_opflow.domain.ordering import levels
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.layers import Colour, Layer, Rescale
from pyro_opflow.training.examples import Examples, hold_out
from pyro_opflow.training.gaussian import best_factor
from pyro_opflow.training.levels import Course
from pyro_opflow.training.scaling import Limits, confinement, scale_and_noise


def learn_layers(
    examples: Examples, limits: Limits | None, dtype: torch.dtype, progress: bool
) -> tuple[list[Layer], FitReport]:
    """The layers from white noise to data, and how they did on held-out examples."""
    values, held_out = examples.values, hold_out(examples.values)
    scale, noise = scale_and_noise(examples, dtype)
    confine, log_det = confinement(limits, values, scale * noise), -scale.log().sum()
    if confine:
        values, bends = confine.inverse(confine.inside(values.double()))
        log_det += bends[held_out].mean()
    rescale, order = Rescale(values.mean(0, dtype=torch.float64), scale), examples.order
    standard = torch.cat([rescale.inverse(b)[0].to(dtype)[:, order] for b in values.split(2048)])
    sites, noise, training = examples.sites[order], noise[order].to(dtype), standard[~held_out]

    stages = levels(len(order))
    couplings: list[Coupling] = []
    with tqdm(total=len(stages) + 1, desc="fit", unit="level", disable=not progress) as bar:
        factor = DenseFactor(best_factor(training, sites, noise).to(dtype))
        course = Course(training, standard[held_out], noise, sites, factor)
        bar.update()
        for level in stages:
            couplings += filter(None, [course.learn(level)])
            bar.update()

    flow, gaussian = (density + log_det for density in course.log_densities(couplings))
    error = (flow - gaussian).std().item() / len(flow) ** 0.5
    report = FitReport(flow.mean().item(), gaussian.mean().item(), error, len(training), len(flow))
    # With no coupling that depends on it, the Gaussian can learn from the held-out examples too.
    tril = factor.tril if couplings else best_factor(standard, sites, noise)
    placed = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
    return [*placed, Colour(DenseFactor(tril, order)), rescale, *filter(None, [confine])], report
