"""Operations on a batch whose items differ in size.

`apply` runs any function on one. Each of the others takes `(x, sizes, ...)` and then the arguments
of the core function, and returns `(y, sizes)`.

`sizes` holds integers of shape (*batch, rank), and may be traced. An item starts at the origin, and
what follows it in `x` is never used. It gets the result that it would get alone, with zeros after.

>>> x = jnp.array([[1, 2, 3, 99], [4, 5, 6, 7]])[..., None]
>>> y, sizes = jaxpad.ragged.max_pool(x, [[3], [4]], (2,), 2)
>>> y[..., 0].tolist(), sizes.tolist()
([[2, 0], [5, 7]], [[1], [2]])
"""

from jaxpad.ragged._apply import apply
from jaxpad.ragged._conv import conv, conv_transpose
from jaxpad.ragged._pad import mask, pad
from jaxpad.ragged._pool import adaptive_avg_pool, avg_pool, max_pool
from jaxpad.ragged._resize import resize

__all__ = [
    "adaptive_avg_pool",
    "apply",
    "avg_pool",
    "conv",
    "conv_transpose",
    "mask",
    "max_pool",
    "pad",
    "resize",
]
