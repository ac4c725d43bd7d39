"""Errors for bad arguments, worded for the function that the user called."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jaxpad._plan.types import WithAliases

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# One mapping for each face that the call has come through, the innermost first.
_spellings: ContextVar[tuple[Mapping[str, str], ...]] = ContextVar("spellings", default=())


class ArgumentError(Exception):
    """A complaint about an argument. `named` puts the function's name in front."""

    function = "jaxpad"

    def __str__(self) -> str:
        return f"{self.function}: {self.args[0]}"


class ArgumentValueError(ArgumentError, ValueError):
    pass


class ArgumentTypeError(ArgumentError, TypeError):
    pass


def arg(name: str) -> str:
    """What the user calls the argument that the core calls `name`."""
    for spellings in _spellings.get():
        name = spellings.get(name, name)
    return name


def named(function: F, name: str = "", /, **spellings: str) -> F:
    """Puts the name of `function`, or of its layer, on argument errors and in profiles.

    In an error the outermost name wins. `spellings` maps the core's argument names to those of a
    face that calls them otherwise.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = _spellings.set((spellings, *_spellings.get()))
        is_layer = not name and function.__name__ in ("__init__", "__call__")
        label = type(args[0]).__name__ if is_layer else name or function.__name__
        try:
            with jax.named_scope(label):
                return function(*args, **kwargs)
        except ArgumentError as error:
            error.function = label
            raise
        finally:
            _spellings.reset(token)

    return cast(F, wrapper)


def also_called(**aliases: str) -> Callable[[Callable[P, R]], WithAliases[P, R]]:
    """Takes another library's keywords. Each maps to one of ours, or to advice if there is none."""

    def decorate(function: Callable[P, R]) -> WithAliases[P, R]:
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            for alias in aliases.keys() & kwargs.keys():
                ours, value = aliases[alias], kwargs.pop(alias)
                if ours not in parameters:
                    if value is None:
                        continue
                    raise ArgumentTypeError(f"{alias}={value!r} is not taken; {ours}")
                if ours in kwargs or ours in parameters[: len(args)]:
                    raise ArgumentTypeError(f"{alias} is another name for {ours}; give only one")
                kwargs[ours] = value
            return function(*args, **kwargs)

        return cast(WithAliases[P, R], wrapper)

    return decorate
