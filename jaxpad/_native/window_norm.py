"""The Euclidean norm of each window."""

from typing import Any


def window_norm(*_: Any, **__: Any) -> None:
    return None


norm_slopes = window_norm
