"""Filling clouds in large fields: ``python benchmarks/clouds.py [fields] [side] [--varied]``.

The fields are a Matérn process, and clouds hide 30% of each. With ``--varied``, each field has its
own roughness, so that the prior is not Gaussian.
"""

import resource
import sys
import time
import warnings

import numpy as np
import torch

import pyro_opflow as opflow

TESTED = 8


def cloudy_fields(count: int, side: int, varied: bool) -> tuple[np.ndarray, np.ndarray]:
    grid = opflow.Grid((side, side))

    def drawn(lengthscale: float) -> torch.Tensor:
        process = opflow.MaternGP(grid, lengthscale, 1.5)
        return torch.cat([process.sample((len(part),)) for part in torch.arange(count).split(64)])

    fields = drawn(0.25)
    if varied:
        fields += 0.2 * (0.7 * torch.randn(count, 1, 1)).exp() * drawn(0.05)
    return fields.numpy(), fields.masked_fill(drawn(0.1) > 0.5, torch.nan).numpy()


def main(count: int = 1000, side: int = 128, varied: bool = False) -> None:
    torch.manual_seed(0)
    clear, cloudy = cloudy_fields(count + TESTED, side, varied)
    began = time.perf_counter()
    prior = opflow.fit(cloudy[TESTED:], opflow.Grid((side, side)), seed=0, progress=False)
    print(f"fit: {time.perf_counter() - began:.0f} s. {prior.report}")

    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=opflow.ConvergenceWarning):
        result = opflow.impute(prior, cloudy[:TESTED], seed=0, progress=False)
    seconds, gaps = (time.perf_counter() - began) / TESTED, np.isnan(cloudy[:TESTED])
    errors = result.posterior["u"].values.reshape(-1, *gaps.shape)[:, gaps] - clear[:TESTED][gaps]
    low, high = np.quantile(errors, [0.05, 0.95], axis=0)
    print(
        f"impute: {seconds:.1f} s a field; {float(result.sample_stats['converged'].mean()):.0%} "
        f"converged; 90% intervals cover {((low <= 0) & (high >= 0)).mean():.1%}; RMSE "
        f"{np.square(errors.mean(0)).mean() ** 0.5:.3f}"
    )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main(*(int(own) for own in sys.argv[1:] if own.isdigit()), varied="--varied" in sys.argv)
