"""The public function, which takes the arguments of any model apart and puts them back."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax

from jaxpad._accelerate.rewrite import Finding, Rewriter
from jaxpad._plan.errors import ArgumentTypeError, named
from jaxpad._program.read.trees import Form, split

P = ParamSpec("P")
R = TypeVar("R")


class Accelerated(Generic[P, R]):
    """A function with the arguments and the results of `f`."""

    def __init__(self, f: Callable[P, R]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return _call(Rewriter(), self._f, args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Accelerated[P, R]: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Accelerated[..., R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Accelerated[..., R]:
        """In a class, it is a method if `f` would have been one."""
        if instance is None or inspect.ismethod(self._f) or not hasattr(type(self._f), "__get__"):
            return self
        return Accelerated(MethodType(self._f, instance))

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> list[Finding]:
        """What becomes of each layer that jaxpad knows. Nothing is computed."""
        findings: list[Finding] = []
        f, args_with_model = _unbound(self._f, args)
        form, arrays = split((args_with_model, kwargs))

        def run(*arrays: jax.Array) -> None:
            _call(Rewriter(findings), f, *form.filled(arrays))

        jax.eval_shape(run, *arrays)
        return findings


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
        f: Any JAX function or method, or an NNX model. NNX objects among its arguments are
            changed as `f` would change them.
    """
    if not callable(f):
        raise ArgumentTypeError(
            f"f must be a function, got {type(f).__name__}; for a linen module, pass its apply"
        )
    return Accelerated(f)


def _unbound(
    f: Callable[..., R], args: tuple[Any, ...]
) -> tuple[Callable[..., R], tuple[Any, ...]]:
    """An NNX model becomes an argument too, so that it may change itself."""
    owner = getattr(f, "__self__", f)
    if not _is_nnx(owner):
        return f, args
    return getattr(f, "__func__", None) or type(f).__call__, (owner, *args)


def _call(rewriter: Rewriter, f: Callable[..., R], args: Any, kwargs: Any) -> R:
    f, args = _unbound(f, args)
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)

    def of_leaves(leaves: list[Any]) -> R:
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return f(*args, **kwargs)

    call = _call_with_nnx if any(map(_is_nnx, leaves)) else _call_pure
    return call(rewriter, of_leaves, leaves)


def _call_with_nnx(rewriter: Rewriter, f: Callable[[list[Any]], R], leaves: list[Any]) -> R:
    """`f` works on copies of the objects, which then take on its changes, as under `nnx.jit`."""
    nnx, tag = sys.modules["flax.nnx"], object()

    def pure(given: Any) -> tuple[R, Any]:
        state, others = given
        with nnx.merge_context(tag, inner=True) as context:
            copies = context.merge(graph, state)
        (form, arrays), waiting = split(nnx.split(copies)), iter(copies)
        result = f([next(waiting) if _is_nnx(a) else b for a, b in zip(leaves, others)])
        new_form, new_arrays = split(nnx.split(copies))
        # A model that a transform has closed over must not be written to at all.
        if new_form == form and all(map(operator.is_, new_arrays, arrays)):
            return result, None
        with nnx.split_context(tag) as context:
            return result, context.split(copies)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.split([leaf for leaf in leaves if _is_nnx(leaf)])
        others = [None if _is_nnx(leaf) else leaf for leaf in leaves]
        result, changed = _call_pure(rewriter, pure, (state, others))
        if changed is not None:
            with nnx.merge_context(tag, inner=False) as context:
                context.merge(*changed)
    return result


def _call_pure(rewriter: Rewriter, f: Callable[[Any], R], tree: Any) -> R:
    """Only arrays are traced. Flags, names and numbers reach `f`, and leave it, as they are."""
    form, arrays = split(tree)
    forms: list[Form] = []

    def of_arrays(*arrays: jax.Array) -> list[jax.Array]:
        result_form, results = split(f(form.filled(arrays)))
        forms.append(result_form)
        return results

    results = rewriter.call(of_arrays, *arrays)
    return forms[0].filled(results)


def _is_nnx(value: object) -> bool:
    """There is no such object unless the user has imported NNX, which jaxpad's core never does."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)
