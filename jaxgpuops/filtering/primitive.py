"""The correlation primitive. Both of its gradients are correlations too, so it needs no other.

Its operands have one rank. `windows` describes their trailing axes: a Window where the filter
slides, and None for a batch axis, on which they broadcast. Leading axes are batch axes. The
gradients inherit `method`, so with "auto" each makes its own choice. They inherit `sparse` too: a
zero of that operand's tangent, or of the cotangent that stands in its place, takes no NaN either.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import axes, limits
from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Lax, Operation, Route
from jaxgpuops._core.primitive import define
from jaxgpuops.filtering import boundary, fft, reference
from jaxgpuops.filtering.method import why_fft
from jaxgpuops.filtering.slower import why_slower
from pallas_kernels import team
from pallas_kernels.filtering.direct import global_memory, tiled
from pallas_kernels.filtering.direct.plan import Plan, plan
from pallas_kernels.filtering.direct.problem import describe
from pallas_kernels.filtering.problem import ABSENT, VOID, Sparse, Window, output_size
from pallas_kernels.team import sum_type

Windows = tuple[Window | None, ...]

KERNELS = {"tiled": tiled.correlate, "global": global_memory.correlate}
ZERO_FILL = "0"


def encode_fill(fill: np.ndarray) -> str:
    """The fill as text. As a number, a NaN would equal no cached parameter."""
    return repr(fill.item() + 0) if fill else ZERO_FILL  # Adding zero makes True a 1.


def _decode_fill(fill: str, dtype: np.dtype) -> np.ndarray:
    parse = {"i": int, "f": float, "c": complex}[dtype.kind]
    return np.asarray(parse(fill)).astype(dtype)


def for_every_axis(windows: Windows, x: Any) -> Windows:
    return (None,) * (x.ndim - len(windows)) + windows


def _result_types(
    x: Any, kernel: Any, *, windows: Windows, dtype: np.dtype, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    shape = tuple(map(output_size, x.shape, kernel.shape, for_every_axis(windows, x)))
    limits.check_elements("The filter's result", shape, 'use a smaller x or kernel, or mode="same"')
    return [jax.ShapeDtypeStruct(shape, dtype)]


def role_of(window: Window | None, taps: int) -> axes.Role:
    if window is None:
        return axes.Batch(broadcasts=True)
    return axes.Window(window.low, taps - 1 - window.low, window.boundary)


def _axes(x: Any, kernel: Any, *, windows: Windows, **_: Any) -> list[axes.Role]:
    """A window as long as the data is a sum, as a shared filter's gradient has on the batch."""
    sizes = zip(for_every_axis(windows, x), x.shape, kernel.shape, strict=True)
    return [
        axes.Summed() if w and w[:2] == (0, 0) and size == taps else role_of(w, taps)
        for w, size, taps in sizes
    ]


def _in_lax(
    correlate: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *,
    windows: Windows,
    fill: str,
    dtype: np.dtype,
    **_: Any,
) -> list[jax.Array]:
    value = _decode_fill(fill, sum_type(x.dtype, kernel.dtype, dtype))
    return [correlate(x, kernel, for_every_axis(windows, x), value).astype(dtype)]


def _reference(
    x: jax.Array, kernel: jax.Array, *, sparse: Sparse, **params: Any
) -> list[jax.Array]:
    return _in_lax(functools.partial(reference.correlate, sparse=sparse), x, kernel, **params)


def _by_method(route: Route, setting: Setting, x: Any, kernel: Any, **params: Any) -> Route:
    (result,) = _result_types(x, kernel, **params)
    if params["method"] == "direct" or 0 in (*x.shape, *kernel.shape, *result.shape):
        return route
    reason: str | None = 'method="fft"'
    if params["method"] == "auto":
        fill = _decode_fill(params["fill"], sum_type(x.dtype, kernel.dtype, result.dtype))
        reason = why_fft(setting, route, x, kernel, for_every_axis(params["windows"], x), fill)
    if reason:
        route = Lax(functools.partial(_in_lax, fft.correlate), reason, "fft")
    # XLA's FFT gathers a sharded batch, and with "auto" any shard may yet choose it.
    return dataclasses.replace(route, gathers=True) if isinstance(route, Lax) else route


