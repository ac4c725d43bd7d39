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
from jaxpad._native import library, seam
from tests.operations import KERNEL, OPERATIONS, X
from tests.support import (
    assert_close,
    back_end,
    cpu_mesh,
    into_poison,
    ints,
    kernels_in,
    normal,
    pick,
    python,
    seeds,
    value_and_pullback,
    with_ties,
)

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
        partial(
            jaxpad.ragged.resize,
            size=ints(rng, 1, 90 // rank, rank),
            method=pick(rng, "linear", "area"),
            antialias=True,
        ),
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


def draw_norm(rng, rank, channels):
    return partial(
        jaxpad.lp_pool, **draw_window(rng, rank) | {"window_shape": ints(rng, 1, 3, rank)}
    )


def draw_case(rng, draw):
    """A function of arrays, and the arrays. Their sums are exact, unless the function divides."""
    while True:
        rank, first = pick(rng, 1, 2, 2, 3), pick(rng, False, True)
        channels = pick(rng, 1, 2, 3, 8, 10, 16, 21, 32, 67)
        longest = pick(rng, *[(20, 300, 5000), (6, 20, 70), (4, 8, 14)][rank - 1])
        spatial = ints(rng, longest // 3 + 1, longest, rank)
        x = with_ties(rng, (pick(rng, 1, 2, 5), *spatial, channels))
        if draw is not draw_norm:
            for value in np.nan, np.inf, -np.inf:
                x[rng.random(x.shape) < pick(rng, 0, 0, 0.01, 0.5)] = value
        function = partial(draw(rng, rank, channels), channels_first=first)
        dtype = pick(rng, jnp.float32, jnp.float32, jnp.bfloat16)
        arrays = [(np.moveaxis(x, -1, 1) if first else x).astype(dtype)]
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

    return [np.asarray(a, float) for a in jax.tree.leaves(into_poison(run, cotangent, *arrays)[0])]


DRAWS = [draw_pad, draw_average, draw_maximum, draw_unpool, draw_resampling, draw_patches]


@pytest.mark.quick(12)
@seeds(4)
@pytest.mark.parametrize("draw", [*DRAWS, draw_ragged, draw_norm])
def test_random_geometry(draw, seed, request):
    rng = np.random.default_rng([seed, *request.node.name.encode()])
    _, arrays, _ = case = draw_case(rng, draw)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = all_results(*case)
    rounds = (
        draw in (draw_average, draw_resampling, draw_ragged, draw_norm)
        or arrays[0].dtype == jnp.bfloat16
    )
    tolerance = rounds * (2**-7 if arrays[0].dtype == jnp.bfloat16 else 2e-5)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            for ours, theirs in zip(all_results(*case), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=level)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("edge pad", {"stencil"}),
        ("max pool", {"window_max", "place"}),
        ("cubic resize", {"stencil"}),
        ("conv", {"channel_sums"}),
    ],
)
def test_which_kernels_run(name, kernels, dtype):
    gradient = jax.value_and_grad(lambda *a: OPERATIONS[name](*a).sum(), (0, 1))
    assert kernels <= set(
        kernels_in(jax.jit(gradient).lower(X.astype(dtype), KERNEL.astype(dtype)))
    )


@pytest.mark.optimized
def test_a_euclidean_norm_has_kernels_that_keep_its_range():
    x = np.float32([[3e30], [4e30], [3e-30], [4e-30], [0], [0]]) * np.ones(8, "f")
    run = jax.jit(partial(value_and_pullback, partial(jaxpad.lp_pool, window_shape=[2], strides=2)))
    ones = np.ones((3, 8), "f")
    assert kernels_in(run.lower(ones, x)) == ["window_norm", "norm_gradient"]
    y, (dx,) = run(ones, x)
    np.testing.assert_allclose(y[:, 0], [5e30, 5e-30, 0], 1e-6)
    np.testing.assert_allclose(dx[:, 0], [0.6, 0.8, 0.6, 0.8, 0, 0], 1e-6)


@pytest.mark.parametrize("level", LEVELS)
def test_the_ceiling_picks_the_level(level):
    pool, x = jax.jit(partial(jaxpad.avg_pool, window_shape=(2,))), normal((8, 2))
    with jaxpad.limit_cpu_kernels(level):
        assert f"jaxpad_stencil_{level}" in pool.lower(x).as_text()


