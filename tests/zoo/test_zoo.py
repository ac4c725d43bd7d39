"""Models that other people wrote, built from their own packages, through every client.

What does not work yet is a strict expected failure, so a change that mends it must say so here.
"""

import functools

import jax
import numpy as np
import pytest

import jaxpad
from jaxpad import ragged, tiling
from tests.zoo import in_jax, in_torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.filterwarnings("ignore"),
]
WORKS = pytest.mark.slow
REFUSED = pytest.mark.xfail(reason="it is refused", raises=ValueError, strict=True)
# For a stream, tiles and a ragged batch. None stands where a client does not apply.
ZOO = {
    in_jax.keras_efficientnet: (None, WORKS, WORKS),
    in_jax.keras_xception: (None, WORKS, WORKS),
    in_jax.keras_recurrent: (WORKS, None, WORKS),
    in_jax.keras_attention: (REFUSED, None, WORKS),
    in_torch.timm_resnet: (None, WORKS, WORKS),
    in_torch.timm_convnext: (None, WORKS, WORKS),
    in_torch.timm_efficientnet: (None, WORKS, WORKS),
    in_torch.timm_vit: (None, REFUSED, REFUSED),
    in_torch.monai_unet: (None, WORKS, WORKS),
    in_torch.diffusers_decoder: (None, REFUSED, WORKS),
    in_torch.diffusers_video_decoder: (WORKS, None, REFUSED),
    in_torch.spandrel_esrgan: (None, REFUSED, WORKS),
    in_torch.transformers_mimi: (WORKS, None, WORKS),
    in_torch.transformers_dac: (WORKS, None, WORKS),
    in_torch.transformers_encodec: (REFUSED, None, REFUSED),
    in_torch.transformers_encodecs_first_layer: (WORKS, None, None),
    in_torch.transformers_mistral: (WORKS, None, WORKS),
    in_jax.flax_gpt2: (REFUSED, None, WORKS),
    in_jax.flax_wav2vec2: (None, None, WORKS),
    in_jax.haiku_recurrent: (WORKS, None, WORKS),
    in_jax.equinox_attention: (REFUSED, None, WORKS),
    in_jax.s5: (REFUSED, None, REFUSED),
    in_jax.spectral_gate: (REFUSED, None, WORKS),
}


def assert_near(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(actual - expected).max() <= 2e-4 * np.abs(expected).max()


def smaller_item(model):
    return model.x[:, *[slice(None)] * model.channels_first, *map(slice, model.smaller)]


def accelerated(model):
    expected = jax.jit(model.f)(model.x)
    assert_near(jax.jit(jaxpad.accelerate(model.f))(model.x), expected)
    assert_near(expected, expected if model.reference is None else model.reference)


def streamed(model):
    axis = 1 + model.channels_first
    for length in model.x.shape[axis], model.smaller[0]:
        x = model.x.take(range(length), axis)
        pieces = tiling.stream(
            model.f, [x], axis=axis, block=model.piece, max_length=model.max_length
        )
        assert_near(np.concatenate(list(pieces), axis), jax.jit(model.f)(x))


def tiled(model):
    y = tiling.apply(model.f, model.x, model.piece, channels_first=model.channels_first)
    assert_near(y, jax.jit(model.f)(model.x))


def on_a_ragged_batch(model):
    items = model.x, smaller_item(model)
    x = np.full_like(model.x, np.nan if model.x.dtype.kind == "f" else -1).repeat(2, 0)
    for slot, item in zip(x, items):
        slot[*map(slice, item.shape[1:])] = item[0]
    sizes = np.array([i.shape[1 + model.channels_first :][: len(model.smaller)] for i in items])
    run = functools.partial(ragged.apply, model.f, channels_first=model.channels_first)
    for y, item in zip(np.asarray(jax.jit(run)(x, sizes)[0]), items):
        (expected,) = jax.jit(model.f)(item)
        assert_near(y[*map(slice, expected.shape)], expected)


def cases():
    for build, outcomes in ZOO.items():
        clients = accelerated, streamed, tiled, on_a_ragged_batch
        for client, mark in zip(clients, [WORKS, *outcomes]):
            if mark:
                name = f"{build.__name__}, {client.__name__}"
                yield pytest.param(build, client, marks=mark, id=name)


@functools.lru_cache(maxsize=1)
def built(build):
    return build()


@pytest.mark.parametrize(("build", "client"), list(cases()))
def test_model(build, client):
    client(built(build))


@pytest.mark.xfail(reason="the error names another layer", raises=AssertionError, strict=True)
def test_a_stream_of_wav2vec2_is_told_that_its_attention_looks_ahead():
    with pytest.raises(ValueError, match=r"cannot be streamed.* looks at all positions"):
        streamed(built(in_jax.flax_wav2vec2))
