"""Whitened coordinates for Pyro's own inference algorithms."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.reparam.reparam import Reparam

from pyro_opflow.ppl.scoring import innermost, is_masked
from pyro_opflow.priors.base import FunctionPrior


def whiten(model: Callable[..., Any]) -> Callable[..., Any]:
    """`model` with each function prior drawn as white noise, in which NUTS and autoguides mix.

    A site ``"u"`` becomes a latent ``"u_white"`` and a deterministic ``"u"``. To get the
    functions, pass the draws to `Predictive` with the whitened model.
    """
    return poutine.reparam(model, config=_choose)


def _choose(site: Any) -> Reparam | None:
    is_function = isinstance(innermost(site["fn"]), FunctionPrior)
    return _White() if is_function and not site["is_observed"] else None


class _White(Reparam):
    def apply(self, msg: Any) -> Any:
        fn, value, prior = msg["fn"], msg["value"], innermost(msg["fn"])
        assert isinstance(prior, FunctionPrior)
        value = value if prior.white_shape == prior.packed_shape else None  # It names no pair.
        shape = *fn.shape()[: -len(prior.event_shape)], *prior.white_shape
        zeros = torch.zeros(shape, dtype=prior.dtype, device=prior.device)
        white = pyro.sample(
            f"{msg['name']}_white",
            dist.Normal(zeros, 1).to_event(len(shape) - len(fn.batch_shape)),
            obs=None if value is None else prior.to_white(value)[0],
            infer={"is_observed": msg["is_observed"]},  # An initial value is not an observation.
        )
        value = prior.from_white(white) if value is None else value
        delta = dist.Delta(value, event_dim=fn.event_dim).mask(False)
        if is_masked(fn):  # Take back the density of the functions that the mask hides.
            masked = fn.log_prob(value)
            plain = prior.log_prob(value).reshape((*masked.shape, -1)).sum(-1)
            delta = dist.Delta(value, masked - plain, fn.event_dim)
        return {"fn": delta, "value": value, "is_observed": True}
