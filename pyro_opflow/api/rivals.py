"""The Gaussian process and the mixtures that `check` sets a prior beside."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyro_opflow.data.observations import Readings
from pyro_opflow.domains.ordering import Ordering
from pyro_opflow.flows.flow import Flow
from pyro_opflow.flows.layers import Colour, Rescale
from pyro_opflow.flows.sparse import DENSE_HEAD, neighbour_count
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.priors.opflow import OpFlow, latent_on
from pyro_opflow.training.examples import sites_of
from pyro_opflow.training.gaussian import covariance_of, factor_of
from pyro_opflow.training.mixture import leading_scores, memberships
from pyro_opflow.training.scaling import scale_and_noise

COUNTS, LEAST_MEMBERS = (2, 4, 8, 16), 20
BORROWED = 5  # Examples' worth of the whole covariance, in each component's.

Component = tuple[float, Tensor, Tensor]  # Its weight, mean and covariance.


def sparse_gaussian(examples: Tensor, like: FunctionPrior) -> OpFlow:
    """The best Gaussian for flat `examples` that are too large for a dense covariance."""
    grid, channels, device = like.grid, like.channel_count, examples.device
    loc, lengthscale = examples.mean(0), torch.ones(len(grid.axis_of), device="cpu")
    varies = torch.ones_like(loc, dtype=torch.bool)
    scale, noise = scale_and_noise(examples, grid, varies, like.dtype)
    ordering = Ordering(grid, channels)
    order, edges = ordering.staged(ordering.coarse_to_fine(DENSE_HEAD).to(device))
    values = ((examples - loc) / scale.to(loc))[:, order]
    sites = sites_of(grid, channels).to(device)
    parts = values, sites[order], noise[order].to(loc), torch.arange(len(values), device=device)
    factor = factor_of(*parts, edges, lengthscale, neighbour_count(grid.ndim, channels), False)
    flow = Flow(like.packed_shape, [], Colour(factor.leading(len(loc), order)), Rescale(loc, scale))
    settings = {"channels": like.channels, "dtype": like.dtype, "device": device}
    return OpFlow.assemble(latent_on(grid, grid.extent.tolist(), nu=0.5, **settings), flow)


def mixtures(examples: Tensor, scale: Tensor) -> Iterator[Iterator[Component]]:
    """A mixture for each of the `COUNTS` that the `examples` suffice for, and always the first."""
    scores, whole = leading_scores((examples / scale).float()), covariance_of(examples)

    def component(own: Tensor) -> Component:
        count = float(own.sum())
        mean = own @ examples / count
        scatter = (examples - mean).T * own @ (examples - mean)
        return count, mean, (scatter + BORROWED * whole) / (count + BORROWED)

    for count in COUNTS:
        if count == COUNTS[0] or count * LEAST_MEMBERS <= len(examples):
            yield map(component, memberships(scores, count).T.to(examples))


def predictions(
    components: Iterator[Component],
    problems: Sequence[tuple[Readings, Readings]],
    noise: Tensor,
    count: int,
) -> Iterator[Tensor]:
    """For each function's shown readings, `count` draws of each hidden one, on its own.

    :param noise: A variance for each value.
    """
    table = [[_given(*own, *problem, noise) for problem in problems] for own in components]
    for own in zip(*table, strict=True):
        logits, means, variances = map(torch.stack, zip(*own, strict=True))
        chosen = logits.softmax(0).multinomial(count, replacement=True)
        yield torch.normal(means[chosen], variances[chosen].clamp(min=0).sqrt())


def _given(
    weight: float,
    mean: Tensor,
    covariance: Tensor,
    shown: Readings,
    hidden: Readings,
    noise: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A component's log posterior weight, and its means and variances for the hidden readings."""
    shown, hidden = (own.take(torch.tensor(0)) for own in (shown, hidden))
    corners, weights, _ = shown.stencil
    cross = (covariance[corners] * weights[..., None]).sum(0)
    tril = torch.linalg.cholesky(shown.stencil(cross) + shown.variances(noise).diag())
    misses = (shown.values - shown.stencil(mean))[:, None]
    white, gain = torch.linalg.solve_triangular(
        tril, torch.cat([misses, hidden.stencil(cross)], 1), upper=False
    ).tensor_split([1], 1)
    corners, weights, _ = hidden.stencil
    variances = (weights[:, None] * covariance[corners[:, None], corners] * weights).sum((0, 1))
    logit = white.new_tensor(weight).log() - white.square().sum() / 2 - tril.diagonal().log().sum()
    return logit, hidden.stencil(mean) + white[:, 0] @ gain, variances - gain.square().sum(0)
