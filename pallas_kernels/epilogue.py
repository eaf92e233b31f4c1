"""The one exit of every filter and layer kernel, by which sums become results.

Each result meets `Epilogue.finish` exactly once, as a complete sum with its bias. A kernel that
splits its sums stores them unfinished, and `partial_sums.add_up` finishes their totals. Rounding
comes last, in the kernel's own store, whose instructions depend on its layout. A separable filter
in several stages is several filters, and each stage's results are finished.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_kernels.activation import Activation
from pallas_kernels.team import Member, Value


@dataclasses.dataclass(frozen=True)
class Epilogue:
    sum_type: np.dtype
    result_type: np.dtype
    splits: int = 1  # The partial sums that the kernel stores for each result.
    activation: Activation | None = None  # A layer's. It may give several results for each sum.

    def activated(self, activation: Activation | None) -> "Epilogue":
        return dataclasses.replace(self, activation=activation)

    @property
    def result_names(self) -> list[str]:
        count = len(self.activation) if self.activation else 1
        return ["result", *(f"result{i}" for i in range(1, count))]

    @property
    def stored_names(self) -> list[str]:
        return self.result_names if self.splits == 1 else ["result"]

    @property
    def stored_type(self) -> np.dtype:
        return self.result_type if self.splits == 1 else self.sum_type

    def start(
        self,
        member: Member,
        count: int,
        read_bias: Callable[[Value], Value] | None,
        split: Value = None,
    ) -> Value:
        """A thread's first sums. Starting them at the bias saves an addition.

        read_bias(wanted) gives zeros where it isn't wanted, which is in every split but the first.
        """
        if read_bias is None:
            return member.zeros(count, self.sum_type)
        return read_bias(None if split is None else jnp.equal(split, 0))

    def finish(self, member: Member, sums: Value, bias: Value = None) -> Value:
        """The results of complete sums, unrounded. `bias` is for sums that didn't start at it."""
        return sums if bias is None else sums + bias

    def finish_unless_split(self, member: Member, sums: Value) -> Value:
        return self.finish(member, sums) if self.splits == 1 else sums

    def results(self, member: Member, sums: Value, bias: Value = None) -> list[Value]:
        """`finish`, and then the activation."""
        sums = self.finish(member, sums, bias)
        return self.activation.of_registers(member, sums) if self.activation else [sums]

    def results_unless_split(self, member: Member, sums: Value) -> list[Value]:
        return self.results(member, sums) if self.splits == 1 else [sums]
