"""The most probable values of a model's sites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.inference.mode import find_mode
from pyro_opflow.inference.target import Target
from pyro_opflow.seeding import seeded
from pyro_opflow.verbs.sample import bind


def find_map(
    model: Callable[..., Any],
    /,
    *args: Any,
    seed: int | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """Each site's value at the mode of ``model(*args, **kwargs)``: the paper's Eq. 10.

    The density is that of the sites' own values, so a flow's log-determinant counts. The mode is
    the highest of those that a few starts reach. For a `PairedOpFlow` it is that of the pair.
    """
    bound = bind(model, args, kwargs, ours=("seed", "progress"))
    with seeded(seed), tqdm(disable=not progress, bar_format="find_map: {n_fmt} steps") as bar:
        target = Target(bound)
        target.before_each_call = bar.update
        return target.survey.unpack(find_mode(target).record[0, 0])
