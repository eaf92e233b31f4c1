"""The kinds of matrix that LAPACK tests its eigensolvers on, and its measures of accuracy."""

import numpy as np

from tests.support.helpers import random

CLOSE_VALUED = "Gram", "Wishart", "graded"


def _tridiagonal(diagonal, beside):
    return np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)


def hard_matrices(n, dtype, rng):
    """A batch of every kind, at unit scale, near overflow and near underflow."""
    info, steps = np.finfo(dtype), np.linspace(0, 1, n)
    eps = float(info.eps)
    noise = rng.standard_normal((n, n))
    if np.dtype(dtype).kind == "c":
        noise = noise + 1j * rng.standard_normal((n, n))
    q, symmetric = np.linalg.qr(noise).Q, noise + noise.conj().T
    spectra = [
        1 - steps * (1 - eps),
        eps**steps,
        np.where(steps == 0, 1, eps),
        np.where(steps == 1, eps, 1),
    ]
    spectra += [spectrum * rng.choice([-1, 1], n) for spectrum in spectra]
    half = -(-n // 2)
    kinds = [
        np.zeros((n, n)),
        np.eye(n),
        *map(np.diag, spectra),
        *((q * spectrum) @ q.conj().T for spectrum in spectra),
        symmetric,
        np.triu(np.tril(symmetric, 2), -2),
        noise @ noise.conj().T,
        _tridiagonal(eps**steps, eps ** steps[1:] / 2),
        _tridiagonal(abs(np.arange(n) - (n - 1) / 2), np.ones(n - 1)),  # Wilkinson's.
        _tridiagonal(
            abs(np.arange(n) % half - (half - 1) / 2),
            np.where(np.arange(1, n) == half, eps**0.5, 1),
        ),
        np.outer(noise[0], noise[0].conj()),
        np.ones((n, n)),
        np.eye(n)[::-1],
        np.minimum.outer(np.arange(n), np.arange(n)) + 1.0,  # Frank's.
        np.eye(n) + (q[:, :3] * [1e3, -2, 1e-3][:n]) @ q[:, :3].conj().T,
        np.diag(np.where(np.arange(n) % 7 == 3, 50, 1)) + eps * symmetric,
        _tridiagonal(eps ** (2 * steps[::-1]), eps ** (2 * steps[:0:-1])),
        _tridiagonal(np.zeros(n), np.ones(n - 1)),
        symmetric * np.outer(*[eps ** (2 * rng.permutation(steps))] * 2),
        np.where(np.add.outer(np.arange(n), np.arange(n)) % 2, 0, symmetric),
    ]
    unit = np.array([a / max(abs(a).max(), eps) for a in kinds])
    unit = (unit + unit.conj().mT) / 2
    scales = 1, float(info.max) / (2 * n), float(info.tiny) / eps
    return np.concatenate([unit * scale for scale in scales]).astype(dtype)


def lapack_measures(a, w, v):
    """The worst residual and the worst loss of orthogonality, in units of n * eps."""
    unit = a.shape[-1] * np.finfo(a.dtype).eps
    # In float64, products add an error near 1 at most. An exact scaling keeps them in range.
    scale = np.ldexp(1.0, -np.frexp(abs(a).max((-2, -1), keepdims=True))[1])
    a, w, v = a * scale, w * scale[..., 0], v.astype(np.promote_types(v.dtype, np.float64))

    def norm(x):
        return abs(x).sum(-2).max(-1)

    residual = norm(a - (v * w[..., None, :]) @ v.conj().mT) / np.where(norm(a) > 0, norm(a), 1)
    return residual.max() / unit, norm(np.eye(a.shape[-1]) - v.conj().mT @ v).max() / unit


def check_accuracy(a, w, v):
    assert (w.dtype, v.dtype) == (a.real.dtype, a.dtype)
    assert all(measure < 20 for measure in lapack_measures(a, w, v))
    assert (w[:, 1:] >= w[:, :-1]).all()
    # An entry that is the largest, up to rounding, is real and positive.
    largest = abs(v) >= abs(v).max(-2, keepdims=True) * (1 - 4 * np.finfo(a.dtype).eps)
    assert (largest & (v.real > 0) & (v.imag == 0)).any(-2).all()


def clustered_matrices(n, dtype, rng):
    """Those whose values are in tight clusters, as they are and then rotated."""
    eps, places = float(np.finfo(dtype).eps), np.arange(n)
    wide = np.promote_types(dtype, np.float64)
    q, features = np.linalg.qr(random(rng, (n, n), wide)).Q, random(rng, (n, n // 8), wide)
    glued = [
        _tridiagonal(abs(places % size - size // 2), np.where(places[1:] % size, 1, glue))
        for size, glue in [(21, eps**0.5), (21, 4 * eps), (3, 1e-3), (101, eps**0.75)]
    ]
    spectra = [places % 2, places * 5 // n - 2, places == 0, 1 + eps * places]
    kinds = [
        *glued,
        q @ glued[0] @ q.conj().T,
        *((q * spectrum) @ q.conj().T for spectrum in spectra),
        features @ features.conj().T,
        _tridiagonal(np.ones(n), np.full(n - 1, eps)),
        _tridiagonal(np.full(n, 2), -np.ones(n - 1)),
    ]
    return np.array([(a + a.conj().T) / 2 for a in kinds]).astype(dtype)


def positive_definite(rng, shape, dtype):
    """With eigenvalues from 0.5 to about 4.5."""
    x = random(rng, shape, np.promote_types(dtype, np.float64))
    x /= np.sqrt((abs(x) ** 2).sum((-2, -1), keepdims=True) / shape[-1])
    return (x @ x.conj().mT + 0.5 * np.eye(shape[-1])).astype(dtype)


def close_valued(rng, n, kind, count):
    """Positive definite, in float64, with gaps that are small beside the largest value."""
    if kind == "graded":
        q = np.linalg.qr(rng.standard_normal((count, n, n))).Q
        return (q * np.geomspace(1, 1e4, n)) @ q.mT
    x = (rng.random if kind == "Gram" else rng.standard_normal)((count, n, 2 * n))
    return x @ x.mT


def positive_and_repeated(rng, dtype):
    q = np.linalg.qr(random(rng, (4, 4), dtype)).Q
    return (q * [0.5, 2, 2, 2]) @ q.conj().T


def ragged(a):
    """The batch with sizes 0, 1, ..., n, 0, ... and NaN outside them; and those sizes."""
    places, sizes = np.arange(a.shape[-1]), np.arange(len(a), dtype=np.int32) % (a.shape[-1] + 1)
    return np.where(np.maximum.outer(places, places) < sizes[:, None, None], a, np.nan), sizes
