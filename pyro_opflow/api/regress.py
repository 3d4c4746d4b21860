"""The posterior of one function, from noisy readings."""

import warnings
from typing import Any

import torch
import xarray as xr

from pyro_opflow.api.conjugate import conjugate_groups, is_conjugate
from pyro_opflow.api.regression import Regression
from pyro_opflow.api.results import container
from pyro_opflow.api.sample import checked, sample_groups
from pyro_opflow.api.surprise import Surprise, SurpriseWarning, spread_out
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import ordinary_tensors, seeded


@ordinary_tensors()
def regress(
    prior: FunctionPrior,
    x: Any,
    y: Any,
    *,
    noise: Any = None,
    correlation: Any = None,
    seed: int | None = None,
    progress: bool = True,
    sampler: Sampler | None = None,
) -> Any:
    """The posterior of a function ``u``, given ``y = u(x) + Gaussian noise``.

    Between grid points, `prior.residual` is added to the noise. If the prior is Gaussian and
    `noise` is given, the draws are exact and independent.

    :param x: ``(m,)`` on a line, else ``(m, axes)``; in any order, and points may repeat.
        A table is read by the axes' names. On a time axis: times, or text such as ``"08:30"``.
        `Points` also take their labels. Readings over intervals or areas are `Averages`.
    :param y: ``(m,)`` or ``(channels, m)``, with NaN where there is no reading. A table is
        read by the channels' names, and labelled rows are matched to those of `x`.
    :param noise: Its standard deviation: one, one per reading, or one per channel. None infers
        one per channel, as the site ``noise``, from a log-normal prior with a median of a tenth
        of the function's sd and a log-sd of 1.5. If the ``noise`` of the prior's `fit` is more,
        that is the median, and the log-sd is 0.5.
    :param correlation: The noise's correlation between readings of a channel: an ``(m, m)``
        matrix, or a `MaternGP` whose length scale and smoothness it has.
    :return: ArviZ's container, with ``posterior["u"]`` as ``(chain, draw, *event_shape)``.
    """
    readings = Regression(prior, x, y, noise, correlation)
    readings.screen()
    sampler, groups = checked(sampler), None
    if is_conjugate(readings, sampler):
        with seeded(seed):
            groups = conjugate_groups(readings, sampler)
    groups = groups or sample_groups(readings.model, seed, progress, sampler)
    _warn_of_surprise(readings, groups["posterior"])
    groups["constant_data"] = readings.table()
    for name in "observed_data", "log_likelihood", "posterior_predictive":
        if name in groups and "y_dim_0" in groups[name].dims:
            groups[name] = groups[name].rename(y_dim_0="reading")
    if readings.noise is None and prior.channels:
        noise = groups["posterior"]["noise"].variable
        groups["posterior"]["noise"] = ("chain", "draw", "channel"), noise.values
        groups["posterior"] = groups["posterior"].drop_vars(noise.dims[-1])
    return container(groups)


def _warn_of_surprise(readings: Regression, posterior: xr.Dataset) -> None:
    if not posterior.sizes["draw"]:
        return
    u, scales = (
        spread_out(torch.from_numpy(posterior[name].values).flatten(0, 1)).to(readings.y)
        if name in posterior
        else None
        for name in ("u", "noise")
    )
    assert u is not None
    misfit = readings.misfit(u, None if scales is None else scales.view(len(u), -1))[:, None]
    count = misfit.new_tensor([len(readings.y)])
    flat = readings.prior.flatten(u)
    if Surprise.of(readings.prior, flat[:, None], misfit, flat.shape[1], count).is_great:
        warnings.warn(
            "the readings are unlike anything that the prior knows, so the posterior may be too "
            "narrow: check their units, their places and the noise",
            SurpriseWarning,
            stacklevel=4,
        )


def regression_model(
    prior: FunctionPrior, x: Any, y: Any, *, noise: Any = None, correlation: Any = None
) -> None:
    """The Pyro model behind `regress`, with the same arguments, which it checks at every call."""
    Regression(prior, x, y, noise, correlation).model()
