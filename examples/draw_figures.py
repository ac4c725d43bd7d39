"""Draws the manual's pictures with jaxpad."""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import jaxpad
import jaxpad.linen
import photos


def gallery(pictures: dict[str, jax.Array]) -> Figure:
    figure = Figure(figsize=(2.2 * len(pictures), 2.5), layout="constrained")
    for panel, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items()):
        panel.imshow(picture, cmap="gray", interpolation="nearest")
        panel.set(title=title, xticks=[], yticks=[])
    return figure


def pad_modes() -> Figure:
    cat = photos.square(photos.read(photos.bundled("chelsea.png")), 96)
    modes = ["constant", "reflect", "symmetric", "edge", "wrap", ("edge", "wrap")]
    figure = gallery({str(mode): jaxpad.pad(cat, (40, 40), mode=mode) for mode in modes})
    for panel in figure.axes:
        panel.add_patch(Rectangle((39.5, 39.5), 96, 96, fill=False, edgecolor="white"))
    return figure


def ceil_mode() -> Figure:
    """Pooling an identity matrix shows how much each input weighs in each window."""
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    for panel, ceil in zip(figure.subplots(1, 2, sharey=True), (False, True)):
        weights = jaxpad.avg_pool(jnp.eye(8), (3,), 2, ceil_mode=ceil)
        panel.imshow(weights, cmap="Blues", vmin=0, vmax=0.8)
        for window, position in np.argwhere(weights):
            label = f"1/{1 / weights[window, position]:.0f}"
            panel.text(position, window, label, ha="center", va="center")
        title = f"window 3, stride 2, ceil_mode={ceil}"
        panel.set(title=title, xlabel="input", ylabel="window", yticks=range(4), ylim=(3.5, -0.5))
    return figure


def checkerboard() -> Figure:
    grey = photos.square(photos.read(photos.bundled("camera.png")), 48)[..., :1]
    pictures = {"input": jnp.asarray(grey)}
    for title, kernel_init in {
        "Flax's default": nn.initializers.lecun_normal(),
        "icnr(2)": jaxpad.initializers.icnr(2),
        "bilinear()": jaxpad.initializers.bilinear(),
    }.items():
        layer = jaxpad.linen.ConvTranspose(1, (4, 4), 2, kernel_init=kernel_init)
        upsampled, _ = layer.init_with_output(jax.random.key(1), grey)
        pictures[title] = jnp.abs(upsampled[1:-1, 1:-1])  # A random kernel has a random sign.
    return gallery(pictures)


def coordinates() -> Figure:
    """Resizing a ramp shows where the samples lie."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    names = ["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
    for panel, scale in zip(figure.subplots(1, 2, sharey=True), (1.7, 0.7)):
        for pixel in range(5):
            panel.axvspan(pixel - 0.5, pixel + 0.5, color=("0.88", "0.95")[pixel % 2], linewidth=0)
            panel.axvline(pixel, color="0.6", linewidth=0.6)
        for row, name in enumerate(names):
            ramp = jaxpad.resize(jnp.arange(5.0)[:, None], scale=[scale], coordinates=name)[:, 0]
            # Samples past the ends read the edge, so the middle ones give the spacing.
            middle = len(ramp) // 2
            step = ramp[middle] - ramp[middle - 1]
            panel.plot(
                ramp[middle] + step * (np.arange(len(ramp)) - middle), [row] * len(ramp), "o"
            )
        panel.set(
            title=f"5 inputs at scale {scale}", xlabel="input", xlim=(-0.5, 4.5), ylim=(3.5, -0.5)
        )
        panel.set_yticks(range(len(names)), names)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write them; the manual has docs/images")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for draw in pad_modes, ceil_mode, checkerboard, coordinates:
        draw().savefig(folder / f"{draw.__name__}.png", dpi=100)
        print(f"Wrote {folder / draw.__name__}.png")


if __name__ == "__main__":
    main()
