"""How many walkers a model can afford."""

from pyro_opflow.devices import capacity
from pyro_opflow.inference.settings import Sampler
from pyro_opflow.inference.target import Target

WORK_PER_GRADIENT = 12_000_000  # For all walkers together: tens of milliseconds on two cores.
MIN_WALKERS, MAX_WALKERS, STOCHASTIC_WALKERS = 8, 128, 32
GRADIENTS_PER_RUN, FLOW_FACTOR = 200, 2
FEW_WALKERS = 48  # A flow that affords fewer is large enough to be efficient as it is.


def walkers_per_chain(target: Target, sampler: Sampler) -> int:
    if sampler.walkers:
        return sampler.walkers
    if not target.maps_walkers:
        if sampler.seconds is None:
            return MIN_WALKERS
        cost = GRADIENTS_PER_RUN * sampler.chains * target.seconds_per_gradient
        return min(max(int(sampler.seconds / cost), 2), MIN_WALKERS)
    # A flow's many small operations pay off only in large batches. A plate brings its own.
    survey = target.survey
    factor = FLOW_FACTOR if survey.flows and not survey.blocks and not survey.subsampled else 1
    fitting = capacity(target.device) * WORK_PER_GRADIENT // (sampler.chains * target.work)
    fitting = (fitting if fitting < FEW_WALKERS else factor * fitting) // 8 * 8
    most = STOCHASTIC_WALKERS if target.survey.subsampled else MAX_WALKERS
    return min(max(fitting, MIN_WALKERS), most)


def gradient_cost(target: Target, walkers: int) -> float:
    """Of one gradient of all `walkers`, where as many as a model can afford cost 1."""
    if not target.maps_walkers:
        return walkers / (Sampler.chains * MIN_WALKERS)
    return walkers * target.work / (capacity(target.device) * WORK_PER_GRADIENT)
