"""What `jaxgpuops.ndimage` stands on: SciPy's arguments, arithmetic and Gaussians."""
