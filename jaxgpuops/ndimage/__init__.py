"""`scipy.ndimage`'s filters and morphology, with its arguments and its values.

They share these arguments:
    output: The result's dtype, and never an array. The default is `input`'s.
    mode: How `input` is extended: "reflect", "constant", "nearest", "mirror", "wrap",
        "grid-mirror", "grid-constant" or "grid-wrap". Also one for each filtered axis.
    cval: What lies outside `input` in the constant modes.
    origin: How far the filter is shifted towards lower indices. Also one for each filtered axis.
    axes: The axes to filter. The default is all of them.
    implementation: "auto", "pallas", "interpret" or "reference".

The rank filters and grey morphology take their window from these:
    size: Of a box. Also one for each filtered axis.
    footprint: A static array with an axis for each filtered one. The window is where it isn't zero.
    structure: A height for each place of the footprint, which is by default its whole box. It may
        be traced and differentiated.

A window that holds a NaN gives NaN. The derivative is that of the chosen element, which among equal
ones is the window's first.
"""

from typing import TYPE_CHECKING

from jaxgpuops._core.absent import namesakes_of
from jaxgpuops.ndimage.binary import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_opening,
    generate_binary_structure,
)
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
from jaxgpuops.ndimage.grey import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    morphological_laplace,
    white_tophat,
)
from jaxgpuops.ndimage.rank_filters import (
    maximum_filter,
    maximum_filter1d,
    median_filter,
    minimum_filter,
    minimum_filter1d,
    percentile_filter,
    rank_filter,
)

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "generate_binary_structure",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "morphological_laplace",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = namesakes_of(__name__, "scipy.ndimage")
