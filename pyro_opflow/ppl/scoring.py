"""The log density of one site, made safe to evaluate with validation off."""

import copy
from contextlib import suppress
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution, NanMaskedNormal, Normal, constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
    transform_to,
)
from torch.distributions.transforms import _InverseTransform
from torch.distributions.utils import lazy_property

from pyro_opflow.devices import send
from pyro_opflow.domains.interpolation import is_mapped

# The first make the density NaN by themselves, and the others a factorisation fail.
UNCHECKED = constraints.real, constraints.positive_definite, constraints.positive_semidefinite
PLAIN_TRANSFORMED = TransformedDistribution, pyro.distributions.TransformedDistribution
PARTS = "base_dist", "_component_distribution", "_mixture_distribution"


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
    if isinstance(fn, MaskedDistribution):
        return unmasked(fn.base_dist, counted & fn._mask)
    return counted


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
    bounds = vars(getattr(support, "base_constraint", support)).values()
    if support.is_discrete or not any(isinstance(bound, Tensor) for bound in bounds):
        return support
    return constraints.independent(constraints.real, len(fn.event_shape))


def on_device(thing: Any, device: torch.device) -> Any:
    """A copy of a distribution with its tensors on `device`."""
    if isinstance(thing, Tensor):
        return send(thing, device)
    if isinstance(thing, list):
        return [on_device(part, device) for part in thing]
    if isinstance(thing, Distribution | torch.distributions.Transform | constraints.Constraint):
        thing = copy.copy(thing)
        if isinstance(vars(thing).get("_inv"), _InverseTransform):
            thing._inv = None  # It refers back to the original.
        vars(thing).update({name: on_device(part, device) for name, part in vars(thing).items()})
    return thing


def score(fn: Distribution, value: Tensor, masked: bool = False) -> Tensor:
    """``fn.log_prob(value)``, but -inf outside the support and NaN for an invalid parameter.

    :param masked: Whether a mask may hide missing values. They are NaN in the result, and spoil
        no gradient.
    """
    if type(fn) is NanMaskedNormal:  # Its own indexing does not run under vmap.
        fn = Normal(fn.loc, fn.scale).mask(~value.isnan())
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return fn.log_prob(value)
        return scale_and_mask(score(fn.base_dist, value, True), mask=fn._mask)
    if isinstance(fn, Independent) and fn.reinterpreted_batch_ndims:
        return score(fn.base_dist, value, masked).flatten(-fn.reinterpreted_batch_ndims).sum(-1)
    support, checks = support_of(fn), _checks(fn)
    if masked:
        gaps, filler = value.isnan(), torch.zeros_like(value)
        filler = filler if support.is_discrete else transform_to(support)(filler).detach()
        value = torch.where(gaps, filler, value)
        checks.append(~(gaps.flatten(-len(fn.event_shape)).any(-1) if fn.event_shape else gaps))
    return _unless(checks, _supported_log_prob(fn, value), torch.nan)


def _supported_log_prob(fn: Distribution, value: Tensor) -> Tensor:
    """With validation off, torch carries a density's formula on past the ends of its support."""
    if isinstance(fn, MixtureSameFamily):
        parts = score(fn.component_distribution, value.unsqueeze(-1 - len(fn.event_shape)))
        return (parts + fn.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)
    log_prob, support, inside = fn.log_prob(value), support_of(fn), []
    if _needs_check(support):
        inside.append(_check(support, value) | (value.isnan() if not fn.event_shape else False))
    # It declares the support of its last transform, which may be wider than its own.
    if isinstance(fn, TransformedDistribution) and type(fn) in PLAIN_TRANSFORMED:
        source = ComposeTransform(fn.transforms).inv(value).detach()
        inside.append(score(fn.base_dist, source) != -torch.inf)
    return _unless([_reduced(ok, log_prob.ndim) for ok in inside], log_prob, -torch.inf)


def _checks(fn: Distribution) -> list[Tensor]:
    """Whether each parameter is valid, in shapes that broadcast against the batch."""
    checks = []
    with suppress(NotImplementedError):
        for name, rule in fn.arg_constraints.items():
            declared = getattr(type(fn), name, None)
            is_lazy = name not in vars(fn) and isinstance(declared, lazy_property)
            if _needs_check(rule) and not is_lazy and torch.is_tensor(getattr(fn, name, None)):
                checks.append(_check(rule, getattr(fn, name)))
    for part in filter(None, map(vars(fn).get, PARTS)):
        checks += [ok & ok.new_ones(part.batch_shape) for ok in _checks(part)]
    return [_reduced(ok, len(fn.batch_shape)) for ok in checks]


def _needs_check(rule: Any) -> bool:
    base = getattr(rule, "base_constraint", rule)
    return not constraints.is_dependent(rule) and base not in UNCHECKED


def _check(rule: Any, value: Tensor) -> Tensor:
    if rule is constraints.simplex:  # Torch's own tolerance is within a long sum's rounding.
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-4)
    return rule.check(value)


def _reduced(ok: Tensor, ndim: int) -> Tensor:
    return ok.flatten(ndim).all(-1) if ok.ndim > ndim else ok


def _unless(checks: list[Tensor], log_prob: Tensor, otherwise: float) -> Tensor:
    # A constant check that passes need cost nothing, but a GPU would have to stop to say so.
    for ok in checks:
        if is_mapped(ok) or not (ok.is_cpu and ok.all()):
            log_prob = torch.where(send(ok, log_prob.device), log_prob, otherwise)
    return log_prob
