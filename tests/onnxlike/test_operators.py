"""Nodes with random attributes, against ONNX Runtime; where it departs, the specification."""

import jax
import numpy as np
import pytest

from jaxpad import kernel_from_torch, onnxlike
from tests import reference
from tests.support import assert_close, ints, normal, pick, seeds

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("path")
AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def check(operator, *inputs, outputs=1, tolerance=2e-5, **attributes):
    """Passes the node to both as an importer would. None is an input that is left out."""
    helper, names = onnx.helper, ["" if a is None else f"in{i}" for i, a in enumerate(inputs)]
    feed = {name: np.asarray(a) for name, a in zip(names, inputs) if name}
    node = helper.make_node(operator, names, ["y", "indices"][:outputs], **attributes)
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for n, a in feed.items()
    ]
    graph = helper.make_graph(
        [node], "test", declared, list(map(helper.make_empty_tensor_value_info, node.output))
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    if operator == "Col2Im" and len(inputs[1]) != 2:  # With dilations, the runtime departs.
        expected = pytest.importorskip("onnx.reference").ReferenceEvaluator(model).run(None, feed)
    else:
        expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)

    keywords = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    keywords |= {"return_indices": True} if outputs == 2 else {}
    others = [feed.get(name) for name in names[1:]]
    actual = jax.jit(lambda x: getattr(onnxlike, operator)(x, *others, **keywords))(inputs[0])
    assert_close(jax.tree.leaves(actual), expected, tolerance)
    return expected


def some(rng, **attributes):
    """Leaves attributes out at random, so that their defaults are tested."""
    return {name: value for name, value in attributes.items() if rng.random() < 0.7}


def draw_grid(rng, ranks=(1, 2, 2, 3)):
    rank = pick(rng, *ranks)
    return rank, normal((2, 4, *ints(rng, 7, 10, rank)), rng.integers(99))


@seeds(12)
def test_pad(seed):
    rng = np.random.default_rng(seed)
    _, x = draw_grid(rng)
    mode = ["constant", "reflect", "edge", "wrap"][seed % 4]
    axes = pick(rng, None, rng.permutation(np.arange(1 - x.ndim, 0))[:2])
    pads = rng.integers(-1, 2 if axes is None else 3, 2 * (x.ndim if axes is None else 2))
    if mode != "constant":
        x = np.tile(x, (3, 2, *[1] * (x.ndim - 2)))
    check("Pad", x, pads, pick(rng, None, np.float32(3), np.float32([3])), axes, mode=mode)


