"""The most probable values of a model's sites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.sample import bind
from pyro_opflow.ppl.mode import find_mode
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.program import Program
from pyro_opflow.seeding import ordinary_tensors, seeded


@ordinary_tensors()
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
        program = Program(bound, bar.update)
        return program.structure.unpack(find_mode(ModelPotential(program))[1])
