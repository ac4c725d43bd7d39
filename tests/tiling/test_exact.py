"""Tiles are exact or refused: the reach of every operation, and random programs of all of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import tiling
from jaxpad._primitives import lowering
from jaxpad._program.rule import RULES
from jaxpad.torchlike import functional
from tests.layers import LOCAL_OPERATIONS, draw_any_layer
from tests.programs import (
    KERNEL,
    adjoint,
    assert_most_are_taken,
    batches_of_programs,
    conv,
    draw_program,
    first,
)
from tests.support import assert_close, normal, pick

# A reach is one interval, so it counts a tap that falls on a stuffed zero or is never added back.
WITH_GAPS = "linen.Conv", "dilated reduce_window", "adjoint of unfold"


def jacobian_reach(f, x, reach):
    """How far the inputs lie that can change one period of outputs, from the middle of `x`.

    The Jacobian is taken by large differences of both signs, so that every tap of a maximum counts.
    """
    start = x.shape[1] // 2 // reach.multiple * reach.multiple
    period = slice(int(start * reach.scale), int((start + reach.multiple) * reach.scale))
    spikes = np.eye(x.shape[1], dtype="f")[:, None, :, None] * np.float32([100, 90])
    changed = np.asarray(jax.jit(jax.vmap(f))(np.concatenate([x[None], x + spikes, x - spikes])))
    differs = (changed[1:] != changed[0])[:, :, period].reshape(2, x.shape[1], -1)
    read = np.flatnonzero(differs.any((0, 2)))
    return max(start - read[0], 0), max(read[-1] + 1 - start - reach.multiple, 0)


@pytest.mark.quick(80)
@pytest.mark.parametrize("local", LOCAL_OPERATIONS)
def test_the_reach_of_every_operation_is_that_of_its_jacobian(local):
    f, x = LOCAL_OPERATIONS[local], normal((1, 120, 2))
    (reach,) = tiling.reach(f, x)
    before, after = jacobian_reach(f, x, reach)
    # Where the result is shorter than the input, a tile must hold what the layer takes off.
    shortfall = max(120 - jax.eval_shape(f, x).shape[1] / reach.scale, 0)
    slack = 2 * (local in WITH_GAPS)
    assert before <= reach.before <= before + slack
    assert after <= reach.after <= max(after + slack, shortfall)


@batches_of_programs(quick=12, slow=80, floor=0.75)
def test_random_programs_of_all_operations(seeds, floor):
    def check(seed):
        rng = np.random.default_rng([seed, 3])
        f, x = draw_program(rng, 1, 240, partial(draw_any_layer, rng))
        assert_close(tiling.apply(f, x, [pick(rng, 1, 6, 11)]), f(x))

    assert_most_are_taken(check, seeds, floor, "cannot be split on axis 1")


def test_a_convolution_that_crops_its_start_reads_zeros_past_its_end(variant):
    x, kernel = normal((2, 60, 16)), normal((3, 16, 16)) / 7

    f = partial(conv, kernel=kernel, padding=[(-5, 1)])

    expected = conv(np.pad(x[:, 5:], [(0, 0), (0, 1), (0, 0)]), kernel, padding="VALID")
    for tile in 16, None:
        assert_close(variant(partial(tiling.apply, f, tile=[tile]))(x), expected, 1e-4)


def test_each_of_jaxpads_primitives_has_a_rule():
    assert len(lowering.PRIMITIVES) == 24
    names = {primitive.name for primitive in lowering.PRIMITIVES}
    assert names - set(RULES) == {"jaxpad_fused", "jaxpad_pointwise"}  # They are read as calls.


def test_a_position_before_the_start_is_rounded_down():
    def f(x):
        ones = np.ones((3, 1, 1), "f")
        return conv(first(partial(functional.interpolate, scale_factor=2))(conv(x, ones)), ones)

    y = tiling.apply(f, np.ones((1, 8, 1), "f"), [2])
    assert y.ravel().tolist() == [4, 7, 8, *[9] * 10, 8, 7, 4]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (first(partial(functional.interpolate, scale_factor=2.7)), "interpolate.* in float32"),
        (adjoint(partial(jaxpad.conv, kernel=KERNEL, mode="reflect")), "adjoint of mode 'reflect'"),
        (adjoint(partial(jaxpad.conv, kernel=KERNEL, mode="edge")), "adjoint of mode 'edge'"),
        (lambda x: x.reshape(-1, 2)[:-2].reshape(2, -1, 2), "merged with another"),
        (lambda x: jnp.pad(x.reshape(-1, 2), [(0, 2), (0, 0)]).reshape(2, -1, 2), "merged with"),
    ],
)
def test_what_would_leave_seams_has_no_reach(f, message):
    x = normal((2, 6000, 2))
    with pytest.raises(ValueError, match=message):
        tiling.reach(f, x)
    if "merged" in message:
        with pytest.raises(ValueError, match=message):
            tiling.apply(f, x, [500])
    else:
        assert_close(tiling.apply(f, x, [500]), f(x))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            lambda x: (
                x
                + jaxpad.resize(
                    jaxpad.max_pool(x, (2, 2), 2), scale=(2, 2), coordinates="align_corners"
                )
            ),
            "resize.* aligned corners",
        ),
        (
            lambda x: x + jaxpad.resize(jaxpad.max_pool(x, (3, 3), 2), x.shape[1:3]),
            "resize.* fixed size",
        ),
        (
            lambda x: jaxpad.conv(x, normal((3, 3, 2, 2)), mode="pole_reflect"),
            "conv.* crosses a pole",
        ),
        (lambda x: jaxpad.pad(x, (2, 0), mode=("pole_symmetric", "edge")), "pad.* crosses a pole"),
    ],
)
def test_an_error_names_the_layer_that_is_at_fault(layer, message):
    x = normal((1, 64, 8, 2))
    with pytest.raises(ValueError, match=message):
        tiling.reach(layer, x)
    assert_close(tiling.apply(layer, x, (8, 4)), layer(x))
