"""Internal: batched eigendecomposition. The public names are in `jaxgpuops`."""
