"""Finding guides for a model's flows, from its gradients alone.

The rest of the model is approximated by a quadratic in each function's values. That is exact for
Gaussian readings, whose guide serves from the start. Any other guide might miss a mode, so it is
fitted after warm-up, and kept only if it suits the walkers better.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor

from pyro_opflow.flow.aiming import aim_at
from pyro_opflow.flow.guide import MAX_HEAD, GaussianPosterior, Guide
from pyro_opflow.inference.steering import Steering
from pyro_opflow.inference.target import Target

PROBES, BASES, MAX_JUDGES, MAX_LEADERS = 16, 32, 256, 6
MAX_NUMBERS = 2**25  # In each matrix of one site's guides.
MAX_OPERATIONS = 4e10  # For fitting one guide.
TOLERANCE, NEGLIGIBLE = 0.01, 1e-5
SOFTENINGS = 1.0, 0.5, 0.2, 0.05
MIN_GAIN = 0.3  # Nats for each function.


@torch.no_grad()
def start(target: Target) -> None:
    """Guide the sites whose readings are Gaussian, and free of other latents."""
    for name in _sites(target):
        with _unheard(target):
            probe = _Probe(target, name, target.survey.push(target.white(1, PROBES))[0][0])
            if not probe.is_affordable:
                continue
            curvature = probe.curvature(0)[0]
            if probe.explained_by(curvature):
                target.survey.guides[name] = probe.steering(curvature, 1, probe.read[:0])
                target.survey.settled.add(name)


@torch.no_grad()
def improve(target: Target, position: Tensor, apart: bool) -> Tensor | None:
    """Fit guides to the walkers. If any is adopted, return the walkers' new coordinates.

    :param apart: Whether the functions move one by one. The other latents then move with the
        functions held, so a guide must not follow them; and it errs on the wide side, as the
        function that it suits worst sets the pace.
    """
    survey, adopted = target.survey, {}
    names = [name for name in _sites(target) if name not in survey.settled]
    if not names:
        return None
    moved = position.flatten(0, 2).clone()
    points, log_weights = survey.push(moved)
    judges = points[torch.randperm(len(points), device=target.device)[:MAX_JUDGES]]
    others = torch.ones_like(points[0], dtype=torch.bool)
    for name in survey.flows:
        others[slice(*survey.span(name))] = False
    leaders = others.nonzero()[:, 0]
    for name in names:
        latent = survey.latents[name]
        with _unheard(target):
            probe = _Probe(target, name, judges)
            if not probe.is_affordable:
                continue
            side = max(min(probe.size, MAX_HEAD), len(probe.read))
            operations = latent.index.numel() * side**2
            bases = min(BASES, len(judges), math.ceil(MAX_OPERATIONS / operations))
            follows = not apart and len(leaders) <= min(MAX_LEADERS, bases // 5)
            curvature, quadratic = probe.curvature(0)
            if not (quadratic and follows):
                count = min(bases, PROBES)
                curvature = reduce(torch.add, (probe.curvature(b)[0] / count for b in range(count)))
            own = None if quadratic and follows else curvature
            fitted = probe.steering(own, bases, leaders if follows else leaders[:0])
        plain = moved[:, latent.index].to(latent.loc)
        if old := survey.guides.get(name):
            plain = old.guide.plain(plain, old.aim(points))
        # A guide's mean log weight is its distance from the walkers, up to a constant.
        best, last = float(log_weights.get(name, torch.zeros(1)).mean()) - MIN_GAIN, math.inf
        for steering in map(fitted.softened, SOFTENINGS[apart:]):
            aim = steering.aim(points)
            white = steering.guide.inverse(plain, aim)
            distance = float(steering.guide(white, aim)[1].mean())
            if distance < best:
                best, adopted[name], moved[:, latent.index] = distance, steering, white.to(moved)
            if not distance < last:
                break
            last = distance
    survey.guides |= adopted
    return moved.reshape(position.shape) if adopted else None


def state(target: Target) -> dict[str, Tensor]:
    return {
        f"guide_{number}_{place}": part
        for number, name in enumerate(target.survey.flows)
        if name in target.survey.guides
        for place, part in enumerate(target.survey.guides[name].state())
    }


def restore(target: Target, state: dict[str, Tensor]) -> None:
    for number, (name, flow) in enumerate(target.survey.flows.items()):
        if parts := [state[key] for key in sorted(state) if key.startswith(f"guide_{number}_")]:
            target.survey.guides[name] = Steering.restore(flow, *parts)


def _sites(target: Target) -> list[str]:
    survey = target.survey
    # A temperature acts on the coordinates' density, so it needs the prior's own coordinates.
    if not target.maps_walkers or survey.subsampled or target.temperature != 1:
        return []

    def fits(name: str, size: int) -> bool:
        functions = survey.latents[name].index.numel() // size
        return 0 < functions * min(size, MAX_HEAD) ** 2 <= MAX_NUMBERS

    flows = survey.flows.items()
    return [name for name, flow in flows if Guide.suits(flow) and fits(name, math.prod(flow.shape))]


@contextmanager
def _unheard(target: Target) -> Iterator[None]:
    """Probes may leave the prior's support, so the model's failures there are no news."""
    failures = target.failures, target.last_failure
    try:
        yield
    finally:
        target.failures, target.last_failure = failures


class _Probe:
    """The model's slope and curvature in a site's values, at `points`, ``(walker, coordinate)``.

    Only the values that the model reads are probed, in all functions of a plate at once.
    """

    def __init__(self, target: Target, name: str, points: Tensor) -> None:
        self.target, self.flow, self.points = target, target.survey.flows[name], points
        index = target.survey.latents[name].index.flatten(-len(self.flow.shape))
        slopes = target.centred(points[None]).gradient[0][:, index].double().nan_to_num(0, 0, 0)
        read = slopes.flatten(0, -2).any(0)
        read[0] |= ~read.any()
        self.size, self.read, self.index = len(read), read.nonzero()[:, 0], index[..., read]
        self.values, self.slopes = points[:, self.index].double(), slopes[..., read]
        # Steps span the posterior given all else, unless rounding would then drown them.
        spread, steepness = self.values.std(0), self.slopes.square().mean(0).sqrt()
        self.steps = (1.5 / steepness).clamp(spread / 10, spread).to(points)

    @property
    def is_affordable(self) -> bool:
        return self.index.numel() * self.size <= MAX_NUMBERS

    def curvature(self, base: int) -> tuple[Tensor, bool]:
        """By central differences at one of the points, and whether they found a quadratic."""
        columns, bends = [], []
        for chosen in torch.arange(len(self.read), device=self.read.device).split(128):
            places, steps = (t[..., chosen].movedim(-1, 0) for t in (self.index, self.steps))
            start, flat = self.points[base].expand(len(chosen), -1), places.reshape(len(chosen), -1)
            ends = [
                start.scatter_add(1, flat, sign * steps.reshape(flat.shape)) for sign in (1, -1)
            ]
            slopes = self.target.centred(torch.cat(ends)[None]).gradient[0][:, self.index].double()
            ahead, behind = slopes.nan_to_num(torch.nan, torch.nan, torch.nan).chunk(2)
            width = (ends[0] - ends[1]).gather(1, flat).reshape(*places.shape, 1)
            columns.append((behind - ahead) / width)
            bends.append((ahead + behind - 2 * self.slopes[base]) / width)
        curvature, bend = (torch.cat(parts).movedim(0, -1) for parts in (columns, bends))
        quadratic = bool(bend.norm() <= TOLERANCE * curvature.norm())
        return (curvature + curvature.mT).nan_to_num(0, 0, 0) / 2, quadratic

    def explained_by(self, curvature: Tensor) -> bool:
        """Whether one quadratic gives the slope at all the points."""
        change = torch.einsum("...j,...ij->...i", self.values - self.values[0], curvature)
        error, size = (self.slopes[0] - change - self.slopes).abs(), self.slopes.abs().amax(0)
        return bool(size.any() and (error <= TOLERANCE * size).all())

    def steering(self, curvature: Tensor | None, bases: int, leaders: Tensor) -> Steering:
        """Fitted at the first `bases` points. Without a `curvature`, each has its own."""
        places = self.points[:bases, leaders]
        middle = int((places - places.mean(0)).norm(dim=1).argmin())

        def at(base: int, like: GaussianPosterior | None = None) -> GaussianPosterior:
            own = self.curvature(base)[0] if curvature is None else curvature
            return aim_at(self.flow, *self._readings(own, base), like)

        typical = at(middle)
        aims = [(typical if b == middle else at(b, typical)).aim for b in range(bases)]
        return Steering.fit(typical, leaders, self.points[:bases], torch.stack(aims))

    def _readings(self, curvature: Tensor, base: int) -> tuple[Tensor, Tensor]:
        """The Gaussian readings with this curvature, and the slope at one of the points."""
        scale = curvature.diagonal(0, -2, -1).abs().sqrt()[..., None, :]
        inverse = torch.where(scale > 0, 1 / scale, 0)
        strengths, directions = torch.linalg.eigh(curvature * inverse * inverse.mT)
        kept = (strengths > NEGLIGIBLE)[..., None]
        root = strengths.clamp(min=NEGLIGIBLE).sqrt()[..., None]
        used = kept.reshape(-1, len(self.read)).any(0)
        used[-1] = True
        rows = (kept * directions.mT * root * scale)[..., used, :]
        design = rows.new_zeros(*rows.shape[:-1], self.size).index_copy(-1, self.read, rows)
        misfits = (kept * directions.mT / root * inverse)[..., used, :] @ self.slopes[
            base, ..., None
        ]
        values = (rows @ self.values[base, ..., None] + misfits)[..., 0]
        return design, values
