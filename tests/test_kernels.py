"""The native kernels give the stock path's results, at every level that this CPU runs.

CI runs this file under the sanitizers too.
"""

import concurrent.futures
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad._native import library
from tests.support import back_end, ints, normal, pick, python, seeds, with_ties

LEVELS = library.LEVELS[1 : library.LEVELS.index(jaxpad.cpu_kernels()) + 1]
pytestmark = pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off")


def draw_window(rng, rank):
    sizes = ints(rng, 1, pick(rng, 3, 3, (pick(rng, 40, 700), 13, 4)[rank - 1]), rank)
    return {
        "window_shape": sizes,
        "strides": pick(rng, 1, 2, sizes, ints(rng, 1, 5, rank)),
        "padding": pick(rng, "SAME", "VALID", "CIRCULAR", [ints(rng, 0, k - 1, 2) for k in sizes]),
        "window_dilation": pick(rng, 1, 1, 1, ints(rng, 1, 3, rank)),
    }


def draw_pad(rng, rank, channels):
    modes = [pick(rng, "reflect", "symmetric", "edge", "wrap", "constant") for _ in range(rank)]
    return partial(jaxpad.pad, padding=[ints(rng, -1, 6, 2) for _ in modes], mode=modes)


def draw_average(rng, rank, channels):
    options = {"ceil_mode": pick(rng, False, True), "count_include_pad": pick(rng, False, True)}
    return partial(jaxpad.avg_pool, **draw_window(rng, rank), **options)


def draw_maximum(rng, rank, channels):
    pool = partial(jaxpad.max_pool_with_indices, **draw_window(rng, rank))
    adaptive = partial(
        jaxpad.adaptive_max_pool_with_indices, output_size=ints(rng, 1, pick(rng, 1, 9, 9), rank)
    )
    return pick(rng, pool, pool, partial(jaxpad.max_pool, **pool.keywords), adaptive)


def draw_unpool(rng, rank, channels):
    size, seed = ints(rng, 1, 12, rank), rng.integers(2**31)

    def unpool(x, **layout):
        indices = np.random.default_rng(seed).integers(-3, np.prod(size) + 3, x.shape)
        return jaxpad.max_unpool(x, indices, size, **layout)

    return unpool


def draw_resampling(rng, rank, channels):
    scale = [pick(rng, 0.25, 0.5, 0.7, 1, 1.5, 2, 2.3) for _ in range(rank)]
    method, antialias = pick(rng, "nearest", "linear", "cubic"), pick(rng, False, True)
    resize = partial(jaxpad.resize, scale=scale, method=method, antialias=antialias)
    rates = dict(zip(("up", "down", "padding"), ints(rng, 1, 3, 3)))
    filtered = partial(jaxpad.upfirdn, taps=[[1, -2, 0, 3]] * rank, **rates)
    adaptive = partial(jaxpad.adaptive_avg_pool, output_size=ints(rng, 1, 9, rank))
    return pick(rng, resize, resize, filtered, adaptive)


def draw_ragged(rng, rank, channels):
    window, shares = draw_window(rng, rank), rng.random((5, rank))
    operation = pick(
        rng,
        partial(jaxpad.ragged.max_pool, **window),
        partial(jaxpad.ragged.avg_pool, **window, ceil_mode=True),
        partial(jaxpad.ragged.adaptive_avg_pool, output_size=ints(rng, 1, 9, rank)),
        partial(jaxpad.ragged.pad, **draw_pad(rng, rank, channels).keywords),
    )

    def run(x, channels_first):
        spatial = x.shape[2:] if channels_first else x.shape[1:-1]
        return operation(
            x, np.int32(shares[: len(x)] * spatial + 0.5), channels_first=channels_first
        )

    return run


def draw_patches(rng, rank, channels):
    return partial(
        jaxpad.unfold, **draw_window(rng, rank) | {"window_shape": ints(rng, 1, 3, rank)}
    )


