"""The coupling layer."""

from torch import Tensor, nn

from pyro_opflow.domains.resampling import Resampling
from pyro_opflow.flows.bijections import Spline
from pyro_opflow.flows.layers import Layer


class Coupling(Layer):
    """Transforms the values at `target` by amounts that depend on the values at `source`.

    The two sets of positions are the partition. `conditioner` maps ``(..., source)`` to the
    parameters of a `Spline`, ``(..., target, parameter)``.
    """

    tag = "coupling"
    source: Tensor
    target: Tensor

    def __init__(self, source: Tensor, target: Tensor, conditioner: nn.Module) -> None:
        super().__init__()
        self.register_buffer("source", source)
        self.register_buffer("target", target)
        self.conditioner = conditioner

    def forward(self, x: Tensor) -> Tensor:
        source, target = self._positions(x)
        spline = Spline(self.conditioner(x.gather(-1, source)))
        return x.scatter(-1, target, spline(x.gather(-1, target)))

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        source, target = self._positions(y)
        x, log_slopes = Spline(self.conditioner(y.gather(-1, source))).inverse(y.gather(-1, target))
        return y.scatter(-1, target, x), log_slopes.sum(-1)

    def scored(self, x: Tensor) -> tuple[Tensor, Tensor]:
        source, target = self._positions(x)
        spline = Spline(self.conditioner(x.gather(-1, source)))
        bent = spline(x.gather(-1, target))
        return x.scatter(-1, target, bent), spline.inverse(bent)[1].sum(-1)

    def on(self, move: Resampling) -> Layer:
        """A conditioner that knows its grid, as an operator's does, has an `on` of its own."""
        if not hasattr(self.conditioner, "on"):
            return super().on(move)
        conditioner = self.conditioner.on(move)  # type: ignore[operator]
        return Coupling(conditioner.source, conditioner.target, conditioner)

    def suits(self, shape: tuple[int, ...]) -> bool:
        return getattr(self.conditioner, "shape", shape) == shape

    def _positions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.source.expand(*x.shape[:-1], -1), self.target.expand(*x.shape[:-1], -1)
