"""The sets that functions lie in."""

from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to


class Everywhere(constraints.independent):
    """Functions whose values all meet a constraint. Torch's own check fails on an empty batch."""

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value).flatten(-self.event_dim).all(-1)


class AtMost(constraints.less_than):
    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


@biject_to.register(Everywhere)
@transform_to.register(Everywhere)
def _to_everywhere(support: Everywhere) -> Transform:
    return biject_to(constraints.independent(support.base_constraint, support.event_dim))


@biject_to.register(AtMost)
@transform_to.register(AtMost)
def _to_at_most(support: AtMost) -> Transform:
    return biject_to(constraints.less_than(support.upper_bound))
