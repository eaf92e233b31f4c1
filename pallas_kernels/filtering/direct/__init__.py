"""Correlation by direct sums, with a filter of any shape."""
