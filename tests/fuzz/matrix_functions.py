"""`sqrtmh` and the other functions of Hermitian matrices."""

import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.fuzz import hermitian
from tests.fuzz.eigen import LAPACK_BOUND
from tests.fuzz.problem import Operand, Problem, epsilon

# Of an eigenvalue and any parameter.
FUNCTIONS = {
    "sqrtmh": np.sqrt,
    "inv_sqrtmh": lambda w: w**-0.5,
    "logmh": np.log,
    "powmh": np.power,
    "expmh": np.exp,
    "project_psd": lambda w: np.maximum(w, 0),
    "funmh": lambda w, t: np.sin(w * t),
}
TAKE_FLOOR = "sqrtmh", "inv_sqrtmh", "logmh", "powmh"


def _spectrum(context, shape, kind, has_negatives):
    """From 1 to 3 in size, and so away from the kinks: zero, and a floor near a half."""
    rng = context.rng
    values = rng.uniform(1, 3, shape) if kind == "spread" else rng.choice([1, 1.5, 3], shape)
    if kind == "clustered":
        values = values + 10.0 ** rng.uniform(-9, -1, shape)
    return values * rng.choice([-1, 1, 1], shape) if has_negatives else values


def draw(context):
    rng, name, dtype = context.rng, context.pick(*FUNCTIONS), context.dtype(*hermitian.DTYPES)
    shape = hermitian.draw_shape(context, {0: 130, 1: 40, 2: 12}[context.order])
    n, real = shape[-1], np.finfo(dtype).dtype
    has_floor, has_sizes = name in TAKE_FLOOR and context.chance(0.3), context.chance(0.25)
    kind = context.pick("spread", "repeated", "clustered")
    sizes, read = hermitian.draw_sizes(context, shape) if has_sizes else (None, n)
    # Near a diagonal matrix, the leading squares' values stay away from the kinks too.
    angle = 0.04 if has_sizes and (has_floor or name == "project_psd") else None

    def make():
        values = _spectrum(context, shape[:-1], kind, has_floor or name not in TAKE_FLOOR)
        noise = hermitian.of_unit_norm(rng, shape, dtype)
        return hermitian.with_spectrum(rng, values, dtype, angle) + noise - hermitian.adjoint(noise)

    def parameter(name, low, high):
        own = context.pick((), shape[:-2])

        def between(low, high):
            return lambda: np.asarray(rng.uniform(low, high, own), real)

        return Operand(name, between(low, high), between(0.2, 0.5) if context.order else None)

    operands = [hermitian.matrices(context, "a", make, dtype, read)]
    if name in ("powmh", "funmh"):
        operands.append(parameter("p", -1.5, 2))
    operands += [parameter("floor", 0.4, 0.6)] * has_floor + [sizes] * has_sizes
    if has_floor and not context.order and context.chance(0.5):
        operands.append(parameter("relative_floor", 0.1, 0.6))
    names = [operand.name for operand in operands]

    def call(a, *arrays, **how):
        given = dict(zip(names[1:], arrays, strict=True))
        if name == "funmh":
            return jgo.funmh(a, lambda w, t: jnp.sin(w * t), given.pop("p"), **given, **how)
        return getattr(jgo, name)(a, **given, **how)

    def answer(a, *arrays):
        given, result = dict(zip(names[1:], arrays, strict=True)), np.zeros_like(a)
        for mask, k in hermitian.squares(shape, given.pop("sizes", None)):
            own = {key: np.broadcast_to(x, shape[:-2])[mask, None] for key, x in given.items()}
            w, v = np.linalg.eigh(hermitian.as_read(a[mask, :k, :k]))
            floor = own.pop("floor", -np.inf)
            if "relative_floor" in own:
                floor = np.maximum(floor, own.pop("relative_floor") * w[..., -1:])
            values = FUNCTIONS[name](np.maximum(w, floor), *own.values())
            result[mask, :k, :k] = (v * values[..., None, :]) @ hermitian.adjoint(v)
        return result

    # The decomposition's error is relative to the largest value, 3, and slopes are about as large.
    rounding = LAPACK_BOUND * n * epsilon(dtype) * 4**context.order
    return Problem(
        name,
        {"spectrum": kind},
        operands,
        call,
        answer,
        [dtype],
        tolerance=rounding + hermitian.DIFFERENCE_ERRORS[context.order],
        scale=3,
        step=hermitian.STEP,
    )
