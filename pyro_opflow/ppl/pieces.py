"""Cutting a gappy series into independent pieces, and choosing the sampler for each."""

from collections.abc import Iterator
from itertools import groupby

from torch import Tensor

from pyro_opflow.data.sequence import ancestors, successors
from pyro_opflow.flows.sparse import DENSE_HEAD
from pyro_opflow.ppl.smoothing import Smoother
from pyro_opflow.ppl.windows import Windows

# Particles are slow to pass through a LONG piece, or a series that is gappy nearly throughout.
# Those are sampled in windows, if a piece's gaps times its values are few enough.
LONG, BRIEF, OUTAGE, MAX_SLOPES = 48, 16, 24, 2**24
GROUP_VALUES, MAX_PIECE_VALUES = 2**15, 2**20  # Times the lags: in pieces run together, and in one.


def pieces_of(gappy: Tensor, unknown: Tensor, earlier: Tensor, lags: int) -> list[list[int]]:
    """Runs of the `gappy` functions, and of those after them that their twists do not settle.

    :param unknown: Whether a function has values that are not held fixed, such as dry ones.
    """
    before, later = ancestors(earlier, lags), successors(earlier)
    follows = gappy[before] & (before >= 0)
    active = gappy | follows[:, 1:].any(1) | (follows[:, 0] & unknown)
    following = later.where(active[later], -1).tolist()
    pieces = [
        [row] for row in (active & ~(active[earlier] & (earlier >= 0))).nonzero()[:, 0].tolist()
    ]
    for piece in pieces:
        while following[piece[-1]] >= 0:
            piece.append(following[piece[-1]])
    return pieces


def grouped(
    pieces: list[list[int]], gaps: Tensor, is_held: Tensor, size: int, lags: int
) -> Iterator[tuple[type[Smoother] | type[Windows], list[list[int]]]]:
    """Each sampler, with pieces of similar lengths that fit in memory together.

    :param gaps: For each function of the series, how many of its `size` values are unknown.
    :param is_held: For each function, whether all its readings are held fixed.
    """
    state_size, longest = size * lags, max(map(len, pieces))
    if longest * state_size > MAX_PIECE_VALUES:
        raise ValueError(
            f"{longest:,} functions in a row have gaps or noise, and with this prior at most "
            f"{MAX_PIECE_VALUES // state_size:,} may: pass the series in parts"
        )
    is_busy = sum(map(len, pieces)) > max(LONG, len(gaps) / 2) and longest > BRIEF

    def suits_windows(piece: list[int]) -> bool:
        if not (is_busy or len(piece) > LONG):
            return False
        # Particles cross a long outage exactly, while windows would mix slowly there.
        runs = groupby((gaps[piece] == size).tolist())
        outage = max(len(list(run)) * is_empty for is_empty, run in runs)
        fits = state_size <= DENSE_HEAD and int(gaps[piece].sum()) * state_size <= MAX_SLOPES
        return fits and outage <= OUTAGE and bool(is_held[piece].all())

    by_method: dict[type[Smoother] | type[Windows], list[list[int]]] = {Smoother: [], Windows: []}
    for piece in sorted(pieces, key=len):
        by_method[Windows if suits_windows(piece) else Smoother].append(piece)
    for method, own in by_method.items():
        group, total = list[list[int]](), 0
        for piece in own:
            if group and total + len(piece) * state_size > GROUP_VALUES:
                yield method, group
                group, total = [], 0
            group.append(piece)
            total += len(piece) * state_size
        if group:
            yield method, group
