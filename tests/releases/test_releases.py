"""Programs and checkpoints of a release keep working. `record.py` wrote the files."""

import json
from functools import partial

import chex
import jax
import numpy as np
import pytest
from flax import serialization

from jaxpad import streaming
from tests import manual
from tests.releases import record, streams
from tests.support import ROOT, assert_close

RELEASES = ["c760ce2", "6d70356", "9d22939", "43dbeee"]
ENDED = ["jaxpad.streaming:timeless"]  # CHANGELOG.md has the step for each of these,
NEW_DEFAULTS = [("stream", "axis")]  # and for these.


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
            if key.startswith(f"{module}:") and key not in ENDED:
                yield key.split(":")[1], parameters


def positional(parameters):
    """Flax puts `parent` and `name` after a module's last field, and they are given by name."""
    names = [name for name, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]
    return names[:-2] if names[-2:] == ["parent", "name"] else names


@pytest.mark.parametrize("module", record.MODULES)
def test_every_released_call_is_still_accepted(module):
    if module == "jaxpad.nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    current = record.signatures(module)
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
        assert positional(new)[: len(positional(old))] == positional(old), name
        defaults = {p[0]: p[2] for p in new}
        for argument, _, default in old:
            now = defaults.pop(argument)
            assert default in ("required", now) or (name, argument) in NEW_DEFAULTS, (
                name,
                argument,
            )
        assert "required" not in defaults.values(), name


@recorded(record.LINEN)
def test_linen_checkpoint(name, commit):
    (layer, _), (variables, inputs, outputs) = record.LINEN[name], load(name, commit)
    fresh = jax.eval_shape(layer.init, jax.random.key(1), *inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, variables)
    assert_close(jax.tree.leaves(layer.apply(variables, *inputs)), outputs)


@recorded(["nnx", "nnx_torchlike", "nnx_conv", "nnx_torchlike_conv"])
def test_nnx_checkpoint(name, commit):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer, (variables, inputs, outputs) = record.nnx_layer(name, 1), load(name, commit)
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.to_pure_dict(nnx.state(layer)), variables)
    nnx.update(layer, variables)
    assert_close([layer(*inputs)], outputs)


@recorded(record.STREAMS)
def test_a_saved_stream_goes_on(name, commit):
    model, (saved, (chunk,), outputs) = record.STREAMS[name], load(name, commit)
    variables, state = saved["0"], saved["1"]
    state, y = jax.jit(partial(streaming.apply, model))(variables, state, chunk)
    assert_close([y], outputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        state, streaming.initial_state(model, variables, chunk)
    )


@recorded(["stream_nnx"])
def test_a_saved_nnx_stream_goes_on(name, commit):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    saved, (chunk,), outputs = load(name, commit)
    stream = record.nnx_stream(chunk)
    weights = nnx.to_pure_dict(nnx.state(stream.model))
    nnx.update(stream.model, serialization.from_state_dict(weights, saved["model"]))
    stream.state.set_value(saved["state"])
    assert_close([stream(chunk)], outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "downloads"),
    [case for page in sorted(ROOT.glob("tests/data/*/manual/*")) for case in manual.cases(page)],
)
def test_the_programs_of_a_released_manual(page, downloads, default_promotion):
    assert manual.run(page, downloads)


QUICK = [("gated", "accelerated"), ("reflect_pads", "accelerated"), ("crossed", "plain")]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[] if (name, way) in QUICK else [pytest.mark.slow])
        for name in streams.MODELS
        for way in streams.WAYS
    ],
)
def test_a_saved_state_goes_on_to_the_whole_calls_result(name, way, default_promotion):
    f, file = streams.MODELS[name], ROOT / "tests/data/43dbeee/states" / f"{name}.msgpack"
    stream = streams.stream_of(streams.WAYS[way](f))
    expected = [jax.jit(f)(streams.X[i : i + 1, :n])[0] for i, n in enumerate(streams.LENGTHS)]
    for moment, saved in serialization.msgpack_restore(file.read_bytes())[way].items():
        state, number, pieces = saved["state"], int(moment), []
        while not stream.finished(state).all():
            state, *piece = streams.take_a_step(stream, state, number)
            pieces.append(piece)
            number += 1
        if way == "plain" and not name.endswith(("resizes", "tiles")):  # Those keep their layout.
            chex.assert_trees_all_equal_shapes_and_dtypes(state, stream.initial_state())
        y, valid = (np.concatenate(parts, 1) for parts in zip(*pieces))
        for item, given in enumerate(saved["given"]):
            assert_close(y[item, valid[item]], np.asarray(expected[item])[given:], 1e-4)
