"""The monotone maps that a coupling applies to each value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_LOG_SCALE = 5.0
MAX_LOG_SLOPE = 4.0
SPLINE_RANGE, TAIL_RANGE = 4.0, 3.0  # Beyond them the map is linear, so that no draw blows up.
FAR = 4.5  # Few draws get there, and past it tails are exponential: a glitch then sways little.
MIN_TAIL = 0.05  # A lighter one would lose its precision.


def parameter_count(bins: int) -> int:
    return 2 + max(3 * bins - 1, 1)


class Spline:
    """An affine map of each value, after a rational-quadratic spline (Durkan et al., 2019).

    :param parameters: A shift and a log-scale; then `3 * bins - 1` more for a spline, which is the
        identity if they are zero. In its place, one more gives heavy tails, as
        ``sinh(tail * x) / tail``.
    :param unit: What the outputs are measured in.
    """

    def __init__(self, parameters: Tensor, unit: Tensor | None = None) -> None:
        self.shift, self.log_scale = parameters[..., 0], _squash(parameters[..., 1], MAX_LOG_SCALE)
        if unit is not None:
            self.shift, self.log_scale = self.shift / unit, self.log_scale - unit.log()
        self.scale, self.is_affine = self.log_scale.exp(), parameters.shape[-1] == 2
        self.tail = None
        if parameters.shape[-1] == 3:
            self.tail = MIN_TAIL + (1 - MIN_TAIL) * (2 * parameters[..., 2] - 2).sigmoid()
        elif not self.is_affine:
            self.knots = _knots(parameters[..., 2:])

    def __call__(self, x: Tensor) -> Tensor:
        if self.tail is not None:
            beyond = (x.abs() - FAR).relu()
            x = x.clamp(-FAR, FAR) + x.sign() * beyond.expm1()
            inner = x.clamp(-TAIL_RANGE, TAIL_RANGE)
            rise = (self.tail * inner).exp()
            x = ((rise - 1 / rise) / self.tail + (x - inner) * (rise + 1 / rise)) / 2
        elif not self.is_affine:
            inner = x.clamp(-SPLINE_RANGE, SPLINE_RANGE)
            left, width, bottom, height, d0, d1 = self._segment(inner, side=0)
            t, slope = (inner - left) / width, height / width
            both = t * (1 - t)
            rise = (slope * t * t + d0 * both) / (slope + (d0 + d1 - 2 * slope) * both)
            x = x - inner + bottom + height * rise
        return self.shift + x * self.scale

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse, and the log of its derivative."""
        x = (y - self.shift) / self.scale
        if self.is_affine:
            return x, -self.log_scale
        if self.tail is not None:
            limit = (TAIL_RANGE * self.tail).sinh()
            inner = (self.tail * x).clamp(-limit, limit)
            slope = (1 + inner.square()).sqrt()
            white = ((inner + slope).log() - inner / slope) / self.tail + x / slope
            beyond = (white.abs() - FAR).relu()
            white = white.clamp(-FAR, FAR) + white.sign() * beyond.log1p()
            return white, -self.log_scale - (slope * (1 + beyond)).log()
        inner = x.clamp(-SPLINE_RANGE, SPLINE_RANGE)
        left, width, bottom, height, d0, d1 = self._segment(inner, side=1)
        rise, slope = ((inner - bottom) / height).clamp(0, 1), height / width
        # The root of a quadratic, in a form whose discriminant is a sum of positive terms.
        b = d0 * (1 - rise) - d1 * rise
        t = 2 * slope * rise
        t = t / (t + b + (b * b + 4 * slope * slope * rise * (1 - rise)).sqrt())
        both = t * (1 - t)
        derivative = (d1 * t * t + 2 * slope * both + d0 * (1 - t) ** 2) * (
            slope / (slope + (d0 + d1 - 2 * slope) * both)
        ) ** 2
        return x - inner + left + width * t, -self.log_scale - derivative.log()

    def _segment(self, value: Tensor, side: int) -> tuple[Tensor, ...]:
        """The spline's piece that holds `value`, an input (side 0) or an output (side 1)."""
        piece = (self.knots[..., side, 1:-1] <= value[..., None]).sum(-1)
        pair = piece[..., None, None] + torch.arange(2, device=piece.device)
        knots = self.knots.expand(*piece.shape, -1, -1)
        left, right, bottom, top, d0, d1 = (
            knots.gather(-1, pair.expand(*piece.shape, 3, 2)).flatten(-2).unbind(-1)
        )
        return left, right - left, bottom, top - bottom, d0, d1


def _squash(x: Tensor, bound: float) -> Tensor:
    return x * torch.rsqrt(1 + (x / bound).square())


def _knots(parameters: Tensor) -> Tensor:
    """Rows of inputs, outputs and slopes at the knots; the slope is 1 at both ends."""
    positive = pad(_squash(parameters, MAX_LOG_SLOPE), (0, 1)).exp().unflatten(-1, (3, -1))
    ends = positive[..., :2, :].cumsum(-1)
    ends = ends * (2 * SPLINE_RANGE / ends[..., -1:])
    return torch.cat(
        [pad(ends, (1, 0)) - SPLINE_RANGE, pad(positive[..., 2:, :], (1, 0), value=1)], -2
    )
