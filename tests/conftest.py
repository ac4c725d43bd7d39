import jax
import pytest

from tests.support import BACK_ENDS, back_end

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Compiling is most of the tests' time. The `optimized` fixture is for faults of the optimizer.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def optimized():
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=BACK_ENDS)
def path(request):
    with back_end(request.param):
        yield request.param


@pytest.fixture(params=["eager", "jit"])
def variant(request):
    """Wraps a function of arrays."""
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
