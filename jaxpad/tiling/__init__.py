"""Runs any JAX function of a grid in tiles, or as a stream, with exactly the whole call's result.

The function is not changed. Its jaxpr says how far each output reaches, and each tile is given that
much more input. Where a layer needs a whole grid, as a norm does, the tiles run in stages. What
cannot be tiled is an error that names the layer.

>>> blur = lambda x: jaxpad.avg_pool(x, (5,), 1, "SAME")
>>> x = jnp.arange(100.0).reshape(1, 100, 1)
>>> jaxpad.tiling.reach(blur, x)
(Reach(before=2, after=2, multiple=1, scale=Fraction(1, 1)),)
>>> bool((jaxpad.tiling.apply(blur, x, (16,)) == blur(x)).all())
True
"""

from jaxpad.tiling._apply import apply
from jaxpad.tiling._blend import blend
from jaxpad.tiling._reach import Reach, reach
from jaxpad.tiling._stream import stream

__all__ = ["Reach", "apply", "blend", "reach", "stream"]
