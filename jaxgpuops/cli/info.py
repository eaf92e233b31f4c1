"""`jaxgpuops info`."""

import platform

import jax
import jaxlib
import numpy as np

import jaxgpuops as jgo
from jaxgpuops._core.table import format_table
from pallas_kernels import team


def versions() -> dict[str, str]:
    modules = {module.__name__: module.__version__ for module in (jgo, jax, jaxlib, np)}
    return {**modules, "python": platform.python_version()}


def _describe_device() -> str:
    gpu = team.present_device()
    if gpu is None:
        return f"Device: {jax.devices()[0].device_kind}; JAX sees no NVIDIA GPU."
    text = f"Device: {gpu.name}, {gpu.architecture}, {gpu.sm_count} SMs"
    if not gpu.supported:
        return f"{text}\nNo kernels: {gpu.why_unsupported}."
    return (
        f"{text}\nLimits: {gpu.max_team_size} threads and {gpu.max_shared_bytes // team.KIB} KiB "
        f"of shared memory for a team, {gpu.max_grid_size} teams for a launch"
    )


def run() -> None:
    def array(*shape: int, dtype: type = np.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    examples = {
        "correlate, 7 x 7 filter": jgo.explain(jgo.correlate, array(2048, 2048), array(7, 7)),
        "correlate, 100,000 taps": jgo.explain(jgo.correlate, array(10**6), array(10**5), "valid"),
        "gaussian_filter": jgo.explain(jgo.ndimage.gaussian_filter, array(2048, 2048), 2),
        "conv, depthwise": jgo.explain(jgo.conv, array(128, 56, 56, 96), array(96, 7, 7, 1)),
        "conv, dense": jgo.explain(jgo.conv, array(128, 56, 56, 64), array(64, 3, 3, 64)),
        "eigh, 3 x 3": jgo.explain(jgo.eigh, array(10**6, 3, 3)),
        "eigh, 32 x 32": jgo.explain(jgo.eigh, array(10**4, 32, 32)),
        "eigh, 300 x 300": jgo.explain(jgo.eigh, array(100, 300, 300)),
        "mask_padding": jgo.explain(
            jgo.mask_padding, array(64, 1024, 512), array(64, dtype=np.int32)
        ),
    }
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(_describe_device(), end="\n\n")
    rows = [(name, step.kernel, step.reason) for name, (step,) in examples.items()]
    print(format_table(("example", '"auto" uses', "because"), rows))
