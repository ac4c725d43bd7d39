"""The manual's recipes for Pillow and PyTorch's norms, against those libraries."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skimage.data
from PIL import Image

import jaxpad
from jaxpad.torchlike import functional
from tests import manual
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
PILLOW = dict(manual.rows("resizing.md", "to reproduce"))


@pytest.mark.parametrize(("method", "levels"), [("BILINEAR", 1), ("BICUBIC", 9), ("LANCZOS", 18)])
@pytest.mark.parametrize("size", [(224, 224), (700, 600)])
def test_how_far_bytes_are_from_pillows(method, levels, size):
    picture = skimage.data.astronaut()
    theirs = np.asarray(Image.fromarray(picture).resize(size[::-1], getattr(Image, method)), int)
    options = eval(f"dict({PILLOW[f'image.resize(size, Image.{method})']})")
    assert (
        abs(jaxpad.resize(picture, size, **options).round().clip(0, 255) - theirs).max() <= levels
    )
    if method == "BICUBIC":
        ours = functional.interpolate(
            picture[None], size, mode="bicubic", antialias=True, channels_first=False
        )
        assert abs(ours[0] - theirs).max() <= 2


def test_transparent_pixels_do_not_bleed():
    picture = np.full((8, 8, 4), [255, 0, 0, 0], np.uint8)
    picture[2:7, 1:6] = 0, 200, 100, 255
    ours = manual.names("resizing.md")["resize_rgba"](picture / np.float32(255), (4, 4))
    theirs = np.asarray(Image.fromarray(picture).resize((4, 4), Image.BILINEAR))
    assert not ours[..., 0].any()
    assert abs(ours * 255 - theirs)[theirs[..., 3] > 100].max() < 3


@pytest.mark.torch
@pytest.mark.parametrize("row", manual.rows("porting.md", "PyTorch"), ids=lambda row: row[0])
def test_the_layers_around_the_convolutions(row):
    import torch

    theirs, ours = eval(row[0], vars(torch.nn)), eval(row[1], {"nn": nn, "partial": partial})
    x = normal((2, 8, 8)) * (2 if "GELU" in row[0] else 0.01)  # Small values show an epsilon.
    turned = (lambda a: a) if "LayerNorm" in row[0] else (lambda a: a.mT)
    expected = turned(theirs(turned(torch.tensor(x)))).detach().numpy()
    if not isinstance(ours, nn.Module):
        assert_close(ours(x), expected)
        return
    y, state = ours.apply(ours.init(jax.random.key(0), x), x, mutable="batch_stats")
    assert_close(y, expected)
    if statistics := state.get("batch_stats"):
        assert_close(100 * statistics["mean"], 100 * theirs.running_mean.numpy())
        added = statistics["var"] - 0.9, (theirs.running_var.numpy() - 0.9) * 15 / 16
        assert jnp.allclose(*added, rtol=0.03, atol=0)
