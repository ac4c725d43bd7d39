"""What editors and type checkers are told. Options take either letter case, so any `str` passes."""

from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

import jax

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Indexed: TypeAlias = tuple[jax.Array, jax.Array]
No: TypeAlias = Literal[False]
Yes: TypeAlias = Literal[True]
# A pool's `return_indices`, which decides the type of its result.
if TYPE_CHECKING:
    import typing_extensions

    Flag = typing_extensions.TypeVar(
        "Flag", Literal[False], Literal[True], bool, default=Literal[False]
    )
else:
    Flag = TypeVar("Flag")

Mode: TypeAlias = Literal[
    "constant",
    "reflect",
    "symmetric",
    "edge",
    "replicate",
    "wrap",
    "circular",
    "pole_reflect",
    "pole_symmetric",
]
PaddingName: TypeAlias = Literal["VALID", "SAME", "SAME_LOWER", "CAUSAL", "CIRCULAR"]
Order: TypeAlias = Literal["dcr", "crd"]
Level: TypeAlias = Literal["jax", "baseline", "avx2", "avx512"]
TorchMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]
TorchPaddingMode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]
TorchMethod: TypeAlias = Literal[
    "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic", "lanczos"
]
AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class MaybeIndexed(Protocol[P]):
    """A function that gives indices too if it is asked to."""

    @overload
    def __call__(self, *args: Any, return_indices: Yes, **kwargs: Any) -> Indexed: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> jax.Array: ...


class WithAliases(Protocol[P, R]):
    """A function that also takes the keywords of Flax or lax."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, inputs: Any, **kwargs: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, lhs: Any, **kwargs: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, rhs: Any, **kwargs: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, window_strides: Any, **kwargs: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, rhs_dilation: Any, **kwargs: Any) -> R: ...


def maybe_indexed(function: Callable[P, Any]) -> MaybeIndexed[P]:
    return cast(MaybeIndexed[P], function)
