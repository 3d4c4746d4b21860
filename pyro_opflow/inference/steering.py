"""A site's guide, and how its aim follows the model's other latents."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_opflow.flow.guide import GaussianPosterior, Guide
from pyro_opflow.flow.transform import OpFlowTransform

RIDGE = 1e-3


@dataclass(frozen=True)
class Steering:
    """The aim is linear in `features` of the `leaders`: coordinates such as a noise or a gain."""

    guide: Guide
    design: Tensor
    scales: Tensor
    leaders: Tensor
    frame: Tensor  # The leaders' mean and sd.
    response: Tensor  # (feature, *aim)

    @classmethod
    def fit(
        cls, gaussian: GaussianPosterior, leaders: Tensor, positions: Tensor, aims: Tensor
    ) -> Steering:
        """From the aim that suits each of `positions`, ``(walker, coordinate)``."""
        values = positions[:, leaders].double()
        spread = (values - values.mean(0)).square().mean(0).sqrt().clamp(min=1e-12)
        frame = torch.stack([values.mean(0), spread])
        features = _features(values, frame)
        ridge = RIDGE * torch.arange(features.shape[1]).clamp(max=1).to(features).diag()
        weights = torch.linalg.solve(features.T @ features + ridge, features.T)
        response = torch.tensordot(weights, aims.double(), 1).to(aims)
        return cls(
            Guide(gaussian),
            gaussian.design,
            gaussian.scales,
            leaders,
            frame.to(positions),
            response,
        )

    def aim(self, position: Tensor) -> Tensor:
        if not len(self.leaders):
            return self.response[0]
        features = _features(position[..., self.leaders], self.frame)
        return torch.tensordot(features.to(self.response), self.response, 1)

    def softened(self, factor: float) -> Steering:
        """With readings that are `factor` times as precise."""
        response = self.response.clone()
        response[0, ..., 1, :] += math.log(factor)
        return replace(self, response=response)

    def state(self) -> list[Tensor]:
        return [self.design, self.scales, self.leaders, self.frame, self.response]

    @classmethod
    def restore(
        cls, flow: OpFlowTransform, design: Tensor, scales: Tensor, *rest: Tensor
    ) -> Steering:
        return cls(
            Guide(GaussianPosterior(flow, design, design[..., 0], scales)), design, scales, *rest
        )


def _features(values: Tensor, frame: Tensor) -> Tensor:
    """A constant, and for each value a line and a hyperbola, which lets the two tails differ."""
    standard = (values - frame[0]) / frame[1]
    ones = values.new_ones(*values.shape[:-1], 1)
    return torch.cat([ones, standard, (1 + standard.square()).sqrt() - 1], -1)
