"""Runs a model with norms over a Zarr scene on a local cluster, and writes the result to Zarr."""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import distributed
import flax.linen as nn
import jax
import numpy as np

import jaxpad
import photos
from compare import require_match

LARGEST_CHECKED = 2048  # Up to this side, the whole call fits in memory and can check the result.
# It has random weights. A trained model goes here.
MODEL = nn.Sequential(
    [
        *(nn.Conv(16, (4, 4), 2), nn.GroupNorm(4), nn.relu),
        *(nn.Conv(16, (3, 3)), nn.GroupNorm(4), nn.relu),
        *(nn.ConvTranspose(1, (4, 4), (2, 2)), nn.sigmoid),
    ]
)


def write_scene(side: int, path: Path) -> None:
    """It is one photograph, again and again."""
    picture = da.from_array((255 * photos.read(photos.bundled("astronaut.png"))).astype(np.uint8))
    copies = -(-side // min(picture.shape[:2]))
    da.tile(picture, (copies, copies, 1))[None, :side, :side].to_zarr(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192, help="the scene's, in pixels")
    parser.add_argument("--memory", default="100MB", help="what a worker's tiles may take")
    parser.add_argument("--output", type=Path, default=Path("result.zarr"))
    arguments = parser.parse_args()
    if arguments.side < 1:
        raise SystemExit(f"--side must be at least 1, got {arguments.side}")
    if arguments.output.exists():
        raise SystemExit(f"{arguments.output} exists; delete it, or give another --output")

    variables = MODEL.init(jax.random.key(0), np.zeros((1, 8, 8, 3), np.float32))
    f = jax.jit(lambda x: MODEL.apply(variables, x / 255))
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2GB"}
    with tempfile.TemporaryDirectory() as folder:
        write_scene(arguments.side, Path(folder))
        scene = da.from_zarr(folder)
        result = jaxpad.tiling.apply(f, scene, memory=arguments.memory)
        print(f"The result has {result.npartitions} tiles of shape {result.chunksize}.")
        with distributed.Client(**workers, dashboard_address=None) as client:
            writing = client.compute(result.to_zarr(arguments.output, compute=False))
            distributed.progress(writing)
            client.gather(writing)
        if arguments.side <= LARGEST_CHECKED:
            written = da.from_zarr(arguments.output).compute()
            require_match("the cluster", written, f(scene.compute()), 1e-4)
    print(f"The result is in {arguments.output}.")


if __name__ == "__main__":
    main()
