"""The kernels for any layer, which multiply on the CUDA cores."""
