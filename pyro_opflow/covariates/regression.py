"""A kernel regression of whole functions on features."""

from torch import Tensor, nn


def similarity(features: Tensor, others: Tensor, relevance: Tensor, shares: Tensor) -> Tensor:
    """A sum of Matérn 3/2 kernels, each with an inverse length scale for each feature."""
    total = 0
    for weights, share in zip(relevance.to(features), shares.to(features), strict=True):
        a, b = features * weights, others.to(features) * weights
        squared = a.square().sum(-1, keepdim=True) + b.square().sum(-1) - 2 * a @ b.T
        r = (3 * squared).clamp(1e-20, 1600).sqrt()  # The root has no gradient at zero.
        total = total + (share + share * r) * (-r).exp()
    return total  # type: ignore[return-value]


class KernelRegression(nn.Module):
    """A Gaussian process's posterior, through inducing points: the `centres`.

    :param coefficients: ``(centre, component)``, of the functions' components, `basis`.
    :param root: Of the covariance that the examples explain, in terms of the centres.
    :param noise: The variance that the kernel leaves, as a multiple of its own.
    """

    tag = "kernel regression"
    relevance: Tensor
    shares: Tensor
    centres: Tensor
    coefficients: Tensor
    basis: Tensor
    root: Tensor

    def __init__(
        self,
        relevance: Tensor,
        shares: Tensor,
        centres: Tensor,
        coefficients: Tensor,
        basis: Tensor,
        root: Tensor,
        noise: float,
    ) -> None:
        super().__init__()
        self.noise = noise
        self.register_buffer("relevance", relevance)
        self.register_buffer("shares", shares)
        self.register_buffer("centres", centres)
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("basis", basis)
        self.register_buffer("root", root)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean's components, and its variance as a multiple of the functions' own."""
        near = self._kernel(features, self.centres)
        explained = (near.to(self.root) @ self.root).square().sum(-1, keepdim=True)
        scores = (near @ self.coefficients.to(near)).to(self.basis)
        return scores, (1 - explained).clamp(min=0) / self.noise

    def variance_of(self, features: Tensor, weights: Tensor) -> Tensor:
        """The variance of weighted sums of the means at `features`, one for each row of `weights`.

        It is a multiple of the functions' own variance, as in `forward`.
        """
        before = (weights @ self._kernel(features, features) * weights).sum(-1)
        explained = weights @ self._kernel(features, self.centres) @ self.root.double()
        return (before - explained.square().sum(-1)).clamp(min=0) / self.noise

    def _kernel(self, features: Tensor, others: Tensor) -> Tensor:
        return similarity(features.double(), others, self.relevance, self.shares)
