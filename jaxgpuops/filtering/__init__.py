"""Internal: filtering with one filter. The public names are in `jaxgpuops`."""
