"""Kernels for convolution with channels."""
