"""Chooses between direct sums and the FFT, by models of their times."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxgpuops._core.choice import Setting
from jaxgpuops.filtering import fft
from pallas_kernels.filtering import cost
from pallas_kernels.filtering.problem import Window, output_size

Method = Literal["direct", "fft", "auto"]

CYCLES_PER_US = 1700  # Of the kernels' cost model.


@dataclasses.dataclass(frozen=True)
class Rates:
    """Microseconds, fitted to timings on an H200 and on two cores of a CPU."""

    fft_start: float
    fft_byte: float
    fft_byte_level: float
    direct_byte: float  # The reference's, for each byte of each product.


GPU = Rates(20, 1e-6, 0, 1e-7)
CPU = Rates(20, 0, 5e-5, 5e-5)


def why_fft(
    setting: Setting,
    decision: Any,
    x: Any,
    kernel: Any,
    windows: Sequence[Window | None],
    fill: np.ndarray,
) -> str | None:
    """Why the FFT would beat what `decision` says of the direct method, if it would."""
    fixed = all(isinstance(size, int) for size in (*x.shape, *kernel.shape))
    # XLA's FFT would gather a sharded batch.
    if fill.dtype.kind == "i" or setting.partitioned or not fixed:
        return None
    lengths = fft.transform_lengths(x.shape, kernel.shape, windows, fill)
    if not lengths:
        return None
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    on_cpu = setting.platform == "cpu" and isinstance(decision, str)
    rates = CPU if on_cpu else GPU
    if isinstance(decision, str):
        taps = math.prod(n for n, window in zip(kernel.shape, windows, strict=True) if window)
        direct = rates.direct_byte * math.prod(shape) * taps * fill.itemsize
    else:
        plan, target = decision
        direct = cost.cycles(plan.tiling, target.device) / CYCLES_PER_US
    transformed = sum(
        math.prod(lengths.get(axis, size) for axis, size in enumerate(sizes))
        for sizes in (x.shape, kernel.shape, shape)
    )
    levels = math.log2(math.prod(lengths.values()))
    by_fft = rates.fft_start + transformed * fill.itemsize * (
        rates.fft_byte + rates.fft_byte_level * levels
    )
    if by_fft >= direct:
        return None
    return f"estimated at {by_fft / 1000:.2g} ms, and direct sums at {direct / 1000:.2g} ms"
