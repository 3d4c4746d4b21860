"""What a flow's couplings expect of each innovation."""

import torch
from torch import Tensor

from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.flow import Flow
from pyro_opflow.transport.level import outline


def innovations_under(flow: Flow, innovations: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and the sd of each innovation under `flow`, given the coarser ones."""
    middle, sd = torch.zeros_like(innovations), torch.ones_like(innovations)
    for level in flow.levels:
        spline, own = Spline(level.conditioner(innovations[..., level.source])), level.target
        middle[..., own], sd[..., own], _ = outline(spline, innovations[..., own])
    return middle, sd
