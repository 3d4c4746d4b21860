"""Gaussian mixtures, by EM."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

COMPONENTS, RIDGE = 12, 0.01  # EM sees this many principal components, blurred by this variance.
EM_ROWS, MEANS_ROUNDS, EM_ROUNDS = 4000, 8, 16


class Mixture(NamedTuple):
    """Each component's count of examples, and their mean and covariance."""

    counts: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def of(cls, values: Tensor, members: Tensor) -> Mixture:
        counts = members.sum(0) + 1e-6
        means = members.T @ values / counts[:, None]
        scatters = [
            (values - mean).T * own @ (values - mean)
            for mean, own in zip(means, members.T, strict=True)
        ]
        return cls(counts, means, torch.stack(scatters) / counts[:, None, None])


def leading_scores(values: Tensor) -> Tensor:
    """What `memberships` works from, for `values` whose sd is about 1."""
    centred = values - values.mean(0)
    return centred @ torch.svd_lowrank(centred[:EM_ROWS], 2 * COMPONENTS)[2][:, :COMPONENTS]


def memberships(scores: Tensor, count: int) -> Tensor:
    """``(example, component)``, from a k-means++ start. Empty components are dropped."""
    some = scores[:EM_ROWS]
    centres = some[torch.randint(len(some), (1,), device=some.device)]
    for _ in range(count - 1):
        distances = torch.cdist(some, centres).amin(1).square() + 1e-9
        centres = torch.cat([centres, some[distances.multinomial(1)]])
    for _ in range(MEANS_ROUNDS):
        members = one_hot(torch.cdist(some, centres).min(1).indices, count).to(some)
        centres = members.T @ some / (members.sum(0)[:, None] + 1e-6)
    # Densities and moments are both linear in these, so that a round is two products.
    padded = torch.cat([torch.ones_like(scores[:, :1]), scores], 1).double()
    products, members = (padded[..., None] * padded[:, None]).flatten(1), members.double()
    ridge = RIDGE * torch.eye(padded.shape[1]).to(padded)
    ridge[0, 0] = 1e-9
    for done in range(1, EM_ROUNDS + 1):
        counts = members.sum(0) + 1e-6
        moments = (members.T @ products[:EM_ROWS] / counts[:, None]).view(count, *ridge.shape)
        tril = torch.linalg.cholesky(moments + ridge)
        own = products if done == EM_ROUNDS else products[:EM_ROWS]
        logits = counts.log() - tril.diagonal(0, 1, 2).log().sum(1)
        logits = logits - own @ torch.cholesky_inverse(tril).flatten(1).T / 2
        members = (logits - logits.amax(1, keepdim=True)).clamp(min=-30).softmax(1)
    return members[:, members.sum(0) > 1.5].to(scores)
