"""What the benchmark measures."""

from jaxgpuops.cli.rows import eigen, filtering, padding

FAMILIES = {
    "correlate": filtering.correlate_rows,
    "eigh": eigen.eigh_rows,
    "eigh-sizes": eigen.size_rows,
    "padding": padding.padding_rows,
}
