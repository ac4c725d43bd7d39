"""A sharded batch gives the same values, stays sharded, and only parameter gradients travel."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxpad
from tests.operations import KERNEL, OPERATIONS, X
from tests.support import assert_close, back_end, collectives, cpu_mesh

BATCH = jax.P("data")


def with_gradients(operation):
    def run(x, kernel):
        y, pullback = jax.vjp(operation, x, kernel)
        return y, *pullback(jnp.cos(y))

    return run


@pytest.mark.quick(8)
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("style", ["explicit", "automatic", "shard_map"])
@pytest.mark.parametrize("forms", ["cpu", "gpu"])
def test_sharded_batch(name, style, forms):
    operation = OPERATIONS[name]
    mesh = cpu_mesh({"data": 2}, AxisType.Auto if style == "automatic" else AxisType.Explicit)
    if style == "shard_map":
        expected = with_gradients(
            lambda x, k: jnp.concatenate([operation(x[:2], k), operation(x[2:], k)])
        )
        sharded = jax.shard_map(operation, mesh=mesh, in_specs=(BATCH, jax.P()), out_specs=BATCH)
    else:
        expected, sharded = with_gradients(operation), operation
    expected = jax.jit(expected)(X, KERNEL)

    with jax.set_mesh(mesh), back_end(forms):
        arguments = jax.device_put((X, KERNEL), (BATCH, jax.P()))
        program = jax.jit(with_gradients(sharded)).lower(*arguments).compile()
        y, dx, dk = program(*arguments)
    assert_close((y, dx, dk), expected, 1e-4)
    for result in y, dx:
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, BATCH), result.ndim)
    for kind, elements in collectives(program):
        assert kind == "all-reduce" and elements <= KERNEL.size + 4


@pytest.mark.parametrize("name", OPERATIONS)
def test_eager_call_outside_the_mesh_context(name):
    sharding = NamedSharding(cpu_mesh({"data": 2}), BATCH)
    y = OPERATIONS[name](jax.device_put(X, sharding), KERNEL)
    assert y.sharding.is_equivalent_to(sharding, y.ndim)
    assert_close(y, OPERATIONS[name](X, KERNEL))


def test_pools_keep_sharded_channels():
    sharding = NamedSharding(cpu_mesh({"data": 2, "model": 2}), jax.P("data", None, None, "model"))
    y = jaxpad.max_pool(jax.device_put(X, sharding), (2, 2), 2)
    assert y.sharding.is_equivalent_to(sharding, 4)
    assert_close(y, jaxpad.max_pool(X, (2, 2), 2))
