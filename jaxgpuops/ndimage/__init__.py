"""`scipy.ndimage`'s linear filters, with its arguments and its values.

They share these arguments:
    output: The result's dtype, and never an array. The default is `input`'s.
    mode: How `input` is extended: "reflect", "constant", "nearest", "mirror", "wrap",
        "grid-mirror", "grid-constant" or "grid-wrap". Also one for each filtered axis.
    cval: What lies outside `input` in the constant modes.
    origin: How far the filter is shifted towards lower indices. Also one for each filtered axis.
    axes: The axes to filter. The default is all of them.
    implementation: "auto", "pallas", "interpret" or "reference".
"""

from jaxgpuops.ndimage.filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]
