"""GANO, the paper's baseline: a Wasserstein GAN of two U-shaped neural operators.

Rahman, Florez, Anandkumar, Ross and Azizzadenesheli, "Generative Adversarial Neural Operators"
(2022). The sizes are those of its authors' code for fields, and serve curves too.
"""

import time

import torch
from torch import nn
from torch.nn.functional import gelu, interpolate, pad

from pyro_opflow.parts import SpectralConvolution

WIDTHS = 1.5, 3, 6, 12, 6, 3, 1.5, 1
FRACTIONS = 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1
MODES = 24, 16, 8, 4, 4, 8, 16, 24
ALPHA, CRITIC_STEPS, PENALTY, RATE = 1.5, 5, 10, 1e-3


def coordinates(shape):
    return torch.stack(torch.meshgrid([torch.linspace(0, 1, n) for n in shape], indexing="ij"), -1)


def input_fields(count, shape):
    """Gaussian, with the covariance (1 - Δ)^-α under Neumann boundaries, and no constant mode."""
    waves = torch.meshgrid([torch.arange(float(n)) for n in shape], indexing="ij")
    squared = torch.pi**2 * torch.stack(waves).square().sum(0)
    fields = torch.randn(count, *shape) * (1 + squared) ** (-ALPHA / 2) * (squared > 0)
    for n in shape:
        cosines = 2**0.5 * torch.cos(torch.pi * torch.arange(n).outer(torch.linspace(0, 1, n)))
        fields = fields.movedim(1, -1) @ cosines
    return fields


class UShapedOperator(nn.Module):
    def __init__(self, axes, width):
        super().__init__()
        self.lift, self.spectral = nn.Linear(1 + axes, width), nn.ModuleList()
        self.pointwise, inputs = nn.ModuleList(), width
        for layer, (factor, modes) in enumerate(zip(WIDTHS, MODES, strict=True)):
            outputs = int(factor * width)
            self.spectral.append(SpectralConvolution(inputs, outputs, axes, modes))
            self.pointwise.append(nn.Linear(inputs, outputs))
            inputs = outputs * (1 + (layer >= 4))
        self.head = nn.Sequential(nn.Linear(inputs, 4 * width), nn.GELU(), nn.Linear(4 * width, 1))

    def forward(self, functions):
        shape = functions.shape[1:]
        positions = coordinates(shape).expand(len(functions), *shape, -1)
        x = gelu(self.lift(torch.cat([functions[..., None], positions], -1)))
        x = pad(x, (0, 0, *(side for n in reversed(shape) for side in (0, n // 7))))
        padded, skips = x.shape[1:-1], [x]
        for layer, fraction in enumerate(FRACTIONS):
            size = tuple(max(int(fraction * n), 2) for n in padded)
            mode = "bicubic" if len(shape) == 2 else "linear"
            local = self.pointwise[layer](x).movedim(-1, 1)
            local = interpolate(local, size, mode=mode, align_corners=True).movedim(1, -1)
            x = gelu(local + self.spectral[layer](x, size))
            if layer < 3:
                skips.append(x)
            elif layer > 3:
                x = torch.cat([x, skips.pop()], -1)
        return self.head(x[:, *map(slice, shape)])[..., 0]


class Gano:
    def __init__(self, shape, width):
        self.shape, self.width = torch.Size(shape), width
        self.generator = UShapedOperator(len(shape), width)

    def train(self, data, batch, seconds):
        """Returns the count of the generator's steps."""
        axes, steps = len(self.shape), 0
        body = UShapedOperator(axes, self.width)
        weighting = nn.Sequential(
            nn.Linear(axes, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1)
        )

        def critic(functions):
            return (weighting(coordinates(self.shape))[..., 0] * body(functions)).flatten(1).mean(1)

        def critic_loss():
            real, fake = data[torch.randint(len(data), (batch,))], self.sample((batch,))
            mixed = fake.lerp(real, torch.randn(batch, *[1] * axes)).requires_grad_()
            slopes = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)[0]
            penalty = (slopes.flatten(1).norm(dim=1) - self.shape.numel() ** -0.5).square().mean()
            return critic(fake).mean() - critic(real).mean() + PENALTY * penalty

        def generator_loss():
            return -critic(self.generator(input_fields(batch, self.shape))).mean()

        judging = torch.optim.Adam([*body.parameters(), *weighting.parameters()], RATE)
        turns = [(judging, critic_loss)] * CRITIC_STEPS
        turns.append((torch.optim.Adam(self.generator.parameters(), RATE), generator_loss))
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for optimiser, loss in turns:
                optimiser.zero_grad()
                loss().backward()
                optimiser.step()
            steps += 1
        return steps

    @torch.no_grad()
    def sample(self, sample_shape):
        fields = input_fields(*sample_shape, self.shape)
        return torch.cat([self.generator(part) for part in fields.split(64)])
