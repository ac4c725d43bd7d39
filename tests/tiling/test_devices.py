"""Tiles on several devices, and tiles that a budget of memory chooses."""

import gc
import re
import threading
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import tiling
from jaxpad.tiling._budget import read_memory
from jaxpad.tiling._devices import Program
from tests import models
from tests.layers import blur, centred
from tests.support import assert_close, compiles, normal
from tests.tiling.test_stages import Watched

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 44, 38, 2))


def normalized(x):
    return blur(centred(blur(x)))


@pytest.fixture
def calls(monkeypatch):
    """For each call of a program: its device, and the bytes that XLA says it takes."""
    seen, on = [], Program.on

    def noting(program, device):
        def run(indices, *arrays):
            results = on(program, device)(indices, *arrays)
            held = sum(a.nbytes for a in (*program.jaxpr.consts, *arrays, *results))
            seen.append((*results[0].devices(), held + temporaries))
            return results

        temporaries = program.temporary_bytes(device)
        return run

    monkeypatch.setattr(Program, "on", noting)
    return seen


@pytest.mark.parametrize("run", [tiling.apply, tiling.blend])
def test_devices_share_the_tiles_and_change_no_bit(run, calls):
    alone, devices = run(normalized, X, 12), jax.devices("cpu")[2:5]
    calls.clear()
    shared = run(normalized, jnp.asarray(X), 12, devices=np.array(devices))
    shares = [[device for device, _ in calls].count(each) for each in devices]
    assert sum(shares) == len(calls) and max(shares) - min(shares) <= 4
    assert_close(shared, alone, 0 if jax.default_backend() == "cpu" else 1e-5)


def test_tiles_are_read_while_earlier_ones_are_computed():
    x, out = Watched(X), Watched(np.empty_like(X))
    x.sizes = out.sizes = order = []
    tiling.apply(blur, x, (11, None), out=out, devices=jax.devices("cpu")[:2])
    written = X.size // 4
    assert "".join("w" if size == written else "r" for size in order) == "rrrwrwww"


@pytest.mark.parametrize("devices", [[], "cpu", 2, [0, 1]])
def test_what_is_no_device(devices):
    with pytest.raises(TypeError, match=r"devices must be some of JAX's.*local_devices"):
        tiling.apply(blur, X, 12, devices=devices)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("model", "shape", "budget"),
    [(models.Decoder, (1, 48, 40, 3), 10**6), (models.UNet, (1, 32, 36, 28, 1), 10**6)],
)
@pytest.mark.optimized
def test_every_program_stays_within_the_budget(model, shape, budget, calls):
    x = normal(shape)
    f = partial(model().apply, models.variables_for(model(), x), mutable=True)
    whole = jax.jit(f).lower(x).compile()
    assert whole.memory_analysis().temp_size_in_bytes > budget
    assert_close(tiling.apply(f, x, memory=budget), whole(x), 2e-4)
    assert budget / 5 < max(size for _, size in calls) <= budget


def test_a_grid_that_fits_is_not_cut(calls):
    assert_close(tiling.apply(normalized, X, memory="1GB"), normalized(X))
    assert len(calls) == 1


def test_a_budget_that_is_too_small_names_the_least(calls):
    with pytest.raises(ValueError, match=r"memory=100 bytes is too little") as caught:
        tiling.apply(normalized, X, memory=100)
    assert not calls
    least = int(re.search(r"it needs ([\d,]+),", str(caught.value))[1].replace(",", ""))
    assert_close(tiling.apply(normalized, X, memory=least), normalized(X))
    with pytest.raises(ValueError, match="too little"):
        tiling.apply(normalized, X, memory=least - 1)


def test_an_axis_that_cannot_be_split_stays_whole(calls, on_the_cpu):
    def f(x):
        return blur(jnp.sort(x, 2))

    assert_close(tiling.apply(f, X, memory="20kB"), f(X))
    assert len(calls) > 1
    with pytest.raises(ValueError, match="f cannot be split"):
        tiling.apply(lambda x: jnp.sort(f(x), 1), X, memory="20kB")


def test_choosing_compiles_nothing_that_the_run_compiles_again(caplog):
    tiling.apply(lambda x: blur(x) - 1, X, memory="40kB")  # Reading compiles an iota, once.
    f = jax.jit(lambda x: blur(x) * 1.75)
    assert compiles(caplog, lambda: tiling.apply(f, X, memory="40kB")) <= 2
    assert compiles(caplog, lambda: tiling.apply(f, X + 1, memory="40kB")) == 0


def test_stages_are_compiled_ahead_on_other_threads_and_only_once(on_the_cpu):
    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            threads.append(threading.current_thread())

    def tripled(x):
        return normalized(3 * normalized(3 * normalized(3 * x)))

    with jax.default_matmul_precision("highest"):  # Such a setting holds in this thread alone.
        tiling.apply(blur, X, 12)
        threads = []
        jax.monitoring.register_event_duration_secs_listener(note)
        y = tiling.apply(tripled, X, 12)
        jax.monitoring.unregister_event_duration_listener(note)
        assert_close(y, tripled(X), 1e-4)
    assert len(threads) > 2 and threading.current_thread() not in threads


def test_no_cache_keeps_the_weights_of_a_function_that_is_gone():
    weights = jnp.asarray(normal((1, 1, 1, 2)))
    tiling.apply(lambda x, weights=weights: blur(x) / weights, X, 16)
    alive = weakref.ref(weights)
    del weights
    gc.collect()
    assert alive() is None


def test_the_spellings_of_a_size():
    sizes = 2 * 10**9, 2e9, np.int64(2 * 10**9), "2GB", " 2000 mb", ".002TB", "2e9", "2000000000B"
    assert set(map(read_memory, sizes)) == {2 * 10**9}
    assert read_memory("1.5GiB") == 3 * 2**29
    for size in "2 gigs", "-1GB", "", 0, np.nan, np.inf, True, [5]:
        with pytest.raises((TypeError, ValueError), match=r'memory must be .*"2GB"'):
            read_memory(size)


def test_options_that_do_not_go_together():
    for options in {}, {"tile": 8, "memory": "1GB"}:
        with pytest.raises(TypeError, match="apply: give either tile or memory"):
            tiling.apply(blur, X, **options)
    for options in {"memory": "1GB"}, {"tile": 8, "devices": jax.devices()}:
        with pytest.raises(ValueError, match=f"{list(options)[-1]} cannot be used under jit"):
            jax.jit(partial(tiling.apply, blur, **options))(X)
