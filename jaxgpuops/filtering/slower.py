"""The filters that "auto" leaves to the reference, since it measured faster on them on an H200.

The reference can only win where XLA fuses it into one pass, which has no tile to stage.
"""

import math
from collections.abc import Sequence
from typing import Any

from jaxgpuops.filtering.reference import UNROLLED_TAPS
from pallas_kernels.filtering.problem import Window, output_size

# Products times the data's bytes for each. Below here the kernel's fixed cost is over a fifth of
# the time: in one pass, and where a boundary or a second axis gives the reference more.
LEAST_WORK = 2**24
LEAST_WORK_IN_PASSES = 2**20
SHORT_ROW = 32  # On rows up to here, the kernels take up to three times as long.

_SMALL = "the reference is faster on so small a problem"


def _sizes(x: Any, taps: Sequence[int], windows: Sequence[Window | None]) -> tuple[int, list[int]]:
    """The number of results, and the taps along each axis that the filter slides on."""
    results = math.prod(map(output_size, x.shape, taps, windows))
    return results, [n for n, window in zip(taps, windows, strict=True) if window]


def why_slower(x: Any, kernel: Any, windows: Sequence[Window | None]) -> str | None:
    results, lengths = _sizes(x, kernel.shape, windows)
    taps, itemsize = math.prod(lengths), x.dtype.itemsize
    repeating = sum(bool(window and window.repeats_data) for window in windows)
    if taps > UNROLLED_TAPS:
        return None
    if results * taps * itemsize < (LEAST_WORK_IN_PASSES if repeating else LEAST_WORK):
        return _SMALL
    # XLA moves four elements at once only if that divides them, and is else 2.5 times slower.
    if results % 4 or itemsize > 4 or repeating > 1 or taps > _most_light_taps(x, kernel, windows):
        return None
    return "the reference is faster on so few taps"


def _most_light_taps(x: Any, kernel: Any, windows: Sequence[Window | None]) -> int:
    """The kernels widen data of 8 and 16 bits as they stage it, and so lose on more taps there."""
    narrow, short = x.dtype.itemsize < 4, x.shape[-1:] <= (SHORT_ROW,)
    slides = [
        window is not None and taps > 1 for window, taps in zip(windows, kernel.shape, strict=True)
    ]
    along_rows = any(slides[-1:])
    if short and (narrow or along_rows):
        return 16 if narrow else 12
    if along_rows and sum(slides) == 1:
        return 12 if narrow else 5
    return 8 if narrow else 4


def why_slower_in_passes(
    x: Any, taps: Sequence[int], windows: Sequence[Window | None]
) -> str | None:
    """For a separable filter."""
    results, lengths = _sizes(x, taps, windows)
    small = results * sum(lengths) * x.dtype.itemsize < LEAST_WORK_IN_PASSES
    return _SMALL if small and math.prod(lengths) <= 2 * UNROLLED_TAPS else None
