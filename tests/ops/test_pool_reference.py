"""Pools on random arguments, against the loop reference."""

from functools import partial

import numpy as np
import pytest

import jaxpad
from tests import reference
from tests.support import (
    assert_close,
    in_layout,
    ints,
    normal,
    pick,
    seeds,
    value_and_pullback,
    with_ties,
)

pytestmark = pytest.mark.usefixtures("path")


def draw_windows(rng, rank):
    """The spatial shape, the pool's arguments, and the reference's cells."""
    longest = {1: 40, 2: 10, 3: 5, 4: 3}[rank]
    while True:
        spatial = ints(rng, 1, longest, rank)
        sizes = ints(rng, 1, pick(rng, 2, 3, longest), rank)
        strides = ints(rng, 1, pick(rng, 2, 4), rank)
        dilations = ints(rng, 1, pick(rng, 1, 1, 3), rank)
        ceil_mode = pick(rng, False, True)
        numeric = [ints(rng, 0, size - 1, 2) for size in sizes]
        padding = pick(rng, "VALID", "SAME", "SAME_LOWER", "CAUSAL", numeric, numeric, numeric)
        amounts = numeric if padding is numeric else [padding] * rank
        axes = zip(spatial, sizes, strides, amounts, dilations)
        cells = [reference.sliding_cells(*axis, ceil_mode) for axis in axes]
        if all(axis and all(cell.positions for cell in axis) for axis in cells):
            options = {"window_shape": sizes, "strides": strides, "padding": padding}
            return spatial, options | {"window_dilation": dilations, "ceil_mode": ceil_mode}, cells


def draw_bins(rng, rank):
    longest = {1: 90, 2: 12, 3: 5, 4: 3}[rank]
    spatial = ints(rng, 1, longest, rank)
    counts = [pick(rng, None, 1, 2, *ints(rng, 1, longest, 3)) for _ in range(rank)]
    cells = [reference.adaptive_cells(n, count or n) for n, count in zip(spatial, counts)]
    return spatial, {"output_size": counts}, cells


class Case:
    def __init__(self, seed, draw, special_values=()):
        self.rng = rng = np.random.default_rng(seed)
        self.rank = pick(rng, 1, 1, 2, 2, 2, 3, 4)
        spatial, self.options, self.cells = draw(rng, self.rank)
        shape = (*ints(rng, 1, 2, rng.integers(3)), *spatial, pick(rng, 1, 2, 16))
        self.x = with_ties(rng, shape)
        for value in special_values:
            self.x[rng.random(shape) < pick(rng, 0, 0.1, 0.7)] = value
        self.mask = pick(rng, None, None, rng.random(shape[:-1]) < 0.6)
        if self.mask is not None:
            self.x[~self.mask] = np.nan
        self.channels_first, self.jit = pick(rng, False, False, True), seed % 2

    def bind(self, pool, **options):
        pool = partial(pool, **self.options, **options, mask=self.mask)
        return in_layout(pool, self.rank, self.channels_first)

    def check(self, pool, reducer, pool_with_indices=None, **options):
        expected, indices, pullback = reference.pool(reducer, self.x, self.cells, self.mask)
        cotangent = with_ties(self.rng, expected.shape)
        actual = value_and_pullback(self.bind(pool, **options), cotangent, self.x, jit=self.jit)
        assert_close(actual, (expected, (pullback(cotangent),)))
        if pool_with_indices:
            assert_close(self.bind(pool_with_indices)(self.x), (expected, indices))


@pytest.mark.quick(9)
@seeds(15)
def test_max_pool(seed):
    case = Case(seed, draw_windows, [np.nan, -np.inf])
    case.check(jaxpad.max_pool, reference.maximum, jaxpad.max_pool_with_indices)


@seeds(3)
def test_min_pool(seed):
    Case(seed + 100, draw_windows, [np.nan, np.inf]).check(jaxpad.min_pool, reference.minimum)


@seeds(15)
def test_avg_pool(seed):
    case = Case(seed + 200, draw_windows)
    count_pad, divisor = pick(case.rng, False, True), pick(case.rng, None, None, None, 3)
    reducer = reference.mean(count_pad and case.mask is None, divisor)
    case.check(jaxpad.avg_pool, reducer, count_include_pad=count_pad, divisor=divisor)


@seeds(6)
def test_lp_pool(seed):
    p = [1, 2, 1.5, 3, np.inf, 2][seed % 6]
    Case(seed + 300, draw_windows).check(jaxpad.lp_pool, reference.norm(p), p=p)


@seeds(6)
def test_adaptive_avg_pool(seed):
    Case(seed + 400, draw_bins).check(jaxpad.adaptive_avg_pool, reference.mean())


@pytest.mark.quick(3)
@seeds(6)
def test_adaptive_max_pool(seed):
    case = Case(seed + 500, draw_bins, [np.nan, -np.inf])
    case.check(jaxpad.adaptive_max_pool, reference.maximum, jaxpad.adaptive_max_pool_with_indices)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("spatial", "size", "stride", "padding"),
    [
        ((128, 129), 3, 2, 1),
        ((70, 70), 2, 2, 0),
        ((66, 66), 13, 4, 6),
        ((5000,), 192, 64, 32),
        ((5000,), 131, 50, 7),
        ((5000,), 5000, 1, 0),
    ],
)
@pytest.mark.optimized
def test_large_arrays_and_long_windows(spatial, size, stride, padding):
    x = np.round(normal((*spatial, 2)) * 2)
    cells = [reference.sliding_cells(n, size, stride, (padding, padding)) for n in spatial]
    geometry = {"window_shape": [size] * len(spatial), "strides": stride, "padding": padding}
    for pool, reducer in [
        (jaxpad.avg_pool, reference.mean(count_pad=True)),
        (jaxpad.lp_pool, reference.norm(2)),
        (jaxpad.max_pool, reference.maximum),
    ]:
        expected, indices, pullback = reference.pool(reducer, x, cells)
        cotangent = normal(expected.shape, 1)
        actual = value_and_pullback(partial(pool, **geometry), cotangent, x)
        assert_close(actual, (expected, (pullback(cotangent),)))
    assert_close(jaxpad.max_pool_with_indices(x, **geometry), (expected, indices))


@pytest.mark.optimized
def test_a_few_long_bins():
    x, cells = (
        normal((5003, 7, 2)),
        [reference.adaptive_cells(5003, 3), reference.adaptive_cells(7, 2)],
    )
    expected, _, pullback = reference.pool(reference.mean(), x, cells)
    actual = value_and_pullback(partial(jaxpad.adaptive_avg_pool, output_size=(3, 2)), x[:3, :2], x)
    assert_close((actual[0], 1000 * actual[1][0]), (expected, 1000 * pullback(x[:3, :2])))
