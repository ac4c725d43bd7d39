"""A linear map with a hand-written transpose, under every JAX transform.

`custom_vjp` would forbid forward mode and `linear_call` cannot be batched, hence a primitive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@dataclass(frozen=True)
class LinearMap:
    """Two functions of `(x, *selectors)` that are each other's transpose in `x`.

    They change the trailing axes from `source` to `target` and accept any leading ones.
    Selectors are integer arrays with the same leading axes as `x`.
    """

    forward: Callable[..., jax.Array]
    transpose: Callable[..., jax.Array]
    source: tuple[int, ...]
    target: tuple[int, ...]

    def __call__(self, x: jax.Array, *selectors: jax.Array) -> jax.Array:
        return _linear_p.bind(x, *selectors, linear_map=self)

    def __repr__(self) -> str:
        return f"{self.source}->{self.target}"

    @property
    def transposed(self) -> "LinearMap":
        return LinearMap(self.transpose, self.forward, self.target, self.source)


def _evaluate(*arrays: jax.Array, linear_map: LinearMap) -> jax.Array:
    return linear_map.forward(*arrays)


def _result_type(x: Any, *_: Any, linear_map: LinearMap) -> Any:
    shape = x.shape[: x.ndim - len(linear_map.source)] + linear_map.target
    return x.update(shape=shape, weak_type=False, sharding=x.sharding.update(spec=jax.P()))


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, linear_map: LinearMap
) -> tuple[jax.Array, jax.Array]:
    return linear_map(*primals), linear_map(ad.instantiate_zeros(tangents[0]), *primals[1:])


def _transpose(cotangent: Any, _: Any, *selectors: jax.Array, linear_map: LinearMap) -> list[Any]:
    is_zero = isinstance(cotangent, ad.Zero)
    result = None if is_zero else linear_map.transposed(cotangent, *selectors)
    return [result, *(None for _ in selectors)]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, linear_map: LinearMap
) -> tuple[jax.Array, int]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
    return linear_map(*(batching.bdim_at_front(a, axis, size) for a, axis in zip(arrays, axes))), 0


_linear_p = Primitive("jaxpad_linear")
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
