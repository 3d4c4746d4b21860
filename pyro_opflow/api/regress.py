"""The posterior of one function, from noisy readings."""

from typing import Any

from pyro_opflow.api.regression import Regression
from pyro_opflow.api.results import container
from pyro_opflow.api.sample import sample_groups
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.priors.base import FunctionPrior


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

    Between grid points, `prior.residual` is added to the noise.

    :param x: ``(m,)`` on a line, else ``(m, axes)``; in any order, and points may repeat.
        A table is read by the axes' names. On a time axis: times, or text such as ``"08:30"``.
    :param y: ``(m,)`` or ``(channels, m)``, with NaN where there is no reading. A table is
        read by the channels' names, and labelled rows are matched to those of `x`.
    :param noise: Its standard deviation: one, one per reading, or one per channel. None infers
        one per channel, as the site ``noise``, from a log-normal prior with a median of a tenth
        of the function's sd and a log-sd of 1.5.
    :param correlation: The noise's correlation between readings of a channel: an ``(m, m)``
        matrix, or a `MaternGP` whose length scale and smoothness it has.
    :return: ArviZ's container, with ``posterior["u"]`` as ``(chain, draw, *event_shape)``.
    """
    readings = Regression(prior, x, y, noise, correlation)
    readings.screen()
    groups = sample_groups(readings.model, seed, progress, sampler)
    groups["constant_data"] = readings.table()
    for name in "observed_data", "log_likelihood", "posterior_predictive":
        if name in groups and "y_dim_0" in groups[name].dims:
            groups[name] = groups[name].rename(y_dim_0="reading")
    if readings.noise is None and prior.channels:
        noise = groups["posterior"]["noise"].variable
        groups["posterior"]["noise"] = ("chain", "draw", "channel"), noise.values
        groups["posterior"] = groups["posterior"].drop_vars(noise.dims[-1])
    return container(groups)


def regression_model(
    prior: FunctionPrior, x: Any, y: Any, *, noise: Any = None, correlation: Any = None
) -> None:
    """The Pyro model behind `regress`, with the same arguments, which it checks at every call."""
    Regression(prior, x, y, noise, correlation).model()
