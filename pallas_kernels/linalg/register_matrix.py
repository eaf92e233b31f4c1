"""A tiny matrix in one thread's registers, and its products."""

import dataclasses
import functools
import operator

import numpy as np

from pallas_kernels.team import Member, Value, conjugate


@dataclasses.dataclass(frozen=True)
class RegisterMatrix:
    member: Member
    rows: int
    columns: int
    entries: Value  # One vector, row by row.

    def _take(self, row: np.ndarray | int, column: np.ndarray | int) -> Value:
        return self.member.take(self.entries, np.ravel(row * self.columns + column).tolist())

    def _with(self, entries: Value) -> "RegisterMatrix":
        return dataclasses.replace(self, entries=entries)

    def column(self, index: int) -> Value:
        return self._take(np.arange(self.rows), index)

    def adjoint(self) -> "RegisterMatrix":
        column, row = np.indices((self.columns, self.rows))
        entries = conjugate(self._take(row, column))
        return RegisterMatrix(self.member, self.columns, self.rows, entries)

    def times_diagonal(self, diagonal: "RegisterMatrix") -> "RegisterMatrix":
        """Each column times its own entry of `diagonal`, which is one row."""
        _, column = np.indices((self.rows, self.columns))
        return self._with(self.entries * diagonal._take(0, column))

    def __add__(self, other: "RegisterMatrix") -> "RegisterMatrix":
        return self._with(self.entries + other.entries)

    def __mul__(self, other: "RegisterMatrix | Value") -> "RegisterMatrix":
        """Entry by entry, or by one number."""
        factors = other.entries if isinstance(other, RegisterMatrix) else other
        return self._with(self.entries * factors)

    def __matmul__(self, other: "RegisterMatrix") -> "RegisterMatrix":
        row, column = np.indices((self.rows, other.columns))
        terms = (self._take(row, k) * other._take(k, column) for k in range(self.columns))
        entries = functools.reduce(operator.add, terms)
        return RegisterMatrix(self.member, self.rows, other.columns, entries)
