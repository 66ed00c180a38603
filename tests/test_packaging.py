"""What must hold of the installed package. CI also runs this file on a wheel and on an install from git."""

import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import ampfx

PACKAGE = Path(ampfx.__file__).parent
README = Path(__file__).parents[1] / "README.md"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def test_the_readmes_code_trains_without_triton_and_numba(tmp_path):
    code = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1]
    blocked = "import sys; sys.modules.update(triton=None, numba=None)\n"
    check = "assert loss.item() < 0.5\nprint(ampfx.explain(model, x))\n"
    (tmp_path / "train.py").write_text(blocked + code + check, encoding="utf-8")
    run = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-2000:]
    assert "update: reference kernel" in run.stdout


def test_the_dependencies():
    required = importlib.metadata.requires("ampfx")
    assert sorted(re.match(r"\w+", line)[0] for line in required if "extra" not in line) == ["rich", "torch", "triton"]
    assert [re.match(r"\w+", line)[0] for line in required if re.search("extra == .cpu.", line)] == ["numba"]
    assert importlib.metadata.version("ampfx") == ampfx.__version__
    assert all((PACKAGE / name).exists() for name in ("py.typed", "inspection/page/page.html", "cli/shim/apex"))


def test_private_torch_names_are_in_one_module_and_autocast_is_not_used():
    for path, tree in SOURCES.items():
        names = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names += [
            f"{node.module}.{alias.name}"
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        ]
        is_the_peer = path.name == "_variants.py"  # What `ampfx bench` measures against.
        assert is_the_peer or not [name for name in names if re.match(r"torch\.(.*\.)?autocast$", name)], path
        assert path.parts[0] == "_torch" or not [
            name for name in names if re.match(r"torch\.(.*\.)?_[a-zA-Z]", name)
        ], path
