"""A model that is written once gives its one-shot result a chunk at a time."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import linen, streaming, torchlike
from tests.support import assert_close, cpu_mesh, ints, normal, pick, seeds, with_ties

KEY = jax.random.key(0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        y = nn.Conv(4, (3,), padding="VALID", kernel_dilation=2)(linen.CausalPad(4)(x))
        return x + nn.tanh(y), None


class Codec(nn.Module):
    """Its stride is 6."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (5,), 2, "VALID")(linen.CausalPad(3, stride=2, mode="edge")(x))
        x = nn.remat(Block)()(x)[0]
        stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)
        x = linen.MaxPool((4,), 3, "CAUSAL")(stack()(x)[0])
        smooth = linen.AvgPool((3,), 1, "CAUSAL", count_include_pad=False)
        x = linen.ConvTranspose(4, 7, 3, "CAUSAL")(smooth(smooth(x)))
        return linen.DepthToSpace((2,))(x)


def in_chunks(model, variables, x, cuts, axis=1):
    chunks = jnp.split(x, cuts, axis)
    first = state = streaming.initial_state(model, variables, chunks[0])
    step, outputs = jax.jit(partial(streaming.apply, model)), []
    for chunk in chunks:
        state, y = step(variables, state, chunk)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, first)
        outputs.append(y)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *outputs)


@pytest.fixture(scope="module")
def codec():
    x = normal((3, 48, 2))
    return x, *jax.jit(Codec().init_with_output)(KEY, x)


@pytest.mark.quick(1)
def test_uneven_chunks(codec, path):
    x, expected, variables = codec
    assert list(variables) == ["params"]
    assert_close(in_chunks(Codec(), variables, x, [6, 12, 30]), expected)


def test_scan_gives_the_one_shot_gradients(codec):
    x, _, variables = codec

    def scanned(variables, x):
        chunks = jnp.stack(jnp.split(x, 4, 1))
        state = streaming.initial_state(Codec(), variables, chunks[0])
        return jnp.concatenate(
            lax.scan(partial(streaming.apply, Codec(), variables), state, chunks)[1], 1
        )

    def gradients(run):
        return jax.jit(jax.grad(lambda *a: jnp.sin(run(*a)).sum(), (0, 1)))(variables, x)

    assert_close(gradients(scanned), gradients(Codec().apply), 1e-4)


def test_one_item_restarts_while_the_others_go_on(codec):
    x, expected, variables = codec
    step = jax.jit(partial(streaming.apply, Codec(), variables))
    state = streaming.initial_state(Codec(), variables, jax.ShapeDtypeStruct((3, 6, 2), x.dtype))
    state, _ = step(state, jnp.asarray(x[:, :24]).at[1].set(np.nan))
    state = jax.jit(streaming.restart)(state, jnp.arange(3) == 1)
    _, y = step(state, jnp.asarray(x[:, 24:]).at[1].set(x[1, :24]))
    assert_close(y, expected[:, 24:].at[1].set(expected[1, :24]))


def test_a_sharded_batch_in_scan():
    x, model = normal((2, 8, 3)), linen.MaxPool((3,), 1, "CAUSAL")
    with jax.set_mesh(cpu_mesh({"a": 2})):
        chunks = jax.device_put(np.stack(np.split(x, 2, 1)), jax.P(None, "a"))
        state = streaming.initial_state(model, {}, chunks[0])
        y = lax.scan(partial(streaming.apply, model, {}), state, chunks)[1]
    assert_close(np.concatenate(np.asarray(y), 1), model(x))


