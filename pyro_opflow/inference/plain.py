"""Langevin steps with no preconditioner and no Metropolis test: the paper's Algorithm 2."""

import torch
from torch import Tensor

from pyro_opflow.distributions.opflow import OpFlow
from pyro_opflow.flow.layers import Colour
from pyro_opflow.inference.ensemble import Ensemble
from pyro_opflow.inference.sites import ModelError, Survey
from pyro_opflow.inference.target import Target


class PlainEnsemble(Ensemble):
    """Nothing is tuned. Walkers start where they are put, or at draws from the prior."""

    target: Target
    adjusts = False

    def __init__(self, target: Target, populations: int, size: int) -> None:
        if target.survey.subsampled:
            raise ModelError("a model with a subsampled plate needs precondition=True")
        super().__init__(target, populations, size)

    @property
    def steps(self) -> int:
        return 1

    def warm_up(self) -> None:
        if not self.started:
            self._start()
        self.beta, self.weighs_modes = self.beta * 0 + 1, False
        self.refit()

    def refit(self) -> None:
        self.preconditioner = _Latent(self.target.survey)  # type: ignore[assignment]

    def _feel_around(self) -> None:
        pass


class _Latent:
    """In place of a preconditioner: a learned prior moves by its latent function's values."""

    def __init__(self, survey: Survey) -> None:
        self.sites = [
            (slice(*survey.span(name)), Colour(prior.base_dist.factor))
            for name in survey.latents
            if isinstance(prior := survey.kept[name].prior, OpFlow)
        ]

    def to_standard(self, position: Tensor) -> Tensor:
        y = position.clone()
        for span, colour in self.sites:
            y[..., span] = colour(position[..., span])
        return y

    def from_standard(self, y: Tensor) -> Tensor:
        position = y.clone()
        for span, colour in self.sites:
            position[..., span] = colour.inverse(y[..., span])[0]
        return position

    @torch.enable_grad()
    def pull_gradient(self, slope: Tensor) -> Tensor:
        y = torch.zeros_like(slope, requires_grad=True)
        return torch.autograd.grad(self.from_standard(y), y, slope)[0]
