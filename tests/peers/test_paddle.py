import inspect
import itertools

import numpy as np
import pytest

from jaxpad import paddlelike
from tests import manual
from tests.peers.libraries import load
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers
CLASSES = [name for name in paddlelike.__all__ if name != "pad"]


@pytest.fixture(scope="module")
def paddle():
    return load("paddle", "3.3.1")


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.name not in ("parent", "name")]


def test_every_padding_layer_is_there(paddle):
    assert set(CLASSES) == {name for name in dir(paddle.nn) if "Pad" in name}
    assert arguments(paddlelike.pad) == arguments(paddle.nn.functional.pad)


@pytest.mark.parametrize("name", CLASSES)
def test_layer(paddle, name):
    ours, theirs, rank = getattr(paddlelike, name), getattr(paddle.nn, name), int(name[-2])
    assert arguments(ours) == arguments(theirs)
    x, axes = normal((2, 4, 5, 6, 3)[: rank + 2]), ["L", "HW", "DHW"][rank - 1]
    others = [[2.5]] if name.startswith("Constant") else [[]]
    if name.startswith("Pad"):
        others = [[mode, 2.5] for mode in ("constant", "reflect", "replicate", "circular")]
    paddings = 2, [1, 2, 0, 1, 3, 0][: 2 * rank]
    for padding, other, layout in itertools.product(paddings, others, [f"NC{axes}", f"N{axes}C"]):
        is_constant = "constant" in other or name.startswith(("Zero", "Constant"))
        for given in [x, x[0]][: 1 + is_constant]:  # Paddle takes no other mode without a batch.
            expected = theirs(padding, *other, layout, name="a")(paddle.to_tensor(given))
            assert_close(ours(padding, *other, layout, name="a")(given), expected.numpy())


@pytest.mark.parametrize("pairs", [1, 2, 3, 4])
def test_each_length_of_list(paddle, pairs):
    x, flat = normal((2, 3, 4, 5)), [1, 2, 0, 1, 2, 0, 0, 3][: 2 * pairs]
    for layout, from_left in itertools.product([None, "NHWC"], [False, True]):
        options = flat, "constant", 1.5, layout, from_left, "a"
        expected = paddle.nn.functional.pad(paddle.to_tensor(x), *options)
        assert_close(paddlelike.pad(x, *options), expected.numpy())


@pytest.mark.parametrize(("theirs", "ours"), manual.rows("other-libraries.md", "Paddle"))
def test_recipe(paddle, theirs, ours):
    options = {"k": [2, 3, 4], "s": [1, 2, 3], "p": [0, 1], "d": [1, 2], "ceil": [False, True]}
    x, cases = normal((2, 4, 5, 8)), 0
    for case in manual.grid(theirs, **options, exclusive=[True, False], op=[0, 1], g=[1, 2]):
        if case["op"] >= case["s"]:
            continue
        arrays = {"x": x, "w": normal((4, 3, case["k"], case["k"]))}
        tensors = {name: paddle.to_tensor(array) for name, array in arrays.items()}
        expected = eval(theirs, vars(paddle.nn.functional) | case | tensors).numpy()
        actual = np.array(eval(ours, manual.names("other-libraries.md", **case, **arrays)))
        # Paddle's mean of an empty window is 0 or NaN.
        assert_close(*(np.nan_to_num(y) for y in (actual, expected)), 1e-4)
        cases += 1
    assert cases > 2
