"""A stream is exact or refused, for any function that is written for whole signals."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import linen, tiling
from jaxpad.streaming import Stream
from tests.programs import (
    KERNEL,
    LOCAL_OPERATIONS,
    MODES,
    conv,
    draw_any_layer,
    draw_layer,
    draw_program,
    with_parameters,
)
from tests.streaming.feeding import assert_streams, feed
from tests.support import assert_close, normal, pick, seeds

X = normal((3, 60, 2))


pytestmark = pytest.mark.usefixtures("default_promotion")


def two_taps(x):
    layer = nn.Conv(1, 2, padding="CAUSAL", use_bias=False)
    return layer.apply({"params": {"kernel": np.ones((2, 1, 1), "f")}}, x)


def edge_layer(x):
    return jaxpad.conv(x, np.ones((2, 1, 1), "f"), padding="CAUSAL", mode="edge")


@pytest.mark.parametrize(
    ("f", "shape", "expected"),
    [
        (two_taps, (1, -1, 1), [1, 3, 5, 7]),
        (lambda x: two_taps(x[..., None])[..., 0], (1, -1), [1, 3, 5, 7]),
        (lambda x: two_taps(x.swapaxes(1, 2)).swapaxes(1, 2), (1, 1, -1), [1, 3, 5, 7]),
        (two_taps, (-1, 1), [1, 3, 5, 7]),
        (lambda x: two_taps(edge_layer(x)), (1, -1, 1), [2, 5, 8, 12]),
        (lambda x: x + jnp.arange(x.shape[1])[:, None], (1, -1, 1), [1, 3, 5, 7]),
        (lambda x: x + np.arange(x.shape[1]), (1, -1), [1, 3, 5, 7]),
        (partial(jnp.diff, prepend=0), (1, -1), [1, 1, 1, 1]),
        (partial(jnp.cumsum, axis=0), (-1,), [1, 3, 6, 10]),
    ],
)
def test_worked_values_with_no_axis_named(f, shape, expected):
    chunks = [np.float32(pair).reshape(shape) for pair in ([1, 2], [3, 4])]
    stream = Stream(f, chunks[0])
    state, ys = stream.initial_state(), []
    for chunk in chunks:
        state, y, valid = stream.step(state, chunk)
        ys += y.ravel().tolist()
        assert valid.all()
    assert (ys, stream.delay) == (expected, 0)


@pytest.mark.parametrize("local", LOCAL_OPERATIONS)
def test_every_operation_streams_between_two_convolutions(local):
    def f(x):
        y = LOCAL_OPERATIONS[local](conv(x))
        return conv(y, normal((3, y.shape[-1], 1)))

    (reach,) = tiling.reach(f, X)
    stream = Stream(f, X[:2, : reach.multiple], axis=1)
    # A pad that copies the first frames has to wait for them, however little the rest needs.
    copies = re.search(
        "[pP]ad.*(reflect|symmetric|edge|1[dD])|CausalPad|onnxlike.Pad|resize floor", local
    )
    assert reach.after <= stream.delay <= reach.after + 4 * bool(copies)
    lengths = [60, next(n for n in range(31, 61) if takes(stream, n))]
    for item, y in enumerate(feed(stream, X[:2], reach.multiple, lengths)):
        assert_close(y, jax.jit(f)(X[:2, : lengths[item]])[item], 1e-4)


def takes(stream, length):
    try:
        stream.check_length(length)
    except ValueError:
        return False
    return True


def assert_exact_or_refused(rng, f, x, may_refuse):
    try:
        multiple = Stream(f, jax.ShapeDtypeStruct((len(x), 8640, 2), x.dtype), axis=1).multiple
    except ValueError as error:
        assert may_refuse and (
            "cannot be streamed" in str(error) or "does not fit the strides" in str(error)
        )
        return
    frames = multiple * pick(rng, 1, 2, 7)
    stream = Stream(f, jax.ShapeDtypeStruct((len(x), frames, 2), x.dtype), axis=1)
    lengths = [n for n in range(x.shape[1] // 2, x.shape[1] + 1) if takes(stream, n)]
    assert lengths
    lengths = (
        [pick(rng, *lengths)] * len(x)
        if stream.initial_state()["seen"].ndim == 0
        else [pick(rng, *lengths) for _ in x]
    )
    if stream.initial_state()["seen"].ndim == 0:  # The items are mixed, so they end together.
        pieces = tiling.stream(f, [x[:, : lengths[0]]], axis=1, block=frames)
        assert_close(np.concatenate(list(pieces), 1), f(x[:, : lengths[0]]))
        return
    for item, y in enumerate(feed(stream, x, frames, lengths)):
        assert_close(y, f(x[:, : lengths[item]])[item], 1e-4)


@seeds(16)
def test_random_programs_of_convolutions_and_pads(seed):
    rng = np.random.default_rng([seed, 2])
    f, x = draw_program(rng, 1, 200, partial(draw_layer, rng, 1, hides=True))
    assert_exact_or_refused(rng, f, x, may_refuse=False)


@seeds(24)
def test_random_programs_of_all_operations(seed):
    rng = np.random.default_rng([seed, 4])

    def draw():
        layer = draw_any_layer(rng) if rng.random() < 0.6 else pick(rng, *LAYERS.values())
        return lambda x: layer(x)[..., np.array([0, -1])]

    assert_exact_or_refused(rng, *draw_program(rng, 1, 240, draw), may_refuse=True)


def band(length, back, ahead=0):
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return (distance <= back) & (distance >= -ahead)


def rotary(x):
    angles = jnp.arange(x.shape[1])[:, None] * 100.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
    )


def attention(hide):
    def run(x):
        scores = jnp.einsum("bqc,bkc->bqk", rotary(x), rotary(conv(x, padding=[(2, 0)])))
        return jax.nn.softmax(hide(scores, x.shape[1])) @ x

    return run


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        near = nn.make_attention_mask(positions, positions, lambda i, j: i - j < 5)
        mask = nn.combine_masks(nn.make_causal_mask(x[..., 0]), near)
        for _ in range(2):
            x = x + nn.MultiHeadAttention(2, qkv_features=8)(nn.LayerNorm(epsilon=1)(x), mask=mask)
        return x


def heads(x):
    x = jnp.stack([x, conv(x)], 2)
    y = jax.nn.dot_product_attention(x, jnp.sin(x), x, local_window_size=(4, 2))
    return y.reshape(*x.shape[:2], -1)


def blocks(length):
    block = jnp.arange(length) // 5
    return (block[:, None] >= block) & (block[:, None] - block <= 1)


def counting_cell(x):
    def step(carry, row):
        count, total = carry[0] + 1, carry[1] + row[0] * row[1]
        return (count, total), total / count

    rows = x.swapaxes(0, 1), jnp.cos(jnp.arange(x.shape[1]))
    return lax.scan(step, (0.0, x[:, 0]), rows)[1].swapaxes(0, 1)


WINDOW = np.hanning(10)[1:-1].astype("f")


def stft_with_fold(x):
    frames = jaxpad.unfold(jaxpad.pad(x, [4], mode="reflect"), [8], 2) * WINDOW[:, None]
    spectrum = jnp.fft.rfft(frames, axis=2)
    frames = jnp.fft.irfft(spectrum * jnp.tanh(abs(spectrum)), axis=2) * WINDOW[:, None]
    size = [2 * frames.shape[1] + 6]
    envelope = jaxpad.fold(jnp.broadcast_to(WINDOW[:, None] ** 2, (frames.shape[1], 8, 1)), size, 2)
    return (jaxpad.fold(frames, size, 2) / envelope)[:, 4:-4]


def stft_with_indices(x):
    index = 2 * jnp.arange((x.shape[1] - 8) // 2 + 1)[:, None] + jnp.arange(8)
    frames = jnp.fft.irfft(jnp.fft.rfft(x[:, index], axis=2)[:, :, :3], 8, axis=2)
    return jnp.zeros_like(x).at[:, index].add(frames)


def valid(x):
    return conv(x, padding="VALID")


def codec_padding(x, mode):
    """As EnCodec's: enough is added at the end for a last, whole window."""
    x = jnp.pad(x, [(0, 0), (2, -x.shape[1] % 2), (0, 0)], mode)
    return conv(x, normal((4, 2, 2)), 2, "VALID")


