"""The correlation primitive. Both of its gradients are correlations too, so it needs no other.

Its operands have one rank. `windows` describes their trailing axes: a Window where the filter
slides, and None for a batch axis, on which they broadcast. Leading axes are batch axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import Operation
from jaxgpuops.filtering import boundary, reference
from pallas_kernels import team
from pallas_kernels.filtering import global_memory, tiled
from pallas_kernels.filtering.plan import Plan, plan
from pallas_kernels.filtering.problem import ABSENT, VOID, Window, describe, output_size
from pallas_kernels.team import sum_type

Windows = tuple[Window | None, ...]

_KERNELS = {"tiled": tiled.correlate, "global": global_memory.correlate}
_ZERO_FILL = "0"


def encode_fill(fill: np.ndarray) -> str:
    """The fill as text. As a number, a NaN would equal no cached parameter."""
    return repr(fill.item() + 0) if fill else _ZERO_FILL  # Adding zero makes True a 1.


def _decode_fill(fill: str, dtype: np.dtype) -> np.ndarray:
    parse = {"i": int, "f": float, "c": complex}[dtype.kind]
    return np.asarray(parse(fill)).astype(dtype)


def _for_every_axis(windows: Windows, x: Any) -> Windows:
    return (None,) * (x.ndim - len(windows)) + windows


def _result_types(
    x: Any, kernel: Any, *, windows: Windows, fill: str, dtype: np.dtype
) -> list[jax.ShapeDtypeStruct]:
    shape = tuple(map(output_size, x.shape, kernel.shape, _for_every_axis(windows, x)))
    return [jax.ShapeDtypeStruct(shape, dtype)]


def _batch_axes(x: Any, kernel: Any, *, windows: Windows, **_: Any) -> list[int]:
    return [axis for axis, window in enumerate(_for_every_axis(windows, x)) if window is None]


def _reference(
    x: jax.Array, kernel: jax.Array, *, windows: Windows, fill: str, dtype: np.dtype
) -> list[jax.Array]:
    value = _decode_fill(fill, sum_type(x.dtype, kernel.dtype, dtype))
    return [reference.correlate(x, kernel, _for_every_axis(windows, x), value).astype(dtype)]


def _plan(
    target: team.Target, x: Any, kernel: Any, *, windows: Windows, fill: str, dtype: np.dtype
) -> Plan:
    return plan(describe(x, kernel, _for_every_axis(windows, x), dtype), target.device)


def _kernel(
    plan: Plan, target: team.Target, x: jax.Array, kernel: jax.Array, **params: Any
) -> list[jax.Array]:
    fill = _decode_fill(params["fill"], plan.tiling.problem.sum_type)
    result = _KERNELS[plan.kernel](plan.tiling, target, x, kernel, fill)
    return [result.reshape(_result_types(x, kernel, **params)[0].shape)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | None], *, fill: str, **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    (x, kernel), (dx, dkernel) = primals, tangents
    terms = []
    if dx is not None:
        terms += correlation(dx, kernel, fill=_ZERO_FILL, **params)
    if dkernel is not None:
        terms += correlation(x, dkernel, fill=fill, **params)
    return correlation(x, kernel, fill=fill, **params), [functools.reduce(jnp.add, terms)]


def _summing(windows: Sequence[Window | None], operand: Any, cotangent: jax.Array) -> Windows:
    """Makes each batch axis that the operand was broadcast on a sum: a window of one output."""
    sizes = zip(windows, operand.shape, cotangent.shape, strict=True)
    return tuple(Window(0, 0) if w is None and size != outputs else w for w, size, outputs in sizes)


def _spread(
    cotangent: jax.Array, x: Any, kernel: jax.Array, windows: Windows, **params: Any
) -> jax.Array:
    """The full convolution of cotangent and filter, less the margins that `windows` gives."""
    sliding = [axis for axis, window in enumerate(windows) if window]
    # Convolution commutes, so the smaller operand can be the one that slides.
    taps, outputs = (math.prod(a.shape[axis] for axis in sliding) for a in (kernel, cotangent))
    swap = isinstance(taps, int) and isinstance(outputs, int) and taps > outputs
    # A NaN in a sliding cotangent must not meet the padding, or it would reach every element.
    data, filter, outside = (kernel, cotangent, ABSENT) if swap else (cotangent, kernel, VOID)
    sizes = zip(windows, filter.shape, strict=True)
    padding = [w and Window(n - 1 - w.low, n - 1 - w.high, outside) for w, n in sizes]
    params.update(windows=_summing(padding, x, cotangent), fill=_ZERO_FILL)
    return correlation(data, lax.rev(filter, sliding), **params)[0]


def _data_cotangent(
    cotangent: jax.Array, x: Any, kernel: jax.Array, windows: Windows, **params: Any
) -> jax.Array:
    """What reaches the data itself, plus what reaches each margin that repeats it.

    Margins are thin, so computing them apart costs far less than a padded copy would.
    """
    result = _spread(cotangent, x, kernel, windows, **params)
    pending = {a: w for a, w in enumerate(windows) if w and w.repeats_data and (w.low or w.high)}
    unrounded = {**params, "dtype": sum_type(result.dtype)}  # Margins sum 16-bit floats too.
    while pending:
        uncut = tuple(Window(0, 0) if a in pending else w for a, w in enumerate(windows))
        axis, window = pending.popitem()
        near_ends = boundary.ends(cotangent, axis, window.low, window.high)
        strip = _spread(near_ends, x, kernel, uncut, **unrounded)
        for other in pending.items():  # Corners count once, with the first axis that has them.
            strip = boundary.fold(strip, *other)
        result = boundary.add_margins(result, strip, axis, window)
    return result


def _transpose(
    cotangents: Sequence[jax.Array],
    x: Any,
    kernel: Any,
    *,
    windows: Windows,
    fill: str,
    dtype: np.dtype,
    implementation: Implementation,
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    in_data = ad.is_undefined_primal(x)
    if in_data and ad.is_undefined_primal(kernel):
        raise ValueError("A correlation is not linear in x and kernel together; transpose in one.")
    operand, other = (x.aval, kernel) if in_data else (kernel.aval, x)
    if 0 in (*operand.shape, *other.shape, *cotangent.shape) and (in_data or fill == _ZERO_FILL):
        return [None, None]
    windows = _for_every_axis(windows, operand)
    # A real operand takes the real part of a complex cotangent.
    as_complex = team.is_complex(dtype) and not team.is_complex(operand.dtype)
    result_type = np.dtype(dtype if as_complex else operand.dtype)
    params: dict[str, Any] = {"dtype": result_type, "implementation": implementation}
    if in_data:
        result = _data_cotangent(cotangent, operand, kernel, windows, **params)
    else:
        (result,) = correlation(
            x, cotangent, windows=_summing(windows, operand, cotangent), fill=fill, **params
        )
    result = (result.real if as_complex else result).astype(operand.dtype)
    return [result, None] if in_data else [None, result]


correlation = Operation(
    name="correlate",
    result_types=_result_types,
    batch_axes=_batch_axes,
    reference=_reference,
    plan=_plan,
    kernel=_kernel,
    jvp=_jvp,
    transpose=_transpose,
    broadcasts=True,
)
