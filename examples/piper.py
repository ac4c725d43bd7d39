"""Runs the transposed convolutions of a Piper voice, and checks them against ONNX Runtime.

ONNX Runtime speaks a phrase, and jaxpad recomputes each upsampling layer from its real input.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import jaxpad
from compare import require_match

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "həlˈoʊ wˈɜːld."  # noqa: RUF001


def conv_transpose(
    node: onnx.NodeProto, x: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> jax.Array:
    options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return jaxpad.conv_transpose(
        x,
        jaxpad.kernel_from_torch(weight, groups=options["group"]),
        options["strides"],
        np.reshape(options["pads"], (2, -1)).T,  # ONNX lists all starts, then all ends.
        bias=bias,
        kernel_dilation=options["dilations"],
        feature_group_count=options["group"],
        precision="highest",
        channels_first=True,
    )


def speak(model: onnx.ModelProto, tensors: list[str]) -> dict[str, np.ndarray]:
    """Runs the voice, and returns the inner `tensors` by name."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_text("utf-8"))
    ids = [i for phoneme in "_".join(f"^{PHONEMES}$") for i in config["phoneme_id_map"][phoneme]]
    inputs = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # No noise, and the usual pace.
    }
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, tensors))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip(tensors, session.run(tensors, inputs)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = onnx.load(hf_hub_download(REPOSITORY, VOICE))
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "ConvTranspose"]
    tensors = speak(model, [name for node in nodes for name in (node.input[0], node.output[0])])
    for node in nodes:
        x, expected = tensors[node.input[0]], tensors[node.output[0]]
        weight, bias = (onnx.numpy_helper.to_array(weights[name]) for name in node.input[1:])
        y = conv_transpose(node, x, weight, bias)
        require_match(f"{node.name} {x.shape} -> {y.shape}", y, expected, 1e-5)


if __name__ == "__main__":
    main()
