"""An effect is refused. It is never dropped."""

import jax
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from jaxpad import ragged, streaming, tiling
from tests.programs import conv
from tests.support import normal

X = normal((2, 48, 2))
EFFECTS = {
    "callback": lambda x: jax.debug.callback(len, x),
    "print": lambda x: jax.debug.print("{}", x),
    "io_callback": lambda x: io_callback(lambda _: None, None, x),
    "check": lambda x: checkify.check(x.sum() > 0, "it is negative"),
    "in a call": jax.jit(lambda x: jax.debug.callback(len, x)),
    "in a loop": lambda x: lax.map(lambda row: jax.debug.callback(len, row), x),
    "in a branch": lambda x: lax.cond(x.sum() > 0, lambda: jax.debug.print("up"), lambda: None),
}
CLIENTS = {
    "stream": lambda f: streaming.Stream(f, X, axis=1),
    "tiles": lambda f: tiling.apply(f, X, [16]),
    "ragged": lambda f: ragged.apply(f, X, [[48], [32]]),
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_is_refused_at_its_line(effect, client):
    def f(x):
        EFFECTS[effect](x)
        return conv(x)

    with pytest.raises(ValueError, match=r"test_effects.py:\d+ is an effect"):
        CLIENTS[client](f)
