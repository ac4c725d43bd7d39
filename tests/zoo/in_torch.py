"""PyTorch's models, which reach JAX through torchax. They have their channels first."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import ROOT, normal
from tests.zoo.model import Model, load, shaken

PAGE = ROOT / "docs/other-models.md"


@cache
def recipes():
    """The manual's, which also register the recurrent layers."""
    names = {"jax": jax, "jnp": jnp, "np": np, "torch": load("torch"), "torchax": load("torchax")}
    text = PAGE.read_text("utf-8")
    for pattern in r"^def from_torch.*?^    return f$", r"^def lstm_cell.*?(?=^```)":
        exec(re.search(pattern, text, re.M | re.S)[0], names)
    return names


def from_torch(build, shape, smaller, piece, call=lambda model, x: model(x), channels_first=True):
    torch, rng = load("torch"), np.random.default_rng(0)

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build()

        def forward(self, x):
            return call(self.model, x)

    torch.manual_seed(0)
    model, x = Wrapper().eval(), normal(shape)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.tensor(shaken(name, tensor.numpy(), rng)))
        reference = model(torch.tensor(x)).numpy()
    return Model(recipes()["from_torch"](model), x, smaller, piece, channels_first, reference)


def from_timm(name, smaller=(70, 85), **options):
    timm = load("timm")
    return from_torch(lambda: timm.create_model(name, **options), (1, 3, 96, 96), smaller, 64)


def timm_resnet():
    return from_timm("resnet18")


def timm_convnext():
    return from_timm("convnext_atto")


def timm_efficientnet():
    return from_timm("tf_efficientnet_lite0")


def timm_vit():
    torch, torchax = load("torch"), load("torchax")

    def bicubic(x, size, *_):
        return torchax.interop.call_jax(jax.image.resize, x, (*x.shape[:2], *size), "cubic")

    # torchax's own form of this operator raises an error.
    torchax.default_env().override_op_definition(torch.ops.aten._upsample_bicubic2d_aa, bicubic)
    return from_timm("vit_tiny_patch16_224", (64, 80), dynamic_img_size=True, depth=2)


def monai_unet():
    nets = load("monai.networks.nets")
    return from_torch(
        lambda: nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1),
        (1, 1, 24, 24, 24),
        (16, 20, 12),
        12,
    )


def diffusers_decoder():
    diffusers = load("diffusers")

    def build():
        return diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=(8, 16),
            norm_num_groups=4,
        ).decoder

    return from_torch(build, (1, 4, 16, 16), (11, 14), 8)


def diffusers_video_decoder():
    wan = load("diffusers.models.autoencoders.autoencoder_kl_wan")
    return from_torch(
        lambda: wan.WanDecoder3d(4, 4, [1, 2], 1, temperal_upsample=[False]),
        (1, 4, 8, 4, 4),
        (5, 3, 4),
        2,
    )


def spandrel_esrgan():
    esrgan = load("spandrel.architectures.ESRGAN")
    return from_torch(
        lambda: esrgan.ESRGAN(num_filters=8, num_blocks=1), (1, 3, 24, 24), (17, 20), 12
    )


def transformers_mimi():
    torch, transformers = load("torch"), load("transformers")
    config = transformers.MimiConfig(
        hidden_size=16,
        num_filters=4,
        upsampling_ratios=[4, 2],
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        intermediate_size=32,
        upsample_groups=16,
        codebook_size=8,
        codebook_dim=4,
        vector_quantization_hidden_dimension=4,
        num_quantizers=2,
        sliding_window=6,
        attn_implementation="eager",
    )

    def call(model, x):
        # transformers makes its own mask with torch.vmap, which torchax does not have.
        positions = torch.arange(x.shape[2], device=x.device)
        age = positions[:, None] - positions
        mask = torch.where((age >= 0) & (age < 6), 0.0, -1e9)[None, None]
        return model.decoder(model.decoder_transformer(x.mT, attention_mask=mask)[0].mT)

    return from_torch(lambda: transformers.MimiModel(config), (1, 16, 24), (13,), 2, call)


