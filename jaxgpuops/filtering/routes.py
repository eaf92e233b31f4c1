"""The routes that a correlation can take: its kernels, its reference and XLA's FFT."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Launch, Lax, Route, can_launch
from jaxgpuops.filtering import method as methods
from jaxgpuops.filtering import reference, xla_fft
from jaxgpuops.filtering.method import Method
from jaxgpuops.filtering.params import ZERO_FILL, Windows, decode_fill, for_every_axis
from jaxgpuops.filtering.slower import why_slower
from pallas_kernels import team
from pallas_kernels.filtering.direct import global_memory, tiled
from pallas_kernels.filtering.direct import plan as direct_plan
from pallas_kernels.filtering.fft import plan as fft_plan
from pallas_kernels.filtering.problem import Problem, Sparse, describe, output_size

KERNELS: dict[str, Callable[..., jax.Array]] = {
    "tiled": tiled.correlate,
    "global": global_memory.correlate,
    "fused_fft": fft_plan.correlate,
    "cross_fft": fft_plan.correlate,
}


def result_shape(x: Any, kernel: Any, windows: Windows) -> tuple[int, ...]:
    return tuple(map(output_size, x.shape, kernel.shape, for_every_axis(windows, x)))


def problem_of(
    x: Any, kernel: Any, *, windows: Windows, dtype: np.dtype, sparse: Sparse, **_: Any
) -> Problem:
    return describe(x, kernel, for_every_axis(windows, x), dtype, sparse)


def in_lax(
    correlate: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *,
    windows: Windows,
    fill: str,
    dtype: np.dtype,
    **_: Any,
) -> list[jax.Array]:
    value = decode_fill(fill, team.sum_type(x.dtype, kernel.dtype, dtype))
    return [correlate(x, kernel, for_every_axis(windows, x), value).astype(dtype)]


def by_reference(
    x: jax.Array, kernel: jax.Array, *, sparse: Sparse, **params: Any
) -> list[jax.Array]:
    return in_lax(functools.partial(reference.correlate, sparse=sparse), x, kernel, **params)


def plan_direct(target: team.Target, x: Any, kernel: Any, **params: Any) -> direct_plan.Plan:
    return direct_plan.plan(problem_of(x, kernel, **params), target.device)


def by_kernel(
    plan: Any, target: team.Target, x: jax.Array, kernel: jax.Array, **params: Any
) -> list[jax.Array]:
    fill = decode_fill(params["fill"], plan.tiling.problem.sum_type)
    result = KERNELS[plan.kernel](plan.tiling, target, x, kernel, fill)
    return [result.reshape(result_shape(x, kernel, params["windows"]))]


def why_lax_is_faster(
    device: team.Device, x: Any, kernel: Any, *, method: Method, **params: Any
) -> str | None:
    problem = problem_of(x, kernel, **params)
    if method == "fft" and problem.slides:
        return methods.why_xla_beats_the_kernel(problem, params["fill"] == ZERO_FILL, device)
    return why_slower(x, kernel, for_every_axis(params["windows"], x))


def _by_xla(reason: str) -> Lax:
    return Lax(functools.partial(in_lax, xla_fft.correlate), reason, "fft", gathers=True)


def by_method(
    route: Route, setting: Setting, x: Any, kernel: Any, *, method: Method, **params: Any
) -> Route:
    """From the route of direct sums, or from why no kernel is to run."""
    if method == "direct" or 0 in (
        *x.shape,
        *kernel.shape,
        *result_shape(x, kernel, params["windows"]),
    ):
        return route
    if isinstance(route, Lax):
        if method == "fft":
            return _by_xla(route.reason)
        # XLA's FFT gathers a sharded batch, and any shard may yet choose it.
        route = dataclasses.replace(route, gathers=True)
    # Left to the compiler, as in an export, the reference keeps a sharded batch sharded.
    if not can_launch([x, kernel]) or (setting.partitioned and method == "auto"):
        return route
    problem, zero_fill = problem_of(x, kernel, **params), params["fill"] == ZERO_FILL
    if problem.sum_type.kind == "i" or not problem.slides:
        return route
    if isinstance(route, Lax):
        reason = methods.why_xla_beats_the_reference(problem, zero_fill, setting.platform == "cpu")
        return _by_xla(reason) if reason else route

    device, way, reason = route.target.device, methods.FUSED, 'method="fft"'
    if method == "auto":
        way, reason = methods.fastest(problem, zero_fill, device)
    if way == methods.DIRECT:
        return route
    if way == methods.XLA:
        return _by_xla(reason)
    tiling = fft_plan.best(problem, zero_fill, device)
    if tiling is None:
        return _by_xla("the filter fits no tile of the fused FFT")
    return Launch(fft_plan.Plan(tiling, reason), route.target)
