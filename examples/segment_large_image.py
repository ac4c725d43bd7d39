"""Segments a scene on disk in exact tiles, and draws what normalising each tile alone does."""

import argparse
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxpad
import photos
from compare import require_match

TILE = 128


@jax.jit
def segment(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The picture with its colours balanced, and 1 where that is dark. A trained model goes here.

    As in nnU-Net or a diffusion decoder, a norm makes every output depend on the whole scene.
    """
    x = jaxpad.avg_pool(image / 255, (3, 3), 1, "SAME", count_include_pad=False)
    x = jnp.asarray(nn.InstanceNorm(use_bias=False, use_scale=False).apply({}, x))
    grey = jaxpad.blur_pool(x.mean(-1, keepdims=True), (5, 5), 1)
    return nn.sigmoid(1.5 * x).astype(jnp.float16), (grey < -0.5).astype(jnp.uint8)


def segment_on_disk(picture: np.ndarray, side: int, folder: Path) -> None:
    """The scene is the picture, again and again."""
    scene = np.memmap(folder / "scene", np.uint8, "w+", shape=(1, side, side, 3))
    labels = np.memmap(folder / "labels", np.uint8, "w+", shape=(1, side, side, 1))
    for row in range(side):
        scene[0, row] = np.resize(picture[row % len(picture)], (side, 3))
    jaxpad.tiling.apply(
        lambda x: segment(x)[1], scene, (512, 512), out=labels, scratch=folder, progress=tqdm
    )
    print(f"{labels.mean():.1%} of the scene is dark.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192, help="the scene's, in pixels")
    parser.add_argument("--output", type=Path, default=Path("seams.png"))
    arguments = parser.parse_args()
    if arguments.side < 1:
        raise SystemExit(f"--side must be at least 1, got {arguments.side}")

    picture = (255 * photos.read(photos.bundled("astronaut.png"))).astype(np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        segment_on_disk(picture, arguments.side, Path(folder))

    # The picture itself fits in memory, so there the whole call can check the tiles.
    exact = jaxpad.tiling.apply(segment, picture[None], (TILE, TILE))
    require_match("the tiles", exact[0], segment(picture[None])[0], 1e-3)
    alone = jaxpad.tiling.blend(segment, picture[None], (TILE, TILE), overlap=0)
    wrong = np.asarray(alone[1] != exact[1])
    panels = {
        "exact tiles": exact[0][0],
        "each tile normalised alone": alone[0][0],
        f"{wrong.mean():.0%} of the labels differ": wrong[0],
    }
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, 3), panels.items()):
        axes.imshow(np.asarray(pixels, np.float32), cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=70)


if __name__ == "__main__":
    main()
