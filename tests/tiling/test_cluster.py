"""From Zarr to Zarr, on a cluster of local processes."""

import collections
import logging
import os
import signal
import time

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxpad import tiling
from tests.support import assert_close, normal

distributed, da, zarr = map(pytest.importorskip, ["distributed", "dask.array", "zarr"])
pytestmark = [pytest.mark.usefixtures("default_promotion"), pytest.mark.filterwarnings("ignore")]
MODEL = nn.Sequential([nn.Conv(8, (3, 3), 2), nn.GroupNorm(2), nn.relu, nn.Conv(1, (3, 3))])


@pytest.fixture
def client(tmp_path):
    options = {"dashboard_address": None, "local_directory": tmp_path / "spilled"}
    with distributed.Client(n_workers=2, threads_per_worker=2, **options) as client:
        yield client


def scene_and_model(folder, side):
    scene = normal((1, side, side + 7, 3))
    zarr.create_array(folder / "scene", data=scene, chunks=(1, 37, 50, 3))
    variables = MODEL.init(jax.random.key(0), scene[:, :8, :8])
    return scene, da.from_zarr(folder / "scene"), lambda x: MODEL.apply(variables, x)


def watch(dask_worker):
    """Counts what the worker compiles."""
    dask_worker.compiled = []
    handler = logging.Handler()
    handler.emit = lambda record: dask_worker.compiled.append(record.getMessage())
    logging.getLogger("jax").addHandler(handler)
    jax.config.update("jax_log_compiles", True)


def what_came(dask_worker):
    keys = [key for transfer in dask_worker.transfer_incoming_log for key in transfer["keys"]]
    programs = collections.Counter(key for key in keys if "jaxpad-programs" in key)
    return sum(programs.values()), sum("Compiling" in line for line in dask_worker.compiled)


def test_the_weights_travel_once_and_a_killed_worker_changes_nothing(client, tmp_path):
    scene, x, f = scene_and_model(tmp_path, 400)
    client.run(watch)
    y = tiling.apply(f, x, (40, 40))
    y.to_zarr(tmp_path / "calm")
    transfers, compiles = zip(*client.run(what_came).values())
    assert max(transfers) <= 1 and min(compiles) >= 2 and max(compiles) <= 4
    assert_close(calm := zarr.open_array(tmp_path / "calm")[...], f(scene), 1e-4)

    gate = tmp_path / "gate"

    def waiting(block, block_id=None):
        """The last chunk is held back, so that the run cannot end before the kill."""
        while block_id == last and not gate.exists():
            time.sleep(0.01)
        return block

    last = tuple(n - 1 for n in x.numblocks)
    y = tiling.apply(f, x.map_blocks(waiting, dtype=x.dtype), (40, 40))
    writing = client.compute(y.to_zarr(tmp_path / "shaken", compute=False))
    while True:
        held = {
            w: sum("jaxpad-chunk" in str(k) for k in keys) for w, keys in client.has_what().items()
        }
        if held[victim := max(held, key=held.get)] >= 10:
            break
        time.sleep(0.05)
    os.kill(client.run(os.getpid)[victim], signal.SIGKILL)
    gate.touch()
    client.gather(writing)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "shaken")[...], calm)
    np.testing.assert_array_equal(x.compute(), scene)


@pytest.mark.slow
def test_a_run_that_fails_harms_nothing_and_leaves_nothing(client, tmp_path):
    scene, x, f = scene_and_model(tmp_path, 200)

    def failing(block, block_id=None):
        if block_id == (0, 3, 3, 0):
            raise OSError("a bad sector")
        return block

    with pytest.raises(OSError, match="a bad sector"):
        tiling.apply(f, x.map_blocks(failing, dtype=x.dtype), (40, 40)).compute()
    np.testing.assert_array_equal(x.compute(), scene)
    assert not list(tmp_path.glob("spilled/**/storage/*"))
    assert_close(tiling.blend(f, x, 32).compute(), tiling.blend(f, scene, 32), 1e-4)