def unet(x):
    coarse = conv(conv(x, stride=2, padding=[(1, 1)]), dilation=3)
    return x + jaxpad.conv_transpose(coarse, normal((4, 2, 2)), 2)[:, : x.shape[1]]


TABLE = normal((64, 2))
LAYERS = {
    "zeros joined on": lambda x: valid(jnp.concatenate([jnp.zeros_like(x[:, :2]), x], 1)),
    "edges joined on": lambda x: valid(jnp.concatenate([x[:, :1], x[:, :1], x, x[:, -1:]], 1)),
    "a learned start": lambda x: conv(
        jnp.concatenate([jnp.broadcast_to(TABLE[:3], (len(x), 3, 2)), x], 1)
    ),
    "odd reflection": lambda x: valid(
        jnp.pad(conv(x), [(0, 0), (3, 2), (0, 0)], "reflect", reflect_type="odd")
    ),
    "written into zeros": lambda x: valid(
        jnp.zeros((len(x), x.shape[1] + 3, 2)).at[:, 2:-1].set(x)
    ),
    "updated slice": lambda x: lax.dynamic_update_slice(
        jnp.ones((len(x), x.shape[1] + 2, 2)), x, (0, 2, 0)
    ),
    "stuffed zeros": lambda x: conv(
        jnp.zeros((len(x), 2 * x.shape[1], 2)).at[:, 2 * jnp.arange(x.shape[1])].set(x)
    ),
    "shifted right": lambda x: conv(jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], padding=[(2, 0)]),
    "chomped": lambda x: conv(x, padding=[(2, 2)])[:, :-2],
    "cropped at the end": lambda x: x[:, :-1],
    "two pads, two layers": lambda x: valid(
        jnp.tanh(valid(linen.CausalPad(2, mode="edge")(linen.CausalPad(2)(x))))
    ),
    "less its first frame": lambda x: conv(conv(x) - conv(x)[:, :1]),
    "padded to a multiple": lambda x: conv(jaxpad.pad_to(x, multiple=[4], mode="edge"))[
        :, : x.shape[1]
    ],
    **{f"codec padding, {mode}": partial(codec_padding, mode=mode) for mode in MODES},
    "U-Net": unet,
    "nearest of jax.image": lambda x: jax.image.resize(x, (len(x), 2 * x.shape[1], 2), "nearest"),
    "weight norm": with_parameters(nn.WeightNorm(linen.Conv(2, 3, padding="CAUSAL"))),
    "indices": lambda x: (
        jaxpad.max_pool_with_indices(jnp.where(x > 0, x, -jnp.inf), [3], 1, 1)[1] / 9
    ),
    "rotary": lambda x: conv(rotary(conv(x))),
    "embedded positions": lambda x: x + jnp.take(normal((9000, 2)), jnp.arange(x.shape[1]), 0),
    "LSTM": lambda x: with_parameters(nn.RNN(nn.OptimizedLSTMCell(3)))(conv(x)),
    "GRU": with_parameters(nn.RNN(nn.GRUCell(3, carry_init=nn.initializers.ones))),
    "a cell that counts": counting_cell,
    "running mean": lambda x: conv(x).cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None],
    "running extremes": lambda x: lax.cummax(x, 1) - lax.cummin(x, 1) + lax.cumlogsumexp(x, 1),
    "running count": lambda x: x * jnp.cumprod(jnp.full(x.shape[1], 0.99))[:, None],
    "attention by where": attention(lambda s, n: jnp.where(band(n, 5), s, -jnp.inf)),
    "attention that looks ahead": attention(lambda s, n: s + (1 - band(n, 3, 2)) * -1e9),
    "attention with two masks": attention(
        lambda s, n: jnp.where(
            jnp.tri(n, dtype=bool), jnp.where(jnp.tri(n, k=-4, dtype=bool), -1e30, s), -1e30
        )
    ),
    "attention in blocks": attention(lambda s, n: jnp.where(blocks(n), s, -1e9)),
    "attention with a bias": attention(
        lambda s, n: jnp.where(
            band(n, 4),
            s + jnp.asarray(TABLE)[jnp.clip(jnp.arange(n)[:, None] - jnp.arange(n), 0, 9), 0],
            -1e9,
        )
    ),
    "Flax's attention": with_parameters(Attention()),
    "JAX's attention": heads,
    "STFT by fold": stft_with_fold,
    "STFT by indices": stft_with_indices,
    "a dense layer on merged frames": lambda x: (
        conv(x).reshape(-1, 2) + x.reshape(-1, 2) @ KERNEL[0]
    ).reshape(x.shape),
    "a map over the batch": lambda x: lax.map(lambda item: conv(item[None])[0], x),
    "a map over frames": lambda x: lax.map(jnp.sin, conv(x).swapaxes(0, 1)).swapaxes(0, 1),
    "vmap": jax.vmap(lambda item: jnp.convolve(item[:, 0], item[0, :1] * TABLE[:3, 0])[:, None]),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("frames", [2, pytest.param(14, marks=pytest.mark.slow)])
