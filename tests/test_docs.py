"""Every example runs, with its training and sampling cut short."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from experiments import generation, processes, regression
from experiments.__main__ import EXPERIMENTS
from experiments.__main__ import main as run_experiments
from pyro_opflow.api import archive, check, noise, posteriors
from pyro_opflow.mcmc import cycle, driver, importance
from pyro_opflow.mcmc.stopping import Ending, Stop
from pyro_opflow.ppl import mode, smoothing, target
from pyro_opflow.training import gaps, kernel_regression, relevance
from pyro_opflow.training.gating import Gating
from pyro_opflow.training.loop import Trainer
from pyro_opflow.transport import gaps as gap_transport

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = [
    pytest.param(path, marks=pytest.mark.slow) for path in sorted(ROOT.glob("tutorials/*.ipynb"))
]

pytestmark = pytest.mark.filterwarnings("ignore::pyro_opflow.ConvergenceWarning")


def code_of(page):
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def reduced(monkeypatch, tmp_path):
    minimise, begin = Trainer.minimise, driver.Run.of
    monkeypatch.setattr(
        Trainer,
        "minimise",
        lambda own, module, objective: minimise(own, module, replace(objective, steps=2)),
    )
    monkeypatch.setattr(driver, "decide", lambda *_: Stop(Ending.STEPS))
    monkeypatch.setattr(driver.Run, "of", lambda *parts: begin(*parts).update(length=4, refits=1))
    monkeypatch.setattr(driver, "WINDOWS", 1)
    monkeypatch.setattr(cycle, "MOVES", 1)
    monkeypatch.setattr(cycle, "_count", lambda *_: 1)
    monkeypatch.setattr(target, "MAX_WALKERS", 16)
    monkeypatch.setattr(target, "POOL", 2)
    monkeypatch.setattr(Gating, "best", lambda *_: None)
    monkeypatch.setattr(gaps, "MAX_ROUNDS", 3)
    monkeypatch.setattr(relevance, "STEPS", 3)
    monkeypatch.setattr(kernel_regression, "MAX_CENTRES", 64)
    monkeypatch.setattr(archive, "MOMENT_DRAWS", 1024)
    monkeypatch.setattr(importance, "SURPLUS", 0.05)
    monkeypatch.setattr(importance, "pareto_k", lambda logs: 0 * logs[:, 0])
    monkeypatch.setattr(importance.Proposals, "ess", lambda own, _: 0 * own.mixture[:, 0] + 1e6)
    monkeypatch.setattr(smoothing, "MOVES", 0)
    monkeypatch.setattr(smoothing, "POOL", 1)
    monkeypatch.setattr(noise, "TRIED", 4)
    monkeypatch.setattr(gap_transport, "ROUNDS", 0)
    monkeypatch.setattr(posteriors, "BUDGET", 1)
    monkeypatch.setattr(check, "MAX_FUNCTIONS", 8)
    monkeypatch.setattr(mode, "SHARED_STEPS", 3)
    monkeypatch.setattr(mode, "MAX_STEPS", 3)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [*filter(code_of, PAGES), *TUTORIALS], ids=lambda page: page.stem)
def test_every_example_runs(page):
    names = {"__name__": "example"}
    for code in code_of(page):
        exec(compile(code, page.name, "exec"), names)
    if page.suffix == ".ipynb":
        assert plt.get_fignums() and "image/png" in page.read_text()


@pytest.mark.slow
def test_experiments_write_their_tables_and_figures(monkeypatch, tmp_path):
    small = processes.Matern((8,))
    monkeypatch.setitem(generation.CASES, "gp", (processes.Matern((16,)), {"domain": (0.1, 0.5)}))
    problem = partial(
        regression.against_the_truth, small, partial(regression.scattered, 2), steps=240
    )
    monkeypatch.setitem(EXPERIMENTS, "regression/gp", problem)
    run_experiments(["generation/gp", "resolution/gp", "regression/gp", "--seconds", "0.1"])
    tables = {p.stem: p.read_text() for p in (tmp_path / "results").glob("*.txt")}
    assert (
        len(list((tmp_path / "results").glob("*.png"))) == 3 and "GANO" in tables["generation_gp"]
    )
    for table in tables.values():
        (row,) = (line for line in table.splitlines() if line.startswith("default"))
        assert float(row.split()[1]) < 0.3