@seeds(8)
def test_each_layer(seed, path):
    rng = np.random.default_rng(seed)
    rank, first = pick(rng, 1, 1, 2), pick(rng, False, True)
    sizes, strides = ints(rng, 1, 5, rank), ints(rng, 1, 3, rank)
    dilation, padding = ints(rng, 1, 2, rank), ["CAUSAL", pick(rng, "SAME", "CIRCULAR")][:rank]
    pool = sizes, strides, padding, dilation
    layer = [
        partial(linen.MaxPool, *pool, return_indices=True),
        partial(linen.MinPool, *pool),
        partial(linen.AvgPool, *pool),
        partial(linen.AvgPool, *pool, count_include_pad=False),
        partial(linen.LPPool, *pool),
        partial(linen.ConvTranspose, 2, *pool, bias_init=nn.initializers.ones),
        partial(linen.ConvTranspose, 2, *pool, transpose_kernel=True),
        partial(linen.MaxPool, *pool, return_indices=True),
    ][seed % 8](channels_first=first)
    x = with_ties(rng, (2, 5 * strides[0], *[9] * (rank - 1), 3)) - 3
    if seed % 8 == 7:
        x[rng.random(x.shape) < 0.7] = -np.inf
    x, axis = (np.moveaxis(x, -1, 1), 2) if first else (x, 1)
    expected, variables = jax.jit(layer.init_with_output)(KEY, x)
    assert_close(in_chunks(layer, variables, x, strides[0] * np.array([1, 2, 4]), axis), expected)


def test_a_mask_streams_with_its_frames():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linen.AvgPool((4,), 1, "CAUSAL")(x, mask=x[..., 0] > 0)

    x = normal((2, 9, 2))
    assert_close(in_chunks(Masked(), {}, x, [1, 2, 7]), Masked().apply({}, x))


@pytest.mark.parametrize("options", [{"mode": "EDGE"}, {"value": 5}])
def test_causal_pad_before_a_two_dimensional_convolution(options):
    model = nn.Sequential([linen.CausalPad([4, 1], **options), nn.Conv(2, (5, 3), padding="VALID")])
    expected, variables = model.init_with_output(KEY, x := normal((2, 6, 5, 3)))
    assert_close(in_chunks(model, variables, x, [1, 2]), expected)


@pytest.mark.parametrize("frames", [3, 4, 0])
def test_a_bad_chunk_is_told_the_multiple(codec, frames):
    x, _, variables = codec
    state = streaming.initial_state(Codec(), variables, x)
    with pytest.raises(ValueError, match=r"^apply: .* each chunk a multiple of 6\b"):
        streaming.apply(Codec(), variables, state, x[:, :frames])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (linen.MaxPool((3,), 1, "SAME"), "MaxPool.* looks ahead.*streaming.Stream"),
        (linen.AvgPool((3,), 1, "CIRCULAR"), "AvgPool.* wraps around"),
        (linen.ConvTranspose(2, 4, 2), "ConvTranspose.* looks ahead"),
        (linen.Pad([(2, 0)]), "Pad.* pads or crops"),
        (linen.AdaptiveAvgPool([1]), "AdaptiveAvgPool.* sums over"),
        (linen.Resize(scale=[2]), "Resize.* looks ahead"),
        (linen.BlurPool([4]), "BlurPool.* looks ahead"),
        (torchlike.MaxPool1d(3, 1, 1, channels_first=False), "MaxPool1d.* looks ahead"),
        (nn.Conv(2, 3), "layers_0.* looks ahead"),
        (nn.GroupNorm(1), "layers_0.* sums over"),
    ],
)
def test_a_layer_that_cannot_stream_is_named(layer, message):
    model, x = nn.Sequential([layer]), normal((1, 8, 2))
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match=message):
        streaming.initial_state(model, model.init(KEY, x), x)


def test_time_is_the_first_axis_that_the_model_looks_along():
    def across_features(x):
        return jaxpad.avg_pool(x, (3,), 1, "SAME", channels_first=True)

    layers = linen.MaxPool((2,), 2), linen.Resize(scale=[3], method="nearest"), across_features
    model, x = nn.Sequential([*layers, linen.ConvTranspose(2, 2, 2)]), normal((1, 8, 4))
    expected, variables = model.init_with_output(KEY, x)
    assert_close(in_chunks(model, variables, x, [2]), expected)


def test_a_state_for_another_stream_is_refused():
    model, x = linen.MaxPool((3,), 1, "CAUSAL"), normal((2, 4, 1))
    state = streaming.initial_state(model, {}, x)
    for wrong in x[:1], x.astype(jnp.bfloat16):
        with pytest.raises(ValueError, match="state is that of another stream"):
            streaming.apply(model, {}, state, wrong)
    with pytest.raises(ValueError, match="does not fit this model"):
        streaming.apply(model, {}, {}, x)
    with pytest.raises(TypeError, match="items must be bool"):
        streaming.restart(state, [1])