def test_each_item_gets_the_whole_call(layer, frames):
    lengths = [60] if layer in ("a map over the batch", "vmap") else [60, 28, 19]
    assert_streams(LAYERS[layer], X[: len(lengths)], frames, lengths, names_axis=frames > 2)


def test_a_band_from_numpy():
    def hide(scores, length):
        return jnp.where(np.triu(np.tri(length, k=1, dtype=bool), -4)[None], scores, -1e9)

    assert assert_streams(attention(hide), X, 2, [60, 28, 19], names_axis=False).delay == 1


@pytest.mark.parametrize(
    ("layer", "delay"),
    [
        ("shifted right", 0),
        ("chomped", 0),
        ("two pads, two layers", 0),
        ("Flax's attention", 0),
        ("LSTM", 1),
        ("cropped at the end", 1),
        ("attention that looks ahead", 2),
        ("JAX's attention", 3),
        ("U-Net", 8),
    ],
)
def test_the_delay_is_the_true_look_ahead(layer, delay):
    assert Stream(LAYERS[layer], X[:, :2]).delay == delay


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge"])
def test_a_signal_that_is_shorter_than_its_border(mode):
    assert_streams(partial(jaxpad.pad, padding=[(5, 7)], mode=mode), X, 2, [1, 3, 6])
    assert_streams(partial(jnp.pad, pad_width=[(0, 0), (5, 7), (3, 4)], mode=mode), X, 2, [1, 3, 6])


