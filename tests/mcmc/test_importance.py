import numpy as np
import torch
from examples import assert_posterior
from scipy.stats import genpareto

from pyro_opflow.mcmc.importance import pareto_k, weigh


class Readings:
    """Each problem reads all its coordinates as 1, with its own noise."""

    budget = 200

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


def test_easy_problems_pass_with_the_right_draws_and_a_hard_one_is_given_up():
    noise = torch.tensor([1e4, 2.0, 0.02, 1.0])
    found = {}
    for problems, sample in weigh(Readings(noise), torch.empty(4, 64, 3), 4, 64, 400):
        assert (sample.ess >= 400).all() and (sample.rhat < 1.02).all()
        found |= zip(problems.tolist(), sample.draws, strict=True)
    assert found.keys() == {0, 1, 3}
    for problem, draws in found.items():
        variance = float(1 / (1 + noise[problem] ** -2))
        assert_posterior(draws, 1 - variance, variance**0.5)
