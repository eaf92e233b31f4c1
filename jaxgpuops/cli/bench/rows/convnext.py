"""The benchmark's rows for a whole training step, so that what XLA adds around a kernel counts."""

import functools
from collections.abc import Iterator

import jax
from jax import lax

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows.row import Function, Row, by, normal, relative_error

Parameters = dict[str, jax.Array]


def _block(convolution: Function, p: Parameters, x: jax.Array) -> jax.Array:
    """As Flax computes it, with HWIO weights."""
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": x.shape[-1]}
    y = convolution(x, p["filter"], (1, 1), "SAME", **layout) + p["bias"]
    y = jax.nn.standardize(y.astype("float32")).astype(x.dtype) * p["scale"] + p["shift"]
    return x + jax.nn.gelu(y @ p["up"] + p["up bias"]) @ p["down"] + p["down bias"]


def training_step(
    block: Function, x: jax.Array, parameters: Parameters, *others: jax.Array
) -> tuple[jax.Array, Parameters]:
    """The gradient for the block before this one, and the parameters after a step of descent."""

    def in_type_of_data(parameters: Parameters, x: jax.Array) -> jax.Array:
        return block({name: p.astype(x.dtype) for name, p in parameters.items()}, x, *others)

    y, transpose = jax.vjp(in_type_of_data, parameters, x)
    gradients, x_gradient = transpose(y)
    return x_gradient, jax.tree.map(lambda p, g: p - 1e-6 * g, parameters, gradients)


def step_row(shape: tuple[int, ...], dtype: str) -> Row:
    c = shape[-1]
    shapes = {"filter": (7, 7, 1, c), "up": (c, 4 * c), "down": (4 * c, c)}
    shapes |= dict.fromkeys(["bias", "scale", "shift", "down bias"], (1, 1, 1, c))
    shapes["up bias"] = 1, 1, 1, 4 * c
    parameters = {name: normal(s, "float32", i) / 8 for i, (name, s) in enumerate(shapes.items())}
    x = normal(shape, dtype)
    ours, by_lax = (
        functools.partial(training_step, functools.partial(_block, module.conv_general_dilated))
        for module in (jgo, lax)
    )
    return Row(
        f"ConvNeXt block {by(shape)} {dtype}, training step",
        ours,
        [x, parameters],
        lambda result: relative_error(result[0], jax.jit(by_lax)(x, parameters)[0]),
        bytes_moved=2 * x.nbytes,
        peers={"with lax": by_lax},
        tf32=True,
    )


def step_rows() -> Iterator[Row]:
    for dtype in "bfloat16", "float32":
        yield step_row((128, 56, 56, 96), dtype)