def test_a_table_of_positions_lasts_as_long_as_it_does():
    def f(x, table):
        return x + table[: x.shape[1]]

    stream = assert_streams(f, X, 4, [60, 7, 33], TABLE, names_axis=False)
    too_long, exact, _ = feed(stream, normal((3, 70, 2)), 4, [70, 64, 3], TABLE)
    assert np.isnan(too_long[64:]).all() and np.isfinite(exact).all()


def test_video_has_time_as_one_axis_of_three():
    def f(x):
        x = jaxpad.conv(
            x, normal((3, 3, 3, 2, 4)) / 7, padding=["CAUSAL", "SAME", "SAME"], mode="edge"
        )
        x = x - x.mean((2, 3), keepdims=True)
        return jaxpad.resize(nn.max_pool(x, (2, 2, 2), (2, 2, 2)), scale=(2, 2, 2))

    x = normal((2, 12, 6, 8, 2))
    assert_streams(f, x, 2, [12, 7])
    with pytest.raises(ValueError, match=r"several axes.* axis=1 or axis=2 or axis=3"):
        Stream(f, x)


def test_channels_first():
    assert_streams(
        lambda x: unet(x.swapaxes(1, 2)).swapaxes(1, 2),
        X.swapaxes(1, 2),
        4,
        [60, 9, 31],
        axis=2,
        names_axis=False,
    )


