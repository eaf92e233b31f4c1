"""Eigendecomposition of batches of small matrices."""
