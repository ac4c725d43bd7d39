"""`x` may be a tree of arrays, each with sizes of its own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import ragged
from tests.programs import conv
from tests.ragged.test_apply import with_filler
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
AUDIO, TEXT, VOICE = normal((3, 24, 2)), normal((3, 24, 2), 1), normal((3, 2), 2)
FRAMES, WORDS = np.array([[24], [13], [18]]), np.array([[5], [24], [1]])


def attends(x):
    audio, text = conv(x["audio"], stride=2)[:, :, None], x["text"][:, :, None]
    return nn.dot_product_attention(text, audio, audio)[:, :, 0] + x["voice"][:, None]


def run(f):
    return jax.jit(lambda x, sizes: ragged.apply(f, x, sizes))


@pytest.mark.parametrize("needs_ints", [False, True])
def test_text_attends_to_its_own_audio(needs_ints):
    def f(x):
        return attends(x) / (int(x["audio"].shape[1]) if needs_ints else 1)

    x = {"audio": with_filler(AUDIO, FRAMES), "text": with_filler(TEXT, WORDS), "voice": VOICE}
    y, sizes = run(f)(x, {"audio": FRAMES, "text": WORDS, "voice": None})
    assert sizes.tolist() == WORDS.tolist()
    for i, ((frames,), (words,)) in enumerate(zip(FRAMES, WORDS)):
        item = {"audio": AUDIO[i, :frames], "text": TEXT[i, :words], "voice": VOICE[i]}
        assert_close(y[i, :words], jax.jit(f)(jax.tree.map(lambda a: a[None], item))[0])
        assert not y[i, words:].any()


def test_each_item_has_its_own_key():
    def f(x):
        return x[0] * jax.random.normal(x[1][0], (2,))

    keys = jax.random.split(jax.random.key(0), 3)
    y, _ = run(f)((AUDIO, keys), (FRAMES, None))
    assert_close(y[1:2, :13], f((AUDIO[1:2, :13], keys[1:2])))


def test_a_picture_and_a_signal():
    def f(x):
        return x[1] * x[0].mean((1, 2))[:, None]

    pictures, sides = normal((3, 9, 7, 2)), [[9, 7], [2, 5], [4, 1]]
    y, _ = ragged.apply(f, (pictures, AUDIO), (sides, FRAMES.tolist()))
    assert_close(y[1:2, :13], f((pictures[1:2, :2, :5], AUDIO[1:2, :13])))


def test_arrays_that_f_needs_to_be_equally_long():
    def f(x):
        return conv(x[0] * x[1])

    y, _ = run(f)((AUDIO, TEXT), (FRAMES, np.array([[24], [13], [17]])))
    assert_close(y[1:2, :13], f((AUDIO[1:2, :13], TEXT[1:2, :13])))
    assert np.isnan(y[2]).all()
    with pytest.raises(ValueError, match=r"holds \[24, 5\], but f needs .* equally long"):
        ragged.apply(f, (AUDIO, TEXT), (FRAMES, WORDS))


def test_a_list_of_items_is_one_batch():
    expected = ragged.apply(jnp.sin, AUDIO, FRAMES)
    for sizes in FRAMES, FRAMES.tolist(), list(FRAMES):
        assert_close(ragged.apply(jnp.sin, list(AUDIO), sizes), expected)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"audio": FRAMES}, "must be a tree like x"),
        ({"audio": FRAMES, "text": WORDS[:2]}, "must share one batch"),
        ({"audio": FRAMES, "text": WORDS + 1}, "holds 25"),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises(ValueError, match=message):
        ragged.apply(lambda x: x["text"], {"audio": AUDIO, "text": TEXT}, sizes)
