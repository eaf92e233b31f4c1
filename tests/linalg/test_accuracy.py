"""The factorisations on hard matrices, by LAPACK's measures, on both sides of each size class."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg

from jaxgpuops import linalg
from jaxgpuops.linalg import kernels
from tests.support import factorisations as hard
from tests.support.factorisations import BOUND, widened
from tests.support.helpers import random, run
from tests.support.matrices import positive_definite

pytestmark = pytest.mark.usefixtures("x64")

TYPES = "float32", "float64", "complex64", "complex128"
# Where a crew changes its size or gets a second warp, or its arrays leave shared memory.
CREW_ORDERS = {
    "float32": (16, 17, 32, 33, 64, 65, 128),
    "float64": (17, 65, 128),
    "complex64": (16, 33, 97),
    "complex128": (13, 66, 128),
}
OBLONG = [(25, 6), (200, 9), (256, 32), (9, 200), (14, 31), (3000, 2), (1, 700), (100, 70)]


def cases(name, oblong=False, sides=(), also=(), **params):
    """Tiny matrices, the last that a thread takes and the next, and then crews'."""

    def suits_thread(n, dtype):
        shapes = [(n, n), *((n, k or n) for k in sides)]
        return kernels.suits_thread(name, *(np.empty(x, dtype) for x in shapes), **params)

    found = [(dtype, n, n) for dtype, n in also]
    for dtype in TYPES:
        past = next(n for n in itertools.count(1) if not suits_thread(n, dtype))
        found += [(dtype, n, n) for n in sorted({3, past - 1, past, *CREW_ORDERS[dtype]})]
    if oblong:
        found += [("float32", *shape) for shape in [(5, 3), (2, 7), *OBLONG]]
        found += [(dtype, *shape) for dtype in TYPES[1:] for shape in [(70, 9), (11, 18)]]
    ids = [f"{dtype}-{m}x{n}" for dtype, m, n in found]
    return pytest.mark.parametrize(("dtype", "m", "n"), found, ids=ids)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def call(kernel_implementation):
    return lambda f, *operands, **how: run(
        f, *operands, implementation=kernel_implementation, **how
    )


