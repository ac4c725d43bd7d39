"""Bad input is refused at trace time, with the function, the argument and its value named."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpad as J
from jaxpad import linen, onnxlike, paddlelike, streaming, torchlike
from jaxpad.torchlike import functional as F
from tests import reference

X, KERNEL = np.ones((1, 8, 8, 3), np.float32), np.ones((3, 3, 3, 4), np.float32)
INDICES, KEY = np.zeros(X.shape, np.int32), jax.random.key(0)

VALUE_ERRORS = {
    "pad: mode must be one of constant, reflect, replicate, circular; got 'x'": lambda: F.pad(
        X, (1, 1), mode="x"
    ),
    "resize: give exactly one of size and scale; got None and None": lambda: J.resize(X),
    "resize: scale (0.1, 1) leaves no samples": lambda: J.resize(X, scale=(0.1, 1)),
    "resize: scale must be above 0": lambda: J.resize(X, scale=(np.nan, 1)),
    "resize: method must be one of nearest, linear, cubic, lanczos, area; got 'bilinear'": (
        lambda: J.resize(X, (4, 4), method="bilinear")
    ),
    "depth_to_space: block (2, 2) needs a multiple of 4 channels": lambda: J.depth_to_space(
        X, (2, 2)
    ),
    "space_to_depth: block (3, 3) does not divide": lambda: J.space_to_depth(X, (3, 3)),
    "fold: patches has shape (1, 8, 8, 3), but unfolding": lambda: J.fold(X, (9,)),
    "upfirdn: taps must be finite": lambda: J.upfirdn(X, [[np.inf]]),
    "pad_to: give exactly one of size and multiple": lambda: J.pad_to(X, (9, 9), multiple=(2, 2)),
    "interpolate: input of shape (1, 8, 8, 3) needs 3 axes for mode 'linear'": lambda: (
        F.interpolate(X, 4, mode="linear")
    ),
    "interpolate: align_corners True has no use in mode 'nearest'": lambda: F.interpolate(
        X, 4, align_corners=True
    ),
    "Upsample: scale_factor (2, 2, 2) has length 3": lambda: torchlike.Upsample(None, (2, 2, 2))(X),
    "pixel_shuffle: upscale_factor (3, 3) needs a multiple of 9": lambda: F.pixel_shuffle(X, 3),
    "fold: input of shape (8, 8, 3) holds 3 patches of 8 entries": lambda: F.fold(X[0], 4, 2),
    "max_pool: window_shape (9, 9) exceeds the padded input (8, 8); x of shape (1, 8, 8, 3) was "
    "read as channels last": lambda: J.max_pool(X, (9, 9)),
    "conv_transpose: kernel (512, 1, 4) does not fit 512 input channels; it looks like a PyTorch "
    "weight, see kernel_from_torch": lambda: J.conv_transpose(
        np.ones((5, 512)), np.ones((512, 1, 4))
    ),
    "pad: padding ((-5, -5), (0, 0)) crops (8, 8) to the negative": lambda: J.pad(X, (-5, 0)),
    "pad: mode must be one of constant, reflect": lambda: J.pad(X, (1, 1), mode="mirror"),
    "pad: mode ['edge'] has length 1": lambda: J.pad(X, (1, 1), mode=["edge"]),
    "pad: padding [(1, 2, 3)] holds": lambda: J.pad(X, [(1, 2, 3)]),
    "pad: padding (1, 1, 1, 1) is 4-D": lambda: J.pad(X, (1, 1, 1, 1)),
    "pad: padding ((1, 1),) in mode 'edge' has no": lambda: J.pad(
        np.ones((0, 1)), [1], mode="edge"
    ),
    "pad: value 300 does not fit the dtype of x, int8": lambda: J.pad(np.int8(X), [1], value=300),
    "pad: value nan does not fit": lambda: J.pad(INDICES, [1], value=np.nan),
    "pad: value -1 does not fit": lambda: J.pad(np.uint8(X), [1], value=-1),
    "pad: value must be a scalar": lambda: J.pad(X, [1], value=np.ones(3)),
    "pad: sizes has shape (1,) but needs (1, 2)": lambda: J.pad(X, (1, 1), sizes=[3]),
    "pad: sizes holds 9": lambda: J.pad(X, (1, 1), sizes=[[3, 9]]),
    "min_pool: window_shape must be at least 1, got 0": lambda: J.min_pool(X, (0, 2)),
    "avg_pool: strides (1, 2, 1) has length 3": lambda: J.avg_pool(X, (2, 2), (1, 2, 1)),
    "avg_pool: padding must be at least 0, got -1": lambda: J.avg_pool(X, (2, 2), 1, -1),
    "avg_pool: padding must be one of VALID": lambda: J.avg_pool(X, (2, 2), 1, "FULL"),
    "avg_pool: divisor must be finite and not zero": lambda: J.avg_pool(X, (2, 2), divisor=0),
    "max_pool: window_shape (2, 2) with padding 2 leaves": lambda: J.max_pool(X, (2, 2), 1, 2),
    "max_pool: mask has shape (1, 8, 8, 3) but": lambda: J.max_pool(X, (2, 2), mask=X > 0),
    "lp_pool: p must be positive or inf, got 0": lambda: J.lp_pool(X, (2, 2), p=0),
    "adaptive_avg_pool: output_size must be at least 1": lambda: J.adaptive_avg_pool(X, (0, 1)),
    "max_unpool: indices has shape (8, 8, 3)": lambda: J.max_unpool(X, INDICES[0], (9, 9)),
    "fractional_max_pool: output_size (8, 8) is too": lambda: J.fractional_max_pool(
        KEY, X, (2, 2), 8
    ),
    "conv_transpose: output_size (19, 17) is out of reach: with strides (2, 2) and padding 0 it "
    "ranges from (17, 17) to (18, 18)": lambda: J.conv_transpose(
        X, KERNEL, 2, 0, output_size=(19, 17)
    ),
    "conv_transpose: output_padding (2, 2) may": lambda: J.conv_transpose(
        X, KERNEL, 2, output_padding=2
    ),
    "conv_transpose: padding 5 crops the output": lambda: J.conv_transpose(X, KERNEL, 1, 5),
    "conv_transpose: bias has shape (1,)": lambda: J.conv_transpose(X, KERNEL, bias=[0.0]),
    "conv_transpose: feature_group_count 3 does not divide": lambda: J.conv_transpose(
        X, KERNEL[:, :, :1], feature_group_count=3
    ),
    "kernel_from_torch: groups 2 does not divide": lambda: J.kernel_from_torch(KERNEL, groups=2),
    "conv_transpose: carry has shape (1, 8, 8, 3)": lambda: streaming.conv_transpose(
        X, X, KERNEL[0], stride=2
    ),
    "initial_carry: kernel (3, 3, 3, 4) must be": lambda: streaming.initial_carry(
        KERNEL, 1, stride=2
    ),
    "icnr: strides (4, 4) leave gaps": lambda: J.initializers.icnr(4)(KEY, KERNEL.shape),
    "MaxPool: window_shape (9, 9) exceeds": lambda: linen.MaxPool([9, 9])(X),
    "FractionalMaxPool: there is no random key": lambda: linen.FractionalMaxPool((2, 2), 3)(X),
    "ConvTranspose: mask has shape (1, 8, 8, 3)": lambda: linen.ConvTranspose(4, 3, mask=X).init(
        KEY, X
    ),
    "StreamingConvTranspose: padding must be one of CAUSAL": lambda: linen.StreamingConvTranspose(
        4, 3, padding="SAME"
    ).init(KEY, X, X),
    "MaxPool2d: kernel_size (4, 4) exceeds the padded input (8, 3); input of shape (1, 8, 8, 3) "
    "was read as channels first": lambda: torchlike.MaxPool2d(4)(X),
    "max_pool1d: input of shape (1, 8, 8, 3) needs 3 axes": lambda: F.max_pool1d(X, 2),
    "avg_pool2d: padding (2, 2) may be at most (1, 1)": lambda: F.avg_pool2d(X, 3, 1, 2),
    "avg_pool2d: divisor_override must be": lambda: F.avg_pool2d(X, 2, divisor_override=0),
    "lp_pool2d: norm_type must be": lambda: F.lp_pool2d(X, 0, 2),
    "pad: pad (1, 2, 3) has an odd length": lambda: F.pad(X, (1, 2, 3)),
    "pad: pad (1, 1, 1, 1) has 2 pairs": lambda: F.pad(np.ones(3), (1, 1, 1, 1)),
    "pad: value 2 has no use in mode 'reflect'": lambda: F.pad(X, (1, 1), "reflect", 2),
    "ReflectionPad2d: padding (1, 2) must be": lambda: torchlike.ReflectionPad2d((1, 2))(X),
    "max_unpool2d: output_size (18, 6) is out": lambda: F.max_unpool2d(
        X, INDICES, 2, output_size=(18, 6)
    ),
    "fractional_max_pool2d: JAX has no global random state": lambda: F.fractional_max_pool2d(
        X, 2, 2
    ),
    "fractional_max_pool2d: output_ratio 1.5": lambda: F.fractional_max_pool2d(X, 2, None, 1.5),
    "FractionalMaxPool2d: give exactly one": lambda: torchlike.FractionalMaxPool2d(2, 2, 0.5)(X),
    "conv_transpose2d: weight (3, 3, 3, 4) does not fit 8": lambda: F.conv_transpose2d(X, KERNEL),
    "ConvTranspose2d: groups 3 does not": lambda: torchlike.ConvTranspose2d(8, 3, 2, groups=3).init(
        KEY, X
    ),
    "ConvTranspose2d: padding_mode": lambda: torchlike.ConvTranspose2d(
        8, 3, 2, padding_mode="reflect"
    ).init(KEY, X),
    "Pad1D: mode 'reflect' needs": lambda: paddlelike.Pad1D(1, "reflect")(X),
    "Pad2D: data_format for x of shape": lambda: paddlelike.Pad2D(1, data_format="NCL")(X),
}

TYPE_ERRORS = {
    "conv_transpose: preferred_element_type must be a number type": lambda: J.conv_transpose(
        X, KERNEL, preferred_element_type=True
    ),
    "ConvTranspose: use_bias must be True or False, got '2'": lambda: linen.ConvTranspose(
        2, 3, use_bias="2"
    ).init(KEY, X),
    "resize: scale 2 does not say how many spatial axes": lambda: J.resize(X, scale=2),
    "upfirdn: taps must hold one filter per spatial axis": lambda: J.upfirdn(X, [1, 2, 1]),
    "max_pool: window_shape 2 does not say how many spatial axes there are; give one entry per "
    "axis, as in (2,) for 1-D or (2, 2) for 2-D": lambda: J.max_pool(X, 2),
    "pad: padding 1 does not say": lambda: J.pad(X, 1),
    "adaptive_max_pool: output_size 1 does not say": lambda: J.adaptive_max_pool(X, 1),
    "pad: padding takes whole numbers of type int, got 1.5": lambda: J.pad(X, (1.5, 1)),
    "pad: value must be a number, got 'a'": lambda: J.pad(X, (1, 1), value="a"),
    "pad: x must be an array of numbers, got str": lambda: J.pad("x", (1, 1)),
    "pad: sizes must hold integers": lambda: J.pad(X, (1, 1), sizes=[[3.0, 3.0]]),
    "avg_pool: ceil_mode must be True or False, got 'no'": lambda: J.avg_pool(
        X, (2, 2), ceil_mode="no"
    ),
    "avg_pool: mask must be bool": lambda: J.avg_pool(X, (2, 2), mask=X[..., 0]),
    "max_pool: x is complex64, which has no order": lambda: J.max_pool(np.complex64(X), (2, 2)),
    "max_unpool: indices must hold integers": lambda: J.max_unpool(X, X, (9, 9)),
    "fractional_max_pool: key must be": lambda: J.fractional_max_pool(0, X, (2, 2), 3),
    "max_pool2d: padding takes whole numbers of type int, got 'same'": lambda: F.max_pool2d(
        X, 2, 1, "same"
    ),
}


@pytest.mark.parametrize(
    ("error", "message"),
    [(ValueError, m) for m in VALUE_ERRORS] + [(TypeError, m) for m in TYPE_ERRORS],
)
def test_message(error, message):
    with pytest.raises(error, match="^" + re.escape(message)):
        jax.eval_shape((VALUE_ERRORS | TYPE_ERRORS)[message])


@pytest.mark.parametrize(
    "call",
    [
        lambda n: J.pad(X, [(n, 1)]),
        lambda n: J.pad(X, jnp.stack([n, n])),
        lambda n: J.max_pool(X, (2, 2), n),
        lambda n: J.conv_transpose(X, KERNEL, padding=n),
        lambda n: F.pad(X, (n, n)),
        lambda n: paddlelike.Pad2D(n)(X),
    ],
)
def test_a_traced_amount_points_to_static_argnums(call):
    with pytest.raises(TypeError, match="static_argnums"):
        jax.jit(call)(1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: J.pad(X, (10**12, 0), mode="reflect"),
        lambda x: J.pad(X, (10**8, 10**8), mode="wrap"),
        lambda x: J.max_pool(X, (10**12, 1), 1, "SAME"),
        lambda x: J.avg_pool(X, (10**6, 1), 1, "SAME", window_dilation=10**6),
        lambda x: J.adaptive_avg_pool(X, (10**9 + 1, 10**9 + 1)),
        lambda x: J.max_unpool(X, INDICES, (10**5, 10**5)),
        lambda x: J.conv_transpose(X, KERNEL, 10**8),
        lambda x: J.resize(X, (10**8, 10**8)),
        lambda x: J.resize(X, scale=(1e9, 1)),
        lambda x: J.unfold(x, (100, 100)),
        lambda x: J.upfirdn(X, [[1]], up=10**9),
        lambda x: J.blur_pool(X, (10**6, 1)),
        lambda x: J.pad_to(X, (10**9, 10**9)),
        lambda x: J.conv_transpose(X, KERNEL, 10**9),
        lambda x: J.max_pool_with_indices(x, (2, 2)),
        lambda x: J.fractional_max_pool(KEY, x, (2, 2), 3),
        lambda x: torchlike.ConvTranspose2d(8, 3, 10**9).init(KEY, X),
    ],
)
def test_past_a_limit_nothing_is_built(call):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit"):
            jax.eval_shape(call, jax.ShapeDtypeStruct((50_000, 50_000, 1), jnp.float32))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    length=st.integers(1, 7),
    size=st.integers(1, 4),
    stride=st.integers(1, 5),
    padding=st.tuples(st.integers(0, 6), st.integers(0, 6)),
    dilation=st.integers(1, 6),
    ceil_mode=st.booleans(),
)
def test_a_pool_is_refused_exactly_when_a_window_is_empty(
    length, size, stride, padding, dilation, ceil_mode
):
    def pool(x):
        return J.avg_pool(
            x, [size], stride, [padding], window_dilation=dilation, ceil_mode=ceil_mode
        )

    cells = reference.sliding_cells(length, size, stride, padding, dilation, ceil_mode)
    if cells and all(cell.positions for cell in cells):
        assert jax.eval_shape(pool, np.ones((length, 1))).shape == (len(cells), 1)
    else:
        with pytest.raises(ValueError, match=r"exceeds the padded input|no input in it"):
            pool(np.ones((length, 1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: J.pad(x, n, mode="edge"),
        lambda x, n: J.pad(x, [n]),
        lambda x, n: J.pad_to(x, n),
        lambda x, n: J.max_pool(x, n, n),
        lambda x, n: J.adaptive_avg_pool(x, n),
        lambda x, n: J.resize(x, scale=n),
        lambda x, n: J.upfirdn(x, [n]),
        lambda x, n: F.pad(x, n),
        lambda x, n: F.interpolate(x, n),
        lambda x, n: onnxlike.Resize(x, None, n, axes=n),
        lambda x, n: onnxlike.Pad(x, n, None, [2]),
    ],
)
def test_a_concrete_jax_array_is_static_inside_jit(call):
    numbers = jnp.array([2, 3])
    assert jax.eval_shape(lambda x: call(x, numbers), X) == jax.eval_shape(
        lambda x: call(x, [2, 3]), X
    )
