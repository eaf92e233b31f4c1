"""Chooses between direct sums and the FFT, by models of their times in microseconds.

The kernels' time is their planner's estimate. The constants here are fitted to timings: of XLA's
FFT on an H200, of the reference on an H100, and of both on two cores of an x86 CPU.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Launch, Lax, Route
from jaxgpuops.filtering import fft
from jaxgpuops.filtering.reference import UNROLLED_TAPS
from pallas_kernels.filtering.direct import cost
from pallas_kernels.filtering.direct.plan import Plan
from pallas_kernels.filtering.problem import Window, output_size

Method = Literal["direct", "fft", "auto"]


def _fft_time(on_cpu: bool, transformed_bytes: int, lengths: Sequence[int]) -> float:
    if on_cpu:
        return 7e-5 * transformed_bytes * math.log2(math.prod(lengths))
    # A transform that outgrows shared memory makes more trips, and so does an awkward length.
    several, long = len(lengths) > 1, max(lengths) > 2**14
    awkward = max((n for n in lengths if n & (n - 1)), default=0)
    per_byte = (2.4e-6 if several else 1.9e-6) + 1.1e-6 * long
    per_byte *= 1 + 0.25 * (awkward > 256) + 0.25 * (several and awkward > 1024)
    return 20 + 8 * long + per_byte * transformed_bytes


def _reference_time(on_cpu: bool, taps: int, result_bytes: int) -> float:
    if on_cpu:
        return 1e-5 * taps * result_bytes
    launches = 0.5 * taps if taps > UNROLLED_TAPS else 0
    return launches + 2e-7 * taps * result_bytes


def why_fft(
    setting: Setting,
    route: Route,
    x: Any,
    kernel: Any,
    windows: Sequence[Window | None],
    fill: np.ndarray,
) -> str | None:
    """Why the FFT would beat direct sums, run as `route` says, if it would."""
    fixed = all(isinstance(size, int) for size in (*x.shape, *kernel.shape))
    # Left to the compiler, as in an export, XLA's FFT would gather a sharded batch.
    if fill.dtype.kind == "i" or setting.partitioned or not fixed:
        return None
    lengths = fft.transform_lengths(x.shape, kernel.shape, windows, fill)
    if not lengths:
        return None
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    on_cpu = setting.platform == "cpu" and isinstance(route, Lax)
    if isinstance(route, Launch) and isinstance(plan := route.plan, Plan):
        device = route.target.device
        direct = cost.cycles(plan.tiling, device) / device.cycles_per_us
    else:
        taps = math.prod(n for n, window in zip(kernel.shape, windows, strict=True) if window)
        direct = _reference_time(on_cpu, taps, math.prod(shape) * fill.itemsize)
    transformed = sum(
        math.prod(lengths.get(axis, size) for axis, size in enumerate(sizes))
        for sizes in (x.shape, kernel.shape, shape)
    )
    by_fft = _fft_time(on_cpu, transformed * fill.itemsize, list(lengths.values()))
    if by_fft >= direct:
        return None
    return f"estimated at {by_fft / 1000:.2g} ms, and direct sums at {direct / 1000:.2g} ms"