@pytest.fixture
def rectangles(kernel_implementation, rng, dtype, m, n):
    """The interpreter takes a sample of the larger ones."""
    a = hard.hard_rectangles(m, n, dtype, rng)
    return a if kernel_implementation == "pallas" else a[:: 1 + max(m, n) // 12]


@pytest.mark.quick("interpret-float32-17x17")
@cases("cholesky")
def test_cholesky(call, rng, dtype, m, n):
    a = hard.hard_definite(n, dtype, rng)
    factor = call(linalg.cholesky, a)
    assert not np.triu(factor, 1).any() and (np.diagonal(factor, 0, -2, -1).real > 0).all()
    assert not np.diagonal(factor, 0, -2, -1).imag.any()
    assert hard.residual(a, factor, factor.conj().mT) < BOUND


@pytest.mark.quick("interpret-float32-17x17")
@cases("solve", sides=[1])
def test_solve(call, rng, dtype, m, n):
    a = hard.hard_regular(n, dtype, rng)
    b = random(rng, (len(a), n, 1), dtype)
    assert hard.solver_residual(a, call(linalg.solve, a, b), b) < BOUND


@pytest.mark.exhaustive
@cases("solve", sides=[3])
def test_positive_solve(call, rng, dtype, m, n):
    a = hard.hard_definite(n, dtype, rng)
    b = random(rng, (len(a), n, 3), dtype)
    assert hard.solver_residual(a, call(linalg.solve, a, b, assume_a="pos"), b) < BOUND


# An inverse fills a thread's registers before it reaches the limits in `kernels`.
@pytest.mark.exhaustive
@cases("solve", also=[("float32", 12), ("float32", 13), ("complex128", 6)])
def test_inv(call, rng, dtype, m, n):
    a = hard.hard_regular(n, dtype, rng)
    assert hard.solver_residual(a, call(linalg.inv, a), np.eye(n)) < BOUND


@pytest.mark.quick("interpret-float32-17x17")
@cases("determinant")
def test_slogdet(call, rng, dtype, m, n):
    a = hard.hard_regular(n, dtype, rng)
    (sign, logarithm), exact = call(linalg.slogdet, a), np.linalg.slogdet(widened(a))
    eps, condition = np.finfo(dtype).eps, np.linalg.cond(a * hard.shrink(a), 1).real
    assert (abs(sign - exact.sign) < BOUND * n * eps * condition).all()
    assert (abs(sign - exact.sign) < 0.5).all()
    error = abs(logarithm - exact.logabsdet)
    assert (error < BOUND * eps * (n * condition + abs(exact.logabsdet))).all()


@pytest.mark.quick("interpret-float32-25x6")
@cases("qr", oblong=True, mode="reduced")
def test_qr(call, rectangles):
    q, r = call(linalg.qr, rectangles)
    diagonal = np.diagonal(r, 0, -2, -1)
    assert not np.tril(r, -1).any() and not diagonal.imag.any() and (diagonal.real >= 0).all()
    assert hard.loss_of_orthogonality(q) < BOUND and hard.residual(rectangles, q, r) < BOUND


def check_values(a, s):
    exact = np.linalg.svd(a * hard.shrink(a), compute_uv=False)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    error = abs(s * hard.shrink(a)[..., 0] - exact)
    assert (error <= BOUND * max(a.shape[-2:]) * np.finfo(a.dtype).eps * exact[..., :1]).all()


@pytest.mark.quick("interpret-float32-16x16")
@cases("svd", oblong=True, full_matrices=False)
def test_svd(call, rectangles):
    u, s, vh = call(linalg.svd, rectangles, full_matrices=False)
    check_values(rectangles, s)
    assert max(map(hard.loss_of_orthogonality, (u, vh.mT))) < BOUND
    assert hard.residual(rectangles, u, widened(s)[..., None] * vh) < BOUND
    is_pivot = (abs(vh) >= abs(vh).max(-1, keepdims=True) * (1 - 1e-5)) & (vh.imag == 0)
    assert (is_pivot & (vh.real > 0)).any(-1).all()


@pytest.mark.exhaustive
@cases("svd", oblong=True, full_matrices=False)
def test_svdvals(call, rectangles):
    check_values(rectangles, call(linalg.svdvals, rectangles))


@pytest.mark.exhaustive
@cases("polar", oblong=True, side="right")
def test_polar(call, rectangles, m, n):
    u, p = call(linalg.polar, rectangles, side="right" if m >= n else "left")
    a, u, p = (x if m >= n else x.conj().mT for x in (rectangles, u, p))
    assert hard.loss_of_orthogonality(u) < BOUND and hard.residual(a, u, p) < BOUND
    least = np.linalg.eigvalsh(p * hard.shrink(a)).min()
    assert least > -BOUND * max(m, n) * np.finfo(a.dtype).eps


@pytest.mark.quick("interpret-float32-14x31")
@cases("lstsq", oblong=True, sides=[2, 1])
def test_lstsq_and_pinv_at_full_and_at_half_rank(call, rng, dtype, m, n):
    short, wide = min(m, n), np.promote_types(dtype, np.float64)
    left, right = (np.linalg.qr(random(rng, (3, side, short), wide)).Q for side in (m, n))
    spectra = np.linspace(1, 0.1, short) * (np.arange(short) < [[short], [-(-short // 2)], [0]])
    a = (left * spectra[:, None]) @ right.mT
    a = np.concatenate([a, a * 2.0**90, a * 2.0**-90]).astype(dtype)
    b, inverse = random(rng, (len(a), m, 2), dtype), np.linalg.pinv(widened(a), rtol=1e-3)
    x, residuals, rank, s = call(linalg.lstsq, a, b, rcond=1e-3)
    check_values(a, s)
    bound = BOUND * max(m, n) * np.finfo(dtype).eps
    assert rank.tolist() == [short, -(-short // 2), 0] * 3
    assert (hard.norm(x - inverse @ b) <= bound * hard.norm(inverse) * hard.norm(b)).all()
    exact = (abs(a @ inverse @ b - b) ** 2).sum(-2)
    assert (abs(residuals - exact) <= bound * (abs(b) ** 2).sum(-2)).all()
    error = hard.norm(call(linalg.pinv, a, rtol=1e-3) - inverse)
    assert (error <= 10 * bound * hard.norm(inverse)).all()  # The condition number is 10.


@pytest.mark.quick("interpret-float32-17x17")
@cases("generalised_eigh", sides=[0])
def test_generalised_eigh(call, rng, dtype, m, n):
    a, b = random(rng, (5, n, n), dtype), positive_definite(rng, (5, n, n), dtype)
    w, v = jax.tree.map(widened, call(lambda a, b, **how: linalg.eigh(a, b=b, **how), a, b))
    a, b = ((widened(x) + x.conj().mT) / 2 for x in (a, b))
    bound = BOUND * n * np.finfo(dtype).eps
    exact = np.array([scipy.linalg.eigvalsh(*pair) for pair in zip(a, b, strict=True)])
    assert abs(w - exact).max() < bound * abs(exact).max()
    assert hard.norm(v.conj().mT @ b @ v - np.eye(n)).max() < bound
    assert (hard.norm(a @ v - b @ v * w[:, None]) < bound * hard.norm(a) * hard.norm(v)).all()
    pivots = np.take_along_axis(v, abs(v).argmax(-2, keepdims=True), -2)
    assert (pivots.real > 0).all() and not pivots.imag.any()
