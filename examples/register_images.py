"""Finds the affine map between two pictures by gradient descent, and draws the result."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxpad
import photos
from compare import require_match

SIDE, STEPS = 256, 200
# It turns by 15 degrees, shrinks and shifts. Its coordinates run from -1 to 1 across a picture.
HIDDEN = np.array([[1.06, -0.28, 0.1], [0.28, 1.06, -0.15]], np.float32)


def warped(image: jax.Array, matrix: Any) -> jax.Array:
    """About the picture's centre, so that one matrix serves every resolution."""
    half = len(image) / 2
    centre = jnp.full(2, half - 0.5)
    shift = centre - matrix[:, :2] @ centre + half * matrix[:, 2]
    return jaxpad.warp_affine(image, jnp.column_stack([matrix[:, :2], shift]), mode="edge")


@partial(jax.jit, static_argnames="side")
def refined(matrix: jax.Array, moving: Any, fixed: Any, side: int) -> jax.Array:
    moving, fixed = (jaxpad.resize(x, (side, side), antialias=True) for x in (moving, fixed))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.5 / side, STEPS))

    def step(carry: Any, _: None) -> Any:
        matrix, state = carry
        gradient = jax.grad(lambda m: jnp.mean((warped(moving, m) - fixed) ** 2))(matrix)
        updates, state = optimizer.update(gradient, state)
        return (matrix + updates, state), None

    return jax.lax.scan(step, (matrix, optimizer.init(matrix)), length=STEPS)[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, default=photos.bundled("chelsea.png"))
    parser.add_argument("--output", type=Path, default=Path("registration.png"))
    arguments = parser.parse_args()
    moving = jnp.asarray(photos.square(photos.read(arguments.photograph), SIDE))
    fixed, matrix = warped(moving, HIDDEN), jnp.eye(2, 3)
    for side in 16, 64, SIDE:  # A coarse picture shows the way from further off.
        matrix = refined(matrix, moving, fixed, side)

    panels = {
        "the photograph": moving,
        "a turned copy": fixed,
        "their difference": abs(moving - fixed),
        "after registration": abs(warped(moving, matrix) - fixed),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, 4), panels.items()):
        axes.imshow(pixels.clip(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=70)
    require_match("the matrix that was found", matrix, HIDDEN, 1e-3)


if __name__ == "__main__":
    main()