def test_only_plain_arrays_on_a_cpu_get_the_kernels():
    pool, x = jax.jit(partial(jaxpad.max_pool, window_shape=(2,))), normal((2, 8, 2))
    assert kernels_in(pool.lower(x)) == ["window_max"]
    split = jax.device_put(x, jax.NamedSharding(cpu_mesh({"a": 2}), jax.P(None, "a")))
    assert kernels_in(pool.lower(split)) == []
    assert "@jaxpad_" not in jax.export.export(pool)(x).mlir_module()
    for platform in "cuda", "tpu":
        assert kernels_in(pool.trace(x).lower(lowering_platforms=(platform,))) == []
    with back_end("gpu"):
        assert kernels_in(pool.lower(x)) == []


@pytest.mark.parametrize("style", ["shard_map", "pmap", "explicit", "automatic"])
def test_a_split_batch_gets_the_kernels(style):
    def step(x, kernel):
        y, pullback = jax.vjp(
            lambda k: jaxpad.max_pool(jaxpad.conv(x, k, bias=k[0, 0, 0]), (2, 2)), kernel
        )
        return y, pullback(y)[0]

    mesh = cpu_mesh(
        {"a": 2}, getattr(jax.sharding.AxisType, "Auto" if style == "automatic" else "Explicit")
    )
    x, run = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a"))), jax.jit(step)
    if style == "shard_map":
        specs = jax.P("a"), jax.P()
        run = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs))
    if style == "pmap":
        x, run = X.reshape(2, 2, *X.shape[1:]), jax.pmap(step, in_axes=(0, None))
    assert {"window_max", "place"} < set(kernels := kernels_in(run.lower(x, KERNEL)))
    assert any(name.endswith("_gradient") for name in kernels)
    y, gradient = jax.device_get(run(x, KERNEL))
    expected = jax.jit(step)(X, KERNEL)
    assert_close(
        (y.reshape(expected[0].shape), gradient.reshape(-1, *KERNEL.shape).sum(0)), expected, 1e-3
    )


@pytest.mark.slow
def test_the_environment_sets_the_ceiling():
    code = "import jaxpad; print(jaxpad.cpu_kernels())"
    assert python(code, JAXPAD_CPU_KERNELS="Baseline").stdout.strip() == "baseline"
    error = python(code, JAXPAD_CPU_KERNELS="sse").stderr
    assert "JAXPAD_CPU_KERNELS must be one of jax, baseline, avx2, avx512; got 'sse'" in error


def test_a_user_can_find_out_why_they_are_off(monkeypatch, tmp_path):
    assert jaxpad.explain_cpu_kernels() == f"The {LEVELS[-1]} kernels run."
    with jaxpad.limit_cpu_kernels("jax"):
        assert "limit_cpu_kernels turns" in jaxpad.explain_cpu_kernels()
    monkeypatch.setattr(library, "_refused", {LEVELS[-1]: "too old"})
    assert "jaxlib refused them: too old" in jaxpad.explain_cpu_kernels()
    monkeypatch.setattr(library, "_load", lambda level: None)
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    monkeypatch.setattr(library.resources, "files", lambda _: tmp_path)
    assert "CMake did not run" in jaxpad.explain_cpu_kernels()
    (tmp_path / "failed_build.txt").write_text("Their build failed: a.cc: error")
    assert jaxpad.explain_cpu_kernels().endswith("Their build failed: a.cc: error")
    (tmp_path / "kernels").mkdir()
    assert "shadows any installed package" in jaxpad.explain_cpu_kernels()


def test_a_library_built_for_a_newer_jaxlib_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "_api_version", lambda: (0, 0))
    assert library._best_level.__wrapped__("avx512") == "jax"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the threads")
