"""Cases from other projects' tests; `tests/data/reference-cases.json` credits each set."""

import chex
import jax
import numpy as np
import pytest

from jaxpad import torchlike
from jaxpad.torchlike import functional
from tests import reference
from tests.support import REFERENCE_CASES, assert_close, normal

MODES = {"replicate": "edge", "circular": "wrap"}


@pytest.mark.parametrize("case", REFERENCE_CASES["torch_pad"]["cases"])
def test_pad(case):
    x = (normal(case["shape"]) * 20).astype(case["dtype"])
    with jax.enable_x64(True):
        y = functional.pad(x, case["pad"], case["mode"], case["value"])
    amounts = np.reshape(case["pad"], (-1, 2))[::-1]
    modes = [MODES.get(case["mode"], case["mode"])] * len(amounts)
    expected, _ = reference.pad(x[..., None], amounts, modes, case["value"] or 0)
    chex.assert_shape(y, case["output_shape"])
    np.testing.assert_array_equal(y, expected[..., 0].astype(x.dtype), strict=True)


@pytest.mark.parametrize("case", REFERENCE_CASES["pad_layers"]["cases"])
def test_pad_layers(case, path, variant):
    layer = getattr(torchlike, case["layer"])(case["padding"])
    assert_close(variant(layer)(np.float32(case["input"])), np.array(case["output"]))


def test_conv_transpose(path, variant):
    def ramp(*shape):
        count = np.prod(shape)
        return np.float32(np.arange(1, count + 1) * 2 / count - 1).reshape(shape)

    parameters = {"weight": ramp(3, 2, 3, 3), "bias": np.float32([0.25, 0.5])}
    y = variant(torchlike.ConvTranspose2d(3, 2, 3).apply)({"params": parameters}, ramp(2, 3, 2, 2))
    assert_close(y, np.reshape(REFERENCE_CASES["conv_transpose_2d"]["cases"], (2, 2, 4, 4)), 1e-6)


@pytest.mark.parametrize(
    ("x", "norm_type", "expected"), [([-3, 4], 1, [1]), ([3, 4, 1], 2, [5, 2**0.5])]
)
def test_lp_pool_keeps_signs_and_rescales_a_partial_window(x, norm_type, expected):
    assert_close(torchlike.LPPool1d(norm_type, 2, ceil_mode=True)([x]), np.array([expected]))
