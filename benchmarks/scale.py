"""Large grids, and how the cost of a step grows.

python benchmarks/scale.py [field] [curve] [volume] [growth] [scattered]
"""

import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from timing import DEVICE, QUIET, main, timed
from torch.profiler import ProfilerActivity, profile

import pyro_opflow as opflow
from pyro_opflow.ppl.potential import ModelPotential
from pyro_opflow.ppl.program import Program
from pyro_opflow.training import levels


def functions(grid, count, nu=1.5):
    """Matérn functions whose amplitudes span a factor of five, so that every level must learn."""
    process = opflow.MaternGP(grid, 0.2, nu, device=DEVICE)
    amplitudes = (0.4 * torch.randn(count, *[1] * len(grid.shape), device=DEVICE)).exp()
    return amplitudes * torch.cat([process.sample((100,)) for _ in range(0, count, 100)])[:count]


def recover(shape, nu=1.5):
    grid = opflow.Grid(shape)
    data = functions(grid, 2001, nu)
    prior = timed(f"fit, 2,000 functions of {shape}", opflow.fit, data[1:], grid, **QUIET)
    print(f"  {prior.report}")
    draws = timed("  100 draws", prior.sample, (100,))
    timed("  their log_prob", prior.log_prob, draws)
    timed("  on a grid one point larger", prior.on, opflow.Grid([n + 1 for n in shape]))
    read, truth = torch.randperm(grid.size)[:200], data[0].flatten().numpy(force=True)
    y = truth[read] + 0.1 * np.random.default_rng(0).normal(size=200)
    options = {"noise": 0.1, "sampler": opflow.Sampler(seconds=300), **QUIET}
    result = timed("regress", opflow.regress, prior, grid.points[read], y, **options)
    draws = result.posterior["u"].values.reshape(-1, grid.size)
    covered = abs(truth - draws.mean(0)) < 1.645 * draws.std(0)
    print(f"  converged: {bool(result.posterior.converged)}; 90% bands cover {covered.mean():.0%}")


def field():
    recover((128, 128))


def curve():
    recover((8192,), nu=0.5)


def volume():
    recover((32, 32, 32))


def cost(step):
    """Milliseconds, and the megabytes that are allocated."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in record.events())
    return np.array([1000 * min(times), allocated / 1e6])


def step_costs(grid, examples, readings):
    """Of a training step on every level, and of a gradient of 32 walkers."""
    costs = {"training": 0}

    def measure(course, level, *_):
        network, objective = course._network(level), course._objective(level, 1, None)
        costs["training"] += cost(lambda: objective.loss(network, *objective.batches(1)).backward())
        return course._joined(level, network), 1

    learn, levels.Levels.learn = levels.Levels.learn, measure
    try:
        prior = opflow.fit(functions(grid, examples), grid, **QUIET)
    finally:
        levels.Levels.learn = learn
    x = torch.rand(readings, grid.ndim)

    def model():
        pyro.sample("y", dist.Normal(prior.at(pyro.sample("u", prior), x), 1.0), obs=x[:, 0])

    potential = ModelPotential(Program(model))
    return costs | {"sampling": cost(lambda: potential(potential.structure.white(1, 32)))}


def growth():
    square = opflow.Grid((64, 64))
    larger = {
        "points": (opflow.Grid((202, 203)), 200, 20_000),
        "examples": (square, 2000, 20_000),
        "readings": (square, 200, 200_000),
    }
    compare(step_costs(square, 200, 20_000), larger)


def scattered():
    few, many = (opflow.Points(torch.rand(count, 2).double()) for count in (4096, 40_960))
    compare(step_costs(few, 200, 2000), {"points": (many, 200, 2000)})


def compare(base, larger):
    for name, (milliseconds, megabytes) in base.items():
        print(f"a {name} step: {milliseconds:.0f} ms, {megabytes:.0f} MB")
    for what, sizes in larger.items():
        for name, own in step_costs(*sizes).items():
            slower, larger = own / base[name]
            print(f"10 x the {what}, a {name} step: time x {slower:.1f}, memory x {larger:.1f}")


if __name__ == "__main__":
    main(field, curve, volume, growth, scattered)
