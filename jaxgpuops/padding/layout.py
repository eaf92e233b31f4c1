"""`BlockedLayout`: what a oneDNN format tag means for a shape."""

import dataclasses
import functools
import math
import operator
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxgpuops._core.eager import fingerprint
from pallas_kernels.padding.tail import Tail

# Data and weights; a recurrent network's data, states and weights; and a vector. A tag takes the
# first that has all its letters.
_NAMED_ORDERS = "ncdhw", "goidhw", "tnc", "ldnc", "ldigo", "x"


class Format(NamedTuple):
    """A parsed tag."""

    letters: str  # In the order of the logical axes.
    outer: tuple[int, ...]  # The logical axis of each outer extent.
    inner: tuple[int, ...]  # And of each inner block.
    block: tuple[int, ...]  # The inner blocks' sizes.

    def block_along(self, axis: int) -> int:
        return math.prod(n for a, n in zip(self.inner, self.block, strict=True) if a == axis)


@functools.lru_cache(maxsize=256)
def parse(tag: str) -> Format:
    match = re.fullmatch(r"([A-Za-z]+)((?:[1-9][0-9]*[a-z])*)", tag)
    if not match:
        raise ValueError(
            f"tag={tag!r} is malformed; write a letter for each axis, then each inner block as a "
            "positive size and a small letter, as in 'nChw16c'."
        )
    outer, blocks = match[1].lower(), re.findall(r"(\d+)(.)", match[2])
    if len(set(outer)) < len(outer):
        raise ValueError(f"tag={tag!r} repeats an axis before its blocks; name each one once.")
    orders = string.ascii_lowercase[: len(outer)], *_NAMED_ORDERS
    order = next((order for order in orders if set(outer) <= set(order)), None)
    if order is None:
        raise ValueError(
            f"tag={tag!r} has unknown axes; use the letters of {orders[0]!r}, or some letters of "
            f"one of {', '.join(map(repr, _NAMED_ORDERS))}."
        )
    capitals, blocked = {c.lower() for c in match[1] if c.isupper()}, {c for _, c in blocks}
    if unmatched := sorted(capitals ^ blocked):
        letter = unmatched[0]
        raise ValueError(
            f"tag={tag!r} has only one of {letter.upper()!r} and a block of {letter!r}; a blocked "
            "axis needs both a capital and an inner block, as in 'nChw16c'."
        )
    letters = "".join(letter for letter in order if letter in outer)
    return Format(
        letters,
        outer=tuple(map(letters.index, outer)),
        inner=tuple(letters.index(letter) for _, letter in blocks),
        block=tuple(int(size) for size, _ in blocks),
    )


def _as_size(size: Any) -> Any:
    return size if jax.export.is_symbolic_dim(size) else operator.index(size)


@dataclasses.dataclass(frozen=True, init=False)
class BlockedLayout:
    """How an array of `shape` lies in memory under a oneDNN format tag. It is hashable.

    Args:
        tag: Generic, as "aBcd16b", or named, as "nChw16c" or "OIhw4i16o4i". Its letters are the
            axes, outermost first, with a capital for a blocked one. The pairs of a number and a
            letter are the inner blocks, outermost first.
        shape: The logical sizes: in alphabetical order for a generic tag, and otherwise in the
            order "ncdhw", "goidhw", "tnc", "ldnc", "ldigo" or "x", keeping the letters present.
    """

    tag: str
    shape: tuple[int, ...]

    def __init__(self, tag: str, shape: Sequence[int]):
        if not isinstance(tag, str):
            raise TypeError(f"tag={tag!r} is not a string; pass one such as 'nChw16c'.")
        form = parse(tag)
        try:
            sizes = tuple(map(_as_size, shape))
        except TypeError:
            raise TypeError(
                f"shape={shape!r} must be a sequence of integers, and static under jit."
            ) from None
        if len(sizes) != len(form.letters) or any(isinstance(n, int) and n < 0 for n in sizes):
            raise ValueError(
                f"shape={shape!r} does not suit tag={tag!r}; give {len(form.letters)} sizes of 0 "
                f"or more, in the order ({', '.join(form.letters)})."
            )
        if not all(isinstance(sizes[axis], int) for axis in form.inner):
            raise ValueError(f"shape={shape!r} is symbolic on an axis that {tag!r} blocks; fix it.")
        object.__setattr__(self, "tag", tag)
        object.__setattr__(self, "shape", sizes)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """`shape`, with each blocked axis rounded up to whole blocks."""
        along = parse(self.tag).block_along
        return tuple(size + -size % along(axis) for axis, size in enumerate(self.shape))

    @property
    def physical_shape(self) -> tuple[int, ...]:
        """The outer extents in the tag's order, and then the inner blocks."""
        form, padded = parse(self.tag), self.padded_shape
        return tuple(padded[axis] // form.block_along(axis) for axis in form.outer) + form.block


fingerprint.register(BlockedLayout, operator.attrgetter("tag", "shape"))


def tails_of(layout: BlockedLayout) -> tuple[Tail, ...]:
    form, rank = parse(layout.tag), len(layout.physical_shape)
    return tuple(
        Tail(
            place - rank, form.block, tuple(i for i, a in enumerate(form.inner) if a == axis), live
        )
        for place, axis in enumerate(form.outer)
        if (live := layout.shape[axis] % form.block_along(axis))
    )


def outer_axes_of(layout: BlockedLayout) -> dict[int, int]:
    """For each physical axis outside the inner blocks, the logical axis that it belongs to."""
    return dict(enumerate(parse(layout.tag).outer))


def nesting_of(layout: BlockedLayout) -> list[int]:
    """The physical axes in logical order: each axis's outer extent, and then its blocks."""
    form = parse(layout.tag)
    owners = form.outer + form.inner
    return sorted(range(len(owners)), key=owners.__getitem__)
