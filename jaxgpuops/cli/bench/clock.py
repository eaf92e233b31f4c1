"""The clock of the GPU that JAX runs on."""

import ctypes

from jaxgpuops.cli.errors import CommandError
from pallas_kernels import compat

_CLOCK_RATE = 13  # CU_DEVICE_ATTRIBUTE_CLOCK_RATE


def peak_khz() -> int:
    """From the driver, which numbers GPUs as JAX does. nvidia-smi has another order."""
    driver, device, khz = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.pointer(device), compat.default_device().local_hardware_id)
        or driver.cuDeviceGetAttribute(ctypes.pointer(khz), _CLOCK_RATE, device)
    )
    if status or not khz.value:
        raise CommandError(f"the driver did not give the GPU's clock (CUDA status {status}).")
    return khz.value
