"""`svd`, `svdvals`, `polar`, `pinv` and `lstsq`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops import linalg
from tests.fuzz import compare, hermitian, rectangles
from tests.fuzz.hermitian import adjoint
from tests.fuzz.problem import Operand, epsilon, widen
from tests.fuzz.rectangles import ORACLE_ERROR, measure
from tests.support import factorisations
from tests.support.matrices import hard_matrices


def _decompose(a, proper=False, full_matrices=False):
    """In float64, with each right vector's largest entry real and positive."""
    u, s, vh = np.linalg.svd(a, full_matrices)
    k = s.shape[-1]
    phases = np.sign(np.take_along_axis(vh, abs(vh).argmax(-1, keepdims=True), -1))[..., :k, :]
    u[..., :k], vh[..., :k, :] = u[..., :k] * phases.mT, vh[..., :k, :] * phases.conj()
    if proper:
        left, right = (np.sign(np.linalg.det(x))[..., None] for x in (u, vh))
        u[..., -1] *= left
        vh[..., -1, :] *= right
        s[..., -1:] *= left * right
    return u, s, vh


def _with_values(rng, values, shape, dtype, is_hermitian, near_axes=False):
    if not is_hermitian:
        return rectangles.with_values(rng, values, shape, dtype, near_axes)
    signed, noise = values * rng.choice([-1, 1], values.shape), rectangles.noise(rng, shape, dtype)
    a = hermitian.with_spectrum(rng, signed, dtype, 0.4 if near_axes else None)
    return a + (noise - adjoint(noise)) * values.max(-1)[..., None, None] / 4


def _draw_form(context, dtype, has_square_factor):
    """The shape, and whether the factors are rotations."""
    shape = rectangles.draw_shape(context, dtype, context.chance(0.45), has_square_factor)
    return shape, shape[-2] == shape[-1] and dtype.kind == "f" and context.chance(0.5)


def _check_values(what, a, s, proper, wanted=slice(None)):
    shrink = factorisations.shrink(a)
    exact = _decompose(widen(a) * shrink, proper)[1]
    allowed = (rectangles.allowed_error(a) + ORACLE_ERROR) * abs(exact[..., :1])
    compare.within(what, s * shrink[..., 0], exact[..., wanted], allowed)


def _check_rotation(what, q):
    compare.within(f"the sign of {what}'s determinant", np.sign(np.linalg.det(widen(q))), 1, 0)


def _check_vectors(a, u, s, vh, proper, has_last):
    """Repeated values leave their vectors open, so these are held to the equations alone."""
    for name, q in ("U", u), ("V", adjoint(vh)):
        loss = factorisations.norm(adjoint(widen(q)) @ q - np.eye(q.shape[-1])).max()
        compare.within(f"{name}'s loss of orthogonality", loss, 0, rectangles.allowed_error(a))
        if proper and q.shape[-2] == q.shape[-1]:
            _check_rotation(name, q)
    k, shrink = s.shape[-1], factorisations.shrink(a)
    u, vh = u[..., :k], vh[..., :k, :]
    if k == min(a.shape[-2:]):
        measure("the residual", factorisations.residual(a, u, widen(s)[..., None] * vh))
    shrunk = widen(a) * shrink
    allowed = rectangles.allowed_error(a) * np.linalg.matrix_norm(shrunk, keepdims=True)
    compare.within("A V", shrunk @ adjoint(vh), u * (s[..., None, :] * shrink), allowed)
    signed = vh[..., : k - (proper and has_last), :]
    largest = abs(signed).max(-1)
    allowed = 8 * epsilon(a.dtype) * largest
    compare.within("a vector's largest entry", signed.real.max(-1), largest, allowed)


