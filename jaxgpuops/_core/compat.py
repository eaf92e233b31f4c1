"""Every private JAX import, and every difference between JAX versions, outside the kernels."""

from jax._src.interpreters.mlir import lower_with_sharding_in_types
from jax._src.numpy.linalg import EighResult

__all__ = ["EighResult", "lower_with_sharding_in_types"]