@pytest.mark.quick(1)
def test_an_nnx_model(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    rngs, x = nnx.Rngs(0), normal((2, 12, 3))
    model = nnx.Sequential(
        linen.CausalPad(2, stride=2, mode="edge"),
        nnx.Conv(3, 4, 4, 2, padding="VALID", rngs=rngs),
        nnx.Dropout(0.5, deterministic=True, rngs=rngs),
        linen.MaxPool((3,), 1, "CAUSAL"),
        jaxpad.nnx.ConvTranspose(4, 2, 5, 2, padding="CAUSAL", rngs=rngs),
    )
    expected, stream = model(x), jaxpad.nnx.Stream(model, x[:, :2])
    step = nnx.jit(lambda stream, chunk: stream(chunk))
    assert_close(jnp.concatenate([step(stream, c) for c in np.split(x, 3, 1)], 1), expected)
    assert_close(model(x), expected)
    assert jax.tree.leaves(nnx.state(stream, jaxpad.nnx.StreamState))

    stream.restart([True, True])
    scan = nnx.scan(lambda stream, chunk: (stream, stream(chunk)))
    assert_close(jnp.concatenate(scan(stream, jnp.stack(np.split(x, 2, 1)))[1], 1), expected)
    with pytest.raises(ValueError, match="multiple of 2"):
        stream(x[:, :3])
    with pytest.raises(ValueError, match="not causal"):
        jaxpad.nnx.Stream(nnx.Conv(3, 3, 3, rngs=rngs), x)


def test_an_nnx_stream_sees_new_weights_and_inner_transforms():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    class Model(nnx.Module):
        def __init__(self):
            self.conv = nnx.Conv(3, 4, 3, padding="CAUSAL", rngs=nnx.Rngs(0))

        def __call__(self, x):
            return nnx.remat(lambda conv, x: conv(x))(self.conv, x)

    model, x = Model(), normal((2, 6, 3))
    stream = jaxpad.nnx.Stream(model, x)
    model.conv.kernel[...] *= 2
    assert_close(jnp.concatenate([stream(c) for c in np.split(x, 3, 1)], 1), model(x))


class Calls(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return linen.Conv(2, 3, padding="CAUSAL")(self.function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.Conv(2, 3, padding="CAUSAL")(x),
        lambda x: nn.RNN(nn.GRUCell(2))(x),
        lambda x: jaxpad.max_pool(x, [3], 1, "CAUSAL"),
    ],
)
def test_any_librarys_causal_layer_streams(function):
    model, x = Calls(function), normal((2, 8, 2))
    with jax.numpy_rank_promotion("allow"):
        expected, variables = model.init_with_output(KEY, x)
        assert_close(in_chunks(model, variables, x, [1, 4]), expected)


def test_further_arguments_may_be_fixed_or_follow_the_chunk():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, gain, *, mask, is_negated):
            y = linen.AvgPool((3,), 1, "CAUSAL")(x * gain, mask=mask)
            return -y if is_negated else y

    x, gain, pieces = normal((2, 8, 2)), normal((1, 1, 2)), []
    options = {"mask": x[:, :4, 0] > 0, "is_negated": True}
    state = streaming.initial_state(Model(), {}, x[:, :4], gain, **options)
    for chunk in np.split(x, 2, 1):
        options["mask"] = chunk[..., 0] > 0
        state, y = streaming.apply(Model(), {}, state, chunk, gain, **options)
        pieces.append(y)
    expected = Model().apply({}, x, gain, mask=x[..., 0] > 0, is_negated=True)
    assert_close(jnp.concatenate(pieces, 1), expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize("frames", [1, 4])
def test_one_pad_serves_two_layers(frames):
    def layers(x):
        x = nn.LayerNorm()(nn.Conv(4, 1)(nn.Dense(3)(x))).repeat(2, 1)
        x = nn.Conv(2, 3, padding="VALID")(nn.Conv(2, 2, padding="VALID")(linen.CausalPad(3)(x)))
        return x.reshape(len(x), -1, 4)

    model, x = Calls(layers), normal((1, 8, 2))
    expected, variables = jax.jit(model.init_with_output)(KEY, x)
    assert_close(in_chunks(model, variables, x, [frames]), expected)