def _svd(context, name, dtype):
    rng, has_vectors = context.rng, name == "svd" and context.chance(0.85)
    is_full = has_vectors and context.chance(0.4)
    shape, proper = _draw_form(context, dtype, is_full)
    (m, n), k = shape[-2:], min(shape[-2:])
    is_hermitian = name == "svd" and m == n and context.chance(0.25)
    options, wanted = {"proper": proper}, slice(0, k)
    if name == "svd":
        options |= {"full_matrices": is_full, "compute_uv": has_vectors, "hermitian": is_hermitian}
        if not is_full and context.chance(0.25):
            options["subset_by_index"] = tuple(sorted(rng.choice(k + 1, 2, False).tolist()))
            wanted = slice(*options["subset_by_index"])
    if context.chance(0.15):  # It is under every gap of the matrices that get derivatives.
        options["repeated_within"] = context.pick(0, 1e-5)
    kinds = ["separated"] if context.order else ["spread", "repeated", "clustered", "hard", "hard"]
    kind, flaw = context.pick(*kinds), rectangles.draw_flaw(context)

    def make():
        if kind == "separated":
            values = np.broadcast_to(np.linspace(1, 3, k), (*shape[:-2], k))
            return _with_values(rng, values, shape, dtype, is_hermitian, near_axes=True)
        values = rectangles.spectrum(rng, shape, context.pick(3, 1e3, 1e9), kind)
        return _with_values(rng, values, shape, dtype, is_hermitian)

    def read(a):
        return rectangles.hermitian_part(a) if is_hermitian else a

    def with_derivatives(u, s, vh):
        return (u[..., :k], s, vh[..., :k, :]) if context.order else (u, s, vh)

    def call(a, **how):
        results = getattr(linalg, name)(a, **options, **how)
        return with_derivatives(*results) if has_vectors else results

    def answer(a):
        u, s, vh = rectangles.or_nan(lambda a: _decompose(a, proper, is_full), read(a))
        if is_full:
            return with_derivatives(u, s, vh)
        return (
            (u[..., wanted], s[..., wanted], vh[..., wanted, :]) if has_vectors else s[..., wanted]
        )

    def check(a, *results):
        s = results[1 if has_vectors else 0]
        _check_values("a value", a, s, proper, wanted)
        compare.require((np.diff(abs(s)) <= 0).all(), "the values don't descend")
        if has_vectors:
            _check_vectors(a, *results, proper, wanted.stop == k)

    if kind == "hard" and is_hermitian:
        make = rectangles.any_of(rng, hard_matrices(n, dtype, rng), shape)
    elif kind == "hard":
        make = rectangles.any_of(rng, factorisations.hard_rectangles(m, n, dtype, rng), shape)
    real = np.finfo(dtype).dtype
    return rectangles.problem(
        context,
        name,
        options | {"matrices": kind, "flaw": flaw},
        [rectangles.matrices(context, "a", make, dtype, flaw)],
        call,
        answer,
        [dtype, real, dtype] if has_vectors else [real],
        shape=shape,
        growth=k + 1,  # A vector's error is the matrix's over the gap.
        verify=None if context.order else rectangles.by_equations(check, read),
    )


def _polar(context, _, dtype):
    rng, (shape, proper) = context.rng, _draw_form(context, dtype, has_square_factor=True)
    (m, n), condition = shape[-2:], rectangles.draw_condition(context)
    options = {"side": context.pick("right", "left"), "method": context.pick("qdwh", "svd")}
    kind = context.pick("spread", "repeated", "clustered", *["hard"] * 2 * (not context.order))
    flaw, is_right = rectangles.draw_flaw(context), options["side"] == "right"
    # `U Vh` is the same factor, and keeps the promise of `repeated_within`.
    by_svd = kind == "repeated" and context.order == 1 and context.chance(0.5)

    def make():
        values = rectangles.spectrum(rng, shape, condition, kind)
        if proper:  # An inverted matrix has one nearest rotation only if this value is simple.
            values[..., 0] = rng.choice([0, 0.3], shape[:-2])
        return rectangles.with_values(rng, values, shape, dtype)

    def call(a, **how):
        if not by_svd:
            return linalg.polar(a, **options, proper=proper, **how)
        u, _, vh = linalg.svd(a, False, proper=proper, repeated_within=1e-3, **how)
        return jnp.matmul(u, vh, precision="highest")

    def factors(a):
        u, s, vh = _decompose(a, proper)
        basis = adjoint(vh) if is_right else u
        return (u @ vh, (basis * s[..., None, :]) @ adjoint(basis))[: 1 if by_svd else 2]

    def check(a, u, p):
        compare.within("P's adjoint", adjoint(p), p, 0)
        both = (a, u) if is_right else (adjoint(a), adjoint(u))
        measure("the residual", factorisations.residual(*both, p))
        measure("orthogonality", factorisations.loss_of_orthogonality(u if m >= n else adjoint(u)))
        values = np.linalg.eigvalsh(widen(p))[..., ::-1][..., : min(m, n)]
        _check_values("an eigenvalue of P", a, values, proper)
        if proper:
            _check_rotation("U", u)

    if kind == "hard":
        make = rectangles.any_of(rng, factorisations.hard_rectangles(m, n, dtype, rng), shape)
    return rectangles.problem(
        context,
        "svd for U Vh" if by_svd else "polar",
        options | {"proper": proper, "matrices": kind, "condition": condition, "flaw": flaw},
        [rectangles.matrices(context, "a", make, dtype, flaw)],
        call,
        lambda a: rectangles.or_nan(factors, a),
        [dtype] * (1 if by_svd else 2),
        shape=shape,
        growth=condition,
        verify=rectangles.by_equations(check) if kind == "hard" else None,
    )


