"""Models that other people wrote, built from their own packages, through every client."""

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
YES, AHEAD = "yes", "no: it looks ahead"
# The manual's table: a package, a model, and what a stream, tiles and a ragged batch make of it.
ZOO = {
    in_jax.keras_efficientnet: ("Keras", "EfficientNetV2B0", "", YES, YES),
    in_jax.keras_xception: ("Keras", "Xception", "", YES, YES),
    in_jax.keras_recurrent: ("Keras", "STFT, causal convolution and LSTM", YES, "", YES),
    in_jax.keras_attention: ("Keras", "causal attention", YES, "", YES),
    in_torch.timm_resnet: ("timm", "ResNet-18", "", YES, YES),
    in_torch.timm_convnext: ("timm", "ConvNeXt", "", YES, YES),
    in_torch.timm_efficientnet: ("timm", "EfficientNet-Lite", "", YES, YES),
    in_torch.timm_vit: ("timm", "ViT of any size", "", YES, YES),
    in_torch.monai_unet: ("MONAI", "U-Net in 3-D", "", YES, YES),
    in_torch.diffusers_decoder: ("diffusers", "VAE decoder", "", YES, YES),
    in_torch.diffusers_video_decoder: ("diffusers", "Wan's video decoder", YES, "", YES),
    in_torch.spandrel_esrgan: ("spandrel", "ESRGAN", "", YES, YES),
    in_torch.transformers_mimi: ("transformers", "Mimi's decoder", YES, "", YES),
    in_torch.transformers_dac: ("transformers", "DAC's decoder", YES, "", YES),
    in_torch.transformers_encodec: ("transformers", "EnCodec's encoder", YES, "", YES),
    in_torch.transformers_encodecs_first_layer: (
        "transformers",
        "EnCodec's first layer",
        YES,
        "",
        "",
    ),
    in_torch.transformers_mistral: ("transformers", "Mistral", YES, "", YES),
    in_torch.transformers_gpt2: ("transformers", "GPT-2", YES, "", YES),
    in_torch.transformers_gptj: ("transformers", "GPT-J", YES, "", YES),
    in_torch.transformers_deberta: ("transformers", "DeBERTa", "", "", YES),
    in_torch.transformers_segformer: ("transformers", "SegFormer", "", YES, YES),
    in_torch.transformers_dinov2: ("transformers", "DINOv2", "", YES, YES),
    in_jax.flax_gpt2: ("transformers", "GPT-2 in Flax", YES, "", YES),
    in_jax.flax_wav2vec2: ("transformers", "Wav2Vec2 in Flax", AHEAD, "", YES),
    in_torch.torch_upsamplings: ("PyTorch", "upsampling of pictures", "", YES, YES),
    in_torch.torch_linear_upsampling: ("PyTorch", "linear upsampling", YES, YES, YES),
    in_jax.haiku_recurrent: ("Haiku", "convolution and GRU", YES, "", YES),
    in_jax.equinox_attention: ("Equinox", "rotary attention in a band", YES, "", YES),
    in_jax.s5: ("JAX", "S5, on `associative_scan`", YES, "", YES),
    in_jax.spectral_gate: ("JAX", "`stft`, a gate and `istft`", YES, "", YES),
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


def is_told_that_it_looks_ahead(model):
    with pytest.raises(ValueError, match=r"attention.*modeling_.*looks at all positions"):
        streamed(model)


def cases():
    for build, (_, _, *cells) in ZOO.items():
        for client, cell in zip((accelerated, streamed, tiled, on_a_ragged_batch), [YES, *cells]):
            if check := {YES: client, AHEAD: is_told_that_it_looks_ahead}.get(cell):
                yield pytest.param(build, check, id=f"{build.__name__}, {client.__name__}")


@functools.lru_cache(maxsize=1)
def built(build):
    return build()


@pytest.mark.parametrize(("build", "client"), list(cases()))
def test_model(build, client):
    client(built(build))


def test_the_manual_shows_this_table():
    table = "".join(f"| {' | '.join(row)} |\n" for row in ZOO.values())
    assert in_torch.PAGE.read_text("utf-8").endswith(f"--- |\n{table}")
