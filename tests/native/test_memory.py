"""The kernels' scratch space. Each case has a process of its own, whose memory it can watch."""

import sys

import pytest

import jaxpad
from tests.support import python

pytestmark = pytest.mark.skipif(
    jaxpad.cpu_kernels() == "jax" or sys.platform != "linux", reason="it needs kernels, and /proc"
)
# Large blocks then come straight from the system, and go straight back.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1", "JAX_PLATFORMS": "cpu"}
PRELUDE = """
import resource, jax, jax.numpy as jnp, jaxpad
jax.config.update("jax_cpu_enable_async_dispatch", False)

def mapped():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

def wide_layer(dilation):
    "Its windows span so much that a task needs megabytes."
    x, kernel = jnp.ones((1, dilation + 64, 64)), jnp.ones((3, 64, 8))
    layer = lambda x, kernel: jaxpad.conv(x, kernel, kernel_dilation=dilation // 2, mode="edge")
    program = jax.jit(layer).lower(x, kernel).compile()
    assert "jaxpad_" in program.as_text()
    return lambda: program(x, kernel).block_until_ready()

wide_layer(512)()
"""


@pytest.mark.slow
def test_a_call_that_ran_out_of_memory_works_when_it_is_tried_again():
    code = """
run = wide_layer(2**14)
resource.setrlimit(resource.RLIMIT_AS, (mapped() + 2**21, resource.RLIM_INFINITY))
try:
    run()
except jax.errors.JaxRuntimeError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(jnp.unique(run()))
"""
    result = python(PRELUDE + code, **ENVIRONMENT)
    assert "jaxpad: out of memory" in result.stdout and "[192.]" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_thread_does_not_keep_the_scratch_space_of_a_large_task():
    code = """
import time
run = wide_layer(3 * 2**16)
before = mapped()
run()
time.sleep(0.2)  # The other threads tidy up after the call has returned.
print(mapped() - before)
"""
    assert int(python(PRELUDE + code, **ENVIRONMENT).stdout) < 2**23
