"""Nested `vmap`s over any operands at any axes, and the loops that mean the same in NumPy."""

import dataclasses

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Level:
    size: int
    in_axes: tuple

    def samples(self, operands):
        for i in range(self.size):
            pairs = zip(operands, self.in_axes, strict=True)
            yield [x if axis is None else np.asarray(x.take(i, axis)) for x, axis in pairs]


def draw_sizes(rng):
    depth = rng.choice(3, p=[0.55, 0.33, 0.12])
    return [int(rng.choice([1, 2, 2, 3, 5] if depth == 1 else [1, 2, 2, 3])) for _ in range(depth)]


def draw_levels(rng, sizes, ranks, shares):
    """Outermost first."""
    levels = []
    for size in sizes:
        mapped = rng.random(len(ranks)) < shares
        mapped[0] |= not mapped.any()
        pairs = list(zip(ranks, mapped, strict=True))
        levels.insert(
            0, Level(size, tuple(int(rng.integers(n + 1)) if m else None for n, m in pairs))
        )
        ranks = [n + int(m) for n, m in pairs]
    return levels


def stacked(draw, levels, index):
    """Operand number `index`, with new values for each sample that has its own."""
    if not levels:
        return np.asarray(draw())
    outer, *inner = levels
    if (axis := outer.in_axes[index]) is None:
        return stacked(draw, inner, index)
    return np.stack([stacked(draw, inner, index) for _ in range(outer.size)], axis)


def vmapped(f, levels):
    for level in reversed(levels):
        f = jax.vmap(f, level.in_axes)
    return f


def samples(operands, levels):
    """Each sample's operands, in the order of `np.ndindex` over the results' leading axes."""
    if not levels:
        yield operands
        return
    for sample in levels[0].samples(operands):
        yield from samples(sample, levels[1:])


def looped(f, levels):
    sizes = [level.size for level in levels]

    def loop(*operands):
        columns = zip(*(f(*sample) for sample in samples(operands, levels)), strict=True)
        return [
            np.stack(column).reshape(*sizes, *column[0].shape) if sizes else column[0]
            for column in columns
        ]

    return loop
