"""Each latent site as a map of white noise, given its parents: the non-centred form.

A site's value is ``bijection(free)``, and ``free = loc + root @ white``. The location and the root
follow the distribution's parameters, so the prior of a hierarchy has no funnel in `white`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as base
from torch.distributions import biject_to
from torch.nn.functional import logsigmoid

from pyro_opflow.ppl.scoring import innermost, support_of
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.transport.gaussian import Dense, Diagonal

GAUSSIAN = {
    getattr(module, name)
    for module in (dist, base)
    for name in ("Normal", "LogNormal", "MultivariateNormal")
}
CORRELATED = base.MultivariateNormal, base.LowRankMultivariateNormal, dist.MultivariateStudentT
MATCHED = base.Gamma, base.InverseGamma, base.Beta, base.Dirichlet, dist.InverseGamma


class Standard(NamedTuple):
    """What a prior's draws show beyond its parameters: a further shift, a scale, heavy tails."""

    loc: Tensor
    scale: Tensor
    is_heavy: bool


def reparameterize(fn: Any, standard: Standard | None = None) -> FunctionSite | OrdinarySite:
    prior = innermost(fn)
    return FunctionSite(prior) if isinstance(prior, FunctionPrior) else OrdinarySite(fn, standard)


class FunctionSite:
    """A function prior is an exact map of white noise already."""

    is_exact = True

    def __init__(self, prior: Any) -> None:
        self.prior, self.from_white, self.bijection = prior, prior.push, prior.unpack
        self.dense_dims = len(prior.packed_shape)

    def to_white(self, free: Tensor) -> Tensor:
        return self.prior.pull(free)[0]

    def transport(self, design: Tensor, values: Tensor, precision: Tensor) -> Dense:
        """For a `MaternGP` with a dense factor."""
        prior = self.prior
        ones = prior.loc.new_ones(prior.event_shape)
        loc, scale = (prior.grid.flatten(ones * part) for part in (prior.loc, prior.scale))
        root = scale[..., None] * prior.factor.tril
        if prior.channels:
            root = torch.einsum("...cij,cd->...cidj", root, torch.eye(len(prior.channels)).to(root))
            loc, root = loc.flatten(-2), root.flatten(-4, -3).flatten(-2)
        return Dense(loc, root, design, values, precision)


class OrdinarySite:
    """Any other continuous site. Unless it is Gaussian, `white` is only roughly standard normal."""

    def __init__(self, fn: Any, standard: Standard | None) -> None:
        self.prior: Any = innermost(fn)
        self.bijection = biject_to(support_of(fn))
        self.shape = self.bijection.inverse_shape(fn.shape())
        self.is_exact = type(self.prior) in GAUSSIAN
        self.dense_dims = int(isinstance(self.prior, CORRELATED))
        self.loc, self.root = _location_and_root(self.prior)
        if standard and not self.dense_dims:
            self.loc, self.root = self.loc + self.root * standard.loc, self.root * standard.scale

    @property
    def log_det(self) -> Tensor:
        """The terms of the log-determinant of `from_white`. An invalid scale makes them NaN."""
        return (self.root.diagonal(0, -2, -1) if self.dense_dims else self.root).log()

    def from_white(self, white: Tensor) -> Tensor:
        if self.dense_dims:
            return self.loc + torch.einsum("...ij,...j->...i", self.root, white)
        return self.loc + self.root * white

    def to_white(self, free: Tensor) -> Tensor:
        if self.dense_dims:
            centred = (free - self.loc)[..., None]
            return torch.linalg.solve_triangular(self.root, centred, upper=False)[..., 0]
        return (free - self.loc) / self.root

    def free_log_prob(self, free: Tensor) -> Tensor:
        """For a `MATCHED` prior, whose mass may lie where the value itself rounds to 0 or 1."""
        fn, free = self.prior, free.double()
        if isinstance(fn, base.Beta | base.Dirichlet):
            own, rest, offset = (part.double() for part in _as_betas(fn))
            log_beta = _log_gamma(own) + _log_gamma(rest) - _log_gamma(own + rest)
            return own * logsigmoid(free - offset) + rest * logsigmoid(offset - free) - log_beta
        logs = fn.rate.double().log() + (free if isinstance(fn, base.Gamma) else -free)
        return fn.concentration * logs - logs.exp() - _log_gamma(fn.concentration.double())

    def transport(self, design: Tensor, values: Tensor, precision: Tensor) -> Dense | Diagonal:
        if self.dense_dims:
            return Dense(self.loc, self.root, design, values, precision)
        return Diagonal(self.loc, self.root, values.view(self.shape), precision.view(self.shape))


def _location_and_root(fn: Any) -> tuple[Tensor, Tensor]:
    """In unconstrained space. A gamma variable's log has a variance near log(1 + 1 / shape)."""
    zero, one = torch.zeros((), device="cpu"), torch.ones((), device="cpu")
    if isinstance(fn, base.MultivariateNormal):
        return fn.loc, fn._unbroadcasted_scale_tril
    if isinstance(fn, CORRELATED):
        return fn.loc, fn.scale_tril
    if isinstance(fn, base.Beta | base.Dirichlet):
        own, rest, offset = _as_betas(fn)
        return (own / rest).log() + offset, ((1 / own).log1p() + (1 / rest).log1p()).sqrt()
    if isinstance(fn, base.Gamma | base.InverseGamma | dist.InverseGamma):
        sign = 1 if isinstance(fn, base.Gamma) else -1
        return sign * (fn.concentration / fn.rate).log(), (1 / fn.concentration).log1p().sqrt()
    if isinstance(fn, base.Exponential):
        return -fn.rate.log(), one
    loc, scale, support = getattr(fn, "loc", zero), getattr(fn, "scale", one), support_of(fn)
    if fn.event_shape:
        return zero, one
    if support is base.constraints.real or isinstance(fn, base.LogNormal):
        return loc, scale
    return (zero if hasattr(support, "upper_bound") else scale.log()), one


def _as_betas(fn: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Two concentrations and a logit's offset. Stick breaking makes a beta of each share."""
    if isinstance(fn, base.Beta):
        return fn.concentration1, fn.concentration0, torch.zeros((), device="cpu")
    own, later = fn.concentration[..., :-1], fn.concentration.flip(-1).cumsum(-1).flip(-1)
    return own, later[..., 1:], torch.arange(own.shape[-1], 0, -1).to(own).log()


def _log_gamma(concentration: Tensor) -> Tensor:
    """NaN for an invalid concentration."""
    return concentration.lgamma() + 0 * concentration.log()
