"""Padding each item of a ragged batch at its own end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.axes import all_of, varying_like
from jaxpad._arrays.fills import is_zero
from jaxpad._arrays.items import is_within, item_ranges, sizes_after
from jaxpad._ops.compiled import compiled
from jaxpad._ops.sizes import Items
from jaxpad._plan.border import Border
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.items import ItemBorder
from jaxpad._plan.layout import Layout
from jaxpad._primitives.items import item_stencil


def refuse_poles(plans: Sequence[Any]) -> None:
    if polar := [plan.mode for plan in plans if plan.mode.startswith("pole")]:
        raise ArgumentValueError(f"mode {polar[0]!r} is for whole globes; it takes no sizes")


def pad_items(
    x: jax.Array,
    items: Items,
    layout: Layout,
    borders: tuple[Border, ...],
    fill: ArrayLike,
    fills_the_rest: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`fill` goes in constant borders, and after the padded item too if it `fills_the_rest`."""
    refuse_poles(borders)
    plans = tuple(map(ItemBorder, borders))
    y = _pad_items(
        x,
        items.sizes,
        None if is_zero(fill) else fill,
        layout=layout,
        plans=plans,
        fills_the_rest=fills_the_rest,
    )
    return items.spoil(y), sizes_after(items.sizes, plans)


@compiled(keeps_split=False)
def _pad_items(
    x: jax.Array,
    sizes: jax.Array,
    fill: ArrayLike | None,
    *,
    layout: Layout,
    plans: tuple[ItemBorder, ...],
    fills_the_rest: bool,
) -> jax.Array:
    y = item_stencil(x, sizes, plans)
    if fill is None:
        return y
    stays = all_of(r.taps > 0 for r in item_ranges(sizes, plans, x.ndim))
    if not fills_the_rest:
        stays |= ~is_within(sizes_after(sizes, plans), y.shape, layout.axes)
    fill = varying_like(fill, x, sizes)
    return jnp.where(stays, y.astype(fill.dtype), fill).astype(x.dtype)
