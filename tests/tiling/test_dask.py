"""A Dask array in gives a lazy Dask array out, with the whole call's values."""

import pickle
import threading
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import tiling
from jaxpad.tiling import _job
from tests import manual, models
from tests.layers import LAYERS, OTHER_OPERATIONS, blur, centred
from tests.programs import draw_layer, draw_program, storing_freely
from tests.support import ROOT, assert_close, compiles, normal, pick, python, seeds
from tests.tiling.test_stages import Watched
from tests.tiling.test_whole_axes import OTHERS, WITHOUT_A_WHOLE_GRID
from tests.tiling.test_whole_axes import X as PICTURE

dask, da = map(pytest.importorskip, ["dask", "dask.array"])
pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 44, 38, 2))


def in_uneven_chunks(x, seed=0):
    """Some are one position long, and some are empty."""
    rng = np.random.default_rng(seed)
    cuts = (np.sort(rng.integers(0, n + 1, min(n - 1, 5))) for n in x.shape)
    chunks = [np.diff([0, *own, n]).tolist() for own, n in zip(cuts, x.shape)]
    return da.from_array(x, tuple(map(tuple, chunks)))


def computed(results):
    """After a trip through pickle, as the workers get it."""
    assert all(isinstance(leaf, da.Array) for leaf in jax.tree.leaves(results))
    (values,) = dask.compute(pickle.loads(pickle.dumps(results)))
    assert jax.tree.map(lambda a: a.dtype, values) == jax.tree.map(lambda a: a.dtype, results)
    return values


@seeds(4)
def test_random_programs(seed):
    rng, rank = np.random.default_rng([seed, 33]), [1, 2, 2, 3][seed % 4]

    def draw():
        if rank == 1 and rng.random() < 0.4:
            return pick(rng, *OTHER_OPERATIONS[:8])
        layer = draw_layer(rng, rank, hides=True)
        return pick(rng, layer, lambda x: centred(layer(x)))

    f, x = draw_program(rng, rank, [150, 40, 16][rank - 1], draw)
    tile = [pick(rng, 5, 8, 13, None) for _ in range(rank - 1)] + [pick(rng, 6, 11)]
    with storing_freely():
        y = tiling.apply(f, in_uneven_chunks(x, seed), tile)
    assert_close(computed(y), f(x), 1e-4)


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", [n for n, layer in LAYERS.items() if "tiles" not in layer.refused])
def test_every_layer_that_tiles(name):
    f, rank = LAYERS[name].f, LAYERS[name].rank
    x = normal((2, *{1: (48,), 2: (44, 38)}[rank], 2))
    y = tiling.apply(f, in_uneven_chunks(x), (13, 10)[:rank])
    assert_close(computed(y), jax.jit(f)(x), 2e-4)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", [*WITHOUT_A_WHOLE_GRID, *OTHERS])
def test_operations_on_whole_axes(name):
    f = (WITHOUT_A_WHOLE_GRID | OTHERS)[name]
    y = tiling.apply(f, in_uneven_chunks(PICTURE), (16, 16))
    assert_close(computed(y), jax.jit(f)(PICTURE), 1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (models.Decoder, (2, 18, 15, 3)),
        (models.Classifier, (2, 45, 50, 3)),
        (models.UNet, (1, 12, 14, 10, 1)),
        (models.Swin, (2, 24, 20, 3)),
    ],
)
@pytest.mark.optimized
def test_real_kinds_of_model(model, shape):
    x = normal(shape)
    f = partial(model().apply, models.variables_for(model(), x), mutable=True)
    assert_close(computed(tiling.apply(f, in_uneven_chunks(x), 7)), jax.jit(f)(x), 2e-4)


def test_trees_of_other_kinds_and_types():
    noise, lock = normal(X.shape, 1), threading.Lock()

    def f(inputs):
        with lock:  # It is the program that travels, and not `f`.
            y = blur(inputs["bytes"] * inputs["mask"] + noise + inputs["doubles"])
        y += jax.random.normal(jax.random.key(0), y.shape)
        return {"half": y.astype("bfloat16"), "any": (y > 0).any(1), "same": inputs["mask"]}

    inputs = {"bytes": np.uint8(abs(X) * 9), "mask": jnp.asarray(X > 0), "doubles": np.float64(X)}
    lazy = inputs | {name: in_uneven_chunks(inputs[name]) for name in ("bytes", "doubles")}
    results, expected = tiling.apply(f, lazy, (12, 12)), tiling.apply(f, inputs, (12, 12))
    noise[...] = 0  # The result has what `f` closed over when it was called.
    assert_close(*jax.tree.map(np.float32, (computed(results), expected)), 1e-2)


def test_a_result_outlives_the_room_that_its_tile_was_joined_in():
    y = tiling.apply(lambda x: x, in_uneven_chunks(X), (11, 19))
    np.testing.assert_array_equal(y.compute(scheduler="synchronous"), X)


def test_doubles_stay_doubles():
    x = 1 + np.float64(X) * 1e-10
    with jax.enable_x64(True):
        y = tiling.apply(lambda x: x - x.mean((1, 2), keepdims=True), in_uneven_chunks(x), 12)
    assert_close(computed(y) * 1e10, (x - x.mean((1, 2), keepdims=True)) * 1e10, 1e-4)


@pytest.mark.parametrize("shape", [(2, 44, 38, 2), (1, 9, 31, 2)])
def test_blend(shape):
    def f(x):
        return centred(blur(x)), nn.max_pool(x, (2, 2), (2, 2)) > 0

    x = normal(shape)
    y = tiling.blend(f, in_uneven_chunks(x), (16, 12), overlap=0.6)
    assert_close(computed(y), tiling.blend(f, x, (16, 12), overlap=0.6))


