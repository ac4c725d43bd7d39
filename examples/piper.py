"""Runs the pads and convolutions of a Piper voice, and streams its decoder.

ONNX Runtime speaks a phrase, and jaxpad recomputes each of those nodes from its real inputs. Then
the decoder, a HiFi-GAN that looks ahead, gets its frames one at a time.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from compare import require_match
from jaxpad import onnxlike, streaming

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "həlˈoʊ wˈɜːld."  # noqa: RUF001
POINTWISE: dict[str, Callable[..., jax.Array]] = {
    "Add": jnp.add,
    "Div": jnp.divide,
    "Tanh": jnp.tanh,
    "LeakyRelu": lambda x, alpha: jax.nn.leaky_relu(x, alpha),
}


def run(node: onnx.NodeProto, *inputs: Any) -> jax.Array:
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return (POINTWISE.get(node.op_type) or getattr(onnxlike, node.op_type))(*inputs, **attributes)


def decoder(model: onnx.ModelProto, tensors: dict[str, Any]) -> tuple[str, str, Callable[..., Any]]:
    """The names of its input and its output, and the decoder as a function."""
    nodes = [node for node in model.graph.node if node.name.startswith("/dec/")]
    nodes = [node for node in nodes if node.op_type != "Constant"]

    def decode(frames: jax.Array) -> jax.Array:
        values = tensors | {nodes[0].input[0]: frames}
        for node in nodes:
            values[node.output[0]] = run(node, *map(values.get, node.input))
        return values[nodes[-1].output[0]]

    return nodes[0].input[0], nodes[-1].output[0], decode


def speak(model: onnx.ModelProto, tensors: list[str], phonemes: str) -> dict[str, np.ndarray]:
    """Runs the voice, and returns those `tensors` by name."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_text("utf-8"))
    ids = [i for phoneme in "_".join(f"^{phonemes}$") for i in config["phoneme_id_map"][phoneme]]
    inputs = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # No noise, and the usual pace.
    }
    inner = set(tensors) - {output.name for output in model.graph.output}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip(tensors, session.run(tensors, inputs)))


def streamed(decode: Callable[..., Any], frames: np.ndarray) -> np.ndarray:
    """The audio of frames that come one at a time."""
    silence = np.zeros_like(frames[..., :1])
    stream = streaming.Stream(decode, silence)
    print(f"The decoder looks {stream.delay} frames ahead.")
    state, waiting, pieces = stream.initial_state(), np.split(frames, frames.shape[-1], -1), []
    while not stream.finished(state).all():
        chunk, size = (waiting.pop(0), 1) if waiting else (silence, 0)
        state, audio, valid = stream.step(state, chunk, sizes=[size])
        pieces.append(np.asarray(audio)[..., valid[0]])
    return np.concatenate(pieces, -1)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = onnx.load(hf_hub_download(REPOSITORY, VOICE))
    nodes = [node for node in model.graph.node if node.op_type in onnxlike.__all__]
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    names = {name for node in nodes for name in (*node.input, *node.output)}
    names |= {n.output[0] for n in model.graph.node if n.name.startswith(("/dec/Con", "/dec/Tanh"))}
    tensors = weights | speak(model, sorted(names - {"", *weights}), PHONEMES)
    with jax.default_matmul_precision("highest"):
        for kind in sorted({node.op_type for node in nodes}):
            chosen = [node for node in nodes if node.op_type == kind]
            ours = [run(node, *map(tensors.get, node.input)) for node in chosen]
            theirs = [tensors[node.output[0]] for node in chosen]
            if [y.shape for y in ours] != [y.shape for y in theirs]:
                raise SystemExit(f"{kind}: MISMATCH in a shape")
            flat = (np.concatenate(arrays, axis=None) for arrays in (ours, theirs))
            require_match(f"{len(chosen)} {kind} nodes", next(flat), next(flat), 1e-5)

    source, result, decode = decoder(model, tensors)
    with jax.default_matmul_precision("highest"):
        audio = streamed(decode, tensors[source])
    require_match("the streamed audio", audio, tensors[result], 1e-4)


if __name__ == "__main__":
    main()
