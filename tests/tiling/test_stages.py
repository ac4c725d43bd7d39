"""Tiles in stages give the whole call's values and gradients, through norms and the like."""

import tracemalloc
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import tiling
from jaxpad.tiling import _job
from jaxpad.tiling._devices import Program
from jaxpad.tiling._stages.script import Script
from tests import models
from tests.layers import OTHER_OPERATIONS, SQUARE, blur, centred
from tests.programs import conv, draw_layer, draw_program, storing_freely
from tests.support import assert_close, compiles, normal, pick, seeds, with_ties

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 44, 38, 2))


def in_stages(f, x, tile, **options):
    with storing_freely():
        return tiling.apply(f, x, tile, **options)


@seeds(9)
def test_random_programs(seed):
    rng, rank = np.random.default_rng([seed, 9]), [1, 2, 2, 3][seed % 4]

    def draw():
        if rank == 1 and rng.random() < 0.4:
            return pick(rng, *OTHER_OPERATIONS[:8])
        layer = draw_layer(rng, rank, hides=True)
        return pick(rng, layer, lambda x: centred(layer(x)))

    f, x = draw_program(rng, rank, [150, 40, 16][rank - 1], draw)
    tile = [pick(rng, 5, 8, 13, None) for _ in range(rank - 1)] + [pick(rng, 6, 11)]
    assert_close(in_stages(f, x, tile), f(x), 1e-4)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (models.Decoder, (2, 18, 15, 3)),
        (models.Classifier, (2, 45, 50, 3)),
        (models.UNet, (1, 12, 14, 10, 1)),
        (models.Swin, (2, 24, 20, 3)),
    ],
)
@pytest.mark.parametrize("speed_up", [partial, jaxpad.accelerate])
@pytest.mark.optimized
def test_real_kinds_of_model(model, shape, speed_up):
    x = normal(shape)
    f = partial(model().apply, models.variables_for(model(), x), mutable=True)
    assert_close(tiling.apply(speed_up(f), x, 7), jax.jit(f)(x), 2e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("model", [models.Decoder, models.Classifier])
def test_the_gradients_of_a_model(model):
    x = normal((2, 18, 15, 3))

    def gradients(run):
        def loss(variables, x):
            return jnp.sin(run(lambda x: model().apply(variables, x, mutable=True)[0], x)).mean()

        return jax.jit(jax.grad(loss, (0, 1)))(models.variables_for(model(), x), x)

    assert_close(gradients(partial(tiling.apply, tile=7)), gradients(lambda f, x: f(x)), 1e-4)


def test_ties_and_zeros_keep_their_gradients():
    def f(x):
        return nn.relu(x).sum((1, 2)) + x.max((1, 2)) + nn.max_pool(x, x.shape[1:3])[:, 0, 0]

    x = with_ties(np.random.default_rng(0), X.shape)
    runs = partial(tiling.apply, f, tile=9), f
    assert_close(*(jax.jit(jax.grad(lambda x, run=run: run(x).sum()))(x) for run in runs))


def test_inputs_at_several_resolutions(variant):
    def f(inputs):
        coarse = jaxpad.resize(blur(inputs["coarse"]), scale=(2, 2))
        return {"fine": blur(inputs["fine"] + coarse) * inputs["mask"], "sum": coarse.sum()}

    inputs = {"fine": X, "coarse": normal((2, 22, 19, 2)), "mask": X[..., :1] > 0}
    assert_close(variant(partial(tiling.apply, f, tile=(12, 12)))(inputs), f(inputs), 1e-4)


def test_a_sum_along_one_axis_is_counted_once():
    def f(inputs):
        x, column = inputs
        return x.sum((1, 2)), (x.sum((1, 2), keepdims=True) * 0 + column).sum(1), column.sum(1)

    inputs = X, X[:, :, :1]
    assert_close(tiling.apply(f, inputs, tile=(12, 12)), f(inputs), 1e-4)


def test_stages_that_differ_only_in_their_tables_share_no_program():
    x = normal((1, 600, 2))
    for mode in "reflect", "symmetric":
        f = partial(jaxpad.pad, padding=[200], mode=mode)
        assert_close(tiling.apply(lambda x, f=f: f(x - x.mean()), x, [100]), f(x - x.mean()))


@pytest.mark.optimized
def test_a_sum_over_many_tiles_does_not_drift():
    x = np.full((1, 3000, 1), 0.1, "f")
    assert tiling.apply(jnp.sum, x, [1]) == np.float32(np.float64(x).sum())


@pytest.fixture
def largest_programs(monkeypatch):
    """The bytes that each stage needs on the device."""
    sizes, on = [], Program.on

    def noting(program, device):
        arrays = *program.jaxpr.consts, *program.jaxpr.in_avals, *program.jaxpr.out_avals
        held = sum(array.size * array.dtype.itemsize for array in arrays)
        sizes.append(held + program.temporary_bytes(device))
        return on(program, device)

    monkeypatch.setattr(Program, "on", noting)
    return sizes


@pytest.mark.optimized
def test_memory_follows_the_tile_and_the_scratch_folder_stays_empty(tmp_path, largest_programs):
    def f(x):
        x = centred(blur(jnp.roll(blur(x), 5, 1)))
        return blur(x + jnp.arange(x.shape[1], dtype="f")[:, None, None] / 1e3)

    x, seen = normal((1, 1536, 1536, 2)), []
    out = np.empty_like(x)
    tracemalloc.start()
    tiling.apply(f, x, 192, out=out, scratch=tmp_path, progress=lambda t: seen.append(t) or t)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3 and max(largest_programs) < x.nbytes / 8
    assert seen == [range(3 * 64)] and not list(tmp_path.iterdir())
    assert_close(out, f(x), 1e-4)

    def interrupted(tiles):
        yield from tiles[:100]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiling.apply(f, x, 192, scratch=tmp_path, progress=interrupted)
    assert not list(tmp_path.iterdir())


@pytest.mark.optimized
@pytest.mark.parametrize("groups", [4, 16])
def test_a_norms_sums_leave_out_the_halo_with_no_copy_of_the_tile(groups, largest_programs):
    """A program holds its input, what the convolution reads and its result. No side divides."""
    model = nn.Sequential([nn.relu, nn.Conv(16, (3, 3)), nn.GroupNorm(groups)])
    x = 3 + normal((1, 199, 203, 16))
    f = partial(model.apply, models.variables_for(model, x))
    assert_close(tiling.apply(f, x, 70), jax.jit(f)(x), 1e-4)
    if jaxpad.cpu_kernels() != "jax":
        assert max(largest_programs) < 3.2 * x[:, :69, :70].nbytes


@pytest.mark.optimized
def test_attention_holds_the_scores_of_a_few_queries_in_memory(largest_programs):
    def f(x):
        tokens = x.reshape(1, -1, 1, 8)
        return nn.dot_product_attention(tokens, jnp.sin(tokens), tokens).reshape(x.shape)

    x = normal((1, 48, 48, 8))
    assert_close(tiling.apply(f, x, 16), f(x), 1e-4)
    assert max(largest_programs) < 4 * 48**4 / 20


def test_a_deep_model_takes_stages_in_place_of_wide_halos(monkeypatch):
    def f(x):
        for _ in range(24):
            x = x + jnp.tanh(blur(x))
        return x

    x, work = normal((1, 256, 256, 2)), []
    monkeypatch.setattr(_job, "Script", lambda plan: work.append(plan) or Script(plan))
    assert_close(tiling.apply(f, x, 64), f(x), 1e-3)
    pieces = [p for stage in work[0].stages for p in stage.pieces if p.node.name == "tanh"]
    assert np.mean([np.prod(list(piece.lengths.values())) for piece in pieces]) < 1.25 * 64**2


def test_a_jitted_function_is_planned_once_and_sees_new_weights(caplog):
    f = jax.jit(lambda kernel, x: centred(conv(x, kernel)))
    kernel = jnp.asarray(SQUARE)
    tiling.apply(partial(f, kernel), X, 16)
    assert compiles(caplog, lambda: tiling.apply(partial(f, kernel), X + 1, 16)) == 0
    assert_close(tiling.apply(partial(f, -kernel), X, 16), f(-kernel, X))


class Watched:
    """An array on disk, which notes the size of each part that is read or written."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.sizes = array, array.shape, array.dtype, []

    def __getitem__(self, box):
        self.sizes.append((part := self.array[box]).size)
        return part

    def __setitem__(self, box, part):
        self.sizes.append(np.size(part))
        self.array[box] = part


@pytest.mark.parametrize("library", ["zarr", "h5py"])
@pytest.mark.parametrize("kind", ["halos", "stages", "blend"])
def test_arrays_on_disk_are_read_and_written_a_tile_at_a_time(library, kind, tmp_path):
    module = pytest.importorskip(library)
    if library == "zarr":
        create = module.open_group(tmp_path / "a.zarr", mode="w").create_array
    else:
        create = (file := module.File(tmp_path / "a.h5", "w")).create_dataset
    x, out = (create(name, shape=X.shape, dtype="f", chunks=(1, 16, 16, 2)) for name in "xy")
    x[...] = X
    f = (lambda x: centred(blur(x[:, ::-1]))) if kind == "stages" else blur
    run = partial(tiling.blend if kind == "blend" else tiling.apply, f)
    assert run(x, (16, 16), out=out) is out
    assert_close(out[...], run(X, (16, 16)))

    watched = Watched(x), Watched(out)
    run(watched[0], (16, 16), out=watched[1])
    assert max(size for array in watched for size in array.sizes) < X.size / 4
    with pytest.raises(ValueError, match="out overlaps x"):
        run(x, (16, 16), out=x)
    if library == "h5py":
        file.close()


@pytest.mark.quick(1)
@pytest.mark.parametrize("with_a_norm", [False, True])
def test_a_video_streams_in_time_and_is_tiled_in_space(with_a_norm):
    def decoder(x):
        x = conv(x, normal((2, 3, 3, 2, 2)) / 6, padding=[(1, 0), (1, 1), (1, 1)])
        return nn.relu(x - x.mean((2, 3), keepdims=True) if with_a_norm else x)

    def tiled(x):
        return tiling.apply(jaxpad.accelerate(decoder), x, (None, 8, 8))

    x = normal((1, 6, 16, 16, 2))
    pieces = tiling.stream(tiled, np.split(x, 3, 1), axis=1)
    assert_close(np.concatenate(list(pieces), 1), decoder(x))


def test_blending_worked_by_hand(variant):
    x = np.float32([0, 2, 4, 10]).reshape(1, 4, 1)
    y = variant(lambda x: tiling.blend(centred, x, [2], weights="Constant"))(x)
    assert y.ravel().tolist() == [-1, 0, -1, 3]


@pytest.mark.parametrize(("patch", "scale"), [((16, 10), 1), ((50, 12), 2), ((8, None), 0.5)])
def test_blending_is_the_same_under_jit_and_has_gradients(patch, scale):
    def f(x):
        return jaxpad.resize(centred(x), scale=(scale, scale))

    run = partial(tiling.blend, f, patch=patch, overlap=0.25)
    y, pullback = jax.vjp(jax.jit(run), X)
    assert_close(y, run(X))
    assert_close(np.vdot(*pullback(y), X) / np.vdot(y, y), 1.0, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiling.apply(centred, X, 8, scratch="no/such/folder"), "is not a folder"),
        (lambda: tiling.apply(sum, [X, X[0]], 8), "close over whatever is not a grid"),
        (lambda: tiling.blend(centred, X, 8, overlap=1), "overlap must be from 0 to below 1"),
        (lambda: tiling.blend(jnp.sum, X, 8), "needs the 4 axes of x"),
        (lambda: tiling.apply(lambda x: x.sort(1), X, 8), r"sort.* at .*test_stages.py"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
