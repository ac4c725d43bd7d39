"""Segments a scene on disk a tile at a time, and draws the seams that a guessed overlap leaves."""

import argparse
import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxpad
import photos
from compare import require_match

SHOWN, GUESS = 512, 8


@jax.jit
def segment(image: jax.Array) -> jax.Array:
    """1 where the scene is darker than its surroundings. A trained model would go here."""
    grey = surroundings = (image / 255).mean(-1, keepdims=True)
    for _ in range(5):
        surroundings = jaxpad.blur_pool(surroundings, (5, 5))
    surroundings = jaxpad.resize(surroundings, scale=(32, 32))[: len(grey), : grey.shape[1]]
    return (jaxpad.avg_pool(grey, (5, 5), 1, "SAME", False) < surroundings).astype(jnp.uint8)


def with_guessed_overlap(image: np.ndarray, tile: int = 128) -> np.ndarray:
    labels = np.empty((SHOWN, SHOWN, 1), np.uint8)
    for top, left in itertools.product(range(0, SHOWN, tile), repeat=2):
        above, beside = min(top, GUESS), min(left, GUESS)
        part = segment(image[top - above : top + tile + GUESS, left - beside : left + tile + GUESS])
        labels[top : top + tile, left : left + tile] = part[
            above : above + tile, beside : beside + tile
        ]
    return labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16_384, help="the scene's, in pixels")
    parser.add_argument("--output", type=Path, default=Path("seams.png"))
    arguments = parser.parse_args()
    if (side := arguments.side) < 2 * SHOWN:
        raise SystemExit(f"--side must be at least {2 * SHOWN}, got {side}")

    with tempfile.TemporaryDirectory() as folder:
        scene = np.memmap(Path(folder) / "scene", np.uint8, "w+", shape=(side, side, 3))
        labels = np.memmap(Path(folder) / "labels", np.uint8, "w+", shape=(side, side, 1))
        picture = (255 * photos.read(photos.bundled("astronaut.png"))).astype(np.uint8)
        for row in range(side):
            scene[row] = np.resize(picture[row % len(picture)], (side, 3))

        print(jaxpad.tiling.reach(segment, scene, rank=2)[0])
        jaxpad.tiling.apply(segment, scene, (SHOWN, SHOWN), out=labels, progress=tqdm)
        corner, exact = np.array(scene[: 2 * SHOWN, : 2 * SHOWN]), np.array(labels[:SHOWN, :SHOWN])
    require_match("a corner in one call", 1.0 * exact, 1.0 * segment(corner)[:SHOWN, :SHOWN], 0)

    guessed = with_guessed_overlap(corner)
    wrong = guessed != exact
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = {"exact": exact, f"an overlap of {GUESS}": guessed, f"{wrong.mean():.0%} wrong": wrong}
    for axes, (title, pixels) in zip(figure.subplots(1, 3), panels.items()):
        axes.imshow(pixels[..., 0], cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(arguments.output, dpi=80)


if __name__ == "__main__":
    main()
