"""Imports run one way, between the parts and between any two files."""

import ast
import graphlib
from pathlib import Path

import pytest

import ampfx

PACKAGE = Path(ampfx.__file__).parent
# A part may import only itself and those in later rows.
ROWS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["integrations", "optimizers", "parallel", "_saved", "tuning"],
    ["amp", "inspection", "replay"],
    ["model"],
    ["capture"],
    ["optim"],
    ["passes"],
    ["rules"],
    ["kernels"],
    ["_hardware", "_lacking", "_sources", "_torch"],
    ["_dtypes", "_errors", "_interrupts", "_progress", "_quiet"],
]
ROW_OF = {part: at for at, row in enumerate(ROWS) for part in row}


def imports(package, *, for_types):
    """Each module with those that it imports, also inside a function and, if asked, under TYPE_CHECKING."""
    paths = {".".join(path.relative_to(package).with_suffix("").parts): path for path in package.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def visit(node):
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test) and not for_types:
            return
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        for child in ast.iter_child_nodes(node):
            yield from visit(child)

    def module_of(dotted):
        name = dotted.partition(".")[2]
        return next((each for each in (name, name.rpartition(".")[0]) if each in paths), "__init__")

    found = {name: list(visit(ast.parse(path.read_text(encoding="utf-8")))) for name, path in paths.items()}
    return {name: {module_of(each) for each in own if each.split(".")[0] == "ampfx"} for name, own in found.items()}


def test_each_part_imports_only_those_below_it():
    for name, imported in imports(PACKAGE, for_types=True).items():
        part = name.split(".")[0]
        others = {each.split(".")[0] for each in imported} - {part}
        assert [other for other in others if ROW_OF[other] <= ROW_OF[part]] == [], name


def test_no_files_import_each_other():
    graphlib.TopologicalSorter(imports(PACKAGE, for_types=False)).prepare()


def test_not_even_for_types_in_the_model_and_its_capture():
    found = imports(PACKAGE, for_types=True)
    graphlib.TopologicalSorter({name: found[name] for name in found if name.startswith(("model", "capture"))}).prepare()


def test_a_cycle_through_a_lazy_import_is_found(tmp_path):
    (tmp_path / "one.py").write_text("from ampfx.other import name")
    (tmp_path / "other.py").write_text("def later():\n    from ampfx import one")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(tmp_path, for_types=False)).prepare()


def test_each_class_says_what_it_is():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
