"""The log density of one site, made safe to evaluate with validation off."""

from contextlib import suppress

import torch
from pyro.distributions import MaskedDistribution, constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, transform_to

from pyro_opflow.domain.interpolation import is_mapped


def innermost(fn: Distribution) -> Distribution:
    """`fn` without what `mask`, `to_event` and `expand` wrapped around it."""
    while isinstance(fn, MaskedDistribution | Independent | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def is_masked(fn: Distribution) -> bool:
    wrapped = fn is not innermost(fn)
    return isinstance(fn, MaskedDistribution) or (wrapped and is_masked(fn.base_dist))  # type: ignore[attr-defined]


def unmasked(fn: Distribution, mask: Tensor | bool | None) -> Tensor:
    """Which terms of ``fn.log_prob`` count, given the site's `mask` and the distribution's."""
    counted = torch.as_tensor(True if mask is None else mask)
    return (
        unmasked(fn.base_dist, counted & fn._mask)
        if isinstance(fn, MaskedDistribution)
        else counted
    )


def support_of(fn: Distribution) -> constraints.Constraint:
    """A mixture has its components' support, and a likelihood that declares none has the reals."""
    if isinstance(fn, Independent):
        return constraints.independent(support_of(fn.base_dist), fn.reinterpreted_batch_ndims)
    if isinstance(fn, MaskedDistribution | ExpandedDistribution):
        return support_of(fn.base_dist)
    try:
        support = fn.support or constraints.real
    except NotImplementedError:
        return constraints.real
    if not isinstance(fn, MixtureSameFamily):
        return support
    support = support_of(fn.component_distribution)
    # Bounds that differ between components are left to the density.
    varied = any(isinstance(bound, Tensor) for bound in vars(support).values())
    return constraints.real if varied and not support.is_discrete else support


def score(fn: Distribution, value: Tensor, observed: bool = True) -> Tensor:
    """``fn.log_prob(value)``: -inf where validation would object, and NaN for a missing value.

    A missing value under a mask spoils neither the density nor its gradient.
    """
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return fn.log_prob(value)
        return scale_and_mask(score(fn.base_dist, value, observed), mask=fn._mask)
    if isinstance(fn, Independent) and fn.reinterpreted_batch_ndims:
        return score(fn.base_dist, value, observed).flatten(-fn.reinterpreted_batch_ndims).sum(-1)
    # A GPU would have to stop to say whether there are gaps.
    if not observed or not (is_mapped(gaps := value.isnan()) or gaps.is_cuda or gaps.any()):
        return _checked_log_prob(fn, value)
    filler, support = torch.zeros_like(value), support_of(fn)
    if not support.is_discrete:
        filler = transform_to(support)(filler).detach()
    log_prob = _checked_log_prob(fn, torch.where(gaps, filler, value))
    gaps = gaps.flatten(-len(fn.event_shape)).any(-1) if fn.event_shape else gaps
    return log_prob + torch.where(gaps, torch.nan, 0.0)


def _checked_log_prob(fn: Distribution, value: Tensor) -> Tensor:
    log_prob = fn.log_prob(value)
    if fn.event_shape:
        return log_prob
    rules = [(support_of(fn), value)]
    with suppress(NotImplementedError):
        rules += [(rule, vars(fn)[n]) for n, rule in fn.arg_constraints.items() if n in vars(fn)]
    for rule, subject in rules:
        if (
            rule is not constraints.real
            and not constraints.is_dependent(rule)
            and not rule.event_dim
        ):
            log_prob = torch.where(rule.check(subject).to(log_prob.device), log_prob, -torch.inf)
    return log_prob
