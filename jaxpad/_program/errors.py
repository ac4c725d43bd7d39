"""The one place where a fault in a program becomes an error for the user."""

import contextlib
import traceback
from collections.abc import Iterator

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.read.graph import Fault, is_a_users_file


@contextlib.contextmanager
def explained(refusal: str, way_out: str) -> Iterator[None]:
    """`refusal` says what cannot be done. The `way_out` serves a fault that has none."""
    try:
        yield
    except Fault as fault:
        message = f"{refusal}: {fault}; {fault.way_out or way_out}"
        raise ArgumentValueError(message) from fault.__cause__


def described(error: BaseException) -> str:
    """What the user's function raised while it was traced, and where."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_a_users_file(f.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "f"
    message, *_ = str(error).strip().splitlines() or [""]
    return f"{place} raises {type(error).__name__}: {message.rstrip('.')}"
