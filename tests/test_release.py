"""Programs and checkpoints of a release keep working. `release.py` recorded the files."""

import json

import chex
import jax
import pytest
from flax import serialization

from tests import release
from tests.support import ROOT, assert_close

FOLDER = ROOT / "tests/data/c760ce2"
SIGNATURES = json.loads((FOLDER / "signatures.json").read_text())


def load(name):
    saved = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    return saved["variables"], saved["inputs"], saved["outputs"]


@pytest.mark.parametrize("module", release.MODULES)
def test_every_released_call_is_still_accepted(module):
    if module == "jaxpad.nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    current = release.signatures(module)
    released = {k.split(":")[1]: v for k, v in SIGNATURES.items() if k.startswith(f"{module}:")}
    assert released
    for name, parameters in released.items():
        old, new = ([p.split(" ", 2) for p in ps] for ps in (parameters, current[name]))
        positional = [p[0] for p in old if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert [p[0] for p in new if p[1] == "POSITIONAL_OR_KEYWORD"][: len(positional)] == (
            positional
        ), name
        defaults = {p[0]: p[2] for p in new}
        for argument, _, default in old:
            now = defaults.pop(argument)
            assert default in ("required", now), (name, argument)
        assert "required" not in defaults.values(), name


@pytest.mark.parametrize("name", release.LINEN)
def test_linen_checkpoint(name, path):
    (layer, _), (variables, inputs, outputs) = release.LINEN[name], load(name)
    fresh = jax.eval_shape(layer.init, jax.random.key(1), *inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, variables)
    assert_close(jax.tree.leaves(layer.apply(variables, *inputs)), outputs)


def test_nnx_checkpoint(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer, (variables, inputs, outputs) = release.nnx_layer(1), load("nnx")
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.to_pure_dict(nnx.state(layer)), variables)
    nnx.update(layer, variables)
    assert_close([layer(*inputs)], outputs)
