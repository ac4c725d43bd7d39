import collections
import gc
import os
import random
import subprocess

import jax
import pytest

from tests.operations import OPERATIONS
from tests.support import BACK_ENDS, ROOT, back_end


def commit():
    return subprocess.check_output(
        ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True
    ).strip()


SHARE = int(os.getenv("JAXPAD_SHARE", "1"))
TURN = (os.getenv("JAXPAD_TURN") or commit()) if SHARE > 1 else None

# These halve the time to compile. Later releases of XLA do not have the first.
QUICK_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_configure(config):
    """Only the quick run takes the quick compiler. The programs that it starts do not."""
    flags, is_quick = os.environ.get("XLA_FLAGS", ""), config.option.markexpr.startswith("not ")
    if is_quick and jax.__version__.startswith("0.10."):
        os.environ["XLA_FLAGS"] = f"{flags} {QUICK_COMPILER}"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes may share a GPU.
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_numpy_rank_promotion", "raise")
    if jax.default_backend() != "cpu":  # There, the default rounds each factor to 10 bits or fewer.
        jax.config.update("jax_default_matmul_precision", "highest")
        os.environ["JAXPAD_CPU_KERNELS"] = "jax"  # No kernel would run, so their tests are skipped.
    gc.set_threshold(50_000, 20, 20)  # Tracing makes many objects, and few cycles.
    jax.numpy.ones(1) + 1  # XLA has now read its flags.
    os.environ["XLA_FLAGS"] = flags


@pytest.fixture(autouse=True)
def optimize_only_where_it_matters(request):
    """LLVM's optimizer is much of the tests' time, so it is on only for those that are marked.

    They are the tests of large arrays, of edge values and of memory. Without it, two copies of one
    sum can round apart, and the gradient of `jnp.max` is then 0 / 0. So whole models need it too.
    """
    is_wanted = request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not is_wanted)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    take_turns(items)
    keep_a_few_quick(items)
    yield  # The markers select here.
    if SHARE > 1:
        items[:] = share_of(items)


def share_of(items):
    """One in SHARE of each test's cases, and at least one. Which they are depends on TURN."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.split("[")[0]].append(item)
    chosen = set()
    for name, of_test in cases.items():
        random.Random(f"{TURN} {name}").shuffle(of_test)
        chosen.update(of_test if "test_examples" in name else of_test[::SHARE])
    return [item for item in items if item in chosen]


def pytest_terminal_summary(terminalreporter):
    if SHARE > 1:
        terminalreporter.write_line(
            f"To repeat this share of the cases, set JAXPAD_SHARE={SHARE} JAXPAD_TURN={TURN}"
        )


def take_turns(items):
    """In the quick run, the back ends take turns at the cases of a test that has many."""
    cases = collections.defaultdict(dict)
    for item in items:
        parameters = dict(getattr(getattr(item, "callspec", None), "params", {}))
        if path := parameters.pop("path", None):
            cases[item.path, item.originalname].setdefault(repr(parameters), {})[path] = item
    for of_test in cases.values():
        for turn, by_path in enumerate(of_test.values() if len(of_test) >= 3 else ()):
            del by_path[BACK_ENDS[(turn + turn // 3) % 3]]
            for item in by_path.values():
                item.add_marker(pytest.mark.slow)

    # Likewise, the tests that every operation must pass take turns at the operations.
    tests = {}
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        name = parameters.get("operation", parameters.get("name"))
        if name in OPERATIONS and not item.get_closest_marker("h100"):
            kind = item.originalname, *map(parameters.get, ["style", "forms", "dtype"])
            if (tests.setdefault(kind, len(tests)) + list(OPERATIONS).index(name)) % 7:
                item.add_marker(pytest.mark.slow)


def keep_a_few_quick(items):
    """Of a test that is marked `quick(n)`, all but n cases are slow. They are always the same."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick") and not item.get_closest_marker("slow"):
            cases[item.nodeid.split("[")[0]].append(item)
    for of_test in cases.values():
        (count,) = of_test[0].get_closest_marker("quick").args
        # A shuffle, because an even step could meet the same value of a parameter each time.
        for item in random.Random(0).sample(of_test, max(len(of_test) - count, 0)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def default_promotion():
    """Users' models, and Flax's layers, rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def on_the_cpu():
    """For what JAX or Flax does only there."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=BACK_ENDS)
def path(request):
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("only a CPU gets these forms, and a GPU's compiler has aborted on one")
    with back_end(request.param):
        yield request.param


@pytest.fixture(params=["eager", "jit"])
def variant(request):
    """Wraps a function of arrays."""
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture(autouse=True)
def release_compiled_programs():
    """Tests share them, but many thousands would exhaust the process's memory maps."""
    yield
    if len(jax.devices("cpu")[0].client.live_executables()) > 2500:
        jax.clear_caches()
