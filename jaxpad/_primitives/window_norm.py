"""The p-norm of each window, and its derivative, which is linear in a tangent."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import window_norm as native
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window
from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define, like
from jaxpad._stock import window_norm as stock


def window_norm(x: jax.Array, windows: Sequence[Window], p: float) -> jax.Array:
    """Unless `p` is 2, `x` is not negative."""
    return bind(_window_norm_p, x, windows=tuple(windows), p=p)


def _slopes(tangent: jax.Array, x: jax.Array, norms: jax.Array, **plan: Any) -> jax.Array:
    return bind(_norm_slopes_p, tangent, x, norms, **plan)


def _result_type(x: Any, *_: Any, windows: Any, p: float, transposed: bool = False) -> Any:
    return like(x, result_shape(x.shape, windows, transposed))


def _curvature(dx: jax.Array, tangent: jax.Array, x: jax.Array, norms: Any, **plan: Any) -> Any:
    """This is the whole derivative by `x`, the part through `norms` included."""
    return jax.jvp(lambda x: stock.norm_slopes(tangent, x, norms, **plan), [x], [dx])[1]


def _transpose(y: Any, _: Any, x: Any, norms: Any, *, transposed: bool, **plan: Any) -> Any:
    if isinstance(y, ad.Zero):
        return None, None, None
    return _slopes(y, x, norms, transposed=not transposed, **plan), None, None


_window_norm_p = define("window_norm", _result_type, stock.window_norm, native.window_norm)
_norm_slopes_p = define("norm_slopes", _result_type, stock.norm_slopes, native.norm_slopes)
ad.defjvp2(_window_norm_p, lambda t, y, x, **plan: _slopes(t, x, y, transposed=False, **plan))
ad.defjvp(
    _norm_slopes_p, lambda t, _, *others, **plan: _slopes(t, *others, **plan), _curvature, None
)
ad.primitive_transposes[_norm_slopes_p] = _transpose
for _primitive in _window_norm_p, _norm_slopes_p:
    tools.expand_by(_primitive, tools.any_series)
