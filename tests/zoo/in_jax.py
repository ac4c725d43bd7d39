"""Models in Keras, Flax, Haiku, Equinox and plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import signal

from tests.support import normal
from tests.zoo.model import Model, load, shaken

KEY = jax.random.key(0)


def from_keras(build, shape, smaller, piece):
    keras, rng = load("keras"), np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    model, x = build(keras), normal(shape)
    trained, fixed = (
        [jnp.asarray(shaken(v.path.replace("beta", "bias"), v.numpy(), rng)) for v in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    )
    return Model(lambda x: model.stateless_call(trained, fixed, x)[0], x, smaller, piece)


def keras_efficientnet():
    def build(keras):
        options = {"include_top": False, "weights": None, "include_preprocessing": False}
        return keras.applications.EfficientNetV2B0(**options)

    return from_keras(build, (1, 96, 96, 3), (70, 85), 64)


def keras_xception():
    def build(keras):
        return keras.applications.Xception(include_top=False, weights=None)

    return from_keras(build, (1, 103, 103, 3), (80, 91), 64)


def keras_recurrent():
    def build(keras):
        layers = keras.layers
        return keras.Sequential(
            [
                keras.Input((None, 1)),
                layers.STFTSpectrogram("magnitude", frame_length=16, frame_step=4, fft_length=16),
                layers.Conv1D(8, 3, padding="causal", activation="relu"),
                layers.LSTM(6, return_sequences=True),
            ]
        )

    return from_keras(build, (1, 160, 1), (101,), 16)


def keras_attention():
    def build(keras):
        x = keras.Input((None, 8))
        return keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))

    return from_keras(build, (1, 24, 8), (13,), 4)._replace(max_length=32)


def from_flax(model, x, smaller, piece):
    rng = np.random.default_rng(0)
    parameters = jax.tree.map_with_path(
        lambda path, a: jnp.asarray(shaken(jax.tree_util.keystr(path), np.asarray(a), rng)),
        model.params,
    )
    return Model(lambda x: model(x, params=parameters)[0], x, smaller, piece)


def flax_gpt2():
    transformers = load("transformers")
    config = transformers.GPT2Config(50, 64, n_embd=16, n_layer=2, n_head=2)
    tokens = np.random.default_rng(0).integers(50, size=(1, 24), dtype="int32")
    return from_flax(transformers.FlaxGPT2LMHeadModel(config), tokens, (13,), 1)._replace(
        max_length=64
    )


def flax_wav2vec2():
    transformers = load("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
    return from_flax(transformers.FlaxWav2Vec2Model(config), normal((1, 400)), (253,), 40)


def haiku_recurrent():
    hk = load("haiku")

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        x, core = jax.nn.relu(hk.Conv1D(6, 3, padding=hk.pad.causal)(x)), hk.GRU(4)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    x = normal((1, 24, 3))
    parameters = model.init(KEY, x)
    return Model(lambda x: model.apply(parameters, x), x, (13,), 4)


def equinox_attention():
    eqx = load("equinox")
    attention, rotary = (
        eqx.nn.MultiheadAttention(2, 8, key=KEY),
        eqx.nn.RotaryPositionalEmbedding(4),
    )

    def turned(queries, keys, values):
        return *map(jax.vmap(rotary, 1, 1), (queries, keys)), values

    def f(x):
        age = jnp.arange(x.shape[0])[:, None] - jnp.arange(x.shape[0])
        return attention(x, x, x, (age >= 0) & (age < 6), process_heads=turned)

    return Model(jax.vmap(f), normal((1, 24, 8)), (13,), 4)


def s5():
    """After Smith, Warrington and Linderman (2023)."""
    poles = np.exp(-0.1 + 1j * np.arange(6)).astype("complex64")
    into, out_of = normal((4, 6)).astype("complex64"), normal((6, 4), 1).astype("complex64")

    def combine(earlier, later):
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    def f(x):
        inputs = x @ into
        states = lax.associative_scan(
            combine, (jnp.broadcast_to(poles, inputs.shape), inputs), axis=1
        )
        return (states[1] @ out_of).real + x

    return Model(f, normal((1, 24, 4)), (13,), 4)


def spectral_gate():
    def f(x):
        spectrum = signal.stft(x, nperseg=16)[2]
        return signal.istft(spectrum * jax.nn.sigmoid(8 * abs(spectrum) - 1), nperseg=16)[1]

    return Model(f, normal((1, 160)), (104,), 16)
