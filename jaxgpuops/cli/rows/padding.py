"""The benchmark's rows for padding."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops.cli.rows.row import Row, by, normal


def padding_rows() -> Iterator[Row]:
    rows, positions, depth = shape = 256, 2048, 512
    x = normal(shape, "bfloat16")
    lengths = np.random.default_rng(0).integers(positions // 2, positions + 1, rows, np.int32)
    steps = np.arange(positions, dtype=np.int32)

    def where(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return jnp.where(steps[None, :, None] < lengths[:, None, None], x, 0)

    def scatter(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return x.at[np.arange(rows, dtype=np.int32)[:, None], lengths[:, None] + steps[None]].set(
            0, mode="drop"
        )

    yield Row(
        f"mask_padding {by(shape)} bfloat16",
        jgo.mask_padding,
        [x, jnp.asarray(lengths)],
        lambda result: float((result != where(x, jnp.asarray(lengths))).any()),
        bytes_moved=int((positions - lengths).sum()) * depth * x.dtype.itemsize,
        target=5,
        peers={"where": where, ".at[].set": scatter},
        in_place=True,
    )
