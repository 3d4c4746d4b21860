"""Finding a plate of learned functions that are independent given the other sites."""

import torch
from torch import Tensor

from pyro_opflow.ppl.potential import ModelPotential

MIN_ELEMENTS, PROBES = 8, 16


def separate(potential: ModelPotential, learned: list[str]) -> tuple[Tensor, Tensor, Tensor] | None:
    """`Gibbs`'s indices, if one plate holds all `learned` sites and no term reads two elements."""
    structure = potential.structure
    if not learned or structure.subsampled:
        return None
    flows = torch.cat([structure.latents[name].index.flatten() for name in learned])
    large = (index for index in structure.blocks() if len(index) >= MIN_ELEMENTS)
    if (index := next((i for i in large if torch.isin(flows, i).all()), None)) is None:
        return None
    base, other = structure.white(2, 1, PROBES)
    terms = potential(base, gradient=False, termwise=True)[2]

    def changed(elements: Tensor) -> Tensor:
        places = index[elements].flatten()
        moved = base.index_copy(-1, places, other[..., places])
        after = potential(moved, gradient=False, termwise=True)[2]
        return ~after.isclose(terms, 0, 0, equal_nan=True).all(1)[0]

    # Changing the elements by the bits of their numbers spells out each term's owner.
    numbers = torch.arange(len(index), device=index.device)
    bits = 2 ** numbers[: (len(index) - 1).bit_length(), None]
    ones, zeros = (torch.stack([changed(row) for row in (numbers & bits > 0) == b]) for b in (1, 0))
    if (ones & zeros).any():
        return None
    everything = torch.arange(structure.size, device=index.device)
    owners = torch.where((ones | zeros).any(0), (ones * bits).sum(0), len(index))
    return index, everything[~torch.isin(everything, index)], owners
