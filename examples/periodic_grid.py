"""Diffuses heat on a globe that is split over four CPU devices, and checks it against one."""

import math
import re
from collections.abc import Callable
from functools import partial

import jax

import jaxpad
from compare import require_match

MODES = ("edge", "wrap")  # Latitude ends at the poles; longitude goes round.
AXES = ("latitude", "longitude")


def diffuse(pad: Callable[..., jax.Array], heat: jax.Array) -> jax.Array:
    def step(_: int, heat: jax.Array) -> jax.Array:
        return jaxpad.avg_pool(pad(heat, (1, 1), mode=MODES), (3, 3))

    return jax.lax.fori_loop(0, 10, step, heat)


def bytes_received(program: str) -> int:
    """What one device receives in a step, read from the compiled program."""
    shapes = re.findall(r"f32\[([\d,]+)\]\S* collective-permute\(", program)
    return sum(4 * math.prod(map(int, shape.split(","))) for shape in shapes)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), AXES, devices=jax.devices("cpu"))
    on_shard = partial(diffuse, partial(jaxpad.halo_pad, axis_names=AXES))
    sharded = jax.jit(
        jax.shard_map(on_shard, mesh=mesh, in_specs=jax.P(*AXES), out_specs=jax.P(*AXES))
    )
    for rows in 90, 360:
        heat = jax.random.uniform(jax.random.key(0), (rows, 2 * rows, 1))
        shards = jax.device_put(heat, jax.NamedSharding(mesh, jax.P(*AXES)))
        require_match(f"{rows}x{2 * rows} grid", sharded(shards), diffuse(jaxpad.pad, heat), 1e-6)
        received = bytes_received(str(sharded.lower(shards).compile().as_text()))
        print(f"  a device holds {heat.nbytes // 4} bytes, and receives {received} a step")


if __name__ == "__main__":
    main()
