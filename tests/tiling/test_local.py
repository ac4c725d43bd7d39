"""Tiles of any function, against the whole call and against its Jacobian."""

import tracemalloc
from fractions import Fraction
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import tiling
from tests.programs import KERNEL, conv, draw_layer, draw_program, with_parameters
from tests.support import assert_close, compiles, normal, pick, seeds
from unet import UNet


@seeds(24)
def test_random_programs(seed):
    rng, rank = np.random.default_rng(seed), [1, 1, 1, 2, 2, 3][seed % 6]
    f, x = draw_program(
        rng, rank, [150, 40, 16][rank - 1], partial(draw_layer, rng, rank, hides=True)
    )
    tile = [pick(rng, 1, 5, 8, 13, None) for _ in range(rank - 1)] + [pick(rng, 1, 6, 11)]
    run = partial(tiling.apply, f)
    assert_close((jax.jit(run, static_argnums=1) if seed % 4 == 0 else run)(x, tuple(tile)), f(x))


@seeds(12)
def test_the_reach_is_that_of_the_jacobian(seed):
    rng = np.random.default_rng([seed, 1])
    f, x = draw_program(rng, 1, 400, partial(draw_layer, rng, 1, hides=False))
    (reach,) = tiling.reach(f, x)
    start = 200 // reach.multiple * reach.multiple
    period = slice(int(start * reach.scale), int((start + reach.multiple) * reach.scale))
    read = np.flatnonzero(jax.jit(jax.grad(lambda x: f(x)[:, period].sum()))(x).any((0, 2)))
    before, after = max(start - read[0], 0), max(read[-1] + 1 - start - reach.multiple, 0)
    assert (reach.before, reach.after) == (before, after)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: conv(conv(x)), (2, 2, 1, 1)),
        (partial(jaxpad.conv, kernel=KERNEL, padding="CAUSAL", kernel_dilation=4), (8, 0, 1, 1)),
        (
            lambda x: jaxpad.depth_to_space(jaxpad.max_pool(x.repeat(2, -1), (2,), 2), (4,)),
            (0, 0, 2, 2),
        ),
        (partial(conv, stride=2, padding=[(1, 1)]), (1, 0, 2, Fraction(1, 2))),
        (partial(conv, padding="VALID"), (0, 2, 1, 1)),
    ],
)
@pytest.mark.parametrize("length", [4, 10**8])
def test_worked_reaches(f, expected, length):
    assert tiling.reach(f, jax.ShapeDtypeStruct((1, length, 2), "float32")) == (
        tiling.Reach(*expected),
    )


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(True)(nn.Conv(4, (3, 3), padding="REFLECT")(x))
        coarse = nn.LayerNorm()(nn.Dense(8)(nn.max_pool(x, (3, 3), (2, 2), "SAME")))
        coarse = nn.softmax(nn.glu(coarse)).at[..., 0].set(1)[..., jnp.array([2, 1, 0, 3])]
        fine = nn.ConvTranspose(4, (4, 4), (2, 2))(coarse)[:, : x.shape[1], : x.shape[2]]
        return {
            "labels": (x + fine).argmax(-1),
            "coarse": coarse,
            "norms": jaxpad.lp_pool(x, (2, 2)),
        }


@pytest.mark.quick(2)
@pytest.mark.parametrize("tile", [(7, 16), 12, np.array([100, 9])])
def test_a_flax_model_with_a_tree_of_results(tile, variant):
    x = normal((2, 37, 50, 3))
    f = partial(Mixed().apply, jax.jit(Mixed().init)(jax.random.key(0), x))
    assert_close(variant(lambda x: tiling.apply(f, x, tile))(x), jax.jit(f)(x))


def test_an_nnx_model_with_channels_first_and_a_custom_derivative():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    same = jax.custom_vjp(lambda x: 2 * x)
    same.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    model = nnx.Sequential(
        jaxpad.nnx.Conv2d(3, 4, 5, 2, 2, padding_mode="reflect", rngs=nnx.Rngs(0)), same
    )
    x = normal((3, 41, 30))
    assert_close(tiling.apply(model, x, (8, 8), channels_first=True), model(x))


def unet_and_variables():
    shapes = jax.eval_shape(UNet().init, jax.random.key(0), normal((1, 8, 8, 3)))
    return UNet(), jax.tree.map(lambda a: normal(a.shape, a.size) / 12, shapes)


def test_gradients():
    (model, variables), x = unet_and_variables(), normal((1, 70, 61, 3))

    def gradients(run):
        return jax.jit(
            jax.grad(lambda v, x: jnp.sin(run(partial(model.apply, v), x)).mean(), (0, 1))
        )(variables, x)

    assert_close(gradients(partial(tiling.apply, tile=(16, 20))), gradients(lambda f, x: f(x)))


