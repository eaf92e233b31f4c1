"""Internal: the `jaxgpuops` command."""
