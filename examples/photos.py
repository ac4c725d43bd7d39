"""Photographs for the examples."""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageOps


def bundled(name: str) -> Path:
    """One of the photographs that scikit-image ships, by file name."""
    return Path(skimage.data.data_dir) / name


def read(path: Path) -> np.ndarray:
    """RGB in [0, 1], of shape (height, width, 3), from a grey, palette, RGB or RGBA file."""
    try:
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            return np.repeat(np.asarray(image, np.float32)[..., None] / 65535, 3, -1)
        return np.asarray(image.convert("RGB"), np.float32) / 255
    except OSError as error:
        raise SystemExit(f"cannot read {path} as an image: {error}") from None


def square(image: np.ndarray, size: int) -> np.ndarray:
    """The middle of `image`, resized to `size` pixels a side."""
    pixels = Image.fromarray(np.round(image * 255).astype(np.uint8))
    return np.asarray(ImageOps.fit(pixels, (size, size)), np.float32) / 255