def transformers_dac():
    transformers = load("transformers")
    config = transformers.DacConfig(4, [2, 4], 16, n_codebooks=1, codebook_size=4, codebook_dim=2)
    return from_torch(lambda: transformers.DacModel(config).decoder, (1, 16, 24), (13,), 4)


def transformers_encodec(layers=None):
    transformers = load("transformers")
    config = transformers.EncodecConfig(hidden_size=8, num_filters=4, upsampling_ratios=[2, 2])
    parametrize = load("torch.nn.utils.parametrize")

    def build():
        encoder = transformers.EncodecModel(config).encoder
        for layer in filter(parametrize.is_parametrized, list(encoder.modules())):
            parametrize.remove_parametrizations(layer, "weight")  # torchax cannot swap those.
        encoder.layers = encoder.layers[:layers]
        return encoder

    return from_torch(build, (1, 1, 48), (5,), 8)


def transformers_encodecs_first_layer():
    """It pads an item that is shorter than its window in another way."""
    return transformers_encodec(layers=1)


def from_embeddings(build, piece):
    def call(model, x):
        return model(inputs_embeds=x)[0]

    return from_torch(build, (1, 24, 16), (13,), piece, call, channels_first=False)


def transformers_gpt2():
    transformers = load("transformers")
    config = transformers.GPT2Config(50, 64, 16, 2, 2, attn_implementation="eager", use_cache=False)
    build = partial(transformers.GPT2Model, config)
    return from_embeddings(build, 1)._replace(max_length=64)


def transformers_gptj():
    """It keeps its table of positions for its next call, and cuts its mask from a wider one."""
    transformers = load("transformers")
    config = transformers.GPTJConfig(50, 64, 16, 2, 2, rotary_dim=4, use_cache=False)
    build = partial(transformers.GPTJModel, config)
    return from_embeddings(build, 4)._replace(max_length=64)


def transformers_deberta():
    """It has a table of integers."""
    transformers = load("transformers")
    config = transformers.DebertaV2Config(50, 16, 1, 2, 32, relative_attention=True)
    build = partial(transformers.DebertaV2Model, config)
    return from_embeddings(build, 4)


def transformers_segformer():
    transformers = load("transformers")
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8
    )
    build = partial(transformers.SegformerForSemanticSegmentation, config)
    return from_torch(build, (1, 3, 96, 96), (70, 85), 32, lambda model, x: model(x)[0])


def transformers_dinov2():
    transformers = load("transformers")
    build = partial(
        transformers.Dinov2Model, transformers.Dinov2Config(16, 2, 2, image_size=28, patch_size=7)
    )
    return from_torch(build, (1, 3, 70, 56), (42, 49), 28, lambda model, x: model(x)[0])


def torch_upsamplings():
    nn = load("torch.nn")
    modes = ["nearest-exact", "bilinear", "bicubic"]
    layers = [nn.Upsample(scale_factor=1.5, mode=mode) for mode in modes]
    layers += [nn.UpsamplingBilinear2d(scale_factor=2), nn.PixelShuffle(2)]
    return from_torch(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), *layers), (1, 3, 18, 18), (10, 18), 8
    )


def torch_linear_upsampling():
    nn = load("torch.nn")
    up = nn.Upsample(scale_factor=4, mode="linear")
    return from_torch(lambda: nn.Sequential(nn.Conv1d(3, 4, 3), up), (1, 3, 40), (17,), 8)


def transformers_mistral():
    transformers = load("transformers")
    config = transformers.MistralConfig(50, 16, 32, 2, 2, 1, sliding_window=6, use_cache=False)
    # Its usual masks need torch.vmap. It has these for runtimes that lack that.
    name = config._attn_implementation = "sdpa_without_vmap"
    masks = load("transformers.integrations.executorch").sdpa_mask_without_vmap
    transformers.AttentionMaskInterface.register(name, masks)
    transformers.AttentionInterface.register(name, transformers.AttentionInterface()["sdpa"])
    build = partial(transformers.MistralModel, config)
    return from_embeddings(build, 4)
