import numpy as np
import torch
from examples import assert_posterior
from scipy.stats import genpareto

from pyro_opflow.mcmc.importance import pareto_k, weigh


class Readings:
    """Each problem reads all its coordinates as 1, with its own noise."""

    def __init__(self, noise):
        self.noise = noise

    def __call__(self, position, **_):
        return (
            -((position.double() - 1) / self.noise[:, None, None]).square().sum(-1) / 2,
            None,
            position,
        )

    def take(self, problems):
        return Readings(self.noise[problems])


def test_pareto_k_is_near_the_likeliest_shape_of_the_tail():
    logs = torch.randn(4, 2000, dtype=torch.float64) * torch.tensor([[0.3], [1], [2], [4]])

    tails = np.sort(logs.exp().numpy())[:, -136:]
    expected = [genpareto.fit(own[1:] - own[0], floc=0)[0] for own in tails]
    np.testing.assert_allclose(pareto_k(logs), expected, atol=0.12)
    assert not pareto_k(1e-6 * logs).any()


def test_problems_pass_with_the_right_draws_and_evidence_or_are_given_up():
    noise, found = torch.tensor([1e4, 2.0, 0.1, 1e-9]), {}
    for problems, sample in weigh(Readings(noise), torch.empty(4, 1, 3), 999, 4, 64, 400, 60_000):
        found |= zip(problems.tolist(), zip(*sample, strict=True), strict=True)
    for problem, (draws, rhat, ess, converged, log_evidence) in found.items():
        assert converged == (problem < 3)
        if converged:
            variance = float(1 / (1 + noise[problem] ** -2))
            assert ess >= 400 and rhat < 1.02
            assert_posterior(draws, 1 - variance, variance**0.5)
            truth = 1.5 * (np.log(variance) - variance / noise[problem] ** 2)
            assert abs(log_evidence - truth) < 0.2
