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
from jaxpad import tiling
from jaxpad.streaming import Stream
from tests.layers import LAYERS, LOCAL_OPERATIONS, TABLE, attention, band, draw_any_layer, unet
from tests.programs import (
    KERNEL,
    assert_most_are_taken,
    batches_of_programs,
    conv,
    draw_layer,
    draw_program,
    with_parameters,
)
from tests.streaming.feeding import assert_streams, feed, takes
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


@pytest.mark.quick(12)
@pytest.mark.parametrize("local", LOCAL_OPERATIONS)
def test_the_delay_of_a_local_layer_is_its_reach(local):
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


def stream_for(f, x, chunks):
    try:
        return Stream(f, jax.ShapeDtypeStruct((len(x), chunks, 2), x.dtype), axis=1)
    except ValueError as error:
        if not (found := re.search(r"each chunk a multiple of (\d+)", str(error))):
            raise
    return Stream(f, jax.ShapeDtypeStruct((len(x), int(found[1]) * chunks, 2), x.dtype), axis=1)


def assert_exact(rng, f, x):
    chunks = pick(rng, 1, 2, 7)
    stream = stream_for(f, x, chunks)
    frames = chunks * stream.multiple
    lengths = [n for n in range(x.shape[1] // 2, x.shape[1] + 1) if takes(stream, n)]
    lengths = [pick(rng, *lengths) for _ in x]
    if stream.initial_state()["seen"].ndim == 0:  # The items are mixed, so they end together.
        pieces = tiling.stream(f, [x[:, : lengths[0]]], axis=1, block=frames)
        assert_close(np.concatenate(list(pieces), 1), f(x[:, : lengths[0]]))
        return
    for item, y in enumerate(feed(stream, x, frames, lengths)):
        assert_close(y, f(x[:, : lengths[item]])[item], 1e-4)


@pytest.mark.quick(3)
@seeds(16)
def test_random_programs_of_convolutions_and_pads(seed):
    rng = np.random.default_rng([seed, 2])
    assert_exact(rng, *draw_program(rng, 1, 200, partial(draw_layer, rng, 1, hides=True)))


STREAMED = [row.f for row in LAYERS.values() if row.rank == 1 and "stream" not in row.refused]


@batches_of_programs(quick=5, slow=40, floor=0.7)
def test_random_programs_of_all_operations(seeds, floor):
    def check(seed):
        rng = np.random.default_rng([seed, 4])

        def draw():
            layer = draw_any_layer(rng) if rng.random() < 0.4 else pick(rng, *STREAMED)
            return lambda x: layer(x)[..., np.array([0, -1])]

        assert_exact(rng, *draw_program(rng, 1, 240, draw))

    assert_most_are_taken(check, seeds, floor, "cannot be streamed|does not fit the strides")


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.map(lambda item: conv(item[None])[0], x),
        jax.vmap(lambda item: jnp.convolve(item[:, 0], item[0, :1] * TABLE[:3, 0])[:, None]),
    ],
)
def test_a_model_that_is_mapped_over_a_batch_of_one(f):
    assert_streams(f, X[:1], 2, [60])


WIDE = [name for name, row in LAYERS.items() if row.f in STREAMED and not row.is_local]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WIDE if "ends" not in LAYERS[name].refused])
def test_longer_chunks(name):
    f = LAYERS[name].f
    stream = stream_for(f, X, 14)
    lengths = [next(n for n in range(most, 0, -1) if takes(stream, n)) for most in (60, 28, 19)]
    for item, y in enumerate(feed(stream, X, 14 * stream.multiple, lengths)):
        assert_close(y, jax.jit(f)(X[:, : lengths[item]])[item], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["U-Net", "LSTM", "rotary", "Flax's attention", "STFT by fold"])
def test_time_is_found_with_no_axis_named(name):
    assert_streams(LAYERS[name].f, X, 2, [60, 28, 19], names_axis=False)


def test_a_branch_that_is_not_taken_gives_no_gradient():
    def f(x, weight):
        return lax.cond(weight > 0, conv, lambda x: jnp.sqrt(x - 99), x)

    x, weight = X[:, :8], np.float32(1)
    stream = Stream(f, x, weight, axis=1)

    def streamed(x, weight):
        _, y, valid = stream.step(stream.initial_state(), x, weight)
        return jnp.where(valid[..., None], y, 0).sum()

    expected = jax.grad(lambda x: f(x, weight)[:, : 8 - stream.delay].sum())(x)
    assert_close(jax.jit(jax.grad(streamed))(x, weight), expected)


def test_a_band_from_numpy():
    def hide(scores, length):
        return jnp.where(np.triu(np.tri(length, k=1, dtype=bool), -4)[None], scores, -1e9)

    assert assert_streams(attention(hide), X, 2, [60, 28, 19], names_axis=False).delay == 1


@pytest.mark.quick(5)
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
    assert Stream(LAYERS[layer].f, X[:, :2]).delay == delay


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


def frames_by_indices(x, hop):
    return x[:, hop * jnp.arange((x.shape[1] - 64) // hop + 1)[:, None] + jnp.arange(64), 0]


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "f",
    [
        partial(frames_by_indices, hop=49),
        lambda x: frames_by_indices(x[:, ::2], 49),
        lambda x: abs(jax.scipy.signal.stft(x[..., 0], nperseg=98)[2]).swapaxes(1, 2),
    ],
)
def test_a_hop_need_not_divide_the_chunks(f):
    x = normal((1, 980, 1))
    pieces = tiling.stream(f, np.split(x, range(128, 980, 128), 1), axis=1)
    assert_close(np.concatenate(list(pieces), 1), f(x), 1e-4)


def test_a_long_odd_chunk_is_not_traced_at_millions_of_frames():
    lengths = []

    def f(x):
        lengths.append(x.shape[1])
        return frames_by_indices(x, 49)

    x = normal((1, 15931, 1))
    assert_close(np.concatenate(list(tiling.stream(f, [x], axis=1, block=4900)), 1), f(x))
    assert max(n for n in lengths if isinstance(n, int)) < 2**23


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
            r"heads.* all positions.*needs the whole signal",
        ),
        (attention(lambda s, n: jnp.where(jnp.tri(n), s, -1e9)), "back to the start.*max_length"),
        (
            attention(lambda s, n: jnp.where(band(n, 3) | (jnp.arange(n) < 2), s, -1e9)),
            "back to the start",
        ),
        (
            attention(lambda s, n: jnp.where(band(n, 3) | (jnp.arange(n) < 2)[:, None], s, -1e9)),
            "all positions",
        ),
        (attention(lambda s, n: jnp.where(band(n, 3), s, -200)), "all positions"),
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
        (lambda x: x * np.linspace(0, 1, x.shape[1])[:, None], "outside JAX"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "random noise"),
        (lambda x: x - x[:, -1:], "last frames"),
        (
            lambda x: lax.associative_scan(jnp.subtract, x, axis=1),
            "does something else.* with lax.scan",
        ),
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
        (lambda x: lax.while_loop(lambda y: y.max() > 1, jnp.sin, x), "no rule"),
        (lambda x: x.at[:, 2:].apply(jnp.sin), "indexes the axis"),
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
    even, odd = feed(stream, X[:2], 4, [8, 7], step=jax.jit(stream.step), filler=0)
    assert_close(even, conv(X[:1, :8], stride=2)[0])
    assert np.isnan(odd[-1]).all()
