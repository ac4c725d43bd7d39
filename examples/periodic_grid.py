"""A U-Net's training step on a globe: the same code on one CPU device and on four."""

import math
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from compare import require_match
from jaxpad.linen import AvgPool, Conv, ConvTranspose

AXES = ("latitude", "longitude")
GRID = jax.P(None, *AXES)
FIELDS, WIDTH = 4, 16


class GlobeUNet(nn.Module):
    @nn.compact
    def __call__(self, fields: jax.Array) -> jax.Array:
        def conv(x: jax.Array, features: int) -> jax.Array:
            return nn.gelu(Conv(features, (3, 3), mode="pole_symmetric")(x))

        skip = conv(fields, WIDTH)
        coarse = conv(AvgPool((2, 2), 2)(skip), 2 * WIDTH)
        x = jnp.concatenate([ConvTranspose(WIDTH, (2, 2), 2)(coarse), skip], -1)
        return fields + nn.Dense(FIELDS)(conv(x, WIDTH))


def train_step(side: int, *arguments: Any) -> tuple[jax.stages.Compiled, Any, Any]:
    """On side x side devices: the program, the new variables and the gradients."""
    mesh = jax.make_mesh((side, side), AXES, devices=jax.devices("cpu")[: side**2])
    forecast: Any = GlobeUNet().apply

    def step(variables: Any, today: jax.Array, tomorrow: jax.Array) -> Any:
        gradients = jax.grad(lambda v: jnp.mean((forecast(v, today) - tomorrow) ** 2))(variables)
        return jax.tree.map(lambda v, g: v - 0.1 * g, variables, gradients), gradients

    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, (jax.P(), GRID, GRID))
        program = jax.jit(step).lower(*arguments).compile()
    variables, gradients = jax.device_get(program(*arguments))
    return program, variables, gradients


def memory(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def received(program: jax.stages.Compiled, kind: str) -> int:
    """The bytes that one device gets from the collectives of one kind."""
    results = " ".join(re.findall(rf" = (.*?) {kind}\(", str(program.as_text())))
    shapes = re.findall(r"f32\[([\d,]*)\]", results)
    return sum(4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    for rows in 48, 180:
        today = jax.random.normal(jax.random.key(0), (1, rows, 2 * rows, FIELDS))
        arguments = (
            jax.jit(GlobeUNet().init)(jax.random.key(1), today),
            today,
            jnp.roll(today, 1, 2),
        )
        (alone, _, expected), (split, _, gradients) = (train_step(n, *arguments) for n in (1, 2))
        subject = f"{rows} x {2 * rows} grid, gradients on 4 devices and on 1"
        require_match(subject, ravel_pytree(gradients)[0], ravel_pytree(expected)[0], 1e-4)
        print(
            f"  bytes on a device: {memory(split):,} ({memory(alone):,} alone); it receives "
            f"{received(split, 'collective-permute'):,} of halos, "
            f"{received(split, 'all-reduce'):,} of gradients and "
            f"{received(split, 'all-gather'):,} gathered"
        )


if __name__ == "__main__":
    main()
