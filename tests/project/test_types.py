"""The manual's programs type-check as a user's code, results are exact, and `help` can be read."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest

import jaxpad
from tests.project.test_docs import PAGES
from tests.support import ROOT

CALLS = """
from typing import assert_type
import jax
import jaxpad
from jaxpad import linen, nnx, onnxlike, torchlike
from jaxpad.torchlike import functional

Pair = tuple[jax.Array, jax.Array]

def calls(x: jax.Array, layer: nnx.Conv, asked: bool) -> None:
    assert_type(jaxpad.pad_to(x, (None, 16)), jax.Array)
    assert_type(jaxpad.max_pool(inputs=x, window_shape=(2, 2)), jax.Array)
    assert_type(jaxpad.conv_transpose(x, x, rhs_dilation=(2, 2)), jax.Array)
    assert_type(jaxpad.ragged.conv(x, [[3], [4]], x, padding="same"), tuple[jax.Array, jax.Array])
    assert_type(linen.MaxPool((2, 2))(x), jax.Array)
    assert_type(linen.MaxPool((2, 2), return_indices=True)(x), tuple[jax.Array, jax.Array])
    assert_type(linen.MaxPool((2, 2), return_indices=asked)(x), jax.Array | Pair)
    assert_type(torchlike.MaxPool2d(2)(x), jax.Array)
    assert_type(torchlike.AdaptiveMaxPool1d(2, return_indices=True)(x), Pair)
    assert_type(functional.max_pool2d(x, 2), jax.Array)
    assert_type(functional.max_pool2d(x, 2, return_indices=True), Pair)
    assert_type(onnxlike.MaxPool(x, kernel_shape=[2]), jax.Array)
    assert_type(layer(x), jax.Array)
    assert_type(layer(x, [[3]]), Pair)
    jaxpad.max_pool(x, (2, 2), stride=2)  # type: ignore[call-overload]
    nnx.ConvTranspose2d(3, 4)  # type: ignore[call-arg]
"""


@pytest.mark.types
def test_the_manual_and_the_results(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    for page in PAGES:
        blocks = re.findall(r"^```(python|pycon)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        parts = (
            code if kind == "python" else doctest.script_from_examples(code)
            for kind, code in blocks
        )
        (tmp_path / f"page_{page.stem}.py").write_text("\n".join(parts))
    options = ["--warn-unused-ignores", "--follow-imports=silent", "--allow-untyped-defs"]
    # A page reuses its names, as a notebook does.
    options += ["--disable-error-code=assignment", "--disable-error-code=no-redef"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("module", [jaxpad, jaxpad.ragged, jaxpad.tiling])
def test_a_signature_shows_the_names_of_its_types(module):
    for function in filter(callable, map(vars(module).get, module.__all__)):
        assert "numpy.ndarray" not in str(inspect.signature(function)), function
