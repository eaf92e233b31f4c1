"""The GPU kernels behind jaxgpuops. Internal: nothing here is a public interface."""
