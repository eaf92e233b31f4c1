"""Users' own kernels. `jaxgpuops.team` is the public face of this package."""
