"""A compiled function of one sample, and the arrays that hold its operands and results."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.fusion.demand import Demand
from pallas_kernels.team.compiler.program import Block


class Batched(NamedTuple):
    """An operand or a result. Where its batch has a size of one, it is shared, or is a sum."""

    batch: tuple[int, ...]
    size: int  # Of one sample.
    dtype: np.dtype
    batch_last: bool  # Whether the last batch axis is stored after the sample's axes.

    @property
    def bytes(self) -> int:
        return math.prod(self.batch) * self.size * self.dtype.itemsize


def operand_name(index: int) -> str:
    return f"operand {index}"


@dataclasses.dataclass(frozen=True)
class Problem:
    name: str
    body: Block  # It has no parameters, and finds its operands under `operand_name`.
    demand: Demand
    batch: tuple[int, ...]
    operands: tuple[Batched, ...]
    results: tuple[Batched, ...]  # All that are sums have one batch shape.

    @property
    def samples(self) -> int:
        return math.prod(self.batch)

    def is_sum(self, result: Batched) -> bool:
        return result.batch != self.batch

    @property
    def kept_shape(self) -> tuple[int, ...]:
        """The batch, with a size of one on the axes that are summed."""
        return min((result.batch for result in self.results), key=math.prod)

    @property
    def summed_shape(self) -> tuple[int, ...]:
        """The batch, with a size of one on the others."""
        return tuple(n // kept for n, kept in zip(self.batch, self.kept_shape, strict=True))
