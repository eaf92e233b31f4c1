"""The crews' kernel for determinants: the product of the pivots, with its exponent kept apart."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.panels import lu, moving
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.plan import Array, Plan, crew_size, padded, seat
from pallas_kernels.linalg.solve import System
from pallas_kernels.team import Buffer, Member, Value


def plan(device: team.Device, a: Any, **_: Any) -> Plan:
    n, jobs = padded(a.shape[-1], a.dtype), math.prod(a.shape[:-2])
    arrays = {"matrix": Array(n, n, a.dtype), **lu.arrays(a.dtype)}
    return seat(device, Plan("panel_lu", jobs, a.dtype, arrays, crew_size(n, n, a.dtype)))


def _split(x: Value) -> tuple[Value, Value]:
    """A mantissa near one, which is NaN if x has overflowed, and an exponent."""
    scale, shrink = scaling.scale_and_reciprocal(scaling.power_below(x))
    return x * jnp.where(scale > 0, shrink, np.nan), -scaling.exponent_of(shrink)


def _bring_rows_in_range(crew: Crew, n: int) -> Value:
    """Returns the sum of the exponents that were taken out of them."""
    member, matrix, rows = crew.member, crew["matrix"], crew.own_rows(n)

    def include(j: Value, power: Value) -> Value:
        return jnp.maximum(power, scaling.power_below(matrix.get(rows, j, rows < n)))

    power = crew.each_step(n, 1, include, member.zeros(len(rows), crew.real_type))
    exponents = -scaling.exponent_of(scaling.scale_and_reciprocal(power)[1])
    excess = jnp.where(rows < n, scaling.row_excess(exponents, crew.dtype), 0)
    factors = scaling.power_of_two(-excess, crew.dtype)

    def scale(j: Value, _: None) -> None:
        matrix.set(rows, j, matrix.get(rows, j, rows < n) * factors, rows < n)

    is_needed = member.fold(jnp.abs(excess)) > 0
    member.loop(0, jnp.where(is_needed, member.opaque(n), 0), 1, scale, None)
    crew.barrier()
    return crew.join(member.fold(excess))


def _determinant(crew: Crew, n: int) -> tuple[Value, Value]:
    def multiply(k: Value, product: tuple[Value, Value]) -> tuple[Value, Value]:
        pivot, exponent = _split(crew["matrix"].get(k, k))
        mantissa, carry = _split(product[0] * pivot)
        return mantissa, product[1] + exponent + carry

    exponent = _bring_rows_in_range(crew, n)
    exchanges = lu.eliminate(crew, crew["matrix"])
    sign = team.convert(moving.signs(crew, exchanges & 1 == 1), crew.dtype)
    return crew.each_step(n, 1, multiply, (sign, exponent))


def _whole(crew: Crew, mantissa: Value, exponent: Value) -> Value:
    first, second = scaling.powers_of_two(exponent, crew.dtype)
    return mantissa * first * second


def _sign_and_logarithm(crew: Crew, mantissa: Value, exponent: Value) -> list[Value]:
    member, real = crew.member, crew.real_type
    if team.is_complex(crew.dtype):
        size = member.compute("sqrt", real, team.abs_squared(mantissa))
        sign = mantissa * (1 / size)
    else:
        size, sign = jnp.abs(mantissa), moving.signs(crew, mantissa < 0)
    logarithm = member.compute("log", real, size) + exponent.astype(real) * math.log(2)
    return [moving.nan_unless(size >= 0, team.select(size != 0, sign, 0)), logarithm]


def launch(plan: Plan, target: team.Target, a: jax.Array, *, logarithm: bool) -> list[jax.Array]:
    """The determinant, or its sign and the logarithm of its size."""
    jobs = Jobs.each_of(a.shape[:-2])

    def body(member: Member, given: Buffer, **results: Buffer) -> None:
        crew = Crew(member, plan)
        good = System().read(crew, jobs.matrix(crew, given, a.shape), crew["matrix"])
        product = _determinant(crew, a.shape[-1])
        values = _sign_and_logarithm(crew, *product) if logarithm else [_whole(crew, *product)]
        for result, value in zip(results.values(), values, strict=True):
            member.store(result, crew.job, moving.nan_unless(good, value), crew.live & crew.leads)

    types = {"sign": a.dtype, "logarithm": a.real.dtype} if logarithm else {"whole": a.dtype}
    outputs = {name: jax.ShapeDtypeStruct(jobs.batch, dtype) for name, dtype in types.items()}
    return team.launch(
        body, plan.policy, target, name="panel_lu_determinant", inputs={"given": a}, outputs=outputs
    )
