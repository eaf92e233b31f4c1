"""Which kernel takes each operation on matrices, by the operation's name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels import team
from pallas_kernels.fusion import staging
from pallas_kernels.linalg import cholesky, determinant, lu, packed_qr, qr, solve, triangular
from pallas_kernels.linalg.eigen import generalised
from pallas_kernels.linalg.panels.plan import LONGEST_SHORT_SIDE
from pallas_kernels.linalg.singular import least_squares, products, svd

LARGEST_LONG_MATRIX_BYTES = 192 * team.KIB  # With what goes beside it, that fills shared memory.
LARGEST_SQUARE_FACTOR = 1024  # The side of a full-size U or Q, which may be in a workspace.


class _Kernels(NamedTuple):
    plan: Callable[..., Any]
    launch: Callable[..., list[jax.Array]]
    # The longest shorter side that a thread takes, in float32, float64, complex64 and complex128.
    thread_orders: tuple[int, int, int, int]
    thread_bytes: int = staging.MOST_BYTES  # The most that it takes, in all the operands.
    like: str | None = None  # The operation whose measurements stand for this one's.


_KERNELS = {
    "cholesky": _Kernels(cholesky.plan, cholesky.launch, (14, 9, 9, 7)),
    "solve": _Kernels(solve.plan, solve.launch, (14, 10, 10, 7), 900),
    "determinant": _Kernels(determinant.plan, determinant.launch, (14, 10, 10, 7), 900),
    "qr": _Kernels(qr.plan, qr.launch, (13, 9, 8, 6)),
    "svd": _Kernels(svd.plan, svd.launch, (10, 7, 6, 4)),
    "polar": _Kernels(products.plan, products.polar, (10, 7, 6, 4)),
    "pinv": _Kernels(products.plan, products.pinv, (10, 7, 6, 4)),
    # Its routine holds only a few rows at a time.
    "lstsq": _Kernels(least_squares.plan, least_squares.launch, (10, 7, 6, 4), 8192),
    "generalised_eigh": _Kernels(generalised.plan, generalised.launch, (11, 8, 8, 6), 1200),
}


def _like(name: str, plan: Callable[..., Any], launch: Callable[..., Any], **how: Any) -> _Kernels:
    return _KERNELS[name]._replace(plan=plan, launch=functools.partial(launch, **how), like=name)


# These keep the conventions of JAX's primitives, for `accelerate`.
_KERNELS |= {
    "lax_cholesky": _like(
        "cholesky", cholesky.plan, cholesky.launch, triangle="L", upper=False, as_lapack=True
    ),
    "lax_triangular_solve": _like("solve", triangular.plan, triangular.launch),
    "lax_lu": _like("determinant", lu.plan, lu.launch),
    "lax_qr": _like("qr", qr.plan, qr.launch, as_lapack=True),
    "lax_geqrf": _like("qr", packed_qr.plan, packed_qr.factorise),
    "lax_householder_product": _like("qr", packed_qr.plan, packed_qr.multiply_out),
}
TYPES = "float32", "float64", "complex64", "complex128"


def measured_as(name: str) -> str:
    return _KERNELS[name].like or name


def square_side(name: str, a: Any, params: dict[str, Any]) -> int:
    """Of the largest square result, if that may be larger than the matrix."""
    m, n = a.shape[-2:]
    if name == "polar":
        return n if params["side"] == "right" else m
    if name == "svd" and params["full_matrices"] and params["vectors"]:
        return max(m, n)
    return m if params.get("mode") == "complete" else 0


def suits_thread(name: str, a: Any, *others: Any, **params: Any) -> bool:
    """Of one matrix of each operand. The batch has no say, so it can't change a result's bits."""
    kernels = _KERNELS[name]
    side = a.shape[0] if name == "solve" and not others else square_side(name, a, params)
    return (
        min(a.shape) <= kernels.thread_orders[TYPES.index(a.dtype.name)]
        and sum(x.size for x in (a, *others)) * a.dtype.itemsize <= kernels.thread_bytes
        and side**2 * a.dtype.itemsize <= staging.MOST_BYTES  # A larger result is stored slowly.
    )


def unsupported(name: str, a: Any, *others: Any, **params: Any) -> str | None:
    (m, n), most = a.shape[-2:], LONGEST_SHORT_SIDE
    is_long = max(m, n) > most and m * n * a.dtype.itemsize > LARGEST_LONG_MATRIX_BYTES
    if min(m, n) > most or is_long:
        return (
            f"a is {m} x {n}, and the kernels take matrices up to {most} x {most}, or longer ones "
            f"of up to {LARGEST_LONG_MATRIX_BYTES // team.KIB} KiB"
        )
    if (side := square_side(name, a, params)) > LARGEST_SQUARE_FACTOR:
        return f"a factor is {side} x {side}, and the kernels form up to {LARGEST_SQUARE_FACTOR}"
    return None


def plan(name: str, device: team.Device, *operands: Any, **params: Any) -> Any:
    return _KERNELS[name].plan(device, *operands, **params)


def launch(
    name: str, plan: Any, target: team.Target, *operands: jax.Array, **params: Any
) -> list[jax.Array]:
    return _KERNELS[name].launch(plan, target, *operands, **params)
