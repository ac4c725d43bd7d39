"""Resizing, pixel shuffles and patches, against PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import torchlike
from jaxpad.torchlike import functional
from tests.support import assert_close, ints, normal, pick, seeds, value_and_pullback

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("path")]
F = torch.nn.functional
MODES = [
    "nearest",
    "nearest-exact",
    "area",
    "linear",
    "bilinear",
    "trilinear",
    "bicubic",
    "lanczos",
]


def check(name, x, *arguments, tolerance=2e-5, **options):
    tensor = torch.tensor(x, requires_grad=True)
    expected = getattr(F, name)(tensor, *arguments, **options)
    cotangent = normal(tuple(expected.shape), 1)
    expected.backward(torch.tensor(cotangent))
    y, (dx,) = value_and_pullback(
        lambda x: getattr(functional, name)(x, *arguments, **options), cotangent, x
    )
    assert_close(y, expected.detach().numpy(), tolerance)
    assert_close(dx, tensor.grad.numpy(), 2 * tolerance)


@seeds(24)
def test_interpolate(seed):
    rng, mode = np.random.default_rng(seed), MODES[seed % 8]
    rank = {"linear": 1, "trilinear": 3}.get(mode, 2) if seed % 8 > 2 else pick(rng, 1, 2, 3)
    spatial = ints(rng, pick(rng, 1, 4), {1: 60, 2: 14, 3: 6}[rank], rank)
    options = {"mode": mode, "size": ints(rng, 1, 17, rank)}
    if min(spatial) > 3 and rng.random() < 0.7:
        options["scale_factor"] = [
            pick(rng, 0.3, 0.5, 0.7, 1.0, 1.05, 1.5, 2.0, 2.3, 3.0) for _ in spatial
        ]
        options |= {"size": None, "recompute_scale_factor": pick(rng, None, False, True)}
    if mode in MODES[3:7]:
        options["align_corners"] = pick(rng, None, False, True)
    if mode in ("bilinear", "bicubic", "lanczos"):
        options["antialias"] = mode == "lanczos" or pick(rng, False, True)
    check("interpolate", normal((2, pick(rng, 1, 3, 16), *spatial)), **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(("length", "count"), [(2, 82), (14, 46), (48_000, 44_100), (100_003, 7)])
def test_nearest_takes_pytorchs_index(mode, length, count):
    x = np.arange(length, dtype=np.float32)[None, None]
    expected = F.interpolate(torch.tensor(x), count, mode=mode)
    np.testing.assert_array_equal(functional.interpolate(x, count, mode=mode), expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((257, 300), {"mode": "bilinear", "align_corners": True}),
        ((50, 47), {"mode": "bicubic", "antialias": True}),
        ((260, 258), {"mode": "nearest"}),
    ],
)
@pytest.mark.optimized
def test_large_arrays_in_both_layouts(size, options):
    x = normal((2, 3, 130, 129))
    check("interpolate", x, size, **options, tolerance=1e-4)
    last = functional.interpolate(np.moveaxis(x, 1, -1), size, **options, channels_first=False)
    assert_close(jnp.moveaxis(last, -1, 1), functional.interpolate(x, size, **options))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_uint8_is_rounded_and_saturated(mode):
    x = np.random.default_rng(0).choice(np.array([0, 3, 250, 255], np.uint8), (1, 3, 9, 8))
    exact = F.interpolate(torch.tensor(x).double(), (20, 13), mode=mode).numpy()
    y = functional.interpolate(x, (20, 13), mode=mode)
    assert y.dtype == np.uint8
    assert abs(np.asarray(y) - exact.clip(0, 255)).max() <= 0.5001


@pytest.mark.quick(1)
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_pixel_shuffles(batch):
    check("pixel_shuffle", normal((*batch, 18, 4, 5)), 3)
    check("pixel_unshuffle", normal((*batch, 3, 4, 6)), 2)


@seeds(6)
def test_unfold_and_fold(seed):
    rng = np.random.default_rng(seed)
    x = normal((*pick(rng, (), (3,)), pick(rng, 2, 16), 9, 11))
    geometry = ints(rng, 1, 4, 2), ints(rng, 1, 2, 2), pick(rng, 0, (3, 1)), ints(rng, 1, 3, 2)
    check("unfold", x, *geometry)
    patches = functional.unfold(x, *geometry)
    check("fold", np.array(patches), (9, 11), *geometry)

    last = functional.unfold(np.moveaxis(x, -3, -1), *geometry, channels_first=False)
    assert_close(last.mT, patches)
    folded = functional.fold(last, (9, 11), *geometry, channels_first=False)
    assert_close(jnp.moveaxis(folded, -1, -3), functional.fold(patches, (9, 11), *geometry))


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("Upsample", (None, 1.5, "bicubic", True), (1, 2, 5, 6)),
        ("UpsamplingNearest2d", ([7, 4],), (1, 2, 5, 6)),
        ("UpsamplingBilinear2d", (None, 2), (1, 2, 5, 6)),
        ("PixelShuffle", (2,), (1, 8, 5, 6)),
        ("PixelUnshuffle", (2,), (1, 2, 4, 6)),
        ("Unfold", (3, 1, 1, 2), (1, 2, 5, 6)),
        ("Fold", ((4, 5), 2), (1, 12, 12)),
    ],
)
def test_class(name, arguments, shape):
    x = normal(shape)
    expected = getattr(torch.nn, name)(*arguments)(torch.tensor(x)).numpy()
    assert_close(jax.jit(partial(getattr(torchlike, name)(*arguments)))(x), expected)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(("shape", "scale"), [((15, 15), (1.05, 2.05)), ((15, 70), (1.05, 2.0))])
def test_a_scale_that_keeps_or_doubles_a_length(mode, shape, scale):
    x = normal((1, 2, *shape))
    expected = F.interpolate(torch.tensor(x), scale_factor=scale, mode=mode).numpy()
    assert_close(functional.interpolate(x, scale_factor=scale, mode=mode), expected, 1e-4)


def test_antialiasing_to_a_width_of_one_is_as_to_a_height_of_one():
    x, options = normal((1, 2, 9, 7)), {"mode": "bilinear", "antialias": True}
    expected = F.interpolate(torch.tensor(x.mT.copy()), (1, 5), **options).mT.numpy()
    assert_close(functional.interpolate(x, (5, 1), **options), expected)


def test_the_differences_that_the_manual_lists():
    def both(x, size, **options):
        expected = F.interpolate(torch.tensor(x), size, **options).numpy()
        return np.asarray(functional.interpolate(x, size, **options)), expected

    ours, theirs = both(np.float32([[[1, np.nan]]]), 3, mode="linear", align_corners=True)
    assert ours[0, 0, 0] == 1 and np.isnan(theirs[0, 0, 0])
    ours, theirs = both(normal((1, 1, 480_000)), 441_000, mode="linear")
    assert abs(ours - theirs).max() > 0.01
    ours, theirs = both(np.uint8(normal((1, 3, 9, 8)) * 20 + 128), (20, 13), mode="bilinear")
    assert abs(ours - theirs.astype(int)).max() == 1
