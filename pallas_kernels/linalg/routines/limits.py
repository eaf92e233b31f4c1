"""The matrices that one thread takes. Past these it spills most of them, and compiles slowly.

Each check raises NotImplementedError, with words that follow "it uses".
"""

import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.linalg.eigen.plan import LARGEST_ORDER_IN_REGISTERS

LARGEST_MATRIX_BYTES = 1024  # All of a thread's registers.
LARGEST_STACK_BYTES = 2048
# Jacobi's rotations work on U and V at once.
LARGEST_SVD_ORDER = {"float32": 12, "float64": 8, "complex64": 8, "complex128": 6}


def _refuse(name: str, shape: Sequence[int], dtype: np.dtype, limit: str) -> NotImplementedError:
    return NotImplementedError(
        f"`{name}` with {dtype.name} of shape {tuple(shape)}, and one thread takes {limit}"
    )


def check_fits(name: str, shape: Sequence[int], dtype: np.dtype) -> None:
    """Of a matrix that is factorised or a factor, with any leading axes."""
    if dtype.name not in LARGEST_SVD_ORDER:
        raise _refuse(name, shape, dtype, "float32, float64, complex64 or complex128")
    if math.prod(shape[-2:]) > (most := LARGEST_MATRIX_BYTES // dtype.itemsize):
        raise _refuse(name, shape, dtype, f"a matrix of at most {most} entries")
    if math.prod(shape) > (most := LARGEST_STACK_BYTES // dtype.itemsize):
        raise _refuse(name, shape, dtype, f"a stack of at most {most} entries")


def check_eigh_fits(shape: Sequence[int], dtype: np.dtype) -> None:
    if shape[-1] > (most := LARGEST_ORDER_IN_REGISTERS.get(dtype.name, math.inf)):
        raise _refuse("eigh", shape, dtype, f"at most {most} x {most}")
    check_fits("eigh", shape, dtype)


def check_svd_fits(shape: Sequence[int], dtype: np.dtype) -> None:
    if min(shape[-2:]) > (most := LARGEST_SVD_ORDER.get(dtype.name, math.inf)):
        raise _refuse("svd", shape, dtype, f"a shorter side of at most {most}")
    check_fits("svd", shape, dtype)
