"""Bounds that the examples show, which affine couplings cannot learn."""

import numpy as np
from torch import Tensor

# The `NEAR` most extreme functions lie within a tenth of the range of the `FAR` most extreme if
# there is a bound, and spread over a third or more of it in a tail.
NEAR, FAR, CROWDED = 20, 200, 0.2
MIN_FUNCTIONS = 1000  # So that a new function passes the furthest once in a thousand at most.


def with_edges(limits: np.ndarray, values: Tensor) -> np.ndarray:
    """Each channel's stated `limits`, and also the ends that gappy `values` crowd against."""
    limits, channels = limits.copy(), np.split(values.numpy(force=True), len(limits), 1)
    for ends, channel in zip(limits, channels, strict=True):
        for side, peaks in enumerate([np.fmin.reduce(channel, 1), np.fmax.reduce(channel, 1)]):
            # From the outermost. Ties count once, as `Atoms` deals with those.
            peaks = np.unique(peaks[~np.isnan(peaks)])[:: 1 - 2 * side]
            if np.isinf(ends[side]) and len(peaks) >= MIN_FUNCTIONS:
                near, far = np.abs(peaks[[NEAR, FAR]] - peaks[0])
                ends[side] = peaks[0] if near < CROWDED * far else ends[side]
    return limits
