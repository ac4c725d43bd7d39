"""Sampling, against loops, SciPy, PyTorch and ONNX Runtime. CI sanitizes some of it."""

import itertools
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxpad
import jaxpad.linen
from jaxpad import onnxlike
from jaxpad._arrays.lattices import Slots
from jaxpad.torchlike import functional
from tests import manual
from tests.native.test_convolutions import LEVELS, MODES
from tests.support import (
    assert_close,
    in_layout,
    into_poison,
    ints,
    normal,
    pick,
    python,
    seeds,
    value_and_pullback,
)

METHODS = "nearest", "linear", "cubic"
ROW = np.float32([1, 2, 4, 8]).reshape(1, 1, 1, 4)


def keys(distance, a):
    if distance < 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def by_loops(x, positions, method, modes, value, a):
    """For one item. NumPy's own borders are written out far enough for every position."""
    margin = int(abs(positions).max()) + 3
    for axis, mode in enumerate(modes):
        widths = [(margin, margin) if other == axis else (0, 0) for other in range(x.ndim)]
        x = np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))

    def taps(p):
        if method == "nearest":
            return [(int(np.rint(p)), 1)]
        near = range(
            int(np.floor(p)) - (method == "cubic"), int(np.floor(p)) + 2 + (method == "cubic")
        )
        return [(i, 1 - abs(p - i) if method == "linear" else keys(abs(p - i), a)) for i in near]

    y = np.zeros((len(positions), x.shape[-1]))
    for row, position in zip(y, np.float64(positions)):
        for corner in itertools.product(*map(taps, position)):
            indices, weights = zip(*corner)
            row += np.prod(weights) * x[tuple(np.add(indices, margin))]
    return y


def draw_call(rng):
    rank = pick(rng, 1, 2, 2, 3)
    x = normal((pick(rng, 1, 3), *ints(rng, 1, 7, rank), pick(rng, 1, 2, 3, 4, 5, 9, 37)))
    positions = rng.uniform(-9, 14, (len(x), pick(rng, 1, 21, 40), rank)).astype("f")
    positions[:, ::2] = np.round(positions[:, ::2]) / 2  # Ties, and the pixels themselves.
    options = {
        "method": pick(rng, *METHODS),
        "mode": [pick(rng, *MODES) for _ in range(rank)],
        "value": pick(rng, 0, 0, 2.5),
        "cubic_coefficient": pick(rng, -0.75, -0.5),
    }
    return x, positions, options


def in_either_layout(rng, options):
    if pick(rng, False, True):
        return partial(jaxpad.sample, **options)
    return lambda x, p: jaxpad.sample(jnp.moveaxis(x, -1, 1), p, **options, channels_first=True).mT


@seeds(18)
def test_against_loops(seed, path):
    rng = np.random.default_rng(seed)
    x, positions, options = draw_call(rng)
    expected = [by_loops(*item, *options.values()) for item in zip(x, positions)]
    assert_close(in_either_layout(rng, options)(x, positions), np.array(expected), 2e-5)


@pytest.mark.quick(3)
@pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off")
@seeds(16)
def test_random_geometry_on_every_level(seed):
    rng = np.random.default_rng([seed, 1])
    x, positions, options = draw_call(rng)
    wild = [np.nan, np.inf, -np.inf, 1e10, -3e38, 2**23 + 1, -1e-30]
    positions.flat[::5] = rng.choice(wild, len(positions.flat[::5]))
    run = partial(value_and_pullback, in_either_layout(rng, options), jit=False)
    cotangent = normal((*positions.shape[:-1], x.shape[-1]), 1)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(run)(cotangent, x, positions)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            actual, kernels = into_poison(run, cotangent, x, positions)
        assert {"sample", "sample_spread"} <= set(kernels)
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("constant", [7, 7, 7, 7]),
        ("edge", [8, 1, 8, 1]),
        ("wrap", [1, 1, np.nan, np.nan]),
        ("symmetric", [1, 1, np.nan, np.nan]),
    ],
)
def test_wild_positions(mode, expected, method, path):
    positions = np.float32([1e10, -3e38, np.inf, -np.inf, np.nan])[:, None]
    sample = partial(jaxpad.sample, method=method, mode=mode, value=7)
    y, gradients = value_and_pullback(sample, np.ones((5, 1), "f"), ROW.reshape(4, 1), positions)
    assert_close(y[:, 0], np.float32([*expected, np.nan]))
    chex.assert_tree_all_finite(gradients)