def draw_convolution(rng, rank, channels):
    groups = pick(rng, 1, 1, channels, next(n for n in (4, 3, 2, 1) if channels % n == 0))
    features = pick(rng, 1, 1, 2) if groups == channels > 1 else pick(rng, 1, 3, 10, 16, 21, 70)
    window = ints(rng, 1, (17, 5, 3)[rank - 1], rank)
    is_transposed, within = pick(rng, False, True), (channels // groups, features)
    a, b = within[::-1] if is_transposed else within
    options = {
        "strides": ints(rng, 1, (8, 3, 2)[rank - 1], rank),
        "padding": pick(rng, "SAME", "VALID", "CAUSAL", "CIRCULAR", 1),
        "kernel_dilation": pick(rng, 1, 1, 1, ints(rng, 1, 3, rank)),
        "feature_group_count": groups,
        "transpose_kernel": is_transposed,
    }
    return partial(jaxpad.conv_transpose, **options), with_ties(rng, (*window, a, b * groups))


def draw_case(rng, draw):
    """A function of arrays, and the arrays. Their sums are exact, unless the function divides."""
    while True:
        rank, first = pick(rng, 1, 2, 2, 3), pick(rng, False, True)
        channels = pick(rng, 1, 2, 3, 8, 10, 16, 21, 32, 67)
        longest = pick(rng, *[(20, 300, 5000), (6, 20, 70), (4, 8, 14)][rank - 1])
        spatial = ints(rng, longest // 3 + 1, longest, rank)
        x = with_ties(rng, (pick(rng, 1, 2, 5), *spatial, channels))
        if draw is not draw_convolution:
            for value in np.nan, np.inf, -np.inf:
                x[rng.random(x.shape) < pick(rng, 0, 0, 0.01, 0.5)] = value
        operation, *kernels = jax.tree.leaves(draw(rng, rank, channels))
        function = partial(operation, channels_first=first)
        dtype = pick(rng, jnp.float32, jnp.float32, jnp.bfloat16)
        arrays = [a.astype(dtype) for a in (np.moveaxis(x, -1, 1) if first else x, *kernels)]
        try:
            y = jax.tree.leaves(jax.eval_shape(function, *arrays))[0]
        except ValueError:  # The window does not fit.
            continue
        if y.size < 2**21:
            return function, arrays, with_ties(rng, y.shape).astype(dtype)


def all_results(function, arrays, cotangent):
    def run(cotangent, *arrays):
        y, pullback = jax.vjp(lambda *a: jax.tree.leaves(function(*a))[0], *arrays)
        tangent = jax.linear_transpose(pullback, cotangent)(arrays)
        return function(*arrays), y, pullback(cotangent), tangent

    return [np.asarray(a, float) for a in jax.tree.leaves(jax.jit(run)(cotangent, *arrays))]


DRAWS = [draw_pad, draw_average, draw_maximum, draw_unpool, draw_resampling, draw_patches]


@seeds(4)
@pytest.mark.parametrize("draw", [*DRAWS, draw_ragged, draw_convolution, draw_convolution])
def test_random_geometry(draw, seed, request):
    rng = np.random.default_rng([seed, *request.node.name.encode()])
    _, arrays, _ = case = draw_case(rng, draw)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = all_results(*case)
    rounds = draw in (draw_average, draw_resampling, draw_ragged) or arrays[0].dtype == jnp.bfloat16
    tolerance = rounds * (2**-7 if arrays[0].dtype == jnp.bfloat16 else 2e-5)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            for ours, theirs in zip(all_results(*case), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=level)


def calls(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().count("custom_call @jaxpad_")


@pytest.mark.parametrize("level", LEVELS)
def test_the_ceiling_picks_the_level(level):
    pool, x = jax.jit(partial(jaxpad.avg_pool, window_shape=(2,))), normal((8, 2))
    with jaxpad.limit_cpu_kernels(level):
        assert f"jaxpad_stencil_{level}" in pool.lower(x).as_text()


def test_only_one_cpu_device_gets_the_kernels():
    pool, x = partial(jaxpad.max_pool, window_shape=(2,)), normal((2, 8, 2))
    assert calls(pool, x) == 1
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    assert calls(pool, jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))) == 0
    assert "@jaxpad_" not in jax.export.export(jax.jit(pool))(x).mlir_module()
    for platform in "cuda", "tpu":
        assert (
            "@jaxpad_" not in jax.jit(pool).trace(x).lower(lowering_platforms=(platform,)).as_text()
        )
    with back_end("gpu"):
        assert calls(pool, x) == 0


def test_the_environment_sets_the_ceiling():
    code = "import jaxpad; print(jaxpad.cpu_kernels())"
    assert python(code, JAXPAD_CPU_KERNELS="Baseline").stdout.strip() == "baseline"
    error = python(code, JAXPAD_CPU_KERNELS="sse").stderr
    assert "JAXPAD_CPU_KERNELS must be one of jax, baseline, avx2, avx512; got 'sse'" in error


def test_a_library_built_for_a_newer_jaxlib_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "_api_version", lambda: (0, 0))
    assert library._best_level.__wrapped__("avx512") == "jax"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the threads")
