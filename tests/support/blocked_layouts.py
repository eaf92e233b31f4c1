"""Random blocked layouts, and where each element lies in one."""

import re
import string

import numpy as np

import jaxgpuops as jgo


def offsets(layout):
    """Where each logical element lies in the flat physical array, read off a generic tag."""
    blocks = [(int(n), ord(c) - ord("a")) for n, c in re.findall(r"(\d+)(.)", layout.tag)]
    outer = [ord(c) - ord("a") for c in layout.tag[: len(layout.shape)].lower()]
    index, offset, stride = list(np.indices(layout.shape)), 0, 1
    for size, axis in reversed(blocks):
        index[axis], digit = np.divmod(index[axis], size)
        offset, stride = offset + digit * stride, stride * size
    for axis in reversed(outer):
        offset, stride = offset + index[axis] * stride, stride * (index[axis].max() + 1)
    return offset


def random_layout(rng, largest=9):
    rank = rng.integers(1, 5)
    blocked = rng.choice(list(string.ascii_lowercase[:rank]), rng.integers(1, 4))
    outer = rng.permutation(list(string.ascii_lowercase[:rank]))
    tag = "".join(c.upper() if c in blocked else c for c in outer)
    tag += "".join(f"{rng.choice([2, 3, 4, 5, 8, 16])}{c}" for c in blocked)
    layout = jgo.BlockedLayout(tag, rng.integers(1, largest + 1, rank))
    return layout if layout.padded_shape != layout.shape else random_layout(rng, largest)
