"""A flow beside the best Gaussian, on the held-out examples."""

import copy

import torch
from torch import Tensor

from pyro_opflow.flows.layers import Layer
from pyro_opflow.flows.transform import OpFlowTransform
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.report import FitReport
from pyro_opflow.training.material import Material
from pyro_opflow.training.standard import Standard


@torch.no_grad()
def compare(
    material: Material,
    flow: list[Layer],
    standard: Tensor,
    to_data: list[Layer],
    gaussian: list[Layer] | None = None,
) -> FitReport:
    """On the functions that `to_data` makes of `standard`. A row of it may hold a pair.

    :param flow: From white noise to data, as is `gaussian`, which is fitted here if not given.
    """
    if gaussian is None:
        data = Standard(material)
        gaussian = [
            *data.layers(data.factor(~material.held_out)),
            *filter(None, [material.confine]),
        ]

    def transform(layers: list[Layer], size: int) -> OpFlowTransform:
        return OpFlowTransform([size], copy.deepcopy(layers)).double()

    def density(layers: list[Layer], size: int) -> Tensor:
        white, log_det = transform(layers, size).pull(functions.view(-1, size))
        return white_log_prob(white) + log_det

    width, size = standard.shape[1], material.examples.size
    functions = transform(to_data, width).push(standard.double())
    ours, theirs = density(flow, width) * size / width, density(gaussian, size)
    gains = ours - theirs.view(len(ours), -1).mean(1)
    trained_on, held_out, never_seen = material.counts
    held_out = min(held_out, len(gains) * width // size)
    error = float(gains.std().nan_to_num(torch.inf)) / (held_out * size / width) ** 0.5
    densities = float(ours.mean()), float(theirs.mean())
    return FitReport(*densities, error, trained_on, held_out, never_seen, material.error.tolist())
