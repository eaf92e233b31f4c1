"""Internal: masking of padding. The public names are in `jaxgpuops`."""
