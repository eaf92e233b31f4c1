"""Correlation by Fourier transforms of overlapping tiles, which never leave shared memory."""
