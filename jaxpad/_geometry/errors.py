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
    """Makes argument errors carry the name of `function`; the outermost name wins.

    `spellings` maps the core's argument names to those of a face that calls them otherwise.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            error.function = name or function.__qualname__.removesuffix(".__call__")
            error.args = (re.sub(r"\w+", lambda m: spellings.get(m[0], m[0]), error.args[0]),)
            raise

    return wrapper