def _ranked(context, shape, dtype, is_hermitian=False):
    """Operands `a` and perhaps a cutoff, which is far from every value; and a description.

    The values are from 1 to 3 with a largest of 3, but for some that are 0.1 or zero.
    """
    rng, k = context.rng, min(shape[-2:])
    kind = context.pick("spread", "repeated", "clustered")
    # Differences leave the matrices of one rank, which changes a second derivative.
    small = context.pick((), *[(0,), (0, 0.1)][: 2 - context.order])
    flaw = rectangles.draw_flaw(context)

    def make():
        values = rectangles.spectrum(rng, shape, 3, kind)
        if small:
            is_small = np.arange(k) >= rng.integers(1, k + 1, (*shape[:-2], 1))
            values = np.where(is_small, rng.choice(small, values.shape), values)
        values[..., 0] = 3
        return _with_values(rng, values, shape, dtype, is_hermitian)

    operands = [rectangles.matrices(context, "a", make, dtype, flaw)]
    if small or context.chance(0.3):
        own, real = context.pick((), shape[:-2]), np.finfo(dtype).dtype
        operands.append(Operand("cutoff", lambda: np.asarray(rng.choice([0.01, 0.1], own), real)))
    # A call scales `a` by this power of two, and its results back.
    exponent = 0 if context.order else context.pick(0, int(rng.integers(-60, 61)))
    return operands, {"matrices": kind, "small values": small, "exponent": exponent, "flaw": flaw}


def _pinv(context, _, dtype):
    shape = rectangles.draw_shape(context, dtype, context.chance(0.3))
    is_hermitian = shape[-2] == shape[-1] and context.chance(0.4)
    operands, drawn = _ranked(context, shape, dtype, is_hermitian)
    keyword, factor = context.pick("rtol", "rcond"), 2.0 ** drawn["exponent"]

    def call(a, cutoff=None, **how):
        return linalg.pinv(a * factor, hermitian=is_hermitian, **{keyword: cutoff}, **how) * factor

    def answer(a, cutoff=0):
        a = rectangles.hermitian_part(a) if is_hermitian else a
        return rectangles.or_nan(lambda a: [np.linalg.pinv(a, cutoff)], a)

    return rectangles.problem(
        context,
        "pinv",
        {"hermitian": is_hermitian} | drawn,
        operands,
        call,
        answer,
        [dtype],
        shape=shape,
        growth=3 / min(filter(None, drawn["small values"]), default=1),
    )


def _lstsq(context, _, dtype):
    shape = rectangles.draw_shape(context, dtype, context.chance(0.2))
    (a, *cutoff), drawn = _ranked(context, rectangles.shared(context, shape), dtype)
    b, is_vector = rectangles.right_sides(context, shape, dtype)
    factor, real = 2.0 ** drawn["exponent"], np.finfo(dtype).dtype
    default = None if cutoff else context.pick(None, -1)
    # The ranks have no derivative, and nor have values that cross or are zero.
    count, rows = 2 if context.order else 4, shape[-2]

    def call(a, b, cutoff=default, **how):
        x, residuals, rank, s = linalg.lstsq(a * factor, b, cutoff, **how)
        return (x * factor, residuals / rows, rank, s / factor)[:count]

    def answer(a, b, cutoff=0):
        b, cutoff = b[:, None] if is_vector else b, np.asarray(cutoff)
        a = np.broadcast_to(a, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *shape[-2:]))

        def solved(a):
            x, s = np.linalg.pinv(a, cutoff) @ b, np.linalg.svdvals(a)
            rank = (s > cutoff[..., None] * s[..., :1]).sum(-1)
            return x[..., 0] if is_vector else x, (abs(b - a @ x) ** 2).mean(-2), rank, s

        x, residuals, rank, s = rectangles.or_nan(solved, a)
        return (x, residuals, np.nan_to_num(rank), s)[:count]

    # The residual adds a second factor of the condition number.
    condition = 3 / min(filter(None, drawn["small values"]), default=1)
    return rectangles.problem(
        context,
        "lstsq",
        {"rcond": default} | drawn,
        [a, b, *cutoff],
        call,
        answer,
        [dtype, real, jax.dtypes.canonicalize_dtype(int), real][:count],
        shape=shape,
        growth=condition**2 / 3,
    )


# Each function's case, and its share.
FUNCTIONS = {
    "svd": (_svd, 5),
    "svdvals": (_svd, 1),
    "polar": (_polar, 3),
    "pinv": (_pinv, 2),
    "lstsq": (_lstsq, 3),
}


def draw(context):
    name = context.pick(*(name for name, (_, share) in FUNCTIONS.items() for _ in range(share)))
    return FUNCTIONS[name][0](context, name, context.dtype(*hermitian.DTYPES))
