"""What the couplings of the coarse-to-fine flow look at."""

import torch
from torch import Tensor, nn

from pyro_opflow.covariates.response import Context
from pyro_opflow.flows.bijections import parameter_count
from pyro_opflow.flows.factor import Factor
from pyro_opflow.flows.operator import NeuralOperator

SOURCE_FEATURES = TARGET_FEATURES = 3
HINTS, SUMMARY, CONTEXT_FEATURES = 2, 8, 10  # A gate's; and the code's, with a mean and a scale.
SIZE_FLOOR = 0.05
EDGE_WEIGHT, EDGE_REACH = 8.0, 1.5


class Summary(nn.Module):
    """Reduces a context's code, of length `inputs`, to the few features that one level uses."""

    tag = "summary"

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inputs, self.linear = inputs, nn.Linear(inputs, SUMMARY)

    def forward(self, code: Tensor) -> Tensor:
        return self.linear(code).tanh()


class LevelConditioner(nn.Module):
    """Turns the coarser levels' innovations into an operator's inputs.

    At the coarser points those are the values, the innovations and their log sizes. At the
    level's own points they are the Gaussian's guess, and how near it is to each end of `span`:
    real functions have floors and ceilings, which a network is slow to find for itself.

    :param factor: The Gaussian of the coarser points and then the level's own.
    :param span: ``(2, points)``, their range in training. Inputs stay within it, so that the
        operator never extrapolates.
    :param summary: Of the covariates' code, if there are covariates.
    """

    tag = "level conditioner"
    span: Tensor
    reach: Tensor

    def __init__(
        self, factor: Factor, span: Tensor, operator: NeuralOperator, summary: Summary | None = None
    ) -> None:
        super().__init__()
        self.factor, self.operator, self.summary = factor, operator, summary
        self.register_buffer("span", span)
        self.register_buffer("reach", EDGE_REACH * factor.sd(len(operator.source))[:, None])

    def forward(
        self, innovations: Tensor, context: Context | None = None, hints: Tensor | None = None
    ) -> Tensor:
        known, values, reach = innovations.shape[-1], self.factor.predict(innovations), self.reach
        extras = [] if hints is None else [hints]
        if context and self.summary:
            loc, scale = (part[..., : self.factor.size] for part in (context.loc, context.scale))
            values, own = loc + scale * values, scale[..., known:, None]
            reach = reach * own
            extras += [loc[..., known:, None], own.log(), self.summary(context.code)[..., None, :]]
        values = values.clamp(*self.span)
        values, guess = values[..., :known], values[..., known:, None]
        room = (guess - self.span.T[known:]).abs() / reach
        edges = EDGE_WEIGHT * torch.exp(-room.clamp(max=20))  # Subnormal numbers are slow.
        softened = innovations * torch.rsqrt(1 + innovations.square() / 9)
        sizes = (softened.square() + SIZE_FLOOR).log() / 2 + 0.5
        at_source = torch.stack([values, softened, sizes], -2)
        extras = [own.expand(*guess.shape[:-1], -1) for own in extras]
        return self.operator(at_source, torch.cat([guess, edges, *extras], -1))


class Unconditional(nn.Module):
    """The parameters of the first level, which has nothing but any covariates to look at."""

    tag = "unconditional"

    def __init__(self, bins: int, summary: Summary | None = None) -> None:
        super().__init__()
        self.bins, self.summary = bins, summary
        self.weight = nn.Parameter(torch.zeros(1, parameter_count(bins)))
        if summary:
            self.slopes = nn.Parameter(torch.zeros(SUMMARY, parameter_count(bins)))

    def forward(self, nothing: Tensor, context: Context | None = None, *_: Tensor) -> Tensor:
        # Scaled so that these few weights learn as fast as a network's outputs.
        parameters = 5 * self.weight
        if context and self.summary:
            parameters = parameters + self.summary(context.code)[..., None, :] @ self.slopes
        return parameters.expand(*nothing.shape[:-1], -1, -1)


class Given(nn.Module):
    """A `conditioner` with the `context` that it looks at."""

    tag = "given"

    def __init__(self, conditioner: nn.Module, context: Context) -> None:
        super().__init__()
        self.conditioner, self.context = conditioner, context

    def forward(self, innovations: Tensor) -> Tensor:
        return self.conditioner(innovations, self.context)
