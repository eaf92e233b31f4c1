"""The benchmark's rows for growth: ten times the batch, and the largest filters and matrices."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows import convolution, filtering, gaussian, linalg, padding
from jaxgpuops.cli.bench.rows.row import Row

FACTOR = 10


def _alone(row: Row) -> Row:
    return dataclasses.replace(row, name=f"scale: {row.name}", peers={}, baseline=None)


def rows_for_growth(row: Row, batched: Sequence[int] = (0,), sums: bool = False) -> Iterator[Row]:
    """A row, and then the same with `batched` operands repeated. `sums`: over that batch."""
    small = _alone(row)
    yield small

    def error(result: jax.Array | tuple[jax.Array, ...]) -> float:
        last = jax.tree.map(lambda x: x / FACTOR if sums else x[-len(x) // FACTOR :], result)
        return row.error(last)

    yield dataclasses.replace(
        small,
        name=f"{small.name}, {FACTOR} times the batch",
        operands=[
            jnp.concatenate([x] * FACTOR) if i in batched else x for i, x in enumerate(row.operands)
        ],
        error=error,
        bytes_moved=FACTOR * row.bytes_moved,
        products=FACTOR * row.products,
        baseline=("a tenth", small.name),
    )


def _largest_rows() -> Iterator[Row]:
    """These are here for their first calls and their memory."""
    for shape, taps in ((2**20,), (100_000,)), ((1024, 1024), (317, 317)):
        rows = filtering.rows_for_filter(shape, taps, "float32")
        yield from map(_alone, itertools.islice(rows, 3))  # With its two gradients.
    row = next(linalg.rows_for_matrices(1024, 8, "complex128"))
    kernel = functools.partial(jgo.eigh, implementation="pallas")
    yield dataclasses.replace(row, name=f"scale: {row.name}, pallas", ours=kernel)


def scale_rows() -> Iterator[Row]:
    yield from rows_for_growth(next(filtering.rows_for_filter(filtering.IMAGES, (7, 7), "float32")))
    yield from rows_for_growth(gaussian.gaussian_row(filtering.IMAGES, 2, (1, 2)))
    for layer in [
        convolution.Layer((128, 56, 56, 96), (7, 7)),
        convolution.Layer((128, 28, 28, 128), (3, 3), width=128, outputs=128),
    ]:
        forward, _, weight_gradient = convolution.rows_for_layer(layer)
        yield from rows_for_growth(forward, batched=(0, 2))
        yield from rows_for_growth(weight_gradient, batched=(0, 2), sums=True)
    for n, batch in (3, 2**20), (32, 2**14):
        yield from rows_for_growth(next(linalg.rows_for_matrices(n, batch, "float32")))
    yield from rows_for_growth(padding.ragged_row(), batched=(0, 1))
    yield from _largest_rows()
