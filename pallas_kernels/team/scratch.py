"""A team's scratch memory: what a policy asks for, and what that takes."""

import dataclasses
import operator
from typing import Any, Literal

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.team.device import KIB
from pallas_kernels.team.indexing import round_up


def as_count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} must be an integer, and static under jit.") from None
    if count < least:
        raise ValueError(f"{name}={count} is too small; use {least} or more.")
    return count


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A buffer that lives as long as a team's turn, and starts with arbitrary contents.

    Args:
        shape: Its sizes. A body addresses it by flat index.
        dtype: Its element type.
        level: 0 for shared memory, which is fast and small, or 1 for global memory.
        per: "team" for one that the team shares, or "thread" for one that each thread's lanes do.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike
    level: int = 0
    per: Literal["team", "thread"] = "team"

    def __post_init__(self) -> None:
        sizes = self.shape if isinstance(self.shape, tuple | list) else [self.shape]
        object.__setattr__(self, "shape", tuple(as_count("shape", n, 1) for n in sizes))
        try:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
        except TypeError:
            raise TypeError(
                f"dtype={self.dtype!r} is not a dtype; pass one such as float32."
            ) from None
        if self.level not in (0, 1):
            raise ValueError(
                f"level={self.level!r} is not a level; use 0 for shared memory, or 1 for global."
            )
        if self.per not in ("team", "thread"):
            raise ValueError(f'per={self.per!r} is not supported; use "team" or "thread".')


@dataclasses.dataclass(frozen=True)
class Allocation:
    """The memory that one team takes for a `Scratch`."""

    size: int
    dtype: np.dtype

    @property
    def padded_bytes(self) -> int:
        return round_up(self.size * self.dtype.itemsize, KIB)

    @property
    def padded_size(self) -> int:
        return self.padded_bytes // self.dtype.itemsize
