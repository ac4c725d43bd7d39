"""Programs and checkpoints of a release keep working. `release.py` recorded the files."""

import json

import chex
import jax
import pytest
from flax import serialization

from jaxpad import streaming
from tests import release
from tests.support import ROOT, assert_close

RELEASES = ["c760ce2", "6d70356", "9d22939"]


def recorded(names):
    """Each name, with every release that has a file for it."""
    files = (file for commit in RELEASES for file in (ROOT / "tests/data" / commit).iterdir())
    cases = sorted((file.stem, file.parent.name) for file in files if file.stem in names)
    return pytest.mark.parametrize(("name", "commit"), cases)


def load(name, commit):
    file = ROOT / "tests/data" / commit / f"{name}.msgpack"
    saved = serialization.msgpack_restore(file.read_bytes())
    return saved["variables"], saved["inputs"], saved["outputs"]


def released_signatures(module):
    for commit in RELEASES:
        signatures = json.loads((ROOT / "tests/data" / commit / "signatures.json").read_text())
        for key, parameters in signatures.items():
            if key.startswith(f"{module}:"):
                yield key.split(":")[1], parameters


@pytest.mark.parametrize("module", release.MODULES)
def test_every_released_call_is_still_accepted(module):
    if module == "jaxpad.nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    current = release.signatures(module)
    released = list(released_signatures(module))
    assert released
    for name, parameters in released:
        if parameters[1:2] == ["args VAR_POSITIONAL required"]:  # They went to the linen layer.
            parameters = [
                p
                for p in dict(released_signatures("jaxpad.torchlike"))[name]
                if not p.startswith(("parent", "name"))
            ]
            parameters.append("rngs KEYWORD_ONLY required")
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


@recorded(release.LINEN)
def test_linen_checkpoint(name, commit, path):
    (layer, _), (variables, inputs, outputs) = release.LINEN[name], load(name, commit)
    fresh = jax.eval_shape(layer.init, jax.random.key(1), *inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, variables)
    assert_close(jax.tree.leaves(layer.apply(variables, *inputs)), outputs)


@recorded(["nnx", "nnx_torchlike", "nnx_conv", "nnx_torchlike_conv"])
def test_nnx_checkpoint(name, commit, path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer, (variables, inputs, outputs) = release.nnx_layer(name, 1), load(name, commit)
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.to_pure_dict(nnx.state(layer)), variables)
    nnx.update(layer, variables)
    assert_close([layer(*inputs)], outputs)


@recorded(release.STREAMS)
def test_a_saved_stream_goes_on(name, commit, path):
    model, (saved, (chunk,), outputs) = release.STREAMS[name], load(name, commit)
    variables = jax.eval_shape(model.init, jax.random.key(1), chunk)
    fresh = [variables, streaming.initial_state(model, saved["0"], chunk)]
    restored = serialization.from_state_dict(fresh, saved)
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, restored)
    assert_close([streaming.apply(model, *restored, chunk)[1]], outputs)


@recorded(["stream_nnx"])
def test_a_saved_nnx_stream_goes_on(name, commit):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    saved, (chunk,), outputs = load(name, commit)
    stream = release.nnx_stream(chunk)
    nnx.update(stream, serialization.from_state_dict(nnx.to_pure_dict(nnx.state(stream)), saved))
    assert_close([stream(chunk)], outputs)
