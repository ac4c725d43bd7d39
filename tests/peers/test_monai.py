"""`tiling.blend` against MONAI's sliding window."""

import numpy as np
import pytest

from jaxpad import tiling
from tests.peers.libraries import load
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("weights", ["gaussian", "constant"])
@pytest.mark.parametrize(
    ("spatial", "patch", "overlap", "scale"),
    [
        ((37, 50), (16, 12), 0.5, 1),
        ((37, 50), (16, 12), 0.25, 2),
        ((9, 30), (16, 30), 0.7, 1),
        ((40, 32), (16, 8), 0.5, 0.5),
        ((20, 11, 17), (8, 8, 8), 0, 1),
    ],
)
def test_blend(spatial, patch, overlap, scale, weights, variant):
    monai, torch = load("monai", "1.6"), load("torch", "2.")

    def model(x):
        x = (x - x.mean(tuple(range(2, x.ndim)), keepdims=True)) ** 2
        for dim in range(2, x.ndim):
            x = x[(slice(None),) * dim + (np.arange(0, x.shape[dim], 1 / scale).astype(int),)]
        return x

    x = normal((2, 3, *spatial))
    expected = monai.inferers.sliding_window_inference(
        torch.tensor(x), patch, 1, model, overlap, weights
    )
    options = {"overlap": overlap, "weights": weights, "channels_first": True}
    assert_close(variant(lambda x: tiling.blend(model, x, patch, **options))(x), expected.numpy())
