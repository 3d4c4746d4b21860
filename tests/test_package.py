import ast
import subprocess
import sys
from pathlib import Path

import pyro_opflow as opflow

LAYERS = ["domain", "flow", "distributions", "training", "inference", "verbs"]


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        for path in (Path(opflow.__file__).parent / layer).glob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            folders = {name.split(".")[1] for name in modules if name.startswith("pyro_opflow.")}
            assert not folders & set(LAYERS[rank + 1 :]), path


def test_importing_loads_nothing_heavy():
    code = "import sys, pyro_opflow; sys.exit(bool({'pandas', 'arviz'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (Path(__file__).parent.parent / "docs/api.md").read_text()
    assert len(opflow.__all__) > 20
    for name in opflow.__all__:
        assert getattr(opflow, name).__doc__ and name in reference