@pytest.mark.parametrize("run", [tiling.apply, tiling.blend])
def test_nothing_is_read_until_then_and_a_corner_reads_a_corner(run):
    def f(x):
        for _ in range(6):
            x = blur(x)
        return x

    store = Watched(normal((1, 512, 512, 2)))
    store.ndim = 4
    x = da.from_array(store, (1, 16, 16, 2), name=False, meta=np.empty((0,) * 4, "f"))
    y = run(f, x, 32)
    assert not store.sizes
    corner = y[:, :20, :20].compute()
    assert sum(store.sizes) == 48 * 48 * 2
    assert_close(corner, run(f, store.array[:, :128, :128], 32)[:, :20, :20], 1e-4)


def test_the_graph_grows_as_the_tiles_do_and_no_task_gathers_them_all():
    def graph(side):
        x = da.zeros((1, side, side, 2), dtype="f", chunks=(1, 16, 16, 2))
        return tiling.apply(lambda x: blur(centred(blur(x))), x, 16).dask

    small, large = graph(160), graph(640)
    assert len(large) <= 16 * len(small)
    assert max(map(len, large.get_all_dependencies().values())) <= 16


def test_a_tile_takes_one_chunk_whole_and_only_the_rims_of_the_others(monkeypatch):
    """The last stage's values are half as large, so an eager call gives it fewer tiles."""

    def f(x):
        wide = centred(jnp.concatenate([blur(x), x], -1))
        return blur(centred(blur(wide[..., 1:3])))

    monkeypatch.setattr(_job, "_AMPLE_FOR_A_TASK", 2**12)
    x = normal((1, 128, 128, 2))
    y = tiling.apply(f, da.from_array(x, (1, 32, 32, 2)), 32)
    assert y.chunksize == (1, 32, 32, 2)
    tiles = [own for key, own in y.dask.get_all_dependencies().items() if "-tile-" in key[0]]
    chunks = [[key for key in own if len(key) == 5 and "-rim-" not in key[0]] for own in tiles]
    assert max(map(len, chunks)) == 1
    assert_close(computed(y), f(x), 1e-4)


def test_what_reads_a_tile_reads_nothing_else_and_so_runs_on_its_worker():
    x = da.from_array(normal((1, 64, 64, 2)), (1, 16, 16, 2))
    y = tiling.apply(lambda x: blur(centred(blur(x))), x, 16)
    tasks = y.dask.get_all_dependencies().values()
    readers = [own for own in tasks if any("-tile-" in key[0] for key in own)]
    assert len(readers) >= 2 * 16 and {len(own) for own in readers} == {1}


def test_threads_compile_each_stage_once(caplog):
    def f(x):
        return jnp.cos(centred(blur(x)) * 3.21)

    y = tiling.apply(f, in_uneven_chunks(X), 8)
    jax.config.update("jax_log_compiles", True)  # A context would hold only for this thread.
    try:
        with dask.config.set(num_workers=4):
            first, second = (compiles(caplog, y.compute) for _ in range(2))
    finally:
        jax.config.update("jax_log_compiles", False)
    assert 2 <= first <= 3 and second == 0


def test_memory_chooses_the_chunks():
    x = normal((1, 256, 256, 2))
    y = tiling.apply(lambda x: centred(blur(x)), in_uneven_chunks(x), memory="300kB")
    assert y.npartitions > 4
    assert_close(computed(y), centred(blur(x)), 1e-4)


@pytest.mark.parametrize("run", [tiling.apply, tiling.blend])
def test_bad_input_is_refused_at_once(run):
    x = in_uneven_chunks(X)
    with pytest.raises(ValueError, match=r"unknown size; call its compute_chunk_sizes"):
        run(blur, x[x[:, 0, 0, 0] > 0], 16)
    for option in {"devices": jax.devices()}, {"progress": iter}:
        with pytest.raises(ValueError, match=f"{next(iter(option))} cannot be used when x is a D"):
            run(blur, x, 16, **option)


def test_a_function_that_cannot_be_sent_is_refused_at_once():
    lock = threading.Lock()

    def f(x):
        scale = jax.pure_callback(lambda: np.float32(lock.locked()), jnp.zeros(()))
        return blur(x) * scale

    with pytest.raises(ValueError, match=r"blend: f cannot be sent to Dask's workers .*lock"):
        tiling.blend(f, in_uneven_chunks(X), 16)


def test_an_accelerated_function_travels():
    f = jaxpad.accelerate(lambda x: nn.silu(blur(jax.image.resize(x, (2, 24, 24, 2), "linear"))))
    assert_close(computed(tiling.blend(f, in_uneven_chunks(X), 12)), tiling.blend(f, X, 12))


@pytest.mark.parametrize("scale", [0.25, 2])
def test_the_manuals_recipe_keeps_the_coordinates(scale):
    """Each cell holds its own coordinates, and a linear resize keeps that so."""
    xarray = pytest.importorskip("xarray")
    resample = manual.run(ROOT / "docs/large-scenes.md", False)["apply_to_scene"]
    axes = {"y": 50 - 0.5 * np.arange(48), "x": 3.0 * np.arange(40)}
    cells = np.stack(np.meshgrid(*axes.values()))
    scene = xarray.DataArray(cells, axes, ("band", "x", "y")).chunk(7)
    y = resample(partial(jaxpad.resize, scale=(scale, scale)), scene, (16, 16))[1:-1, 1:-1]
    assert_close(y.values, np.stack(np.meshgrid(y.y, y.x, indexing="ij"), -1))


@pytest.mark.slow
def test_dask_stays_optional():
    code = "import sys, jaxpad, numpy; jaxpad.tiling.apply(abs, numpy.ones((1, 9, 1)), [4]);"
    assert python(code + "print('dask' in sys.modules)").stdout.strip() == "False"
