"""The kinds of matrix that LAPACK tests its eigensolvers on, and its measures of accuracy."""

import numpy as np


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
    ]
    unit = np.array([a / max(abs(a).max(), eps) for a in kinds])
    unit = (unit + unit.conj().mT) / 2
    scales = 1, float(info.max) / (2 * n), float(info.tiny) / eps
    return np.concatenate([unit * scale for scale in scales]).astype(dtype)


def lapack_measures(a, w, v):
    """The worst residual and the worst loss of orthogonality, in units of n * eps."""
    unit = a.shape[-1] * np.finfo(a.dtype).eps
    a, w, v = (x.astype(np.clongdouble) for x in (a, w, v))

    def norm(x):
        return abs(x).sum(-2).max(-1)

    residual = norm(a - (v * w[..., None, :]) @ v.conj().mT) / np.where(norm(a) > 0, norm(a), 1)
    return residual.max() / unit, norm(np.eye(a.shape[-1]) - v.conj().mT @ v).max() / unit
