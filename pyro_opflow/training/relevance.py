"""How much each feature matters: the length scales of the kernel regression."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_opflow.covariates.encoder import Encoder
from pyro_opflow.covariates.regression import similarity

STEPS, RATE, ROWS_PER_STEP, SCORED, LEAST_NOISE = 100, 0.15, 500, 16, 1e-3
SPARSITY, FAINT, LIKENESS = 0.75, 0.03, 0.1


def likeliest_kernel(
    encoders: Sequence[Encoder], features: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, float, Tensor]:
    """The kernels' relevances and shares, and the noise, by the likelihood of random subsets.

    Last comes what each feature adds to the noise, as a multiple. Only a gap's flag adds any.
    """
    sizes = torch.tensor([encoder.size for encoder in encoders], device=features.device)
    owner, flags = torch.arange(len(sizes)).to(sizes).repeat_interleave(sizes), sizes.cumsum(0) - 1
    dates = flags[[encoder.covariate.kind == "date" for encoder in encoders]]
    # Only the second kernel sees time itself, and so forgets. The first sees the trend, and no
    # faster than by the year, so that what it carries into the future is the last lasting level.
    ceiling = features.new_full((2, len(owner)), 1e4)
    ceiling[0, dates - 1], ceiling[0, dates - 2], ceiling[1, dates - 2] = 0, 1, 0
    variances = features.var(0).index_fill(0, torch.cat([flags, dates - 1]), 0)
    start = -0.5 * variances.sum().clamp(min=1).log() + features.new_tensor([[-1.0], [0.0]])
    # A feature's log relevance is its `own` part, plus one that its covariate's features share.
    own = torch.zeros_like(ceiling)
    own[1, dates - 1] = 3
    shared, levels = start.repeat(1, len(sizes)), features.new_tensor([0.0, -1.0, -1.0])
    gaps = features.new_zeros(len(sizes))
    leaves = [part.requires_grad_() for part in (own, shared, levels, gaps)]

    def settings() -> tuple[Tensor, Tensor, Tensor]:
        squares = (2 * (own + shared[:, owner])).exp().minimum(ceiling.square())
        # A missing value lies as far from the known ones as they do from each other.
        spreads = torch.zeros_like(shared).index_add(1, owner, squares * variances)
        shares = levels[:2].softmax(0)
        return (
            (squares.index_copy(1, flags, spreads) + 1e-20).sqrt(),
            shares,
            LEAST_NOISE + levels[2].exp(),
        )

    targets = targets[:, :SCORED]
    weights = targets.std(0) + 1e-30
    optimiser = torch.optim.Adam(leaves, RATE, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda s: min(1, 2 - 2 * s / STEPS))
    for _ in range(STEPS):
        rows = torch.randperm(len(features), device=features.device)[:ROWS_PER_STEP]
        relevance, shares, noise = settings()
        gram = similarity(features[rows], features[rows], relevance, shares)
        noise = noise * (1 + features[rows[:, None], flags] @ gaps.exp())
        with torch.no_grad():  # Autograd through the factorisation takes three times as long.
            tril = torch.linalg.cholesky(gram + noise.diag())
            precision = torch.cholesky_inverse(tril)
            pulls = precision @ targets[rows]
            fits = (pulls * targets[rows]).sum(0) / len(rows) + 1e-30
            gradient = precision - pulls * (weights / weights.sum() / fits) @ pulls.T
        optimiser.zero_grad()
        # Each covariate must earn its place, or twenty useless ones would fit some noise.
        price = SPARSITY * len(rows) / len(features) * (relevance[:, flags] / FAINT).log1p().sum()
        loss = (gradient * gram).sum() + gradient.diagonal() @ noise
        (loss + price + LIKENESS * own.square().sum()).backward()
        optimiser.step()
        schedule.step()
    relevance, shares, noise = (part.detach() for part in settings())
    return (
        relevance,
        shares,
        float(noise),
        (0 * variances).index_copy(0, flags, gaps.detach().exp()),
    )
