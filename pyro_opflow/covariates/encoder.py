"""From a covariate's numbers to features that distances can be measured between."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from pyro_opflow.data.covariate import Covariate
from pyro_opflow.domains.interpolation import is_mapped

COMPONENTS, SAMPLE = 64, 4000
YEAR, THURSDAY = 365.2425, 3  # Days; and the weekday of day zero.
SKEWED = 2.0


class Encoder(nn.Module):
    """Its last feature is the share of the covariate that is missing. The others are then zero.

    :param description: A `Covariate`, as a dict.
    :param centre: Of the plain features, which `basis` projects.
    :param variances: Of the projections of a long vector, from which its gaps are guessed.
    :param knee: For a skewed number, the size past which it counts by its logarithm.
    :param last: The latest date, beyond which its trend stays level.
    """

    tag = "encoder"
    centre: Tensor
    basis: Tensor
    variances: Tensor | None

    def __init__(
        self,
        description: dict[str, Any],
        centre: Tensor,
        basis: Tensor,
        variances: Tensor | None = None,
        knee: float = 0.0,
        last: float = 0.0,
    ) -> None:
        super().__init__()
        self.description, self.covariate = description, Covariate(**description)
        self.knee, self.last = knee, last
        self.register_buffer("centre", centre)
        self.register_buffer("basis", basis)
        self.register_buffer("variances", variances)

    @classmethod
    def of(cls, covariate: Covariate, values: Tensor) -> Encoder:
        """For the examples' `values`, ``(function, width)``."""
        values, none = values[~values.isnan().all(1)].double(), values.new_zeros(0)
        own = cls(asdict(covariate), none, none)
        own.knee, own.last = _knee(covariate, values), float(values.nan_to_num(-math.inf).max())
        is_long = covariate.points > 1 or covariate.width > COMPONENTS
        plain = own._plain(values[:SAMPLE] if is_long else values)
        own.centre = plain.nanmean(0).nan_to_num(0)
        centred = (plain - own.centre).nan_to_num(0)
        sd = centred.square().mean(0).sqrt()
        if is_long:
            _, sd, basis = torch.svd_lowrank(centred, min(2 * COMPONENTS, *centred.shape), 3)
            sd = sd[:COMPONENTS].clamp(min=1e-3) / len(centred) ** 0.5
            # Halfway to equal sizes: a faint component may matter, but is less likely to.
            own.basis, own.variances = basis[:, : len(sd)] / (sd * sd[0]).sqrt(), sd.square()
        else:
            varies, is_date = sd > 1e-9, covariate.kind == "date"
            varies[-2:] |= is_date
            scale = sd.where(varies, 1) if covariate.kind in ("number", "duration") else 1 + 0 * sd
            own.basis = (1 / scale).diag()[:, varies]
        return own

    @property
    def size(self) -> int:
        return self.basis.shape[1] + 1

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the plain ones with their gaps filled."""
        gaps, basis = values.isnan(), self.basis.to(values)
        centred = (self._plain(values.nan_to_num(0)) - self.centre).masked_fill(gaps, 0)
        if self.variances is not None and (is_mapped(gaps) or gaps.any()):
            centred = centred.where(~gaps, self._guess(centred, ~gaps))
        missing = gaps.to(values).mean(-1, keepdim=True)
        return torch.cat([centred @ basis, missing], -1), centred + self.centre

    def unknown(self, values: Tensor) -> Tensor:
        """The gaps that cannot be guessed from the rest of the covariate."""
        gaps = values.isnan()
        return gaps if self.variances is None else gaps & gaps.all(-1, keepdim=True)

    def _guess(self, centred: Tensor, known: Tensor) -> Tensor:
        """The conditional mean of a vector given its `known` entries, by probabilistic PCA."""
        variances = self.variances.to(centred)  # type: ignore[union-attr]
        root = (self.basis / self.basis.norm(dim=0)).to(centred) * variances.sqrt()
        ridge = (variances[-1] + 1e-4 * variances.mean()) * torch.eye(len(variances)).to(root)
        precision = (root.T * known[..., None, :]) @ root + ridge
        return torch.linalg.solve(precision, (centred @ root)[..., None])[..., 0] @ root.T

    def _plain(self, values: Tensor) -> Tensor:
        """The features before projection. A date's last two are its trend and time, in years."""
        own = self.covariate
        if own.kind == "category":
            return _one_hot(values, len(own.categories))
        if own.kind == "date":
            days = values + own.loc[0]
            angles = 2 * math.pi * torch.cat([days / YEAR, days % 1], -1)
            weekday = _one_hot((days + THURSDAY).floor() % 7, 7)
            years = torch.cat([values.clamp(max=self.last), values], -1) / YEAR
            return torch.cat([angles.sin(), angles.cos(), weekday, years], -1)
        if self.knee:
            return (values / self.knee + own.loc[0] / own.scale[0] / self.knee).asinh()
        return values


def _one_hot(positions: Tensor, count: int) -> Tensor:
    return (positions == torch.arange(count, device=positions.device)).to(positions)


def _knee(covariate: Covariate, values: Tensor) -> float:
    """Zero, unless a logarithm would spread out numbers that are crowded at one end."""

    def skew(own: Tensor) -> float:
        return float(((own - own.mean()) / own.std(correction=0)).pow(3).mean().abs())

    if covariate.shape or not covariate.low or not skew(values) > SKEWED:
        return 0.0
    sizes = values + covariate.loc[0] / covariate.scale[0]
    knee = float(sizes.abs()[sizes.abs() > 1e-6][:SAMPLE].quantile(0.05))
    return knee if skew((sizes / knee).asinh()) < skew(values) / 2 else 0.0
