"""A regression whose prior and errors are both Gaussian, and which so needs no sampler."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_opflow.api.regression import Regression
from pyro_opflow.api.results import MAX_POINTWISE, Groups, independent_groups
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.ppl.problems import MAX_DESIGN
from pyro_opflow.priors.base import white_log_prob
from pyro_opflow.priors.errors import CorrelatedNormal
from pyro_opflow.transport.flow import FlowTransport

DRAWS, NUMBERS = 4000, 2**22  # Fewer draws of a large function, but twice the ESS that is wanted.
CHECKED, ROUNDING = 64, 0.05  # Log weights; and their sd, which perfect arithmetic makes zero.


def is_conjugate(readings: Regression, sampler: Sampler) -> bool:
    """Settings that only MCMC has ask for MCMC."""
    names = "chains", "ess", "seconds", "pointwise"
    plain = Sampler(**{name: getattr(sampler, name) for name in names})
    is_plain = replace(sampler, resume=None) == plain and not hasattr(
        sampler.resume, "sampler_state"
    )
    fits = len(readings.y) * readings.prior.packed_shape.numel() <= MAX_DESIGN
    return readings.prior.flow.is_linear and readings.noise is not None and is_plain and fits


@torch.no_grad()
def conjugate_groups(readings: Regression, sampler: Sampler) -> Groups | None:
    """From independent draws. None if rounding has spoiled them, which MCMC would correct."""
    prior, size = readings.prior, readings.prior.packed_shape.numel()
    errors = readings.likelihood(readings.y.new_zeros(prior.event_shape))
    both = torch.cat([readings.readings.stencil.design(size).T, readings.readings.values[None]])
    design, values = errors.whiten(both).double().tensor_split([-1])
    transport = FlowTransport(prior.flow, design.T[None], values[None], design.new_ones(size))
    count = sampler.chains * math.ceil(
        max(min(DRAWS, NUMBERS / size), 2 * sampler.ess) / sampler.chains
    )
    noise = torch.randn(count, *prior.white_shape, dtype=prior.dtype, device=prior.device)
    u, weights = transport(noise, noise.new_ones(count, 1))
    u = prior.unpack(u)
    if not (weights[:CHECKED] - readings.misfit(u[:CHECKED]) / 2).std() < ROUNDING:
        return None
    notes: dict[str, Tensor] = {}
    if sampler.pointwise or (
        sampler.pointwise is None and count * len(readings.y) <= MAX_POINTWISE
    ):
        own = readings.likelihood(u)
        score = own.given_the_rest if isinstance(own, CorrelatedNormal) else own.log_prob
        notes = {"log_likelihood": score(readings.y), "posterior_predictive": own.sample()}
    lp = white_log_prob(noise, len(prior.white_shape))
    return independent_groups(prior, u, lp, readings.y, notes, sampler.chains)
