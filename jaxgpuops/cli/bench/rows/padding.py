"""The benchmark's rows for padding."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows.row import Row, by, normal
from pallas_kernels import team


def blocked_row(block: int, shape: tuple[int, ...], dtype: str) -> Row:
    """For channels in blocks of `block`, which are a whole number of sectors."""
    layout = jgo.BlockedLayout(f"nChw{block}c", shape)
    y, live = normal(layout.physical_shape, dtype), shape[1] % block
    is_live = np.arange(layout.padded_shape[1]).reshape(1, -1, 1, 1, block) < shape[1]

    def where(y: jax.Array) -> jax.Array:
        return jnp.where(is_live, y, 0)

    # Each sector with padding is written, and one that also holds data is read first.
    whole, part = divmod((block - live) * y.itemsize, team.SECTOR_BYTES)
    return Row(
        f"zero_pad {layout.tag} {by(shape)} {dtype}",
        lambda y: jgo.zero_pad(y, layout),
        [y],
        lambda result: float((result != where(y)).any()),
        bytes_moved=y[:, -1, ..., 0].size * (whole + 2 * bool(part)) * team.SECTOR_BYTES,
        peers={"where": where, ".at[].set": lambda y: y.at[:, -1, ..., live:].set(0)},
        in_place=True,
        exact=True,
    )


def padding_rows() -> Iterator[Row]:
    yield blocked_row(16, (1024, 3, 112, 112), "float32")
    yield blocked_row(16, (64, 250, 112, 112), "float32")
    yield blocked_row(16, (64, 248, 112, 112), "float32")
    yield blocked_row(32, (1024, 3, 112, 112), "int8")
    yield ragged_row()


def ragged_row() -> Row:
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

    return Row(
        f"mask_padding {by(shape)} bfloat16",
        jgo.mask_padding,
        [x, jnp.asarray(lengths)],
        lambda result: float((result != where(x, jnp.asarray(lengths))).any()),
        bytes_moved=int((positions - lengths).sum()) * depth * x.dtype.itemsize,
        peers={"where": where, ".at[].set": scatter},
        in_place=True,
        exact=True,
    )
