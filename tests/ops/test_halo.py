import socket
import subprocess
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxpad.linen
from tests import reference
from tests.support import ROOT, assert_close, collectives, cpu_mesh, normal, value_and_pullback

MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]
ROWS, GRID = {"rows": 4}, {"rows": 4, "columns": 2}


def sharded(function, axes, names, axis_type=AxisType.Auto):
    spec = jax.P(None, *names)
    return jax.shard_map(function, mesh=cpu_mesh(axes, axis_type), in_specs=spec, out_specs=spec)


@pytest.mark.parametrize("mode", [*MODES, ("edge", "wrap"), ("constant", "reflect")])
@pytest.mark.parametrize(
    ("axes", "names", "padding"),
    [
        (ROWS, ("rows", None), [(1, 2), (5, 0)]),
        (GRID, ("rows", "columns"), [(3, 3), (0, 2)]),
        ({"rows": 1, "a": 2, "b": 2}, ("rows", ("a", "b")), [(1, 1), (2, 1)]),
    ],
)
def test_each_shard_gets_its_window_of_the_padded_whole(mode, axes, names, padding, path):
    x = normal((2, 12, 8, 3))
    modes = [mode] * 2 if isinstance(mode, str) else mode
    whole, pullback = reference.pad(x, padding, modes, 7)
    selection = []
    for length, name, amounts in zip(x.shape[1:], names, padding):
        step = length // int(np.prod([axes[n] for n in jax.tree.leaves(name)]))
        selection.append(
            [s + i for s in range(0, length, step) for i in range(step + sum(amounts))]
        )
    index = (slice(None), *np.ix_(*selection))
    cotangent, summed = normal(whole[index].shape, 1), np.zeros(whole.shape)
    np.add.at(summed, index, cotangent)

    pad = partial(jaxpad.halo_pad, padding=padding, axis_names=names, mode=mode, value=7)
    actual = value_and_pullback(sharded(pad, axes, names), cotangent, x)
    assert_close(actual, (whole[index], pullback(summed)[:1]))


def convolve(x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, normal((3, 3, 3, 2)), (1, 1), "VALID", None, None, numbers)


@pytest.mark.parametrize(
    "layer", [convolve, jaxpad.linen.MaxPool((3, 3), 2), jaxpad.linen.AvgPool((3, 3))]
)
@pytest.mark.parametrize(("axes", "names"), [(ROWS, ("rows", None)), (GRID, ("rows", "columns"))])
def test_a_valid_layer_after_it_equals_the_unsharded_one(layer, axes, names):
    x, mode = normal((2, 16, 8, 3)), ("edge", "wrap")
    halo = jaxpad.linen.HaloPad((1, 1), names, mode)
    local = sharded(lambda x: layer(halo(x)), axes, names, AxisType.Explicit)

    def run(function, x):
        return function(x), jax.grad(lambda x: jnp.sin(function(x)).sum())(x)

    expected = run(lambda x: layer(jaxpad.pad(x, (1, 1), mode=mode)), x)
    with jax.set_mesh(cpu_mesh(axes)):
        actual = jax.jit(partial(run, local))(jax.device_put(x, jax.P(None, *names)))
    assert_close(actual, expected, 1e-4)


def test_vmap_and_channels_first():
    x, names = normal((2, 8, 8, 3)), ("rows", "columns")
    pad = partial(jaxpad.halo_pad, padding=(1, 2), axis_names=names, mode="reflect")
    per_channel = jax.vmap(partial(pad, channels_first=True), -1, -1)
    assert_close(*(jax.jit(sharded(f, GRID, names))(x) for f in (per_channel, pad)))


@pytest.mark.parametrize("side", [32, 256])
@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_traffic_follows_the_border(side, mode):
    names, halo, channels = ("rows", "columns"), 2, 3
    pad = partial(jaxpad.halo_pad, padding=(halo, halo), axis_names=names, mode=mode)
    x = jnp.zeros((1, 4 * side, 2 * side, channels))
    sent = collectives(jax.jit(sharded(pad, GRID, names)).lower(x).compile())
    assert {kind for kind, _ in sent} == {"collective-permute"}
    assert sum(count for _, count in sent) == ((side + 2 * halo) ** 2 - side**2) * channels


@pytest.mark.parametrize(
    ("padding", "names", "message"),
    [
        ((3, 0), ("rows", None), r"halo_pad: padding \(3, 3\) .* the shard's length, 2"),
        ((-1, 0), ("rows", None), "must be from 0"),
        ((1, 1), ("row", None), "axis_names holds 'row', which is not a mapped axis"),
        ((1, 1), "rows", "one mesh axis to several spatial axes"),
        ((1, 1), ("rows",), "axis_names .* has length 1"),
    ],
)
def test_errors(padding, names, message):
    pad = partial(jaxpad.halo_pad, padding=padding, axis_names=names)
    with pytest.raises(ValueError, match=message):
        sharded(pad, ROWS, ("rows", None))(jnp.ones((1, 8, 8, 1)))


@pytest.mark.slow
def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.ops.halo_worker", address]
    workers = [subprocess.Popen([*command, str(i)], cwd=ROOT) for i in range(2)]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.quick(3)
@pytest.mark.parametrize("mode", ["pole_symmetric", "pole_reflect"])
@pytest.mark.parametrize(
    ("axes", "names"),
    [
        ({"rows": 2, "columns": 4}, ("rows", "columns")),
        ({"rows": 2, "columns": 3}, ("rows", "columns")),
        ({"columns": 2}, (None, "columns")),
        (ROWS, ("rows", None)),
    ],
)
def test_poles(mode, axes, names, path):
    x, window = normal((2, 8, 12, 3)), {"window_shape": (5, 3)}
    halo = jaxpad.linen.HaloPad((2, 1), names, mode)
    local = sharded(lambda x: jaxpad.max_pool(halo(x), **window), axes, names)
    expected = value_and_pullback(
        lambda x: jaxpad.max_pool(jaxpad.pad(x, (2, 1), mode=mode), **window), x, x
    )
    assert_close(value_and_pullback(local, x, x), expected)


def test_a_model_is_initialised_outside_shard_map():
    halo = jaxpad.linen.HaloPad((1, 1), ("rows", "columns"), "pole_symmetric")
    model, x = nn.Sequential([halo, nn.Conv(2, (3, 3), padding="VALID")]), normal((2, 8, 8, 3))
    expected, variables = model.init_with_output(jax.random.key(0), x)
    assert_close(
        jax.jit(sharded(partial(model.apply, variables), GRID, halo.axis_names))(x), expected
    )
    with pytest.raises(ValueError, match="not a mapped axis here"):
        model.apply(variables, x)
