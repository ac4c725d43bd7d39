"""What the package imports."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, python
from tools import plant_faults

LAYERS = [
    {"_plan"},
    {"_arrays"},
    {"_stock", "_native"},
    {"_primitives"},
    {"_program.read"},
    {"_ops", "_accelerate", "initializers"},
    {"_program"},
    {"ragged", "streaming"},
    {"tiling"},
    {"_flax"},
    {"linen", "nnx", "torchlike", "paddlelike", "onnxlike", "__init__"},
]


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("jaxpad", "flax"), ("jaxpad.torchlike", "torch"), ("jaxpad.onnxlike", "onnx")],
)
def test_an_import_leaves_out(module, unwanted):
    code = f"import sys, {module}; print({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"False"


def part_of(names):
    return "_program.read" if list(names[:2]) == ["_program", "read"] else names[0]


def parts_imported(source):
    """The name after `jaxpad.` in each import, however it is spelled and wherever it stands."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = f"{prefix}{alias.name}".split(".")
                if package == "jaxpad":
                    yield part_of(parts) if parts else "__init__"


@pytest.mark.parametrize(
    "source",
    [
        "from jaxpad import linen",
        "import jaxpad.linen as layers",
        "def f():\n    from jaxpad.linen._conv import Conv",
    ],
)
def test_every_spelling_of_an_import_is_seen(source):
    assert list(parts_imported(source)) == ["linen"]


def test_a_flax_whose_nnx_does_not_import_is_named():
    error = python("import sys; sys.modules['flax.nnx'] = None; import jaxpad.nnx").stderr
    assert re.search(r"ImportError: .*Flax [\d.]+ .*JAX [\d.]+ .*\[nnx\]", error.splitlines()[-1])


def test_imports_run_one_way_and_stay_public():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for file in ROOT.glob("jaxpad/**/*.py"):
        source = file.read_text("utf-8")
        own = level[part_of(file.relative_to(ROOT / "jaxpad").with_suffix("").parts)]
        imported = [name for name in parts_imported(source) if name in level]
        assert [name for name in imported if level[name] > own] == [], file
        assert "._src" not in source, file


def test_every_fault_can_still_be_planted():
    for fault in plant_faults.FAULTS.values():
        assert ast.dump(ast.parse(fault.planted())) != ast.dump(
            ast.parse(fault.path.read_text("utf-8"))
        )
