"""What a server needs: a pure step that does no work twice, and items that come and go."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax import lax
from jax.experimental import checkify

import jaxpad
from jaxpad import streaming, tiling
from jaxpad.streaming import Stream
from tests.programs import KERNEL, conv
from tests.streaming.feeding import feed
from tests.support import assert_close, compiles, cpu_mesh, normal

X = normal((2, 32, 2))


pytestmark = pytest.mark.usefixtures("default_promotion")


class Codec(nn.Module):
    """It has every kind of state, and looks 6 frames ahead."""

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, 4, 2, "REFLECT")(x))
        x = x + nn.RNN(nn.GRUCell(8))(x) + jnp.sin(jnp.arange(x.shape[1]))[:, None]
        distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        x = x + nn.MultiHeadAttention(2)(x, mask=(distance >= -1) & (distance < 4))
        return nn.ConvTranspose(1, [4], [2])(x)


def codec(x, variables):
    return Codec().apply(variables, x)


@pytest.fixture(scope="module")
def variables():
    with jax.numpy_rank_promotion("allow"):
        return jax.jit(Codec().init)(jax.random.key(0), X)


@pytest.fixture(scope="module")
def stream(variables):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        types = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (X[:, :4], variables)
        )
        return Stream(codec, *types)


def test_callers_come_and_go_in_one_compiled_step(stream, variables):
    step, state = jax.jit(stream.step), stream.initial_state()
    waiting = [normal((n, 2), n) for n in (10, 24, 8, 14, 6)]
    waiting[0][3] = np.nan  # It must not reach the next caller in its place.
    slots, done = [None, None], []

    def serve():
        nonlocal state
        while waiting or any(slots):
            is_new = np.array(
                [
                    slot is None and len(waiting) > i
                    for i, slot in zip(np.cumsum([0, slots[0] is None]), slots)
                ]
            )
            for i in np.flatnonzero(is_new):
                slots[i] = {"signal": waiting.pop(0), "sent": 0, "pieces": []}
            chunk, sizes = np.full((2, 4, 2), np.nan, "f"), np.zeros(2, "int32")
            for i, slot in enumerate(slots):
                if slot:
                    part = slot["signal"][slot["sent"] : slot["sent"] + 4]
                    chunk[i, : len(part)], sizes[i], slot["sent"] = (
                        part,
                        len(part),
                        slot["sent"] + 4,
                    )
            state, y, valid = step(streaming.restart(state, is_new), chunk, variables, sizes=sizes)
            for i, slot in enumerate(slots):
                if slot:
                    slot["pieces"].append(np.asarray(y)[i][np.asarray(valid)[i]])
                    if np.asarray(stream.finished(state))[i]:
                        done.append(slot)
                        slots[i] = None

    serve()
    assert step._cache_size() == 1 and len(done) == 5
    for slot in done[1:]:
        assert_close(
            np.concatenate(slot["pieces"]), jax.jit(codec)(slot["signal"][None], variables)[0]
        )


def test_a_step_is_exported_and_a_state_is_saved(stream, variables):
    def step(state, chunk, variables, sizes):
        return stream.step(state, chunk, variables, sizes=sizes)

    fresh = stream.initial_state()
    exported = jax.export.export(jax.jit(step))(fresh, X[:, :4], variables, np.int32([4, 4]))
    loaded = jax.export.deserialize(exported.serialize())

    def from_disk(state, chunk, variables, sizes):
        state = serialization.from_bytes(fresh, serialization.to_bytes(state))
        chex.assert_trees_all_equal_shapes_and_dtypes(state, fresh)
        return loaded.call(state, chunk, variables, np.int32(sizes))

    ys = feed(stream, X, 4, [32, 32], variables, step=from_disk)
    assert_close(np.stack(ys), codec(X, variables))


def scanned(stream, x, *args):
    """For items that fill `x`. Four chunks more bring out the rest."""
    chunks = jnp.concatenate([jnp.stack(jnp.split(x, 8, 1)), jnp.zeros((4, len(x), 4, 2))])
    sizes = jnp.repeat(jnp.int32([4, 0]), np.array([8, 4]))

    def step(state, inputs):
        return stream.step(state, inputs[0], *args, sizes=inputs[1])[:2]

    return lax.scan(step, stream.initial_state(), (chunks, sizes))[1]


def test_scan_and_grad_give_the_whole_calls_gradients(stream, variables):
    def gradients(run):
        return jax.jit(jax.grad(lambda *a: jnp.sin(run(*a)).sum(), (0, 1)))(X, variables)

    assert_close(gradients(partial(scanned, stream)), gradients(codec), 1e-4)


@pytest.mark.parametrize("sizes", [[12, 12], [12, 6], [4, 9]])
def test_a_recurrence_that_has_no_slope_on_filler(sizes):
    def f(x, weight):
        def step(total, row):
            return (total / 2 + weight * jnp.log(row - 1),) * 2

        rows = (x[:, 3:] + x[:, :-3]).swapaxes(0, 1)
        return lax.scan(step, jnp.full(rows.shape[1:], weight), rows)[1].swapaxes(0, 1)

    x = 1 + X[:, :12] ** 2
    stream = Stream(f, x, 0.7)

    def streamed(x, weight):
        return jnp.sin(stream.step(stream.initial_state(), x, weight, sizes=sizes)[1]).sum()

    def alone(x, weight):
        return sum(jnp.sin(f(x[i : i + 1, :n], weight)).sum() for i, n in enumerate(sizes))

    assert_close(*(jax.jit(jax.grad(loss, (0, 1)))(x, 0.7) for loss in (streamed, alone)), 1e-4)


def test_a_state_cannot_hold_a_key():
    def step(key, row):
        return jax.random.fold_in(key, 1), row * jax.random.normal(key)

    with pytest.raises(ValueError, match=r"carries a random key.*key_data"):
        Stream(lambda x: lax.scan(step, jax.random.key(0), x)[1], X[0], axis=0)


def test_filler_does_not_reach_the_gradient_of_the_first_layer():
    x = np.concatenate([X[:, :3], np.full((2, 1, 2), np.nan, "f")], 1)
    stream = Stream(jnp.matmul, x, KERNEL[0], axis=1)

    def loss(weights):
        return stream.step(stream.initial_state(), x, weights, sizes=3)[1].sum()

    assert_close(jax.grad(loss)(KERNEL[0]), jax.grad(lambda w: (X[:, :3] @ w).sum())(KERNEL[0]))


def test_vmap_runs_several_streams(stream, variables):
    xs = np.stack([X, -X])
    together = jax.jit(jax.vmap(lambda x: scanned(stream, x, variables)))(xs)
    assert_close(together[1], jax.jit(partial(scanned, stream))(xs[1], variables))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, ts: (jnp.round(xs[0]), ts[0]))


@jax.custom_vjp
def guided(x):
    return jnp.maximum(x, 0)


guided.defvjp(lambda x: (guided(x), x), lambda x, g: (jnp.where((x > 0) & (g > 0), g, 0),))


@pytest.mark.parametrize(
    "layer",
    [straight_through, guided, lambda x: jax.nn.relu(jnp.round(x) + x - lax.stop_gradient(x))],
)
def test_a_custom_derivative_is_kept(layer):
    def f(x, kernel):
        return conv(layer(conv(x, kernel)))

    def gradients(run):
        return jax.jit(jax.grad(lambda *a: jnp.sin(run(*a)).sum(), (0, 1)))(X, KERNEL)

    assert_close(gradients(partial(scanned, Stream(f, X[:, :4], KERNEL))), gradients(f), 1e-4)


def test_a_custom_derivative_across_time_streams_but_is_not_differentiated():
    stream = Stream(centred, X[:, :4], axis=1)
    with pytest.raises(ValueError, match=r"cannot be differentiated.* sums over"):
        jax.grad(lambda x: scanned(stream, x).sum())(X)


@jax.custom_vjp
def centred(x):
    return x


centred.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(1, keepdims=True),))


class Vocoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(64, 7)(x)
        for width in 32, 16:
            x = nn.ConvTranspose(width, [8], [4])(nn.leaky_relu(x))
            for dilation in 1, 3, 5:
                x = x + nn.Conv(width, 7, kernel_dilation=dilation)(nn.leaky_relu(x))
        return nn.Conv(1, 7, padding="CAUSAL")(x)


def flops(function, *arguments):
    with jaxpad.limit_cpu_kernels("jax"):
        return jax.jit(function).lower(*arguments).compile().cost_analysis()["flops"]


@pytest.mark.parametrize("frames", [1, 8])
def test_no_work_is_done_twice(frames):
    x = normal((1, 512, 16))
    variables = jax.eval_shape(Vocoder().init, jax.random.key(0), x)
    f = lambda x, variables: Vocoder().apply(variables, x)  # noqa: E731
    stream = Stream(f, x[:, :frames], variables)
    step = flops(stream.step, stream.initial_state(), x[:, :frames], variables)
    assert step < 1.1 * flops(f, x, variables) * frames / 512


def test_a_split_batch_stays_split():
    with jax.set_mesh(cpu_mesh({"a": 2})):
        chunk = jax.device_put(X[:, :4], jax.P("a"))
        stream = Stream(lambda x: conv(x).cumsum(1), chunk)
        state, y, valid = stream.step(stream.initial_state(), chunk, sizes=np.int32([4, 2]))
    assert {jax.typeof(a).sharding.spec[0] for a in jax.tree.leaves((state, y, valid))} == {"a"}
    assert_close(np.asarray(y)[1, 1:3], conv(X[1:, :2]).cumsum(1)[0])


def test_items_that_are_mixed_keep_time_together():
    stream = Stream(lambda x: conv(x) - x.mean(0), X[:, :4])
    assert stream.step(stream.initial_state(), X[:, :4], sizes=3)[2].tolist() == [
        False,
        True,
        True,
        True,
    ]
    with pytest.raises(
        ValueError, match=r"needs \(\), because the items keep time together: reduce_sum"
    ):
        stream.step(stream.initial_state(), X[:, :4], sizes=[4, 3])


def test_a_traced_size_outside_the_chunk_spoils_its_item_until_it_restarts():
    stream = Stream(conv, X[:, :4])
    step = jax.jit(checkify.checkify(stream.step, checkify.index_checks))
    error, (state, y, _) = step(stream.initial_state(), X[:, :4], sizes=np.int32([4, 5]))
    assert error.get() and np.isfinite(y[0]).all() and np.isnan(y[1, 1:]).all()
    assert np.isfinite(stream.step(streaming.restart(state, [False, True]), X[:, :4])[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk": X[:, :3]}, "a chunk of 3 frames .* a multiple of 2"),
        ({"chunk": X[:1, :4]}, r"chunk holds float32\[1, 4, 2\], but .* only the length of axis 1"),
        ({"sizes": [4, 5]}, "sizes holds 5, but sizes run from 0 to 4"),
        ({"sizes": [4, 4, 4]}, r"sizes has shape \(3,\) but needs \(2,\)"),
        ({"state": {}}, "state is that of another stream"),
        ({"args": (KERNEL[:2], True)}, r"args hold float32\[2, 2, 2\] where"),
        ({"args": (KERNEL, False)}, "args differ"),
    ],
)
def test_bad_arguments(change, message):
    stream = Stream(lambda x, kernel, _: conv(x, kernel, 2), X[:, :4], KERNEL, True)
    given = {
        "state": stream.initial_state(),
        "chunk": X[:, :4],
        "args": (KERNEL, True),
        "sizes": None,
    } | change
    with pytest.raises(ValueError, match=f"^step: {message}"):
        stream.step(given["state"], given["chunk"], *given["args"], sizes=given["sizes"])


def pieces_of(f, x, axis=1, **options):
    chunks = np.split(x, [3, 3, 4, 15, 16], axis)
    return np.concatenate(list(tiling.stream(f, chunks, **options)), axis)


@pytest.mark.quick(2)
@pytest.mark.parametrize("block", [None, 1, 16, 100])
def test_the_generator_takes_chunks_of_any_length(block, variables):
    f = partial(codec, variables=variables)
    assert_close(pieces_of(f, X, block=block), f(X))


def test_a_second_utterance_compiles_nothing(variables, caplog):
    pieces_of(partial(codec, variables=variables), X, block=4)
    assert (
        compiles(caplog, lambda: pieces_of(partial(codec, variables=variables), X[:, :22], block=4))
        == 0
    )


def test_the_generator_sees_weights_that_have_changed():
    weights = {"kernel": KERNEL}

    def f(x):
        return conv(x, weights["kernel"])

    pieces_of(f, X)
    weights["kernel"] = 2 * KERNEL
    assert_close(pieces_of(f, X), f(X))


def test_the_generator_finds_time_or_asks_for_it():
    def waveform(x):
        return conv(x[..., None], KERNEL[:, :1])[..., 0]

    assert_close(pieces_of(waveform, X[:1, :, 0]), waveform(X[:1, :, 0]))
    with pytest.raises(ValueError, match=r"^stream: .*axis=1 or axis=2 or axis=3"):
        pieces_of(partial(conv, kernel=normal((3, 3, 3, 2, 2))), normal((1, 20, 5, 5, 2)))
    with pytest.raises(ValueError, match="merged with another"):
        pieces_of(lambda x: x.reshape(-1, 1), X)


def test_a_signal_that_ends_before_the_first_piece_is_the_whole_call():
    def f(x):
        return conv(jnp.concatenate([x[:, 6:0:-1], x], 1), stride=2)

    for length in 2, 3:
        assert_close(list(tiling.stream(f, [X[:, :length]], block=8)), [f(X[:, :length])])


def test_a_model_that_needs_a_remainder():
    def f(x):
        return jaxpad.space_to_depth(conv(x, padding="VALID"), [3])

    assert_close(pieces_of(f, X), f(X))


def test_a_generator_that_ends_out_of_step_is_an_error_at_the_end():
    pieces = tiling.stream(partial(conv, stride=2), np.split(normal((1, 33, 2)), 3, 1))
    next(pieces)
    with pytest.raises(ValueError, match=r"^stream: .* 33 frames.* multiple of 2"):
        list(pieces)
