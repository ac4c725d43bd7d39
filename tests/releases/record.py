"""Records a release: `python -m tests.releases.record FOLDER`, with that release installed."""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import serialization

from jaxpad import linen, streaming, torchlike
from tests.releases import streams
from tests.support import ROOT

MODULES = [
    "jaxpad",
    "jaxpad.initializers",
    "jaxpad.linen",
    "jaxpad.nnx",
    "jaxpad.onnxlike",
    "jaxpad.paddlelike",
    "jaxpad.ragged",
    "jaxpad.streaming",
    "jaxpad.tiling",
    "jaxpad.torchlike",
    "jaxpad.torchlike.functional",
]
NOISE = jax.nn.initializers.normal(1)
GROUPED = {"feature_group_count": 2, "bias_init": NOISE}

# A layer with parameters, and the shapes of its inputs.
LINEN = {
    "linen": (linen.ConvTranspose(5, (4, 3), 2, bias_init=NOISE), [(1, 3, 4, 4)]),
    "linen_transposed": (
        linen.ConvTranspose(6, (3, 3), 2, 1, transpose_kernel=True, output_padding=1, **GROUPED),
        [(1, 3, 4, 4)],
    ),
    "linen_streaming": (linen.StreamingConvTranspose(6, 5, 2, **GROUPED), [(1, 2, 4), (1, 3, 4)]),
    "torchlike_1d": (torchlike.ConvTranspose1d(4, 6, 4, 2, 1, groups=2), [(1, 4, 5)]),
    "torchlike_2d": (torchlike.ConvTranspose2d(4, 3, (3, 2), 2, dilation=2), [(1, 4, 3, 2)]),
    "torchlike_3d": (torchlike.ConvTranspose3d(2, 3, 2, 2, bias=False), [(1, 2, 2, 2, 2)]),
    "linen_conv": (linen.Conv(6, (3, 2), 2, mode="reflect", **GROUPED), [(1, 5, 4, 4)]),
    "torchlike_conv": (torchlike.Conv2d(4, 6, (3, 2), 2, 1, groups=2), [(1, 4, 5, 4)]),
}


def nnx_layer(name, seed):
    from flax import nnx

    from jaxpad.nnx import Conv, Conv2d, ConvTranspose, ConvTranspose2d

    if name == "nnx_conv":
        return Conv(4, 6, (3, 2), 2, **GROUPED, rngs=nnx.Rngs(seed))
    if name == "nnx_torchlike_conv":
        return Conv2d(3, 6, (3, 2), groups=3, rngs=nnx.Rngs(seed))
    if name == "nnx_torchlike":
        return ConvTranspose2d(3, 6, (4, 3), 2, groups=3, rngs=nnx.Rngs(seed))
    return ConvTranspose(4, 6, (4, 3), 2, **GROUPED, rngs=nnx.Rngs(seed))


def stream_model():
    return nn.Sequential(
        [
            linen.CausalPad(2, stride=2, mode="edge"),
            nn.Conv(4, 4, 2, "VALID"),
            linen.MaxPool((3,), 1, "CAUSAL"),
            linen.ConvTranspose(3, 5, 2, "CAUSAL"),
            linen.ConvTranspose(2, 2, 2),
        ]
    )


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + linen.Conv(4, 3, padding="CAUSAL", kernel_dilation=2)(nn.elu(x)), None


class Codec(nn.Module):
    """Every kind of state: of a layer that is called twice, under `scan`, and with a mask."""

    @nn.compact
    def __call__(self, x):
        x = linen.Conv(4, 4, 2, [(2, 0)], mode="edge")(x)
        stack = nn.scan(Residual, {"params": 0, "stream": 0}, split_rngs={"params": True}, length=2)
        x = stack()(x, None)[0]
        smooth = linen.AvgPool((5,), 1, "CAUSAL", count_include_pad=False)
        x = linen.MinPool((4,), 1, "CAUSAL")(smooth(smooth(x)))
        x = linen.AvgPool((3,), 1, "CAUSAL")(x, mask=x[..., 0] > x[..., 1])
        return linen.ConvTranspose(2, 5, 2, "CAUSAL")(x)


def nnx_stream(chunk):
    from flax import nnx

    from jaxpad.nnx import Conv, ConvTranspose, Stream

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        Conv(3, 4, 4, 2, padding="CAUSAL", rngs=rngs),
        linen.MaxPool((4,), 1, "CAUSAL"),
        ConvTranspose(4, 2, 5, 2, padding="CAUSAL", rngs=rngs),
    )
    return Stream(model, chunk)


STREAMS = {"stream": stream_model(), "stream_codec": Codec()}


def signature(function):
    """Each parameter as "name kind default". Defaults that are objects only have to exist."""

    def default(value):
        is_plain = value is None or isinstance(value, bool | int | float | str)
        return (
            "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "..."
        )

    parameters = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in parameters]


def signatures(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isclass(member):
            for method in "__init__", "__call__", "initialize_carry":
                if any(
                    method in vars(base)
                    for base in member.__mro__
                    if base.__module__.startswith("jaxpad")
                ):
                    found[f"{name}.{method}"] = signature(getattr(member, method))
        elif callable(member):
            found[name] = signature(member)
    return found


def programs_of_the_manual():
    """For each page that has any, its blocks of code and nothing else."""
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        blocks = re.findall(r"^```py(?:thon|con)\n.*?^```\n", page.read_text("utf-8"), re.M | re.S)
        if blocks:
            yield page.name, "\n".join(blocks)


def main(folder):
    from flax import nnx

    def save(name, variables, inputs, outputs):
        contents = {"variables": variables, "inputs": inputs, "outputs": jax.tree.leaves(outputs)}
        (folder / f"{name}.msgpack").write_bytes(serialization.msgpack_serialize(contents))

    rng = np.random.default_rng(0)
    lines = [
        f"{json.dumps(f'{module}:{name}')}: {json.dumps(parameters)}"
        for module in MODULES
        for name, parameters in signatures(module).items()
    ]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, (layer, shapes) in LINEN.items():
        inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
        outputs, variables = layer.init_with_output(jax.random.key(0), *inputs)
        save(name, variables, inputs, outputs)
    for name in "nnx", "nnx_torchlike", "nnx_conv", "nnx_torchlike_conv":
        layer, x = nnx_layer(name, 0), rng.standard_normal((1, 3, 4, 4), np.float32)
        save(name, nnx.to_pure_dict(nnx.state(layer)), [x], layer(x))
    first, second = rng.standard_normal((2, 2, 4, 3), np.float32)
    for name, model in STREAMS.items():
        variables = model.init(jax.random.key(0), first)
        state = streaming.initial_state(model, variables, first)
        state = streaming.apply(model, variables, state, first)[0]
        output = streaming.apply(model, variables, state, second)[1]
        save(name, serialization.to_state_dict([variables, state]), [second], output)
    stream = nnx_stream(first)
    stream(first)
    saved = serialization.to_state_dict(nnx.to_pure_dict(nnx.state(stream)))
    save("stream_nnx", saved, [second], stream(second))
    for subfolder in "manual", "states":
        (folder / subfolder).mkdir()
    for name, code in programs_of_the_manual():
        (folder / "manual" / name).write_text(code, "utf-8")
    for name, f in streams.MODELS.items():
        states = {way: streams.recording(wrap(f)) for way, wrap in streams.WAYS.items()}
        (folder / "states" / f"{name}.msgpack").write_bytes(serialization.msgpack_serialize(states))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
