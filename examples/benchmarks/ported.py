"""PyTorch's own models through torchax, beside the same models in PyTorch. They need the zoo."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timm
import torch
import torchax
import transformers
from transformers.models.mimi.modeling_mimi import MimiConv1dPaddingCache

import jaxpad
from benchmarks import timing
from benchmarks.convolutions import Spec
from benchmarks.layers import random
from benchmarks.report import Comparison
from jaxpad import streaming

Calls = tuple[Callable[[], Any], Callable[[], Any]]  # jaxpad's, and PyTorch's.
_FROM_TIMM = "resnet18", "convnext_atto", "tf_efficientnet_lite0"


def compare(spec: Spec, left_out: Collection[str]) -> Comparison:
    torch.manual_seed(0)
    with torch.no_grad():
        calls = (_request if "timm" in spec else _chunk_of_mimi)(spec)
        ours, theirs = timing.median_seconds(list(calls))
    return Comparison(spec["name"], ours, {"PyTorch": theirs / ours}, {})


def from_torch(model: torch.nn.Module) -> Callable[[jax.Array], jax.Array]:
    tensors = [*model.eval().named_parameters(), *model.named_buffers()]
    arrays = {name: t.detach().numpy() for name, t in tensors if t.ndim or t.is_floating_point()}
    weights = jax.device_put(arrays)
    environment = torchax.default_env()

    def f(x: jax.Array) -> jax.Array:
        with environment:
            y = torch.func.functional_call(model, *environment.j2t_iso((weights, (x,))))
        return environment.t2j_iso(y)

    return f


def _request(spec: Spec) -> Calls:
    x = random(spec["shape"])
    model, twin = (timm.create_model(spec["timm"]).eval() for _ in range(2))
    twin.load_state_dict(model.state_dict())
    ours = partial(timing.wait_for, jax.jit(jaxpad.accelerate(from_torch(model))), x)
    layouts = zip((model, twin), timing.torch_layouts(x.ndim))
    theirs = [partial(m.to(memory_format=a), timing.tensor(x, x.ndim, a)) for m, a in layouts]
    timing.require_close(spec["name"], np.asarray(ours()), theirs[0]().numpy(), 2e-3)
    return ours, theirs[timing.fastest(theirs)]


def tile_lines() -> Iterator[str]:
    """The budget is the weights and a third of the whole call's temporaries."""
    yield "| at 1024 x 1024 | in tiles, ms | over the plain call | over the accelerated call |"
    yield "| --- | ---: | ---: | ---: |"
    for name in _FROM_TIMM:
        model, x = timm.create_model(name), random((1, 3, 1024, 1024))
        f = jax.jit(from_torch(model))
        wholes: Any = [jax.jit(g).lower(x).compile() for g in (f, jaxpad.accelerate(f))]
        budget = sum(tensor.nbytes for tensor in model.parameters())
        budget += wholes[0].memory_analysis().temp_size_in_bytes // 3
        tiled = partial(jaxpad.tiling.apply, f, x, memory=budget, channels_first=True)
        timing.require_close(name, np.asarray(tiled()), np.asarray(wholes[0](x)), 2e-3)
        calls = [partial(timing.wait_for, whole, x) for whole in wholes]
        ours, plain, fast = timing.median_seconds([tiled, *calls])
        yield f"| timm's {name} | {1000 * ours:.0f} | {ours / plain:.2f} | {ours / fast:.2f} |"


def ragged_lines() -> Iterator[str]:
    yield "| four full items of 160 x 160 | ragged, ms | over the accelerated dense call |"
    yield "| --- | ---: | ---: |"
    x, sizes = random((4, 3, 160, 160)), jnp.full((4, 2), 160)
    for name in _FROM_TIMM:
        f = from_torch(timm.create_model(name))
        ragged = jax.jit(partial(jaxpad.ragged.apply, f, channels_first=True))
        dense = jax.jit(jaxpad.accelerate(f))
        timing.require_close(name, np.asarray(ragged(x, sizes)[0]), np.asarray(dense(x)), 2e-3)
        ours, theirs = timing.median_seconds(
            [partial(timing.wait_for, ragged, x, sizes), partial(timing.wait_for, dense, x)]
        )
        yield f"| timm's {name} | {1000 * ours:.1f} | {ours / theirs:.2f} |"


class _MimiEncoder(torch.nn.Module):
    """All of it that comes before the codebooks."""

    def __init__(self) -> None:
        super().__init__()
        self.mimi = transformers.MimiModel(transformers.MimiConfig(attn_implementation="eager"))
        del self.mimi.decoder, self.mimi.decoder_transformer, self.mimi.quantizer

    def forward(self, x: torch.Tensor, pads: Any = None, keys: Any = None) -> torch.Tensor:
        x, mask = self.mimi.encoder(x, padding_cache=pads).mT, None
        if keys is None:  # transformers makes its own mask with torch.vmap, which torchax lacks.
            positions = torch.arange(x.shape[1], device=x.device)
            age = positions[:, None] - positions
            is_seen = (age >= 0) & (age < self.mimi.config.sliding_window)
            mask = torch.where(is_seen, 0.0, -1e9)[None, None]
        x = self.mimi.encoder_transformer(x, attention_mask=mask, past_key_values=keys)[0]
        return self.mimi.downsample(x.mT, padding_cache=pads)

    def caches(self) -> tuple[Any, Any]:
        """Those with which transformers streams it."""
        encoder = self.mimi.encoder
        layers = [
            *map(encoder.get_submodule, encoder._mimiconv1d_layer_names),
            self.mimi.downsample,
        ]
        pads = MimiConv1dPaddingCache(
            len(layers),
            [layer.padding_total for layer in layers],
            [layer.pad_mode for layer in layers],
            [layer.in_channels for layer in layers],
        )
        return pads, transformers.DynamicCache(config=self.mimi.config)


def _chunk_of_mimi(spec: Spec) -> Calls:
    model, chunk = _MimiEncoder().eval(), random(spec["shape"])
    stream = streaming.Stream(from_torch(model), chunk, axis=2)
    state = stream.initial_state()

    def ours() -> jax.Array:
        nonlocal state
        state, y, _ = stream.step(state, chunk)
        return jax.block_until_ready(y)

    theirs = partial(model, torch.tensor(np.asarray(chunk)), *model.caches())
    for _ in range(3):
        timing.require_close(spec["name"], np.asarray(ours()), theirs().numpy(), 2e-3)
    return ours, theirs
