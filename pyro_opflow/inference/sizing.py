"""How many walkers a model can afford."""

from pyro_opflow.inference.settings import Sampler
from pyro_opflow.inference.target import Target

WORK_PER_GRADIENT = 12_000_000  # For all walkers together: tens of milliseconds on two cores.
MIN_WALKERS, MAX_WALKERS, STOCHASTIC_WALKERS = 8, 128, 32
GRADIENTS_PER_RUN = 200


def walkers_per_chain(target: Target, sampler: Sampler) -> int:
    if sampler.walkers:
        return sampler.walkers
    if not target.maps_walkers:
        if sampler.seconds is None:
            return MIN_WALKERS
        cost = GRADIENTS_PER_RUN * sampler.chains * target.seconds_per_gradient
        return min(max(int(sampler.seconds / cost), 2), MIN_WALKERS)
    fitting = WORK_PER_GRADIENT // (sampler.chains * target.work) // 8 * 8
    most = STOCHASTIC_WALKERS if target.survey.subsampled else MAX_WALKERS
    return min(max(fitting, MIN_WALKERS), most)


def relative_cost(target: Target, walkers: int, first_walkers: int) -> float:
    """Of a gradient for `walkers`, beside one for the number that the run began with."""
    growth = walkers / first_walkers
    if not target.maps_walkers:
        return growth
    return min(max(1, walkers * target.work / WORK_PER_GRADIENT), growth)
