"""What the package imports."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

LAYERS = [
    {"_plan"},
    {"_arrays"},
    {"_stock", "_native"},
    {"_primitives"},
    {"_ops", "ragged", "streaming", "tiling", "initializers"},
    {"_flax"},
    {"linen", "nnx", "torchlike", "paddlelike", "onnxlike", "__init__"},
]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("jaxpad", "flax"), ("jaxpad.torchlike", "torch"), ("jaxpad.onnxlike", "onnx")],
)
def test_an_import_leaves_out(module, unwanted):
    code = f"import sys, {module}; print({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"False"


def test_imports_run_one_way_and_stay_public():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for file in ROOT.glob("jaxpad/**/*.py"):
        source = file.read_text("utf-8")
        own = level[file.relative_to(ROOT / "jaxpad").parts[0].removesuffix(".py")]
        imported = re.findall(r"^from jaxpad\.(\w+)", source, re.M)
        assert [name for name in imported if level[name] > own] == [], file
        assert "._src" not in source, file
