"""Trains a small U-Net to denoise photographs, and shows the result on one that it never saw."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image
from tqdm import trange

import photos
from unet import UNet

# The last is held out.
BUNDLED = ["astronaut.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "chelsea.png"]
PATCH, BATCH, NOISE = 48, 8, 0.1
LONGEST_SHOWN = 768


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="photographs to use; the last by name is held out (default: scikit-image's)",
    )
    parser.add_argument("--steps", type=int, default=1200, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="denoised.png", help="default: %(default)s")
    parser.add_argument("--plain", action="store_true", help="use Flax's own layers, to compare")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.folder and not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if arguments.output.suffix.lower() not in Image.registered_extensions():
        parser.error(f"--output {arguments.output} needs an image suffix such as .png")
    return arguments


def load(folder: Path | None) -> list[np.ndarray]:
    if folder is None:
        return [photos.read(photos.bundled(name)) for name in BUNDLED]
    paths = sorted(
        p for p in folder.glob("[!.]*") if p.suffix.lower() in Image.registered_extensions()
    )
    if len(paths) < 2:
        raise SystemExit(
            f"{folder} holds {len(paths)} image(s); one is held out, so give at least 2"
        )
    images = [photos.read(path) for path in paths]
    for path, image in zip(paths, images):
        if min(image.shape[:2]) < PATCH:
            raise SystemExit(
                f"{path} is {image.shape[:2]} pixels; each side needs at least {PATCH}"
            )
    return images


def random_patch(rng: np.random.Generator, images: list[np.ndarray]) -> np.ndarray:
    image = images[rng.integers(len(images))]
    top, left = rng.integers(np.array(image.shape[:2]) - PATCH + 1)
    return image[top : top + PATCH, left : left + PATCH]


def add_noise(key: jax.Array, clean: jax.Array | np.ndarray) -> jax.Array:
    return jnp.clip(clean + NOISE * jax.random.normal(key, clean.shape), 0, 1)


def train(model: UNet, images: list[np.ndarray], steps: int) -> Any:
    rng = np.random.default_rng(0)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    variables = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, PATCH, PATCH, 3)))
    state = optimizer.init(variables)

    @jax.jit
    def step(variables: Any, state: Any, number: int, clean: jax.Array) -> tuple[Any, Any, Any]:
        noisy = add_noise(jax.random.fold_in(jax.random.key(1), number), clean)
        loss, gradients = jax.value_and_grad(
            lambda variables: optax.squared_error(model.apply(variables, noisy), clean).mean()
        )(variables)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state, loss

    durations = []
    for number in (progress := trange(steps, desc="training", mininterval=0.5)):
        clean = np.stack([random_patch(rng, images) for _ in range(BATCH)])
        start = time.perf_counter()
        variables, state, loss = jax.block_until_ready(step(variables, state, number, clean))
        durations.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss:.5f}", refresh=False)
    print(f"A training step took {1000 * np.median(durations):.1f} ms (median).")
    return variables


def psnr(image: jax.Array, clean: np.ndarray) -> float:
    return float(-10 * jnp.log10(jnp.mean((image - clean) ** 2)))


def main() -> None:
    arguments = parse_arguments()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    *training, held_out = load(arguments.folder)
    model = UNet(plain=arguments.plain)
    variables = train(model, training, arguments.steps)

    top, left = np.maximum(np.array(held_out.shape[:2]) - LONGEST_SHOWN, 0) // 2
    clean = held_out[top : top + LONGEST_SHOWN, left : left + LONGEST_SHOWN]
    noisy = add_noise(jax.random.key(2), clean)
    denoised = jnp.clip(jax.jit(model.apply)(variables, noisy[None])[0], 0, 1)
    before, after = psnr(noisy, clean), psnr(denoised, clean)
    print(f"PSNR on the held-out image: {before:.2f} dB before, {after:.2f} dB after.")
    picture = np.hstack([noisy, denoised, clean])
    Image.fromarray(np.round(picture * 255).astype(np.uint8)).save(arguments.output)
    print(f"Wrote {arguments.output}: noisy, denoised, clean.")


if __name__ == "__main__":
    main()