@seeds(8)
def test_conv(seed):
    rng, auto_pad = np.random.default_rng(seed), AUTO_PADS[seed % 5]
    (rank, x), group = draw_grid(rng), pick(rng, 1, 2, 4)
    sizes = ints(rng, 1, 4, rank)
    attributes = some(rng, strides=ints(rng, 1, 2, rank), kernel_shape=sizes)
    if auto_pad == "NOTSET":
        attributes |= some(rng, pads=ints(rng, 0, 4, 2 * rank), dilations=ints(rng, 1, 2, rank))
    weight, bias = normal((8, 4 // group, *sizes)), pick(rng, None, normal(8))
    check("Conv", x, weight, bias, group=group, auto_pad=auto_pad, **attributes)


@seeds(24)
def test_pools(seed):
    rng, operator = np.random.default_rng(seed), ["MaxPool", "AveragePool", "LpPool"][seed % 3]
    rank, x = draw_grid(rng)
    sizes, auto_pad = ints(rng, 2, 3, rank), pick(rng, *AUTO_PADS)
    attributes = some(rng, strides=ints(rng, 1, 2, rank))
    if auto_pad == "NOTSET":
        pads = rng.integers(sizes * 2).tolist()
        attributes |= some(
            rng,
            strides=ints(rng, 1, 4, rank),
            pads=pads,
            ceil_mode=1,
            dilations=ints(rng, 1, 2, rank),
        )
    attributes |= {
        "MaxPool": some(rng, outputs=2, storage_order=1),
        "AveragePool": some(rng, count_include_pad=1),
        "LpPool": some(rng, p=pick(rng, 1, 3)),
    }[operator]
    check(operator, x, kernel_shape=sizes, auto_pad=auto_pad, **attributes)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("size", "stride", "dilation"), [(3, 2, 2), (2, 1, 3), (2, 4, 1)])
def test_auto_pad_follows_the_specification(auto_pad, size, stride, dilation):
    x = normal((1, 1, 11))
    cells = reference.sliding_cells(11, size, stride, auto_pad.removesuffix("_UPPER"), dilation)
    y = onnxlike.MaxPool(
        x,
        kernel_shape=[size],
        strides=[stride],
        dilations=[dilation],
        auto_pad=auto_pad,
        ceil_mode=1,
    )
    assert_close(y[0].T, reference.pool(reference.maximum, x[0].T, [cells])[0])


@seeds(3)
def test_global_pools(seed):
    x = normal((2, 3, *[5] * (seed % 3 + 1)), seed)
    check("GlobalAveragePool", x), check("GlobalMaxPool", x)
    assert_close(onnxlike.GlobalLpPool(x, p=3).ravel(), np.linalg.norm(x.reshape(6, -1), 3, 1))


@seeds(4)
def test_max_unpool(seed):
    rng = np.random.default_rng(seed)
    rank, x = draw_grid(rng)
    x = x if seed % 2 else x[:, :, *[slice(6)] * rank]
    geometry = {"kernel_shape": [2] * rank, "strides": [2] * rank} | some(rng, pads=[1] * 2 * rank)
    y, indices = check("MaxPool", x, outputs=2, **geometry)
    check("MaxUnpool", y, indices, *[np.array(x.shape)] * (seed % 2), **geometry)


@seeds(20)
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, x = draw_grid(rng)
    strides, group = np.array(ints(rng, 1, 3, rank)), pick(rng, 1, 2, 4)
    weight = normal((4, 2, *(strides + rng.integers(3, size=rank))))
    attributes = {"strides": strides.tolist(), "group": group, "auto_pad": pick(rng, *AUTO_PADS)}
    attributes |= some(
        rng,
        dilations=ints(rng, 1, 2, rank),
        output_padding=rng.integers(strides).tolist(),
        kernel_shape=weight.shape[2:],
    )
    if rng.random() < 0.3:
        attributes["output_shape"] = (
            np.array(x.shape[2:]) * strides - rng.integers(strides)
        ).tolist()
    elif attributes["auto_pad"] == "NOTSET":
        attributes |= some(rng, pads=ints(rng, 0, 2, 2 * rank))
    check("ConvTranspose", x, weight, pick(rng, None, normal(2 * group)), **attributes)


@pytest.mark.parametrize(
    ("size", "attributes", "expected"),
    [
        (3, {"auto_pad": b"SAME_UPPER", "output_padding": [1]}, [10, 102, 20, 203, 30, 300]),
        (5, {"output_shape": [7]}, [10, 102, 1020, 10203, 2030, 20300, 3000]),
        (3, {"output_shape": [8]}, [1, 10, 102, 20, 203, 30, 300, 0]),
        (3, {"output_shape": [1, 1, 10]}, [1, 10, 102, 20, 203, 30, 300, 0, 0, 0]),
        (3, {}, [1, 10, 102, 20, 203, 30, 300]),
        (1, {"auto_pad": "SAME_LOWER"}, [1, 0, 2, 0, 3, 0]),
    ],
)
def test_conv_transpose_known_values(size, attributes, expected):
    x, weight = np.float32([[[1, 2, 3]]]), np.float32([[10 ** np.arange(size)]])
    y = onnxlike.ConvTranspose(x, weight, np.float32([0.5]), strides=[2], **attributes)
    np.testing.assert_array_equal(y[0, 0], np.add(expected, 0.5))


@seeds(30)
def test_resize(seed):
    rng, mode = np.random.default_rng(seed), ["nearest", "linear", "cubic"][seed % 3]
    rank, x = draw_grid(rng, {"nearest": (1, 2, 3), "linear": (2, 3), "cubic": (2,)}[mode])
    attributes = {"mode": mode} | some(
        rng, coordinate_transformation_mode=pick(rng, *reference.COORDINATES)
    )
    attributes |= {
        "nearest": some(rng, nearest_mode=pick(rng, *reference.ROUNDINGS)),
        "linear": some(rng, antialias=rng.integers(2)),
        "cubic": some(rng, antialias=rng.integers(2), cubic_coeff_a=-0.5, exclude_outside=1),
    }[mode]
    attributes |= some(rng, axes=list(range(2, x.ndim)))
    kept, scales, sizes = 2 * ("axes" not in attributes), None, None
    if rng.random() < 0.5:
        scales = np.float32(
            [1] * kept + [pick(rng, 0.5, 0.6, 0.7, 1.5, 2, 2.3) for _ in range(rank)]
        )
    else:
        sizes = np.array([*x.shape[:kept], *ints(rng, 2, 17, rank)])
        if not kept:
            attributes |= some(rng, keep_aspect_ratio_policy=pick(rng, "not_larger", "not_smaller"))
    check("Resize", x, pick(rng, None, np.float32([])), scales, sizes, **attributes, tolerance=1e-4)


def test_resize_with_the_channels_last_and_empty_scales():
    x, empty = normal((2, 5, 6, 3)), np.float32([])
    (expected,) = check("Resize", x, None, None, np.array([2, 8, 11, 3]), mode="linear")
    assert_close(onnxlike.Resize(x, "", empty, [2, 8, 11, 3], mode="linear"), expected)


@pytest.mark.parametrize("attributes", [{}, {"mode": "CRD"}])
def test_shuffles(attributes):
    check("DepthToSpace", normal((2, 18, 3, 4)), blocksize=3, **attributes)
    check("SpaceToDepth", normal((2, 3, 6, 4)), blocksize=2)


@seeds(5)
def test_col2im(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 3)
    image, block, strides, dilations = (
        np.array(ints(rng, *r, rank)) for r in [(6, 9), (1, 3), (1, 3), (1, 2)]
    )
    pads = rng.integers(3, size=(2, rank))
    counts = (image + pads.sum(0) - (block - 1) * dilations - 1) // strides + 1
    attributes = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
    x = normal((2, 3 * block.prod(), counts.prod()))
    check("Col2Im", x, image, block, **{name: a.tolist() for name, a in attributes.items()})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: onnxlike.Resize(
                x, [0, 1] * 3, [1, 1, 2], coordinate_transformation_mode=b"tf_crop_and_resize"
            ),
            "Resize: coordinate_transformation_mode must be one of .* got 'tf_crop_and_resize'",
        ),
        (lambda x: onnxlike.Resize(x, [1, 1, 2]), "exactly one of scales and sizes, the third"),
        (
            lambda x: onnxlike.Resize(x, None, [2], axes=[3]),
            r"axes \[3\] must be distinct, and from -3",
        ),
        (lambda x: onnxlike.Pad(x, [1, 1]), r"Pad: pads \[1, 1\] needs 6 entries"),
        (lambda x: onnxlike.MaxPool(x, kernel_shape=[9]), r"MaxPool: kernel_shape \(9,\) exceeds"),
        (
            lambda x: onnxlike.LpPool(x, kernel_shape=[2], pads=[1, 1], auto_pad="VALID"),
            "give only one",
        ),
        (
            lambda x: onnxlike.ConvTranspose(x, kernel_from_torch(np.ones((2, 4, 3)))),
            r"W \(3, 2, 4\) must be",
        ),
        (lambda x: jax.jit(onnxlike.Pad)(x, np.zeros(6, int)), "pads is traced"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((1, 2, 8), np.float32))


def test_resize_exports_with_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 8"), "float32")
    exported = jax.export.export(jax.jit(lambda x: onnxlike.Resize(x, None, [1, 1, 2])))(x)
    assert_close(exported.call(normal((2, 3, 8))), normal((2, 3, 8)).repeat(2, -1))
