"""Copies the views that other libraries lend, where a kernel can't be launched on them."""

from typing import Any

import jax

from jaxgpuops._core.compat import ConcreteArray

LAUNCH_BYTES = 256  # Mosaic refuses any other operand. Every buffer that JAX allocates has this.


def aligned(x: Any) -> Any:
    """Every eager call asks, since a launch reports the fault only when its result is read."""
    try:
        if type(x) is not ConcreteArray or not x.unsafe_buffer_pointer() % LAUNCH_BYTES:
            return x
    except (RuntimeError, ValueError):  # It is sharded or deleted. Asking first would cost more.
        return x
    device: Any = next(iter(x.devices()))
    # Not `jnp.copy`: that is a program, and XLA's own programs need 16 bytes.
    return jax.device_put(x, may_alias=False) if device.platform == "gpu" else x
