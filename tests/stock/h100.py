"""Compiles for an H100 where there is none. The result can be read, but not run.

Autotuning needs a device and is off, so cuDNN's scratch space is not among the temporaries.
"""

import functools
import re

import jax
from jax.experimental import topologies

# The 80 GB SXM card, as XLA's GpuTargetConfigProto.
TARGET = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""


@functools.cache
def _device():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled(function, dtype, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=_device()) for shape in shapes]
    with jax.default_matmul_precision(None):
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def kernels(program):
    """How many instructions of the program launch something."""
    entry = program.as_text().split("\nENTRY ")[1]
    return len(re.findall(r" (?:fusion|custom-call|copy|while|sort|command-buffer)\(", entry))


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes
