"""Copying windows out, and adding them back. Each is the other's transpose."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import patches as native
from jaxpad._plan.patches import folded_shape, unfolded_shape
from jaxpad._plan.window import Window
from jaxpad._primitives.rules import bind, define, like
from jaxpad._stock import patches as stock


def unfold(x: jax.Array, windows: Sequence[Window], taps_first: bool = False) -> jax.Array:
    """The spatial axes become (*windows, *taps), or (*taps, *windows)."""
    return bind(_unfold_p, x, windows=tuple(windows), taps_first=taps_first)


def fold(patches: jax.Array, windows: Sequence[Window], taps_first: bool = False) -> jax.Array:
    return bind(_fold_p, patches, windows=tuple(windows), taps_first=taps_first)


def _unfolded_type(x: Any, *, windows: Sequence[Window], taps_first: bool) -> Any:
    return like(x, unfolded_shape(x.shape, windows, taps_first))


def _folded_type(patches: Any, *, windows: Sequence[Window], taps_first: bool) -> Any:
    return like(patches, folded_shape(patches.shape, windows))


_unfold_p = define("unfold", _unfolded_type, stock.unfold, native.unfold)
_fold_p = define("fold", _folded_type, stock.fold, native.fold)
ad.deflinear2(_unfold_p, lambda patches, _, **plan: [fold(patches, **plan)])
ad.deflinear2(_fold_p, lambda x, _, **plan: [unfold(x, **plan)])