def test_results_do_not_depend_on_the_threads():
    code = """
import hashlib, os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:int(os.environ["CORES"])])
import jax, jaxpad
from tests.support import normal
def layers(x, kernel):
    x = jaxpad.max_pool(jaxpad.conv_transpose(x, kernel, 2), (3, 3), 1)
    x = jaxpad.conv(x, kernel[:3, :3, :1].repeat(12, 2), mode="reflect", bias=kernel[0, 0, 0])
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


@pytest.fixture(scope="module")
def recorded():
    """The arguments of a call to each kernel."""
    calls = {}

    def record(name, arrays, types, fields):
        arrays = [
            np.full(a.shape, a.dtype.kind == "f", a.dtype) if isinstance(a, jax.Array) else a
            for a in arrays
        ]
        calls[name] = arrays, types, fields
        return [jnp.zeros(t.shape, t.dtype) for t in types]

    def layers(x, kernel):
        x = jaxpad.conv(x, kernel, mode="reflect", bias=kernel[0, 0, 0])
        x = x - jaxpad.accelerate(lambda x: x.mean((1, 2), keepdims=True))(x)
        x = jaxpad.conv(x, kernel[:, :, :1], feature_group_count=32)
        x = jaxpad.conv(x[..., :2], jnp.resize(kernel, (7, 7, 2, 2))).repeat(16, -1)
        x = jaxpad.warp(x, x[..., :2])
        x, sizes = jaxpad.ragged.conv(x, jnp.full((2, 2), 9), kernel, 2, 1)
        x, sizes = jaxpad.ragged.resize(x, sizes, (12, 12))
        x = jaxpad.ragged.avg_pool(*jaxpad.ragged.max_pool(x, sizes, (2, 2)), (2, 2))[0]
        x = jaxpad.ragged.avg_pool(
            *jaxpad.ragged.max_pool(x, np.full((*x.shape[:2], 1), 9), [2]), [2]
        )[0]
        pooled = jaxpad.max_pool_with_indices(
            jaxpad.avg_pool(jaxpad.lp_pool(x, (2, 2)), (3, 3)), (3, 3), 2
        )
        return jaxpad.adaptive_max_pool(jaxpad.max_unpool(*pooled, (9, 9)), (1, 1)).sum()

    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision(None):
        patch.setattr(seam, "send", record)
        jax.jit(jax.value_and_grad(layers, (0, 1))).lower(
            normal((2, 24, 24, 32)), normal((3, 3, 32, 32))
        )
        block = jaxpad.accelerate(lambda x, kernel: x + jax.nn.relu(jaxpad.conv(x, kernel)))
        jax.jit(block).lower(normal((2, 6, 6, 32)), normal((1, 1, 32, 32)))
        for shape in (1, 1, 64, 64), (3, 3, 64, 64):
            fixed = partial(jaxpad.conv, kernel=normal(shape))
            block = jaxpad.accelerate(lambda x, f=fixed: f(jax.nn.silu(x)))
            jax.jit(block).lower(normal((2, 24, 24, 64)))
        chunk, kernel = normal((2, 6, 32)), normal((3, 32, 32))
        stream = jaxpad.streaming.Stream(lambda x: jaxpad.conv(x, kernel), chunk, axis=1)
        jax.jit(stream.step).lower(stream.initial_state(), chunk)
    jax.clear_caches()
    assert set(calls) == set(library.KERNELS)
    return calls


def refuses(name, arrays, types, fields):
    try:
        jax.block_until_ready(seam.send(name, arrays, types, fields))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        assert "jaxpad: " in str(error)
        return str(error)
    return ""


@pytest.mark.parametrize("name", library.KERNELS)
def test_a_kernel_refuses_a_missing_or_surplus_field(name, recorded):
    arrays, types, fields = recorded[name]
    assert not refuses(name, arrays, types, fields)
    assert "a field is surplus" in refuses(name, arrays, types, fields | {"more": 1})
    assert "a buffer is surplus" in refuses(name, [*arrays, arrays[0]], types, fields)
    key = next(key for key, value in fields.items() if isinstance(value, dict) and "inner" in value)
    lacking = {key: {k: v for k, v in fields[key].items() if k != "inner"}}
    assert "the field inner is missing" in refuses(name, arrays, types, fields | lacking)


@pytest.mark.parametrize(
    ("groups", "problem"),
    [
        ("", "the field groups is not a number"),
        ("1x", "the field groups is not a number"),
        (2**63, "the field groups is not a number"),
        ("(1", "a bracket is missing"),
        ("1)", "missing"),
    ],
)
def test_a_kernel_refuses_a_malformed_field(groups, problem, recorded):
    arrays, types, fields = recorded["dense"]
    assert problem in refuses("dense", arrays, types, fields | {"groups": groups})


@pytest.mark.slow
@seeds(1)
def test_a_kernel_refuses_or_survives_damaged_arguments(seed, recorded):
    rng, refusals = np.random.default_rng(seed), set()

    def damaged(value):
        wild = pick(rng, -1, 0, 1, 2, 7, 255, 5000, 2**31 + 1, -(2**31) - 1, 2**62)
        if isinstance(value, dict):
            key = pick(rng, *value)
            return value | {key: damaged(value[key])}
        if not isinstance(value, np.ndarray):
            return pick(rng, "wrap", "edge") if isinstance(value, str) else wild
        if value.dtype.kind != "i":
            return np.atleast_1d(value)[..., 1:]
        value = value.copy()
        value.flat[rng.integers(value.size)] = np.array(wild).astype(value.dtype)
        return value

    for name, (arrays, types, fields) in recorded.items():
        for turn in range(16):
            if turn % 4:
                given, named = arrays, damaged(fields)
            else:
                given, named = list(damaged(dict(enumerate(arrays))).values()), fields
            if refuses(name, given, types, named):
                refusals.add(name)
    assert refusals == set(library.KERNELS)
