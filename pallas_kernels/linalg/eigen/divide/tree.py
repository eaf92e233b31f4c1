"""The tree of merges, and what is kept of each level.

A level halves the blocks of the level above it. Blocks are whole pairs of rows, so the last level
merges the two rows of a pair. An eigenpair keeps its row: the root that replaces a pole is the next
one above it.

A merge is scaled so that its poles round to whole numbers. Each pole then gets a tiny fraction that
grows with its row, so no two are equal. That spares the serial rotations of close poles, since
differences keep their digits however small they are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.team import Buffer, Member, Value

FRACTION = 2.0**-14  # Of a pole's last place, for each row. A merge has at most 2^10 of them.


def height(n: int) -> int:
    return team.round_up(n, 2)


def depth(n: int) -> int:
    """The count of levels."""
    return (height(n) // 2 - 1).bit_length() + 1


class Block(NamedTuple):
    """Rows `first` to `end`, whose second half starts at `middle`. Either half may be empty."""

    first: Value
    middle: Value
    end: Value


def block_of(row: Value, level: Value, n: int) -> Block:
    pairs = height(n) // 2
    number = team.divide((((row >> 1) + 1) << level) - 1, pairs)[0]
    first, middle, end = (((2 * number + i) * pairs >> (level + 1)) * 2 for i in range(3))
    return Block(first, jnp.where(level == depth(n) - 1, first + 1, middle), end)


class Pole(NamedTuple):
    whole: Value
    fraction: Value

    @classmethod
    def at(cls, whole: Value, row: Value) -> "Pole":
        eps = float(np.finfo(whole.dtype).eps)
        last_place = jnp.maximum(scaling.power_below(whole) * eps, 1)
        return cls(whole, row.astype(whole.dtype) * FRACTION * last_place)

    def above(self, other: "Pole") -> Value:
        """The difference, to a few ε of itself."""
        return (self.whole - other.whole) + (self.fraction - other.fraction)


class Root(NamedTuple):
    origin: Pole  # The nearest one.
    offset: Value

    def below(self, pole: Pole) -> Value:
        """The difference, likewise."""
        return pole.above(self.origin) - self.offset


def far_away(dtype: np.dtype) -> float:
    """Where a deflated row's pole and root go, so that its terms vanish."""
    return 2.0 ** (np.finfo(dtype).nmant + 50)


class Tree(NamedTuple):
    """U[i, j] is z[i] * normaliser[j] / (pole i - root j), but a deflated row keeps its vector."""

    poles: jax.Array  # (batch, depth, height, 2): the whole part, and z, which is 0 if deflated.
    roots: jax.Array  # (batch, depth, height, 4): the root, and its normaliser, likewise.
    rows: jax.Array  # (batch, n): where each eigenpair is, in ascending order.


def load_records(
    member: Member, buffer: Buffer, first: Value, count: int, fields: int
) -> list[Value]:
    """Each field, as a vector over `count` consecutive records."""
    width = team.access_width(fields, buffer.dtype.itemsize)
    flat = member.load(buffer, first * fields, offsets=range(count * fields), width=width)
    return [member.take(flat, range(field, count * fields, fields)) for field in range(fields)]


def load_record(member: Member, buffer: Buffer, place: Value, fields: int) -> list[Value]:
    width = team.access_width(fields, buffer.dtype.itemsize)
    return member.unstack(member.load(buffer, place * fields, offsets=range(fields), width=width))


def store_record(
    member: Member, buffer: Buffer, place: Value, record: Value, mask: Value = None
) -> None:
    """Of a pytree of scalars."""
    fields = jax.tree.leaves(record)
    count, width = len(fields), team.access_width(len(fields), buffer.dtype.itemsize)
    member.store(
        buffer, place * count, member.stack(fields), mask, offsets=range(count), width=width
    )
