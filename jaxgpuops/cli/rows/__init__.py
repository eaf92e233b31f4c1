"""What the benchmark measures."""

from jaxgpuops.cli.rows import convnext, convolution, eigen, filtering, padding

FAMILIES = {
    "correlate": filtering.correlate_rows,
    "conv": convolution.conv_rows,
    "convnext": convnext.step_rows,
    "eigh": eigen.eigh_rows,
    "eigh-sizes": eigen.size_rows,
    "padding": padding.padding_rows,
}
