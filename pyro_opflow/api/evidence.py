"""How likely each function's readings are under a prior."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_opflow.api.archive import Archive
from pyro_opflow.api.noise import noise_for
from pyro_opflow.data.labelled import brief
from pyro_opflow.flows.flow import Flow
from pyro_opflow.mcmc.settings import Sampler
from pyro_opflow.mcmc.tempering import anneal
from pyro_opflow.ppl.advice import ConvergenceWarning
from pyro_opflow.ppl.regressions import CHAINS, Regressions, batches, weighed
from pyro_opflow.priors.base import FunctionPrior
from pyro_opflow.seeding import ordinary_tensors, seeded

WALKERS, MAX_ERROR = 256, 0.5  # Of annealing; and the standard error, in nats, that it may leave.


@ordinary_tensors()
def log_evidence(
    prior: FunctionPrior,
    data: Any,
    *,
    covariates: Any = None,
    noise: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> pd.Series:
    """The log density of each function's readings, with its gaps integrated out.

    Each function is scored alone, whatever lags the prior has. One with no reading scores 0. The
    Monte Carlo error is about 0.05 nats, and a warning names any function for which it is over 0.5.

    :param data: As for `impute`, as are the other arguments. To compare priors, give them all the
        same `noise`.
    :return: One number for each function, with the data's labels. Its ``attrs["noise"]`` lists
        each channel's noise.
    """
    archive = Archive.read(prior, data, covariates)
    labels = archive.observations.labels
    layout = {"total": len(archive), "desc": "log_evidence", "unit": "function"}
    with seeded(seed), tqdm(**layout, disable=not progress) as bar:
        sd = noise_for(archive, noise)
        evidence, errors = sd.new_zeros(2, len(archive))
        for rows, block in archive.blocks(archive.rows):
            for own, estimate, error in _estimates(block, sd):
                evidence[rows[own]], errors[rows[own]] = estimate.to(sd), error
                bar.update(len(own))
    if (rough := ~(errors <= MAX_ERROR)).any():
        warnings.warn(
            f"the log evidence of {int(rough.sum())} of {len(labels)} functions is uncertain, by "
            f"up to {errors.max():.2g} nats: {brief(labels[rough.numpy(force=True)])}",
            ConvergenceWarning,
            stacklevel=3,
        )
    result = pd.Series(evidence.numpy(force=True), labels, name="log_evidence")
    result.attrs["noise"] = sd.tolist()
    return result


def _estimates(archive: Archive, noise: Tensor) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Some functions' positions, their log evidence, and its error where that may be large."""
    prior, knowledge, rows = archive.given, archive.knowledge(noise), archive.rows
    held = knowledge.known if isinstance(prior.flow, Flow) else knowledge.exact
    is_whole = ~held.isnan().any(1) & (archive.observations.other_counts == 0)
    is_empty = archive.observations.counts == 0
    yield rows[is_empty], noise.new_zeros(()), 0
    if len(whole := rows[is_whole]):
        with torch.no_grad():
            density = prior.take(whole).log_prob(prior.unflatten(held[whole]))
        yield whole, density, 0
    for batch in batches(knowledge, rows[~is_whole & ~is_empty]):
        target = Regressions.of(prior.take(batch), knowledge.problems(batch), math.inf)
        for done, found in weighed(target, Sampler.ess, 1):
            yield batch[done][found.converged], found.log_evidence[found.converged], 0
            for hard in done[~found.converged, None]:
                own = target.take(hard)
                chains = anneal(own, own.kernel, own.like[:, :1].expand(-1, WALKERS, -1), CHAINS)
                yield (
                    batch[hard],
                    chains.logsumexp(1) - math.log(CHAINS),
                    chains.std(1) / CHAINS**0.5,
                )
