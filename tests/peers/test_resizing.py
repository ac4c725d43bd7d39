"""The manual's table of which options reproduce which library."""

import jax
import numpy as np
import pytest

import jaxpad
from tests import manual
from tests.peers.libraries import load
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers
ROWS = manual.rows("resizing.md", "to reproduce")


def run(call, x, size):
    if call.startswith("F."):
        torch = load("torch", "2.13")
        names = {"F": torch.nn.functional, "x": torch.tensor(x)[None, None], "size": size}
        return eval(call, names)[0, 0].numpy()
    if call.startswith("tf."):
        return eval(call, {"tf": load("tensorflow", "2.22"), "x": x[..., None], "size": size})[
            ..., 0
        ].numpy()
    if call.startswith("cv2."):
        return eval(call, {"cv2": load("cv2", "5.1"), "x": x, "size": size[::-1]})
    if call.startswith("image."):
        pillow = load("PIL.Image", "13")
        return np.asarray(
            eval(call, {"Image": pillow, "image": pillow.fromarray(x), "size": size[::-1]})
        )
    with jax.numpy_dtype_promotion("standard"):
        return eval(call, {"jax": jax, "x": x, "size": size})


@pytest.mark.parametrize(("call", "options"), ROWS)
def test_row(call, options):
    # TensorFlow reads its plain cubic filter from a table with steps of 1 / 1024.
    tolerance = 5e-3 if call.startswith("tf.") and call.endswith('"bicubic")') else 5e-5
    x = normal((23, 37))
    for size in (46, 74), (31, 51), (9, 11), (23, 13), (41, 7):
        if "INTER_AREA" in call and size[0] > len(x):
            continue
        ours = jaxpad.resize(x[..., None], size, **eval(f"dict({options})"))[..., 0]
        assert_close(ours, run(call, x, size), tolerance)
