"""Time every public verb and method, on a small prior and on a large one.

python benchmarks/verbs.py [small] [large]
"""

import tempfile
import warnings
from pathlib import Path

import matplotlib
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scale import functions
from timing import DEVICE, QUIET, main, stopwatch

import pyro_opflow as opflow


def time_all(shape, examples, readings):
    grid, path = opflow.Grid(shape), Path(tempfile.mkdtemp()) / "prior"
    data, unseen = functions(grid, examples + 8).tensor_split([examples])
    prior, seconds = stopwatch(opflow.fit, data, grid, **QUIET)
    print(f"{shape}, {examples} examples, {readings} readings\n  fit: {seconds:.3g} s")
    x, draws = torch.rand(readings, grid.ndim, device=DEVICE), prior.sample((1000,))
    y = prior.at(unseen[0], x) + 0.1 * torch.randn(readings, device=DEVICE)
    gappy = unseen.where(torch.rand_like(unseen) < readings / grid.size, torch.nan)

    def model():
        u = pyro.sample("u", prior)
        pyro.sample("y", dist.StudentT(4, prior.at(u, x), 0.1).to_event(1), obs=y)

    whitened = opflow.whiten(model)
    svi = SVI(whitened, AutoNormal(whitened), pyro.optim.Adam({}), Trace_ELBO())
    calls = {
        "MaternGP": lambda: opflow.MaternGP(grid, 0.2, 1.5, device=DEVICE),
        "prior.sample, 1,000": lambda: prior.sample((1000,)),
        "prior.log_prob, 1,000": lambda: prior.log_prob(draws),
        "prior.at, 1,000": lambda: prior.at(draws, x),
        "prior.residual": lambda: prior.residual(x),
        "prior.on, twice as fine": lambda: prior.on(opflow.Grid([2 * n for n in shape])),
        "prior.to": lambda: prior.to(torch.float64),
        "prior.save": lambda: prior.save(path),
        "load": lambda: opflow.load(path),
        "f2id, 1,000": lambda: opflow.f2id(draws, data[:1000]),
        "plot": lambda: opflow.plot(prior),
        "regress": lambda: opflow.regress(prior, x, y, noise=0.1, **QUIET),
        "regress, noise inferred": lambda: opflow.regress(prior, x, y, **QUIET),
        "sample, Student-t": lambda: opflow.sample(model, **QUIET),
        "MCMC(PSGLD), Student-t": MCMC(opflow.PSGLD(model), 1000, 0, disable_progbar=True).run,
        "find_map": lambda: opflow.find_map(model, **QUIET),
        "SVI on whiten, 100 steps": lambda: [svi.step() for _ in range(100)],
        "impute, 8 functions": lambda: opflow.impute(prior, gappy, noise=0.1, **QUIET),
        "fill, the same": lambda: opflow.fill(prior, gappy, noise=0.1, **QUIET),
        "check, 8 functions": lambda: opflow.check(prior, unseen, readings=readings, **QUIET),
    }
    pyro.clear_param_store()
    for name, call in calls.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", opflow.ConvergenceWarning)
            seconds = stopwatch(call)[1]
        short = any(issubclass(w.category, opflow.ConvergenceWarning) for w in caught)
        print(f"  {name}: {seconds:.3g} s{', not converged' * short}", flush=True)


def small():
    time_all((24,), 500, 5)


def large():
    time_all((24, 24), 2000, 30)


if __name__ == "__main__":
    matplotlib.use("agg")
    main(small, large)
