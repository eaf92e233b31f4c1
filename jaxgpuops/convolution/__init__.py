"""Convolution with channels."""
