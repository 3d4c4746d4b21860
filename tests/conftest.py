import gc

import matplotlib
import pyro
import pytest
from examples import HOURS, regimes
from filelock import FileLock

import pyro_opflow as opflow
from pyro_opflow.domains import kernels
from pyro_opflow.domains.kernels import SMOOTHNESSES
from pyro_opflow.flows.flow import Flow
from pyro_opflow.training import gating, levels, relevance, responding
from pyro_opflow.training.gating import Gating

matplotlib.use("agg")
gc.set_threshold(100_000)  # Torch makes many short-lived objects, and few cycles.


@pytest.fixture(autouse=True)
def seeded():
    pyro.set_rng_seed(0)
    pyro.clear_param_store()


@pytest.fixture(autouse=True)
def small_searches(monkeypatch):
    """Most fits need not wait for mixtures of every size, every smoothness, or large matrices."""
    monkeypatch.setattr(kernels, "SMOOTHNESSES", (1.5,))
    monkeypatch.setattr(gating, "COUNTS", (2,))
    monkeypatch.setattr(relevance, "ROWS_PER_STEP", 200)


@pytest.fixture
def every_smoothness(small_searches, monkeypatch):
    monkeypatch.setattr(kernels, "SMOOTHNESSES", SMOOTHNESSES)


@pytest.fixture
def brief(monkeypatch):
    """`fit` takes one round of steps for each level."""
    monkeypatch.setattr(levels, "MAX_STEPS", 25)
    monkeypatch.setattr(responding, "MAX_STEPS", 25)


@pytest.fixture
def untrained(monkeypatch):
    """`fit` stops at the Gaussian."""
    monkeypatch.setattr(levels.Levels, "learn", lambda *_: None)
    monkeypatch.setattr(Gating, "best", lambda *_: None)
    monkeypatch.setattr(responding, "MAX_STEPS", 25)


@pytest.fixture(scope="session")
def learned(tmp_path_factory, worker_id):
    """A small prior that is far from Gaussian. It has no gates, so that it is quick to sample."""
    folder = tmp_path_factory.getbasetemp()
    path = (folder if worker_id == "master" else folder.parent) / "learned.prior"
    with FileLock(f"{path}.lock"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gating, "best", lambda *_: None)
        patch.setattr(levels, "MAX_STEPS", 300)
        if not path.exists():  # One worker learns it for all.
            opflow.fit(regimes(1500), HOURS, seed=0, progress=False).save(path)
    return opflow.load(path)


@pytest.fixture(scope="session")
def light(learned):
    """Its three coarsest levels, for models that hold many functions."""
    parts = learned.transform.parts | {"levels": learned.transform.levels[:3]}
    return opflow.OpFlow.assemble(learned.base_dist, Flow((12,), **parts))


@pytest.fixture(scope="session")
def gp():
    return opflow.MaternGP(HOURS, lengthscale=4.0, nu=1.5)
