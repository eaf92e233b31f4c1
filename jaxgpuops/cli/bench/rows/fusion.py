"""The benchmark's rows for `fused_vmap`, beside `jax.vmap` of the same function."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows.row import Function, Row, by, normal

CHECKED_SAMPLES = 2048


def gradient_of(f: Function, operands: Sequence[Any]) -> Function:
    """Of the sum of the sines of the results, so it counts the forward pass too."""

    def loss(*arrays: jax.Array) -> jax.Array:
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*arrays)))  # type: ignore[return-value]

    return jax.grad(loss, [i for i, x in enumerate(operands) if x.dtype.kind == "f"])


def at_full_precision(f: Function) -> Function:
    def call(*operands: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):
            return f(*operands)

    return call


def typical_error(result: Any, exact: Function, operands: Sequence[Any]) -> float:
    """Relative, beside float64 on the CPU. It spares the worst 1 in 20 of the last samples.

    Some random samples are nearly singular, and in those float32 has few digits.
    """

    def last(x: Any) -> np.ndarray:
        return np.asarray(x[-CHECKED_SAMPLES:], np.float64)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(exact)(*map(last, operands)))

    def rows(arrays: Any) -> np.ndarray:
        return np.hstack([x.reshape(len(x), -1) for x in map(last, jax.tree.leaves(arrays))])

    errors = np.linalg.norm(rows(result) - rows(expected), axis=1)
    return float(np.quantile(errors / np.linalg.norm(rows(expected), axis=1), 0.95))


def job_rows(
    name: str, ours: Function, stock: Function, operands: Sequence[Any], forward: bool = True
) -> Iterator[Row]:
    """A function of a batch, and its gradient."""
    stock, name = at_full_precision(stock), f"{name} {by(operands[0].shape)} {operands[0].dtype}"
    given = sum(x.nbytes for x in operands)
    made = sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(jax.eval_shape(stock, *operands)))

    def row(name: str, ours: Function, stock: Function, bytes_moved: int) -> Row:
        def error(result: Any) -> float:
            return typical_error(result, stock, operands)

        return Row(name, ours, operands, error, bytes_moved, {"stock JAX": stock})

    if forward:
        yield row(name, ours, stock, given + made)
    gradients = gradient_of(ours, operands), gradient_of(stock, operands)
    yield row(f"{name}, gradient", *gradients, 3 * given + 4 * made)


def stress(f: jax.Array) -> jax.Array:
    """The Kirchhoff stress of a corotated solid."""
    u, s, vh = jnp.linalg.svd(f)
    volume = s[0] * s[1] * s[2]
    return 2 * (f - u @ vh) @ f.T + volume * (volume - 1) * jnp.eye(3, dtype=f.dtype)


def kalman_update(mean: Any, covariance: Any, h: Any, z: Any) -> tuple[jax.Array, jax.Array]:
    covariance = (covariance + covariance.T) / 2
    seen = h @ covariance
    gain = jnp.linalg.solve(seen @ h.T + jnp.eye(len(z), dtype=z.dtype), seen).T
    return mean + gain @ (z - h @ mean), covariance - gain @ seen


def _squares(batch: int, n: int, seed: int = 0) -> jax.Array:
    root = normal((batch, n, n), "float32", seed)
    return (root[:, :, None] * root[:, None]).sum(-1)


def _stock_eigh(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With our signs, since the sines depend on them."""
    w, v = jnp.linalg.eigh(a)
    largest = jnp.take_along_axis(v, jnp.abs(v).argmax(-2, keepdims=True), -2)
    return w, v * jnp.sign(largest)


def _stock_logm(a: jax.Array) -> jax.Array:
    w, v = jnp.linalg.eigh(a)
    return ((v * jnp.log(w)[..., None, :])[..., None, :] * v[..., None, :, :]).sum(-1)


def fused_rows(batch: int = 2**20) -> Iterator[Row]:
    deformations = [normal((batch, 3, 3), "float32")]
    yield from job_rows("stress", jgo.fused_vmap(stress), jax.vmap(stress), deformations)
    tracks = batch // 2
    mean, h, z = (normal((tracks, *s), "float32", i) for i, s in enumerate([(6,), (3, 6), (3,)], 1))
    updates = jgo.fused_vmap(kalman_update), jax.vmap(kalman_update)
    yield from job_rows("Kalman update", *updates, [mean, _squares(tracks, 6), h, z])
    for n, count in (3, batch), (8, batch // 8):
        matrices = [normal((count, n, n), "float32")]
        yield from job_rows("eigh", jgo.eigh, _stock_eigh, matrices, forward=False)
    definite = _squares(batch, 3) + np.eye(3, dtype=np.float32)[None]
    yield from job_rows("logmh", jgo.logmh, _stock_logm, [definite])
