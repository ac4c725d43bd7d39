"""One of two processes, with two CPU devices each, that share a 2 x 2 mesh over loopback."""

import sys

import jax
import numpy as np

import jaxpad
from tests import reference

MODES = ("reflect", "wrap")


def main(address, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "columns"))
    spec = jax.P("rows", "columns")

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def layer(x):
        padded = jaxpad.halo_pad(x, (1, 1), axis_names=mesh.axis_names, mode=MODES)
        return jaxpad.max_pool(padded, (3, 3))

    x = np.random.default_rng(0).standard_normal((8, 8, 2), np.float32)
    padded, unpad = reference.pad(x, [(1, 1)] * 2, MODES)
    cells = [reference.sliding_cells(10, 3, 1, "VALID")] * 2
    y, _, unpool = reference.pool(reference.maximum, padded, cells)
    expected = y, unpad(unpool(np.ones(y.shape)))[0]

    shards = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
    actual = jax.jit(lambda x: (layer(x), jax.grad(lambda x: layer(x).sum())(x)))(shards)
    for array, whole in zip(actual, expected):
        assert len(array.addressable_shards) == 2
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
