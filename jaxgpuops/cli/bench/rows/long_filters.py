"""The benchmark's rows for long filters under `method="auto"`, and for sparse stencils."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
from jax import lax

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows.filtering import IMAGES, VOLUME
from jaxgpuops.cli.bench.rows.row import Function, Row, by, normal, relative_error

Shape = tuple[int, ...]

# The data's shape, the filter's, and their type.
PROBLEMS = [
    (IMAGES, (31, 31), "float32"),
    (IMAGES, (63, 63), "float32"),
    ((15, 2047, 2101), (45, 51), "float32"),
    (IMAGES, (31, 31), "bfloat16"),
    (IMAGES, (31, 31), "float64"),
    ((4096, 64, 64), (33, 33), "float32"),
    ((16, 2**20), (4097,), "float32"),
    ((2, 256, 256, 256), (15, 15, 15), "float32"),
]
STEPS = 16

_same = functools.partial(jgo.convolve, mode="same", method="auto")
_periodic = functools.partial(_same, boundary="wrap")


def _row(name: str, ours: Function, peer: Mapping[str, Function], *operands: jax.Array) -> Row:
    """The error is from the peer in float64."""
    (stock,) = peer.values()

    def error(result: jax.Array) -> float:
        expected = jax.jit(stock)(*(x.astype(np.float64) for x in operands))
        return max(map(relative_error, *map(jax.tree.leaves, (result, expected))))

    arrays = jax.tree.leaves([operands, jax.eval_shape(ours, *operands)])
    moved = sum(x.size * x.dtype.itemsize for x in arrays)
    return Row(name, ours, operands, error, moved, peer)


def _with_gradients(
    name: str, ours: Function, peer: Mapping[str, Function], *operands: jax.Array
) -> Iterator[Row]:
    """Each backward pass is from a given cotangent, and is compared with the forward pass."""
    yield _row(name, ours, peer, *operands)
    cotangent = normal(jax.eval_shape(ours, *operands).shape, operands[0].dtype.name, 2)

    def backward(f: Function, operand: int) -> Function:
        return lambda y, *operands: jax.vjp(f, *operands)[1](y)[operand]

    for i, operand in enumerate(["x", "kernel"][: len(operands)]):
        stock = {label: backward(f, i) for label, f in peer.items()}
        row = _row(f"{name}, gradient in {operand}", backward(ours, i), stock, cotangent, *operands)
        moved = sum(x.nbytes for x in (cotangent, *operands))
        yield dataclasses.replace(row, bytes_moved=moved, peers={}, baseline=("our forward", name))


def _fftconvolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    wide = jnp.promote_types(x.dtype, np.float32)
    pair = x.astype(wide), kernel[None].astype(wide)
    return jax.scipy.signal.fftconvolve(*pair, "same", tuple(range(1, x.ndim))).astype(x.dtype)


def _causal(x: jax.Array, filters: jax.Array) -> jax.Array:
    each = jax.vmap(functools.partial(jgo.convolve, method="auto"), (1, 0), 1)
    return each(x, filters)[..., : x.shape[-1]]


def _causal_by_rfft(x: jax.Array, filters: jax.Array) -> jax.Array:
    length = 2 * x.shape[-1]
    product = jnp.fft.rfft(x, length) * jnp.fft.rfft(filters, length)[None]
    return jnp.fft.irfft(product, length)[..., : x.shape[-1]]


def _periodic_filter(kernel: jax.Array, shape: Shape) -> Function:
    padded = jnp.pad(kernel, [(0, n - k) for n, k in zip(shape, kernel.shape, strict=True)])
    spectrum = jnp.fft.rfft2(jnp.roll(padded, [-(k // 2) for k in kernel.shape], (0, 1)))
    return lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * spectrum[None], shape)


def _simulation(step_for: Function) -> Function:
    """Both gradients of the sum of the sines of the last state. step_for(x, kernel) is a step."""

    def loss(x: jax.Array, kernel: jax.Array) -> jax.Array:
        step = step_for(x, kernel / kernel.size**0.5)  # So that the state keeps its size.
        return jnp.sin(lax.scan(lambda x, _: (jnp.tanh(step(x)), None), x, length=STEPS)[0]).sum()

    return jax.grad(loss, (0, 1))


def rows_for_filter(shape: Shape, taps: Shape, dtype: str) -> Iterator[Row]:
    name, peer = f"convolve {by(shape)} by {by(taps)} {dtype}", {"fftconvolve": _fftconvolve}
    return _with_gradients(name, _same, peer, normal(shape, dtype), normal(taps, dtype, 1))


def long_rows() -> Iterator[Row]:
    for problem in PROBLEMS:
        yield from rows_for_filter(*problem)

    x, filters = normal((8, 768, 8192), "float32"), normal((768, 8192), "float32", 1)
    name = f"causal convolve {by(x.shape)} by {by(filters.shape)} float32"
    yield from _with_gradients(name, _causal, {"rfft": _causal_by_rfft}, x, filters)

    x, kernel = normal((256, 512, 512), "float32"), normal((27, 27), "float32", 1)
    name = f"periodic convolve {by(x.shape)} by {by(kernel.shape)} float32"
    peer = {"rfft": lambda x, kernel: _periodic_filter(kernel, x.shape[1:])(x)}
    yield from _with_gradients(name, _periodic, peer, x, kernel)

    x = normal((16, 512, 512), "float32")
    yield _row(
        f"{STEPS} periodic steps of {by(x.shape)} by {by(kernel.shape)} float32 with gradients",
        _simulation(lambda _, kernel: lambda x: _periodic(x, kernel)),
        {"rfft": _simulation(lambda x, kernel: _periodic_filter(kernel, x.shape[1:]))},
        x,
        kernel,
    )


def _star(radius: int, weights: Sequence[float]) -> np.ndarray:
    """The weights lie along the three axes through the centre."""
    distances = abs(np.indices([2 * radius + 1] * 3) - radius)
    box = np.zeros(distances.shape[1:], np.float32)
    box[(distances > 0).sum(0) <= 1] = weights
    return box


def _slices(weights: np.ndarray, mode: str, x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, len(weights) // 2, mode)
    terms = (
        weights[tap] * lax.dynamic_slice(padded, tap, x.shape)
        for tap in zip(*np.nonzero(weights), strict=True)
    )
    return functools.reduce(jnp.add, terms)


def stencil_rows() -> Iterator[Row]:
    x, star = normal(VOLUME, "float32"), _star(4, np.random.default_rng(0).normal(size=25).tolist())
    yield from _with_gradients(
        f"ndimage.correlate {by(x.shape)} by a star of 25 in 9x9x9 float32",
        functools.partial(jgo.ndimage.correlate, weights=star),
        {"slices": functools.partial(_slices, star, "symmetric")},
        x,
    )
    yield from _with_gradients(
        f"periodic ndimage.laplace {by(x.shape)} float32",
        functools.partial(jgo.ndimage.laplace, mode="wrap"),
        {"slices": functools.partial(_slices, _star(1, [1, 1, 1, -6, 1, 1, 1]), "wrap")},
        x,
    )
