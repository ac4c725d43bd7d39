import jax
import pytest

from tests import manual
from tests.peers.libraries import load
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(("theirs", "ours"), manual.rows("other-libraries.md", "Keras"))
def test_recipe(theirs, ours):
    keras, x = load("keras", "3.16"), normal((2, 7, 8, 3))
    options = {"k": [1, 2, 3, 4, 5], "s": [1, 2, 3], "op": [0, 1, 2], "d": [1, 2], "n": [2]}
    options |= {"padding": ["same", "valid"], "t": [0, 2], "b": [1], "l": [3], "r": [0, 1]}
    for case in manual.grid(theirs, **options):
        if case["op"] >= case["s"] or (case["d"] > 1 and case["s"] > 1):  # Keras refuses these.
            continue
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            layer = eval(theirs, vars(keras.layers) | case)
            layer(x)
            layer.set_weights([normal(w.shape) for w in layer.get_weights()])
            expected, weights = layer(x), dict(zip(["kernel", "bias"], layer.get_weights()))
        assert_close(
            eval(ours, manual.names("other-libraries.md", x=x, **case, **weights)), expected, 1e-4
        )
