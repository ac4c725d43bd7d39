"""Generates text with Hugging Face's GPT-2, a token at a time, with no cache of its own."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

from compare import require_match
from jaxpad import streaming

NAME = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door, and")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    arguments = parser.parse_args()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(NAME),
        FlaxGPT2LMHeadModel.from_pretrained(NAME),
    )
    tokens = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    length, most = len(tokens) + arguments.tokens, model.config.n_positions
    if arguments.tokens < 1 or length > most:
        raise SystemExit(f"--tokens must be at least 1, and {most} at most with the prompt")

    def logits_of(text: jax.Array, weights: dict) -> jax.Array:
        return model(text, params=weights).logits

    one_token, weights = jnp.zeros((1, 1), jnp.int32), jax.device_put(model.params)
    stream = streaming.Stream(logits_of, one_token, weights, axis=1, max_length=length)
    state, streamed, times = stream.initial_state(), [], []
    print(arguments.prompt, end="", flush=True)
    for position in range(length - 1):
        start = time.perf_counter()
        state, logits, _ = stream.step(state, one_token + tokens[position], weights)
        streamed.append(np.asarray(logits))
        times.append(time.perf_counter() - start)
        if position + 1 == len(tokens):
            tokens.append(int(streamed[-1].argmax()))
            print(tokenizer.decode(tokens[-1]), end="", flush=True)

    print(f"\n\nA token took {1000 * np.median(times):.0f} ms.")
    whole = jax.jit(logits_of)(jnp.array([tokens[:-1]]), weights)
    require_match("the stream", np.concatenate(streamed, 1), whole, 1e-4)


if __name__ == "__main__":
    main()