@pytest.mark.slow
@pytest.mark.optimized
def test_memory_follows_the_tile():
    (model, variables) = unet_and_variables()
    x = jax.ShapeDtypeStruct((1, 2048, 2048, 3), "float32")

    def temporaries(transform, tile):
        def run(variables, x):
            return tiling.apply(partial(model.apply, variables), x, tile)

        return (
            jax.jit(transform(run))
            .lower(variables, x)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    for transform in partial, lambda run: jax.grad(lambda *a: jnp.square(run(*a)).mean()):
        assert temporaries(transform, (256, 256)) < temporaries(transform, (None, None)) / 10


def test_a_memmap_is_held_a_few_tiles_at_a_time(tmp_path):
    x, out = (np.lib.format.open_memmap(tmp_path / n, "w+", "f", (1, 2**21, 2)) for n in "ab")
    x[:], seen = normal(x.shape), []
    tracemalloc.start()
    result = tiling.apply(
        conv, x, (2**15,), out=out, progress=lambda tiles: seen.append(len(tiles)) or tiles
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result is out and seen == [64] and peak < x.nbytes / 4
    assert_close(out, conv(x))


def test_a_long_resize_makes_no_matrix():
    def f(x):
        return jax.image.resize(x, (1, 2 * x.shape[1], 2), "linear")

    x = normal((1, 10_000, 2))
    run = jax.jit(partial(tiling.apply, f, tile=[500]))
    assert run.lower(x).compile().memory_analysis().temp_size_in_bytes < 2**20
    assert_close(tiling.apply(f, x, [500]), jaxpad.resize(x, scale=[2], method="linear"))


def test_f_is_compiled_once(caplog):
    x = normal((1, 300, 2))
    tiling.apply(conv, x, [9])
    assert compiles(caplog, lambda: tiling.apply(conv, x, [7])) == 1


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            with_parameters(nn.GroupNorm(1, name="norm")),
            r"norm \(reduce_sum\) at .*programs.py:\d+ sums over",
        ),
        (lambda x: x - x.mean(1, keepdims=True), "sums over"),
        (lambda x: x - x[:, :1], "spreads one position"),
        (lambda x: jnp.einsum("bswc,btwc,btwd->bswd", x, x, x), "attention"),
        (lambda x: jnp.fft.fft(x, axis=1).real, "fft.* whole axis"),
        (lambda x: x.cumsum(1), "cumsum.* whole axis"),
        (lambda x: x[:, ::-1], "rev.* runs backwards"),
        (
            lambda x: lax.scan(lambda c, a: (c + a, c), x[:, 0] * 0, x.swapaxes(0, 1))[1],
            "recurrence",
        ),
        (lambda x: jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "wrap"), "wraps around"),
        (lambda x: jnp.roll(x, 2, 1), "wraps around"),
        (lambda x: jaxpad.max_pool(x, (3, 1), 1, "CIRCULAR"), "max_pool.* wraps around"),
        (lambda x: x + jnp.arange(x.shape[1], dtype="f")[None, :, None, None], "position code"),
        (
            lambda x: x * np.linspace(0, 1, x.shape[1], dtype="f")[None, :, None, None],
            "made for one length",
        ),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "random noise"),
        (lambda x: jaxpad.resize(x, (32, None)), "resize.* fixed size"),
        (lambda x: jaxpad.adaptive_avg_pool(x, (8, None)), "adaptive_avg_pool.* fixed size"),
        (lambda x: jaxpad.resize(x, scale=(2, 1), coordinates="align_corners"), "resize"),
        (lambda x: jax.image.resize(x, (1, 96, *x.shape[2:]), "linear"), "resize.* fixed size"),
        (lambda x: lax.while_loop(lambda y: y.max() > 1, jnp.sin, x), "no rule"),
        (lambda x: x / x.shape[1], "div.* something else"),
        (lambda x: jnp.sin(x) if x.shape[1] == 64 else jnp.cos(x), "something else"),
        (lambda x: x[:, : x.shape[1] // 2], "fixed size"),
        (lambda x: jnp.concatenate([x, x], 1), "end to end"),
    ],
)
def test_what_has_no_reach_is_tiled_in_stages_or_refused(f, message):
    x, pattern = normal((1, 64, 12, 2)), f"axis 1 of its input: .*{message}.*keep that axis whole"
    with pytest.raises(ValueError, match=pattern):
        tiling.reach(f, x)
    if message in ("fft.* whole axis", "recurrence", "no rule"):
        with pytest.raises(ValueError, match=pattern):
            tiling.apply(f, x, (8, None))
    else:
        assert_close(tiling.apply(f, x, (8, None)), f(x), 1e-4)


def test_an_axis_that_stays_whole_may_hold_anything():
    def f(x):
        return jaxpad.max_pool(jnp.roll(x, 1, 1) - x.mean(1, keepdims=True), (3, 3))

    x = normal((1, 9, 40, 2))
    assert_close(tiling.apply(f, x, (None, 8)), f(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tile": [0]}, "tile must be at least 1"),
        ({"tile": (4, 4, 4)}, "needs a channel axis"),
        ({"out": np.zeros((1, 31, 2), "f")}, r"out holds float32\[1, 31, 2\], but f gives"),
        ({"out": np.zeros((1, 32, 2), "uint8")}, "cast within f"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=f"^apply: .*{message}"):
        tiling.apply(conv, normal((1, 32, 2)), **{"tile": [4]} | arguments)