def _plan(
    target: team.Target,
    x: Any,
    kernel: Any,
    *,
    windows: Windows,
    dtype: np.dtype,
    sparse: Sparse,
    **_: Any,
) -> Plan:
    return plan(describe(x, kernel, for_every_axis(windows, x), dtype, sparse), target.device)


def _kernel(
    plan: Plan, target: team.Target, x: jax.Array, kernel: jax.Array, **params: Any
) -> list[jax.Array]:
    fill = _decode_fill(params["fill"], plan.tiling.problem.sum_type)
    result = KERNELS[plan.kernel](plan.tiling, target, x, kernel, fill)
    return [result.reshape(_result_types(x, kernel, **params)[0].shape)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | None], *, fill: str, **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    (x, kernel), (dx, dkernel) = primals, tangents
    terms = []
    if dx is not None:
        terms += correlation(dx, kernel, fill=ZERO_FILL, **params)
    if dkernel is not None:
        terms += correlation(x, dkernel, fill=fill, **params)
    return correlation(x, kernel, fill=fill, **params), [functools.reduce(jnp.add, terms)]


def _summing(windows: Sequence[Window | None], operand: Any, cotangent: jax.Array) -> Windows:
    """Makes each batch axis that the operand was broadcast on a sum: a window of one output."""
    sizes = zip(windows, operand.shape, cotangent.shape, strict=True)
    return tuple(Window(0, 0) if w is None and size != outputs else w for w, size, outputs in sizes)


def _spread(
    x: Any, kernel: jax.Array, cotangent: jax.Array, windows: Windows, **params: Any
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
    if swap and params["sparse"]:
        params["sparse"] = "data" if params["sparse"] == "filter" else "filter"
    params.update(windows=_summing(padding, x, cotangent), fill=ZERO_FILL)
    return correlation(data, lax.rev(filter, sliding), **params)[0]


def _transpose(
    cotangents: Sequence[jax.Array],
    x: Any,
    kernel: Any,
    *,
    windows: Windows,
    fill: str,
    dtype: np.dtype,
    **params: Any,
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    in_data = ad.is_undefined_primal(x)
    if in_data and ad.is_undefined_primal(kernel):
        raise ValueError("A correlation is not linear in x and kernel together; transpose in one.")
    operand, other = (x.aval, kernel) if in_data else (kernel.aval, x)
    if 0 in (*operand.shape, *other.shape, *cotangent.shape) and (in_data or fill == ZERO_FILL):
        return [None, None]
    windows = for_every_axis(windows, operand)
    # A real operand takes the real part of a complex cotangent.
    as_complex = team.is_complex(dtype) and not team.is_complex(operand.dtype)
    result_type = np.dtype(dtype if as_complex else operand.dtype)
    if in_data:
        spread = functools.partial(_spread, operand, kernel, **params)
        reach = math.prod(window.reach for window in windows if window)
        result = boundary.data_cotangent(spread, cotangent, windows, result_type, reach)
    else:
        params.update(windows=_summing(windows, operand, cotangent), fill=fill, dtype=result_type)
        (result,) = correlation(x, cotangent, **params)
    result = (result.real if as_complex else result).astype(operand.dtype)
    return [result, None] if in_data else [None, result]


correlation = define(
    Operation(
        name="correlate",
        result_types=_result_types,
        axes=_axes,
        reference=_reference,
        plan=_plan,
        kernel=_kernel,
        jvp=_jvp,
        transpose=_transpose,
        slower=lambda device, x, kernel, *, windows, **_: why_slower(
            x, kernel, for_every_axis(windows, x)
        ),
        reroute=_by_method,
        partial_sums=lambda *_, dtype, **__: {"dtype": sum_type(dtype)},
    )
)
