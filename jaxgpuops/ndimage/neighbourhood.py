"""Checks a `size`, a `footprint` or a `structure`, and turns them into windows."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.choice import Implementation
from jaxgpuops.ndimage.arguments import MOST_TAPS, Job, as_integer, as_job, as_weights, per_axis
from pallas_kernels import team
from pallas_kernels.filtering.problem import Window
from pallas_kernels.filtering.rank.problem import Footprint


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """A window as the caller gave it. `origins` and `modes` follow `axes`."""

    axes: tuple[int, ...]
    footprint: Footprint
    origins: Sequence[int]
    modes: Sequence[Any]
    structure: Any = None  # Of the footprint's shape.
    # Whether the footprint's axes follow `axes` too. If not, they meet them in ascending order.
    is_separable: bool = False

    def windows(self, job: Job, flip: bool = False) -> dict[int, Window]:
        """With `flip`, they are a dilation's."""
        shape, ascending = self.footprint.shape, sorted(self.axes)
        taps = dict(zip(self.axes if self.is_separable else ascending, shape, strict=True))
        modes = dict(zip(self.axes, self.modes, strict=True))
        # Where every axis is filtered at once, SciPy ignores their order for the origins too.
        is_whole = len(shape) == job.image.ndim and not self.is_separable
        windows = {}
        for i, axis in enumerate(ascending if is_whole else self.axes):
            origin = 0 if self.is_separable and taps[axis] == 1 else self.origins[i]
            if flip and (shape[i] - taps[axis]) % 2:  # SciPy shifts by the parity of this size.
                windows[axis] = job.window(axis, taps[axis], modes[axis], shape[i] % 2 - 1 - origin)
            else:
                windows[axis] = job.window(axis, taps[axis], modes[axis], origin, flip)
        return windows


def check_real(name: str, dtype: np.dtype) -> None:
    if team.is_complex(dtype):
        raise TypeError(f"{name} has dtype {dtype}, which has no order; use a real type.")


def real_job(input: Any, output: Any, cval: Any, implementation: Implementation) -> Job:
    job = as_job(input, output, cval, implementation)
    check_real("input", job.image.dtype)
    check_real("output", job.dtype)
    is_whole = isinstance(cval, jax.core.Tracer) and cval.dtype.kind in "biu"
    return dataclasses.replace(job, cval=cval) if is_whole else job  # A float would round it.


def as_footprint(name: str, value: Any, rank: int) -> Footprint:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is traced, and must be static; close over it, or pass a NumPy array."
        )
    mask = as_weights(value, rank, name) != 0
    if not mask.any():
        raise ValueError(f"{name} of shape {mask.shape} is all zeros; set an element or more.")
    return Footprint.of(np.asarray(mask))


def as_origins(origin: Any, rank: int) -> list[int]:
    return [as_integer("origin", n) for n in per_axis("origin", origin, rank)]


def as_neighbourhood(
    job: Job,
    axes: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    mode: Any,
    origin: Any,
    separates: bool = True,
) -> Neighbourhood:
    """`separates` says that SciPy would filter a whole box an axis at a time."""
    axes = job.axes(axes)
    if size is not None and footprint is not None:
        warnings.warn("size is ignored, because footprint is given.", stacklevel=2)
    if structure is not None:
        structure = as_weights(structure, len(axes), "structure")
        check_real("structure", structure.dtype)
    if footprint is not None:
        footprint = as_footprint("footprint", footprint, len(axes))
    elif structure is not None:
        footprint = Footprint(structure.shape)
    elif size is not None:
        sizes = per_axis("size", size, len(axes))
        footprint = Footprint(tuple(as_integer("size", n, 1, MOST_TAPS) for n in sizes))
    else:
        raise ValueError("size and footprint are both None; give one of them, such as size=3.")
    if structure is not None and structure.shape != footprint.shape:
        raise ValueError(
            f"structure has shape {structure.shape} and footprint {footprint.shape}; give them "
            "the same."
        )
    origins = as_origins(origin, len(axes))
    is_separable = separates and footprint.is_box and structure is None
    modes = per_axis("mode", mode, len(axes))
    return Neighbourhood(axes, footprint, origins, modes, structure, is_separable)
