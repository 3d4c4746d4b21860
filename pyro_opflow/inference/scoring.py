"""The log density of one site, made safe to evaluate with validation off."""

import torch
from pyro.distributions import MaskedDistribution, constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, Independent, biject_to

from pyro_opflow.domain.interpolation import is_mapped


def innermost(fn: Distribution) -> Distribution:
    """`fn` without what `mask`, `to_event` and `expand` wrapped around it."""
    while isinstance(fn, MaskedDistribution | Independent | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def is_masked(fn: Distribution) -> bool:
    wrapped = fn is not innermost(fn)
    return isinstance(fn, MaskedDistribution) or (wrapped and is_masked(fn.base_dist))  # type: ignore[attr-defined]


def score(fn: Distribution, value: Tensor) -> Tensor:
    """``fn.log_prob(value)``: -inf where validation would object, and NaN for a missing value.

    A missing value under a mask spoils neither the density nor its gradient.
    """
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return fn.log_prob(value)
        return scale_and_mask(score(fn.base_dist, value), mask=fn._mask)
    if isinstance(fn, Independent) and fn.reinterpreted_batch_ndims:
        return score(fn.base_dist, value).flatten(-fn.reinterpreted_batch_ndims).sum(-1)
    gaps = value.isnan()
    if not is_mapped(gaps) and not gaps.any():
        return _checked_log_prob(fn, value)
    filler = torch.zeros_like(value)
    filler = filler if fn.support.is_discrete else biject_to(fn.support)(filler).detach()
    log_prob = _checked_log_prob(fn, torch.where(gaps, filler, value))
    gaps = gaps.flatten(-len(fn.event_shape)).any(-1) if fn.event_shape else gaps
    return log_prob + torch.where(gaps, torch.nan, 0.0)


def _checked_log_prob(fn: Distribution, value: Tensor) -> Tensor:
    log_prob = fn.log_prob(value)
    if fn.event_shape:
        return log_prob
    rules = [(fn.support, value)]
    rules += [
        (rule, vars(fn)[name]) for name, rule in fn.arg_constraints.items() if name in vars(fn)
    ]
    for rule, subject in rules:
        if (
            rule is not constraints.real
            and not constraints.is_dependent(rule)
            and not rule.event_dim
        ):
            log_prob = torch.where(rule.check(subject), log_prob, -torch.inf)
    return log_prob
