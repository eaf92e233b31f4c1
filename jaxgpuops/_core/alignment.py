"""Copies the views that other libraries lend, where a kernel can't be launched on them."""

from typing import Any

import jax

from jaxgpuops._core.compat import ConcreteArray

LAUNCH_BYTES = 256  # Mosaic refuses any other operand. Every buffer that JAX allocates has this.


def is_misaligned(x: Any) -> bool:
    if type(x) is not ConcreteArray or len(devices := x.sharding.device_set) > 1 or x.is_deleted():
        return False
    on_gpu = all(device.platform == "gpu" for device in devices) and x.is_fully_addressable
    return on_gpu and x.unsafe_buffer_pointer() % LAUNCH_BYTES != 0


def aligned(x: Any) -> Any:
    # Not `jnp.copy`: that is a program, and XLA's own programs need 16 bytes.
    return jax.device_put(x, may_alias=False) if is_misaligned(x) else x
