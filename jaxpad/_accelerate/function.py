"""The public function, which takes the arguments of any model apart and puts them back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxpad._accelerate.rewrite import Finding, Rewriter
from jaxpad._plan.errors import ArgumentTypeError, named
from jaxpad._program.trees import Form, split

P = ParamSpec("P")
R = TypeVar("R")


class Accelerated(Generic[P, R]):
    """A function with the arguments and the results of `f`."""

    def __init__(self, f: Callable[P, R]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return _call(Rewriter(), self._f, args, kwargs)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> list[Finding]:
        """What becomes of each layer that jaxpad knows. Nothing is computed."""
        rewriter = Rewriter()
        form, arrays = split((self._f if _is_nnx(self._f) else None, args, kwargs))

        def run(*arrays: Any) -> None:
            model, args, kwargs = form.filled(arrays)
            _call(rewriter, self._f if model is None else model, args, kwargs)

        jax.eval_shape(run, *arrays)
        return rewriter.findings


@named
def accelerate(f: Callable[P, R]) -> Accelerated[P, R]:
    """`f`, with its convolutions, pools, pads, resizes and norms on jaxpad's kernels.

    It goes inside or outside `jit`, `grad` and `vmap`. `f` must be a function that `jit` can trace.

    >>> def f(x):
    ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    >>> fast, x = jaxpad.accelerate(f), jnp.arange(4.0).reshape(1, 4, 1)
    >>> fast(x).ravel().tolist(), [finding.replacement for finding in fast.explain(x)]
    ([1.0, 3.0], ['max_pool'])

    Args:
        f: Any JAX function, or an NNX model. NNX objects among its arguments are updated as `f`
            would update them.
    """
    if not callable(f):
        raise ArgumentTypeError(
            f"f must be a function, got {type(f).__name__}; for a linen module, pass its apply"
        )
    return Accelerated(f)


def _call(rewriter: Rewriter, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    owner = getattr(f, "__self__", f)
    if _is_nnx(owner):  # The model is an argument too, so that it may change itself.
        f, args = getattr(f, "__func__", None) or type(f).__call__, (owner, *args)
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)
    if not any(map(_is_nnx, leaves)):
        return _call_pure(rewriter, lambda args, kwargs: f(*args, **kwargs), args, kwargs)

    nnx, objects = sys.modules["flax.nnx"], [leaf for leaf in leaves if _is_nnx(leaf)]
    graph, state = nnx.split(objects)

    def pure(state: Any, others: list[Any]) -> Any:
        copies = nnx.merge(graph, state, copy=True)
        waiting = iter(copies)
        args, kwargs = jax.tree.unflatten(
            structure, [next(waiting) if _is_nnx(a) else b for a, b in zip(leaves, others)]
        )
        return f(*args, **kwargs), nnx.state(copies)

    result, state = _call_pure(
        rewriter, pure, state, [None if _is_nnx(leaf) else leaf for leaf in leaves]
    )
    nnx.update(objects, state)
    return result


def _call_pure(rewriter: Rewriter, f: Callable[..., Any], *args: Any) -> Any:
    """Only arrays are traced. Flags, names and numbers reach `f`, and leave it, as they are."""
    form, arrays = split(args)
    forms: list[Form] = []

    def of_arrays(*arrays: Any) -> list[Any]:
        result_form, results = split(f(*form.filled(arrays)))
        forms.append(result_form)
        return results

    results = rewriter.call(of_arrays, *arrays)
    return forms[0].filled(results)


def _is_nnx(value: Any) -> bool:
    """There is no such object unless the user has imported NNX, which jaxpad's core never does."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)
