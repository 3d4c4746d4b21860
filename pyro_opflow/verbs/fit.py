"""Learning a prior."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.distributions.matern import MaternGP
from pyro_opflow.distributions.opflow import FitReport, OpFlow, assemble
from pyro_opflow.domain.grid import Grid
from pyro_opflow.domain.ordering import coarse_to_fine, levels
from pyro_opflow.flow.coupling import Coupling
from pyro_opflow.flow.factor import DenseFactor
from pyro_opflow.flow.layers import Colour, Layer, Rescale
from pyro_opflow.seeding import seeded
from pyro_opflow.training.examples import Examples, hold_out, read_examples
from pyro_opflow.training.gaussian import best_factor
from pyro_opflow.training.levels import Course
from pyro_opflow.training.scaling import Limits, confinement, scale_and_noise

IMPORTANCE = 0.5


def fit(
    data: Any,
    grid: Grid | None = None,
    *,
    limits: Limits | None = None,
    dtype: torch.dtype | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> OpFlow:
    """Learn a prior from example functions.

    :param data: ``(n, *grid.shape)`` or ``(n, channels, *grid.shape)``, as a list, numpy, torch,
        pandas or xarray. Labelled data bring their grid.
    :param grid: Needed where channels and axes cannot be told apart. Unlabelled curves lie on
        [0, 1] without it.
    :param limits: ``(low, high)``, with None for no limit. No draw leaves them.
    :param dtype: By default torch's, whatever the data's.
    :return: A frozen prior on the data's device. Its `report` compares it with the best Gaussian.
    """
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    examples = read_examples(data, grid)
    with seeded(seed), torch.enable_grad():
        layers, report = _learn(examples, limits, dtype, progress)
    if progress:
        tqdm.write(str(report))
    grid, device = examples.grid, examples.values.device
    latent = MaternGP(
        grid, grid.extent / 10, 0.5, channels=examples.channels, dtype=dtype, device=device
    )
    return assemble(latent, layers, report)


def _learn(
    examples: Examples, limits: Limits | None, dtype: torch.dtype, progress: bool
) -> tuple[list[Layer], FitReport]:
    values, held_out = examples.values, hold_out(examples.values)
    scale, noise = scale_and_noise(examples, dtype)
    confine = confinement(limits, values, scale * noise)
    if confine:
        values, confined_log_det = confine.inverse(confine.inside(values.double()))
    rescale = Rescale(values.mean(0, dtype=torch.float64), scale)
    standard = torch.cat([rescale.inverse(part)[0].to(dtype) for part in values.split(2048)])

    spread = (standard.std(0) + noise).reshape(examples.channel_count, -1).mean(0)
    order = coarse_to_fine(examples.sites[: examples.grid.size, 1:], spread**IMPORTANCE)
    offsets = torch.arange(examples.channel_count).to(order) * examples.grid.size
    order = (order[:, None] + offsets).flatten()
    standard, sites, noise = standard[:, order], examples.sites[order], noise[order].to(dtype)

    with tqdm(total=len(levels(len(order))) + 1, desc="fit", disable=not progress) as bar:
        training = standard[~held_out]
        factor = DenseFactor(best_factor(training, sites, noise).to(dtype))
        course = Course(training, standard[held_out], noise, sites, factor)
        couplings = []
        for level in levels(len(order)):
            bar.update()
            couplings += filter(None, [course.learn(level)])
        bar.update()

    log_det = -scale.log().sum() + (confined_log_det[held_out].mean() if confine else 0)
    report = _report(course, couplings, float(log_det))
    tril = factor.tril if couplings else best_factor(standard, sites, noise)
    layers: list[Layer] = [Coupling(order[c.source], order[c.target], c.conditioner) for c in couplings]
    layers += [Colour(DenseFactor(tril, order)), rescale, *filter(None, [confine])]
    return layers, report


@torch.no_grad()
def _report(course: Course, couplings: list[Coupling], log_det: float) -> FitReport:
    from pyro_opflow.distributions.prior import white_log_prob

    white = course.factor.whiten(course.held_out + course.noise * torch.randn_like(course.held_out))
    gaussian: Tensor = white_log_prob(white) - course.factor.log_det() + log_det
    gain = -white_log_prob(white)
    for coupling in reversed(couplings):
        white, layer_log_det = coupling.inverse(white)
        gain += layer_log_det
    gain += white_log_prob(white)
    return FitReport(
        float((gaussian + gain).mean()),
        float(gaussian.mean()),
        float(gain.std()) / len(gain) ** 0.5,
        len(course.training),
        len(course.held_out),
    )
