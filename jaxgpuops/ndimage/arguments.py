"""Checks the arguments that `scipy.ndimage`'s filters share."""

import dataclasses
import operator
import reprlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxgpuops._core import arguments, eager, wide
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.compat import ConcreteArray
from jaxgpuops._core.eager import fingerprint
from pallas_kernels import team
from pallas_kernels.filtering.problem import Window

_BOUNDARIES = {
    **{mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")},
    "grid-mirror": "reflect",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}

MOST_TAPS = 2**30  # Along an axis, of weights that are made on the host: 8 GiB.
# Fewer products take a GPU no longer than an eager call takes the host. Skipping some would gain
# nothing, and each new pattern of zeros would compile.
LEAST_SKIPPING_WORK = 2**27


@dataclasses.dataclass(frozen=True)
class Job:
    """The image, and what applies to every pass over it."""

    image: jax.Array
    dtype: np.dtype  # Of the result.
    cval: Any  # A Python number, unless it is traced.
    implementation: Implementation

    def on(self, image: jax.Array) -> "Job":
        return dataclasses.replace(self, image=image)

    def to_complex(self) -> "Job":
        dtype = arguments.as_result_type(np.promote_types(self.dtype, np.complex64))
        return dataclasses.replace(self, dtype=dtype)

    def unrounded(self) -> "Job":
        """For terms of a result, which 16-bit floats would round too early."""
        is_half = self.dtype.itemsize == 2 and self.dtype.kind not in "iu"
        return dataclasses.replace(self, dtype=np.dtype(np.float32)) if is_half else self

    def axes(self, axes: Any) -> tuple[int, ...]:
        ndim = self.image.ndim
        return arguments.as_axes("axes", range(ndim) if axes is None else axes, ndim, "input")

    def axis(self, axis: Any) -> int:
        return arguments.as_axes("axis", as_integer("axis", axis), self.image.ndim, "input")[0]

    def window(
        self, axis: int, taps: int, mode: Any, origin: Any = 0, flip: bool = False
    ) -> Window:
        """With `flip`, the origin is a convolution's."""
        arguments.check_choice("mode", mode, list(_BOUNDARIES))
        if taps != 1 and not isinstance(self.image.shape[axis] + taps, int):
            raise ValueError(
                f"axis {axis} has size {self.image.shape[axis]} in input and {taps} in the filter, "
                "and can't be filtered with symbolic sizes; leave only other axes symbolic."
            )
        low = taps // 2 + as_integer("origin", origin)
        if not 0 <= low < taps:
            raise ValueError(
                f"origin={origin!r} lies outside a filter of {taps} taps; use {-(taps // 2)} to "
                f"{(taps - 1) // 2}."
            )
        margins = (taps - 1 - low, low) if flip else (low, taps - 1 - low)
        return Window(*margins, _BOUNDARIES[mode])


def as_job(input: Any, output: Any, cval: Any, implementation: Implementation) -> Job:
    check_implementation(implementation)
    image = arguments.as_array("input", input)
    arguments.checked_kind("input", image.dtype)
    if isinstance(output, np.ndarray | jax.Array):
        raise TypeError(
            f"output is an array of shape {output.shape}, and JAX writes into none; pass its "
            "dtype, and use the result."
        )
    dtype = image.dtype if output is None else arguments.as_result_type(output, "output")
    arguments.checked_kind("output", dtype)
    # A number of the widest kind that the image allows. Each pass narrows it as far as it may.
    kind = np.dtype(complex if team.is_complex(image.dtype) else float)
    if isinstance(cval, jax.core.Tracer):
        cval = arguments.as_fill(cval, arguments.as_result_type(kind), "cval")
    else:
        arguments.as_fill(cval, kind, "cval")
        cval = np.asarray(cval).item()
    job = Job(image, np.dtype(dtype), cval, implementation)
    return job.to_complex() if team.is_complex(image.dtype) else job


def as_integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:  # SciPy takes a size such as 3.0.
        is_whole = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole else operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name}={reprlib.repr(value)} must be an integer, and static under jit."
        ) from None
    if least is not None and number < least:
        raise ValueError(f"{name}={value!r} is too small; use {least} or more.")
    if most is not None and number > most:
        raise ValueError(f"{name}={value!r} is too large; use at most {most}.")
    return number


def as_weights(value: Any, rank: int, name: str = "weights") -> np.ndarray | jax.Array:
    """A NumPy array unless they are traced, so that whole numbers can be seen to be whole."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    # Those on the host keep all their bits, and this array only shows their shape and kind.
    weights = (arguments.as_array if traced else arguments.as_narrowed_array)(name, value)
    arguments.checked_kind(name, weights.dtype)
    if weights.ndim != rank or 0 in weights.shape:
        raise ValueError(
            f"{name} has shape {weights.shape}; give it {rank} axes, one for each that is "
            "filtered, with a tap or more along each."
        )
    return weights if traced else np.asarray(value)


def read_weights(value: Any, operands: list[Any]) -> Hashable:
    """For `eager.cached`. Floats that filter floats can be traced, as their values set nothing."""
    is_copied = type(value) is np.ndarray and value.nbytes <= fingerprint.MOST_BYTES
    is_free = is_copied or (type(value) is ConcreteArray and not value.committed)
    floats = is_free and operands and value.dtype.kind == operands[0].dtype.kind == "f"
    is_traced = floats and not wide.are_narrowed(value.dtype)  # Sums in 64 bits use all theirs.
    return (eager.array if is_traced else eager.static)(value, operands)


def read_stencil(value: Any, operands: list[Any]) -> Hashable:
    """`read_weights`, but on a large job any zeros must be seen, so that they can be skipped."""
    is_array = type(value) in (np.ndarray, ConcreteArray)
    is_large = is_array and operands and operands[0].size * value.size >= LEAST_SKIPPING_WORK
    has_zeros = is_large and not np.asarray(value).all()
    return (eager.static if has_zeros else read_weights)(value, operands)


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    """One value for all the filtered axes, or one for each."""
    if isinstance(value, str) or not np.iterable(value):
        return [value] * count
    values = arguments.as_list(value)
    if len(values) != count:
        raise ValueError(
            f"{name}={reprlib.repr(value)} has {len(values)} entries for {count} axes; give one "
            "value, or one for each axis."
        )
    return values
