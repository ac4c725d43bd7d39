"""Errors for bad arguments, worded for the function that the user called."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class ArgumentError(Exception):
    """A complaint about an argument. `named` puts the function's name in front."""

    function = "jaxpad"

    def __str__(self) -> str:
        return f"{self.function}: {self.args[0]}"


class ArgumentValueError(ArgumentError, ValueError):
    pass


class ArgumentTypeError(ArgumentError, TypeError):
    pass


def named(function: Callable[P, R], name: str = "", /, **spellings: str) -> Callable[P, R]:
    """Makes argument errors carry the name of `function`, or of the layer that it is a method of.

    The outermost name wins. `spellings` maps the core's argument names to those of a face that
    calls them otherwise.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            is_layer = not name and function.__name__ in ("__init__", "__call__")
            error.function = type(args[0]).__name__ if is_layer else name or function.__name__
            error.args = (re.sub(r"\w+", lambda m: spellings.get(m[0], m[0]), error.args[0]),)
            raise

    return wrapper
