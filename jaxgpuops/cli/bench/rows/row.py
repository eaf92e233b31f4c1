"""One row of the benchmark: its operands, peers and error check."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Function = Callable[..., Any]

# Data repeats, since drawing it all takes minutes. A prime, so that the repeats fall out of step.
NOISE_PERIOD = 4_194_301

# The largest error of a right result, by the first operand's type. Each is at least three times
# what the benchmark measures for one operation.
MOST_ERROR = {
    "bfloat16": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}
TF32_ERROR = 3e-3


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    ours: Function
    operands: Sequence[Any]
    error: Callable[[Any], float]  # Of our result, relative to an independent answer.
    bytes_moved: int
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)  # The fastest counts.
    # In place of peers, an earlier row to compare with: what to call it, and its name.
    # A row with neither is compared with its roofline.
    baseline: tuple[str, str] | None = None
    products: int = 0
    unit: str | None = None  # What multiplies them, if not the CUDA cores, in the sums' type.
    in_place: bool = False
    eager: bool = False  # Whether to time the host's part of an eager call, and not the kernels.
    exact: bool = False  # Whether it only moves bits, and so may have no error.
    tf32: bool = False  # Whether it, or what it is checked against, may multiply float32 as TF32.

    @property
    def error_bound(self) -> float:
        if self.exact:
            return 0
        dtype = self.operands[0].dtype.name
        return TF32_ERROR if self.tf32 and dtype == "float32" else MOST_ERROR[dtype]


@dataclasses.dataclass(frozen=True)
class Total:
    """The sum of some earlier rows' times, beside the sum of their peers'."""

    name: str
    rows: Sequence[str]


@functools.cache
def _noise(dtype: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(NOISE_PERIOD, np.float32)
    if dtype.startswith("complex"):
        x = x + 1j * rng.standard_normal(NOISE_PERIOD, np.float32)
    return x.astype(dtype)


def normal(shape: Sequence[int], dtype: str, seed: int = 0) -> jax.Array:
    return jax.device_put(np.resize(_noise(dtype, seed), shape))


def relative_error(result: Any, expected: Any) -> float:
    """In float64, and on the device for arrays that are there. JAX needs 64-bit types on."""
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    return float((((result - expected) ** 2).sum() / (expected**2).sum()) ** 0.5)


def by(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