def test_results_do_not_depend_on_the_threads():
    code = """
import hashlib, os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:int(os.environ["CORES"])])
import jax, jaxpad
from tests.support import normal
def layers(x, kernel):
    x = jaxpad.max_pool(jaxpad.conv_transpose(x, kernel, 2), (3, 3), 1)
    return jaxpad.avg_pool(jaxpad.pad(x, (2, 2), mode="reflect"), (3, 3), 2)
y, pullback = jax.vjp(layers, normal((1, 90, 70, 10)), normal((4, 4, 10, 12)))
print([hashlib.sha1(a.tobytes()).hexdigest() for a in (y, *pullback(y))])
"""
    one, many = (python(code, CORES=cores).stdout for cores in ("1", "64"))
    assert one and one == many


def test_calls_from_several_threads():
    run = jax.jit(lambda x, k: jaxpad.max_pool(jaxpad.conv_transpose(x, k, 2), (3, 3), 2))
    inputs, kernel = [normal((2, 40, 40, 16), seed) for seed in range(8)], normal((3, 3, 16, 16))
    expected = [np.asarray(run(x, kernel)) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        actual = list(threads.map(lambda x: np.asarray(run(x, kernel)), inputs * 5))
    np.testing.assert_array_equal(actual, expected * 5)


def recorded_calls(monkeypatch):
    """The arguments of a call to each kernel."""
    recorded = {}

    def record(name, arrays, results, shapes, plan=()):
        arrays = [np.ones(a.shape, a.dtype) if isinstance(a, jax.Array) else a for a in arrays]
        recorded[name] = results, [*arrays, np.array(shapes), np.array(jax.tree.leaves(plan), int)]
        return [jnp.zeros(r.shape, r.dtype) for r in results]

    def layers(x, wide, narrow):
        for kernel in wide, narrow:
            x = jaxpad.conv_transpose(x, kernel, 2, channels_first=True)
        sizes = jnp.full((2, 2), 3)
        x = jaxpad.ragged.avg_pool(*jaxpad.ragged.max_pool(x, sizes, (2, 2)), (2, 2))[0]
        x = jaxpad.ragged.avg_pool(
            *jaxpad.ragged.max_pool(x, np.full((*x.shape[:2], 1), 9), [2]), [2]
        )[0]
        pooled = jaxpad.max_pool_with_indices(jaxpad.avg_pool(x, (3, 3)), (3, 3), 2)
        return jaxpad.adaptive_max_pool(jaxpad.max_unpool(*pooled, (9, 9)), (1, 1)).sum()

    arrays = map(normal, [(2, 400, 5, 6), (3, 3, 400, 3), (3, 3, 3, 17)])
    with monkeypatch.context() as patch:
        patch.setattr(library, "call", record)
        jax.jit(jax.value_and_grad(layers, (0, 1, 2))).lower(*arrays)
    jax.clear_caches()
    return recorded


@seeds(2)
def test_a_kernel_refuses_or_survives_damaged_arguments(seed, monkeypatch):
    rng, refusals = np.random.default_rng(seed), set()

    def damaged(value):
        if value.dtype.kind == "f" or value.size == 0:
            return value[..., 1:]
        wild = np.array(pick(rng, -1, 0, 1, 2, 7, 255, 5000, 2**31 + 1, -(2**31) - 1, 2**62))
        value = value.copy()
        value.flat[rng.integers(value.size)] = wild.astype(value.dtype)
        return value

    recorded = recorded_calls(monkeypatch)
    assert set(recorded) == set(library.KERNELS)
    for name, (results, arguments) in recorded.items():
        for _ in range(16):
            given, chosen = list(arguments), pick(rng, -1, -1, -1, *range(len(arguments)))
            given[chosen] = damaged(given[chosen])
            *arrays, shapes, plan = given
            try:
                jax.block_until_ready(library.call(name, arrays, results, shapes, plan.tolist()))
            except (ValueError, jax.errors.JaxRuntimeError) as error:
                assert "jaxpad: " in str(error)
                refusals.add(name)
    assert refusals == set(library.KERNELS)