def test_signals_at_different_rates():
    def f(signals):
        audio = conv(signals["audio"], stride=4, padding=[(1, 1)])
        return {"mixed": conv(audio * signals["video"]), "fine": conv(signals["audio"])}

    whole = {"audio": normal((2, 48, 2)), "video": normal((2, 12, 2), 1)}
    lengths, pieces = np.array([40, 26]), []
    stream = Stream(f, jax.tree.map(lambda x: x[:, : x.shape[1] // 6], whole))
    state = stream.initial_state()
    for i in range(6):
        chunk = jax.tree.map(lambda x, i=i: np.split(x, 6, 1)[i], whole)
        state, *piece = stream.step(state, chunk, sizes=np.clip(lengths - 8 * i, 0, 8))
        pieces.append(piece)
    y, valid = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *pieces)
    for item, n in enumerate(lengths):
        expected = f({"audio": whole["audio"][:, :n], "video": whole["video"][:, : -(-n // 4)]})
        assert_close({k: y[k][item, valid[k][item]] for k in y}, {k: expected[k][item] for k in y})


def test_an_argument_may_differ_between_items():
    def f(x, voice):
        code = voice[:, None] * jnp.sin(jnp.arange(x.shape[1]))[:, None]
        return conv(x + code) + code @ KERNEL[0]

    assert_streams(f, X, 4, [60, 17, 30], normal((3, 2), 5))


def test_many_strides_are_learned_from_few_traces():
    def f(x):
        traced.append(x.shape[1])
        for stride in 2, 4, 5, 8:
            x = jnp.pad(x, [(0, 0), (stride, -x.shape[1] % stride), (0, 0)])
            x = conv(x, normal((2 * stride, 2, 2)) / 4, stride, "VALID")
        return jnp.repeat(x, 320, 1)[:, : traced[-1]]

    traced, x = [], normal((3, 1000, 2))
    assert_streams(f, x, 320, [1000, 641, 333])
    assert len(traced) < 50


def rnn_both_ways(x):
    return with_parameters(nn.Bidirectional(nn.RNN(nn.GRUCell(2)), nn.RNN(nn.GRUCell(2))))(x)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            with_parameters(nn.GroupNorm(1, name="norm")),
            r"norm .*programs.py:\d+ sums over.*LayerNorm",
        ),
        (
            with_parameters(nn.MultiHeadAttention(1, name="heads")),
            r"heads.* all positions.*a mask that is a band",
        ),
        (attention(lambda s, n: jnp.where(jnp.tri(n), s, -1e9)), "all positions"),
        (
            attention(lambda s, n: jnp.where(band(n, 3) | (jnp.arange(n) < 2), s, -1e9)),
            "all positions",
        ),
        (
            attention(lambda s, n: jnp.where(band(n, 3) | (jnp.arange(n) < 2)[:, None], s, -1e9)),
            "all positions",
        ),
        (attention(lambda s, n: jnp.where(band(n, 3), s, -5)), "all positions"),
        (attention(lambda s, n: s * band(n, 3)), "all positions"),
        (attention(lambda s, n: jnp.where(band(n, 3, -1), s, -1e9)), "hides every key"),
        (
            attention(lambda s, n: jnp.where(np.eye(n, dtype=bool) | (np.arange(n) < 1), s, -1e9)),
            "outside JAX.*jnp.arange",
        ),
        (rnn_both_ways, "runs backwards.*forwards only"),
        (lambda x: lax.cumsum(x, 1, reverse=True), "runs backwards"),
        (
            lambda x: x / x.shape[1],
            r"div at .*test_exact.py:\d+ does something else.*pass that number",
        ),
        (lambda x: x + jnp.linspace(0, 1, x.shape[1])[:, None], "does something else"),
        (lambda x: x * np.sin(np.arange(x.shape[1]))[:, None], "outside JAX"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "random noise"),
        (lambda x: x - x[:, -1:], "last frames"),
        (lambda x: lax.associative_scan(jnp.add, x, axis=1), "with lax.scan"),
        (lambda x: jnp.roll(x, 2, 1), "wraps around"),
        (lambda x: jnp.pad(x, [(0, 0), (0, 1), (0, 0)], "mean"), "sums over"),
        (lambda x: jnp.concatenate([x, x], 1), "end to end"),
        (lambda x: x[:, : x.shape[1] // 2], "ratio of outputs"),
        (
            lambda x: jaxpad.resize(x, scale=[2], coordinates="align_corners"),
            "resize.* aligned corners",
        ),
        (lambda x: jnp.fft.fft(x, axis=1), "fft.* whole axis"),
        (lambda x: x.reshape(-1, 1), "merged with another"),
        (lambda x: x[:, 0], "has the axis 0 times"),
        (lambda x: lax.cond(x[0, 0, 0] > 0, jnp.sin, jnp.cos, x), "no rule"),
    ],
)
def test_what_cannot_stream_is_an_error(f, message):
    with pytest.raises(
        ValueError, match=f"^Stream: f cannot be streamed along axis 1: .*{message}"
    ):
        Stream(f, X[:, :4], axis=1)


def test_a_norm_over_time_is_found_with_no_axis_named():
    for shape, axis in ((2, 4, 3), 1), ((2, 4), 1):
        with pytest.raises(ValueError, match=r"along axis 1: .*sums over"):
            Stream(lambda x, axis=axis: x - x.mean(axis, keepdims=True), normal(shape))
    with pytest.raises(ValueError, match="several axes"):
        Stream(lambda x: x - x.mean(2, keepdims=True), normal((2, 3, 4)))


def test_an_end_that_would_have_moved_the_windows_is_an_error_or_nan():
    stream = Stream(partial(conv, stride=2), X[:2, :4])
    with pytest.raises(ValueError, match=r"after 7 frames, .*aligns its windows.* a multiple of 2"):
        feed(stream, X[:2], 4, [8, 7])
    even, odd = feed(stream, X[:2], 4, [8, 7], step=jax.jit(stream.step))
    assert_close(even, conv(X[:1, :8], stride=2)[0])
    assert np.isnan(odd[-1]).all()
