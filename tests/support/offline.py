"""Compiles for an NVIDIA GPU on a machine that has none, with the CUDA plugin and ptxas."""

import functools
import importlib.util

import jax
from jax.experimental import topologies

CAN_COMPILE = bool(importlib.util.find_spec("jax_plugins"))
HOPPER = 9, 0

DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA GPU"
gpu_device_info {
  cuda_compute_capability { major: %d minor: %d feature_extension: %s }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
  device_memory_size: 84978434048
}
"""


@functools.cache
def gpus(count, capability=HOPPER):
    """The machine's own if it has any, which may be fewer."""
    if jax.default_backend() == "gpu":
        return jax.devices()[:count]
    features = "ACCELERATED_FEATURES" if capability >= HOPPER else "NONE"
    return topologies.get_topology_desc(
        platform="cuda",
        target_config=DESCRIPTION % (*capability, features),
        topology=f"1x1x{count}",
    ).devices


def compile_for_gpu(f, *operands, capability=HOPPER, **jit_options):
    """Each operand is a (shape, dtype) pair."""
    sharding = jax.sharding.SingleDeviceSharding(gpus(1, capability)[0])
    specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in operands]
    return jax.jit(f, **jit_options).lower(*specs).compile()