def test_a_border_neither_shows_the_edges_nan_nor_spreads_its_own(path):
    x = np.float32([np.nan, 2, 4, 8])[:, None]
    assert jaxpad.sample(x, [[-2.5]], value=3) == 3
    y = jaxpad.sample(x, [[2.5], [3], [3.25]], value=np.nan)
    assert_close(y[:, 0], np.float32([6, 8, np.nan]))


def test_types():
    labels, positions = np.uint8([[10], [20]]), [[0.25], [9]]
    assert jaxpad.sample(labels, positions, method="Nearest", value=255).tolist() == [[10], [255]]
    assert jaxpad.sample(labels, positions).tolist() == [[12.5], [0]]
    x = jnp.zeros((1000, 1), jnp.bfloat16).at[901].set(1)
    y = jaxpad.sample(x, np.float32([[900.25]]))
    assert y.dtype == jnp.bfloat16 and y == 0.25


@pytest.mark.slow
@pytest.mark.optimized
def test_a_large_gradient_does_not_depend_on_the_threads():
    code = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(os.environ["CORES"])])
import jax, numpy as np, jaxpad
rng = np.random.default_rng(0)
x, p = rng.standard_normal((1, 40, 40, 3), "f"), 40 * rng.random((1, 90_000, 2), "f")
y, pullback = jax.vjp(jaxpad.sample, x, p)
print(hashlib.sha256(b"".join(a.tobytes() for a in (y, *pullback(y)))).hexdigest())
"""
    one, two = (python(code, CORES=cores).stdout for cores in "12")
    assert one == two != ""


@pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("function", [jaxpad.sample, jaxpad.warp, functional.grid_sample])
@pytest.mark.optimized
def test_both_passes_need_no_temporaries(function, first):
    x, positions = (jax.ShapeDtypeStruct(s, "float32") for s in [(2, 32, 32, 32), (2, 32, 32, 2)])
    run = partial(value_and_pullback, partial(function, channels_first=first), jit=False)
    assert jax.jit(run).lower(x, x, positions).compile().memory_analysis().temp_size_in_bytes == 0


def test_vmap_over_positions_shares_the_grid():
    x, positions = normal((2, 3, 5, 6)), 3 * normal((4, 2, 7, 2))

    def run(p):
        return value_and_pullback(
            partial(jaxpad.sample, x, channels_first=True), normal((2, 3, 7)), p
        )

    assert_close(jax.vmap(run)(positions), jax.lax.map(run, positions))


@pytest.mark.parametrize("mode", ["pole_reflect", "pole_symmetric"])
def test_across_the_poles(mode):
    x, positions = normal((9, 8, 2)), np.random.default_rng(0).uniform(-5.5, 13.5, (200, 2))
    positions = positions.astype(np.float32)
    expected = jaxpad.sample(jaxpad.pad(x, (12, 12), mode=mode), positions + 12, method="cubic")
    assert_close(jaxpad.sample(x, positions, method="cubic", mode=mode), expected, 1e-4)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("mode", "theirs"),
    [
        ("constant", "grid-constant"),
        ("edge", "nearest"),
        ("reflect", "mirror"),
        ("symmetric", "reflect"),
        ("wrap", "grid-wrap"),
    ],
)
def test_warps_against_scipy(rank, mode, theirs):
    x, size = normal((6, 7, 5)[:rank]), (8, 4, 6)[:rank]
    matrix = np.eye(rank, rank + 1, dtype="f") + normal((rank, rank + 1), 1) / 2
    options = {"order": 1, "mode": theirs, "cval": 3}
    expected = scipy.ndimage.affine_transform(x, matrix, output_shape=size, **options)
    y = jaxpad.linen.WarpAffine(size, mode=mode, value=3)(x[..., None], matrix)
    assert_close(y[..., 0], expected, 1e-4)

    flow = 3 * normal((rank, *x.shape), 2)
    expected = scipy.ndimage.map_coordinates(x, np.indices(x.shape) + flow, **options)
    y = jaxpad.linen.Warp(mode=mode, value=3, channels_first=True)(
        x[None], np.moveaxis(flow, 0, -1)
    )
    assert_close(y[0], expected, 1e-4)


def test_a_projective_matrix_for_each_item():
    x, matrices = normal((2, 6, 7, 3)), np.eye(3, dtype="f") + normal((2, 3, 3), 1) / 30
    points = np.einsum("bij,jhw->bhwi", matrices, [*np.indices((6, 7)), np.ones((6, 7))])
    expected = jaxpad.sample(x, np.float32(points[..., :2] / points[..., 2:]))
    assert_close(jaxpad.warp_affine(x, matrices), expected, 1e-4)


def along_the_row(xs, *options):
    grid = jnp.stack([xs, jnp.zeros_like(xs)], -1)[None, None]
    return functional.grid_sample(ROW, grid, *options)[0, 0, 0]


@pytest.mark.parametrize(
    ("options", "xs", "expected"),
    [
        (("bilinear", "reflection", True), [-3.5, -1.25, 1, 1.25, 1.5], [5, 1.375, 8, 6.5, 5]),
        (("bilinear", "reflection", False), [-3.5, -1.25, 1, 1.25, 1.5], [6, 1, 8, 8, 6]),
        (("bicubic", "border", True), [1.25], [8.43945]),
        (("nearest", "zeros", False), [-1, -0.5, 0, 0.5, 1], [1, 1, 4, 4, 0]),
        (("bilinear", "border", False), [1e10, -3e38, np.inf, np.nan], [8, 1, 8, np.nan]),
        (("bilinear", "zeros", True), [1e10, -3e38, np.nan], [0, 0, np.nan]),
        (("nearest", "reflection", True), [np.nan], [np.nan]),
    ],
)
def test_worked_values_of_grid_sample(options, xs, expected, path):
    assert_close(along_the_row(np.float32(xs), *options), np.float32(expected))


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("zeros", [1.5, 3, -12]), ("border", [0, 3, 0]), ("reflection", [0, 3, 0])],
)
def test_the_slope_at_the_ends(padding, expected, path):
    slopes = jax.grad(lambda xs: along_the_row(xs, "bilinear", padding, True).sum())
    assert slopes(np.float32([-1, 0, 1])).tolist() == expected


def test_an_aligned_axis_of_length_one():
    grid = functional.affine_grid(np.eye(2, 3, dtype="f")[None], (1, 1, 1, 4), True)
    assert not grid[..., 1].any()
    assert_close(functional.grid_sample(ROW, grid.at[..., 1].set(5), align_corners=True), ROW)


@pytest.mark.quick(6)
@pytest.mark.torch
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"),
    [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)],
)
def test_against_pytorch(mode, rank, padding, aligned):
    torch = pytest.importorskip("torch")
    x, theta = normal((2, 3, *(5, 9, 4)[:rank])), normal((2, rank, rank + 1), 1)
    size = (2, 3, *(6, 7, 5)[:rank])
    cotangent = normal(size, 2)

    def run(library, x, theta):
        return library.grid_sample(
            x, library.affine_grid(theta, size, aligned), mode, padding, aligned
        )

    tensors = [torch.tensor(array, requires_grad=True) for array in (x, theta)]
    y = run(torch.nn.functional, *tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(cotangent))
    actual = value_and_pullback(partial(run, functional), cotangent, x, theta)
    assert_close(actual, (y.detach().numpy(), tuple(g.numpy() for g in gradients)), 2e-4)


@pytest.mark.parametrize(
    ("box", "samples", "aligned", "not_aligned"),
    [
        ([1, 1, 3, 3], None, [16, 17], [21.5, 22.5]),
        ([2, 2, 2, 2], None, [0, 0], [27.25, 27.75]),
        ([2, 2, 2, 2], 2, [16.5, 16.5], [27.25, 27.75]),
        ([3, 1, 7, 2], None, [13, 0], [9, 0]),
        ([-1e6, 0, 1e6, 4], None, [0, 0], [0, 0]),
        ([0, np.nan, 1, 1], None, [np.nan] * 2, [np.nan] * 2),
    ],
)
def test_worked_values_of_roi_align(box, samples, aligned, not_aligned, path):
    x = np.float32(np.arange(4) + 10 * np.arange(4)[:, None])[..., None]
    boxes = np.float32(box).reshape(1, 2, 2)[..., ::-1]
    for is_aligned, expected in (True, aligned), (False, not_aligned):
        layer = jaxpad.linen.RoiAlign((1, 2), samples=samples, aligned=is_aligned)
        assert_close(layer(x, boxes).ravel(), np.float32(expected), 1e-4)
    assert layer(x, boxes[:0]).shape == (0, 1, 2, 1)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_box_on_the_pixels_is_an_average_pool(rank):
    x, boxes = normal((2, 3, *[6] * rank)), np.float32([[[[0] * rank, [12] * rank]]] * 2)
    y = jaxpad.roi_align(x, boxes, 2, scale=0.5, channels_first=True)
    assert_close(y[:, 0], jaxpad.avg_pool(x, [3] * rank, 3, channels_first=True))


def in_onnx_runtime(operator, inputs, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, names = onnx.helper, [f"input{i}" for i in range(len(inputs))]
    types = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in zip(names, inputs)
    ]
    node = helper.make_node(operator, names, ["y"], **attributes)
    graph = helper.make_graph([node], "one", types, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return runtime.InferenceSession(model.SerializeToString()).run(None, dict(zip(names, inputs)))[
        0
    ]


def assert_as_in_onnx_runtime(operator, *inputs, **attributes):
    expected = in_onnx_runtime(operator, inputs, **attributes)
    assert_close(getattr(onnxlike, operator)(*inputs, **attributes), expected, 1e-4)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3)]
)
def test_grid_sample_against_onnx_runtime(mode, rank, padding, aligned):
    x, grid = normal((2, 3, *(5, 9, 4)[:rank])), normal((2, *[6] * rank, rank), 1)
    assert_as_in_onnx_runtime(
        "GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligned
    )


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("rank", [2, 3])
def test_affine_grid_against_onnx_runtime(rank, aligned):
    for spatial in (5, 9, 4), (1, 9, 1), (3, 1, 2):
        theta, size = normal((2, rank, rank + 1)), np.int64([2, 3, *spatial[:rank]])
        assert_as_in_onnx_runtime("AffineGrid", theta, size, align_corners=aligned)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("width", [1, 4, 5])
def test_ties_of_nearest_pixels_against_onnx_runtime(width, padding, aligned):
    x = np.arange(1, width + 1, dtype="f").reshape(1, 1, 1, -1).repeat(2, 2) * 10
    grid = np.zeros((1, 1, 65, 2), "f")
    grid[..., 0] = np.linspace(-4, 4, 65)
    options = {"mode": "nearest", "padding_mode": padding, "align_corners": aligned}
    assert_as_in_onnx_runtime("GridSample", x, grid, **options)


def test_onnx_and_pytorch_break_a_reflected_tie_differently():
    x, grid = np.float32([[[[10, 20, 30, 40]]]]), np.float32([[[[-1.5, 0], [1.5, 0]]]])
    options = {"mode": "nearest", "padding_mode": "reflection"}
    assert onnxlike.GridSample(x, grid, **options).ravel().tolist() == [20, 40]
    assert functional.grid_sample(x, grid, **options).ravel().tolist() == [10, 30]


def test_the_gradient_of_the_largest_term_is_its_weight():
    def largest(x):
        return onnxlike.RoiAlign(x, [[0.75, 0.5, 1.75, 1.5]], [0], mode="max").sum()

    x = np.float32([[[[1, 1, 1], [1, 4, 1]]]])
    assert_close(jax.value_and_grad(largest)(x), (1.5, np.float32(x == 4) * 0.375))


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.optimized
def test_a_warp_of_a_long_signal_keeps_its_fraction(mode, path):
    x = normal((1, 2_880_000, 1))
    y = jaxpad.warp(x, np.full(x.shape, 0.3, "f"), mode=mode)
    assert_close(y[:, :-1], 0.7 * x[:, :-1] + 0.3 * x[:, 1:])


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.optimized
def test_a_warp_by_nothing_moves_no_sample_of_a_long_signal(method):
    x = np.arange(2**24 + 40, dtype="i").astype("uint8").reshape(1, -1, 1)
    assert np.array_equal(jaxpad.warp(x, jnp.zeros(x.shape), method=method), x)


@pytest.mark.optimized
def test_a_long_ragged_item_and_a_long_globe_keep_the_fraction_too():
    x = normal((1, 300_000, 2, 1))
    flow = np.broadcast_to(np.float32([0.3, 0]), (*x.shape[:-1], 2))
    on_a_globe = jaxpad.warp(x, flow, mode="pole_symmetric")
    as_an_item, _ = jaxpad.ragged.apply(
        lambda x: jaxpad.warp(x, jnp.full_like(x, 0.3)), x[:, :, 0], [[x.shape[1]]]
    )
    expected = 0.7 * x[:, :-1] + 0.3 * x[:, 1:]
    assert_close((on_a_globe[:, :-1], as_an_item[:, :-1]), (expected, expected[:, :, 0]))


@pytest.mark.parametrize("mode", ["edge", "wrap"])
def test_a_tie_of_a_warp_goes_to_the_even_pixel(mode, path):
    x = np.arange(40, dtype="f").reshape(1, -1, 1)
    for move in -1.5, -0.5, 0.5, 2.5:
        expected = jaxpad.sample(x, x + move, method="nearest", mode=mode)
        assert_close(jaxpad.warp(x, np.full_like(x, move), method="nearest", mode=mode), expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize("far", [3e38, 1e12, 5e3])
def test_a_wild_box_leaves_the_others_as_they_are(far, path):
    x = normal((1, 40, 50, 3))
    boxes = np.sort(np.random.default_rng(0).uniform(0, 40, (1, 30, 2, 2)), 2).astype("f")
    wild = np.concatenate([boxes, np.float32([[[[-far, -far], [far, far]]]])], 1)

    @jax.jit
    def run(boxes):
        y, pullback = jax.vjp(lambda x, boxes: jaxpad.roi_align(x, boxes, 3), x, boxes)
        dx, slopes = pullback(jnp.ones_like(y).at[:, 30:].set(0))
        return (y[:, :30], dx, slopes[:, :30]), (y[:, 30:], slopes[:, 30:])

    others, own = run(wild)
    assert_close(others, run(boxes)[0], 1e-4)
    assert abs(own[0]).max() < 1e-4 and not own[1].any()


def test_the_steps_of_a_loop_over_boxes_follow_their_total_size():
    counts = np.full((1, 255 * 49, 2), 3)
    counts[0, 7] = 200
    slots = Slots.of(jnp.asarray(counts))
    assert slots.steps <= 13
    assert (np.bincount(slots.owners[0], slots.lengths[0]) == counts[0].prod(-1)).all()


@pytest.mark.quick(4)
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_against_onnx_runtime(mode, samples, coordinates):
    rng = np.random.default_rng(0)
    boxes = np.sort(rng.uniform(-9, 40, (20, 2, 2)), 1).reshape(20, 4).astype("f")
    options = {
        "output_height": 3,
        "output_width": 2,
        "spatial_scale": 0.5,
        "sampling_ratio": samples,
        "mode": mode,
    }
    boxes[0], boxes[1] = [-300, -200, 300, 400], [5, 5, 5, 5]
    inputs = normal((3, 7, 12, 15)) - 1, boxes, rng.integers(3, size=20)
    assert_as_in_onnx_runtime(
        "RoiAlign", *inputs, coordinate_transformation_mode=coordinates, **options
    )


@pytest.mark.quick(3)
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("size", "samples"), [(7, 0), (14, 0), (15, 0), (7, 3), (2, 7)])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_bins_of_whole_pixels_against_onnx_runtime(mode, size, samples, coordinates):
    """Their count of samples is a tie, and so is a sample one pixel outside the picture."""
    rng = np.random.default_rng(0)
    firsts = rng.integers(-20, 20, (40, 2))
    sides = size * max(samples, 1) * rng.integers(1, 8, (40, 2))
    boxes = np.float32(np.concatenate([firsts, firsts + sides], 1))
    assert_as_in_onnx_runtime(
        "RoiAlign",
        *(normal((1, 2, 50, 61)), boxes, np.zeros(40, np.int64)),
        coordinate_transformation_mode=coordinates,
        output_height=size,
        output_width=size,
        sampling_ratio=samples,
        mode=mode,
    )


def test_the_recipe_for_a_deformable_convolution():
    x, weight = normal((2, 3, 7, 8)), normal((4, 3, 3, 3), 1)
    offsets, mask = 2 * normal((2, 18, 7, 8), 2), normal((2, 9, 7, 8), 3)
    expected = in_onnx_runtime(
        "DeformConv", [x, weight, offsets, np.zeros(4, "f"), mask], pads=[1] * 4
    )
    x, offsets, mask = (np.moveaxis(array, 1, -1) for array in (x, offsets, mask))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        y = manual.names("sampling.md")["deformable_conv"](
            x,
            weight.transpose(2, 3, 1, 0),
            offsets.reshape(2, 7, 8, 3, 3, 2),
            mask.reshape(2, 7, 8, 3, 3),
        )
    assert_close(np.moveaxis(y, -1, 1), expected, 1e-4)


@pytest.mark.quick(3)
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic", "lanczos", "area"])
@pytest.mark.parametrize("scale", [2, 0.25])
def test_a_wrapped_resize_has_no_seam(method, scale, path):
    x, options = normal((1, 6, 12, 2)), {"scale": (1.5, scale), "method": method, "antialias": True}
    count = int(12 * scale)
    expected = jaxpad.resize(np.tile(x, (1, 1, 3, 1)), **options)[:, :, count : 2 * count]
    resize = partial(jaxpad.resize, **options, mode=("edge", "wrap"))
    assert_close(in_layout(resize, 2, scale == 2)(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: jaxpad.sample(x, np.zeros((5, 2))),
            r"sample: positions has shape \(5, 2\) but needs \(2, ",
        ),
        (lambda x: jaxpad.sample(x, np.zeros((2, 4))), "is 4-D"),
        (lambda x: jaxpad.sample(x, np.zeros((2, 2)), method="area"), "nearest, linear, cubic"),
        (lambda x: jaxpad.warp(x, np.zeros((2, 2, 6, 7))), "warp: flow"),
        (lambda x: jaxpad.warp_affine(x, np.zeros((3, 2))), r"as in \(2, 3\) or \(3, 3\)"),
        (lambda x: jaxpad.roi_align(x, np.zeros((2, 5, 4)), 2), "for rows of x1, y1, x2, y2"),
        (lambda x: functional.grid_sample(x, np.zeros((2, 5, 2))), "grid_sample: grid of shape"),
        (lambda x: functional.affine_grid(np.zeros((2, 2, 3)), (6, 7)), "affine_grid: size"),
        (lambda x: onnxlike.RoiAlign(x, np.zeros((1, 4)), [2]), "batch_indices holds 2"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal((2, 6, 7, 3)))
