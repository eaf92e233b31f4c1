"""The routes that a correlation can take: its kernels, its reference and XLA's FFT."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Launch, Lax, Plan, Route, can_launch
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


def _way(
    problem: Problem, device: team.Device, *, method: Method, fill: str, **_: Any
) -> tuple[str, str]:
    """Which way a call that may launch a kernel takes, and why."""
    zero_fill = fill == ZERO_FILL
    if method == "direct" or not methods.can_transform(problem):
        return methods.DIRECT, ""
    if method == "auto":
        return methods.fastest(problem, zero_fill, device)
    if fft_plan.best(problem, zero_fill, device):
        return methods.FUSED, 'method="fft"'
    return methods.XLA, "the filter fits no tile of the fused FFT"


def plan(target: team.Target, x: Any, kernel: Any, **params: Any) -> Plan:
    problem, device = problem_of(x, kernel, **params), target.device
    way, reason = _way(problem, device, **params)
    tiling = way == methods.FUSED and fft_plan.best(problem, params["fill"] == ZERO_FILL, device)
    return fft_plan.Plan(tiling, reason) if tiling else direct_plan.plan(problem, device)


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


def by_method(route: Route, setting: Setting, x: Any, kernel: Any, **params: Any) -> Route:
    """XLA's FFT, where that is to take the place of a kernel or of the reference."""
    method, shape = params["method"], result_shape(x, kernel, params["windows"])
    if method == "direct" or 0 in (*x.shape, *kernel.shape, *shape):
        return route
    # Left to the compiler, as in an export, XLA's FFT would gather a sharded batch.
    is_barred = setting.partitioned and method == "auto"
    if isinstance(route, Launch):
        way, reason = _way(problem_of(x, kernel, **params), route.target.device, **params)
        return _by_xla(reason) if way == methods.XLA and not is_barred else route
    if method == "fft":
        return _by_xla(route.reason)
    if can_launch([x, kernel]) and not is_barred:
        problem, on_cpu = problem_of(x, kernel, **params), setting.platform == "cpu"
        if why := methods.why_xla_beats_the_reference(problem, params["fill"] == ZERO_FILL, on_cpu):
            return _by_xla(why)
    return dataclasses.replace(route, gathers=True)  # Any shard may yet choose XLA's FFT.
