import ast
import subprocess
import sys
from pathlib import Path

import pyro_opflow as opflow

LAYERS = [
    *("domains", "data", "covariates", "flows", "priors", "training"),
    *("mcmc", "transport", "paper", "ppl", "api"),
]


def imported_by(layer):
    """The package's own folders and modules that a folder imports."""
    paths, names = list((Path(opflow.__file__).parent / layer).glob("*.py")), set()
    assert paths
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not getattr(node, "level", 0)
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {prefix + alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("pyro_opflow.")}


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        assert not imported_by(layer) & set(LAYERS[rank + 1 :]), layer


def test_the_kernels_and_their_driver_stand_alone():
    assert imported_by("mcmc") == {"mcmc"}


def test_importing_loads_nothing_heavy():
    code = "import sys, pyro_opflow; sys.exit(bool({'pandas', 'arviz'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (Path(__file__).parent.parent / "docs/api.md").read_text()
    assert len(opflow.__all__) > 20
    for name in opflow.__all__:
        assert getattr(opflow, name).__doc__ and name in reference
