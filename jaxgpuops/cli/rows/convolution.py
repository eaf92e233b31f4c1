"""The benchmark's rows for depthwise and grouped layers."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

import jaxgpuops as jgo
from jaxgpuops.cli.rows.row import Function, Row, by, normal, relative_error

PASSES = "forward", "input gradient", "weight gradient"


class Layer(NamedTuple):
    """One whose result has its input's shape."""

    shape: tuple[int, ...]
    taps: tuple[int, ...]
    dtype: str = "bfloat16"
    width: int = 1  # Of a group.
    dilation: int = 1
    causal: bool = False

    def __str__(self) -> str:
        notes = [f", groups of {self.width}"] * (self.width > 1) + [", causal"] * self.causal
        notes += [f", dilation {self.dilation}"] * (self.dilation > 1)
        return f"conv {by(self.shape)} by {by(self.taps)} {self.dtype}{''.join(notes)}"

    @property
    def padding(self) -> list[tuple[int, int]]:
        reaches = [(n - 1) * self.dilation for n in self.taps]
        return [(n, 0) if self.causal else (n // 2, n - n // 2) for n in reaches]

    @property
    def products(self) -> int:
        """Those that meet data, and not padding."""
        count = self.shape[0] * self.shape[-1] * self.width
        for size, taps, (low, _) in zip(self.shape[1:], self.taps, self.padding, strict=False):
            count *= sum(max(size - abs(tap * self.dilation - low), 0) for tap in range(taps))
        return count

    def by_us(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return jgo.conv(x, w, padding=self.padding, dilation=self.dilation)

    def by_lax(self, x: jax.Array, w: jax.Array) -> jax.Array:
        channels_last, rank = (0, x.ndim - 1, *range(1, x.ndim - 1)), len(self.taps)
        return lax.conv_general_dilated(
            x,
            w,
            [1] * rank,
            self.padding,
            rhs_dilation=[self.dilation] * rank,
            dimension_numbers=lax.ConvDimensionNumbers(*[channels_last] * 3),
            feature_group_count=x.shape[-1] // self.width,
        )

    def by_slices(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """For a depthwise layer along one axis."""
        padded = jax.numpy.pad(x, [(0, 0), *self.padding, (0, 0)])
        first, *others = (
            padded[:, tap * self.dilation :][:, : x.shape[1]] * w[None, None, :, tap, 0]
            for tap in range(math.prod(self.taps))
        )
        return sum(others, first)


def _pass(name: str, f: Function) -> Function:
    """A function of x, w and the cotangent."""
    if name == "forward":
        return lambda x, w, y: f(x, w)
    return lambda x, w, y: jax.vjp(f, x, w)[1](y)[PASSES.index(name) - 1]


def _error(layer: Layer, name: str, operands: list[jax.Array], result: jax.Array) -> float:
    """Of the last group, from float64 on the CPU."""
    x, w, y = operands
    group = slice(-layer.width, None)
    exact = [np.asarray(a, np.float64) for a in (x[..., group], w[group], y[..., group])]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = _pass(name, layer.by_lax)(*exact)
    return relative_error(result[group] if name == PASSES[2] else result[..., group], expected)


def rows_for_layer(layer: Layer, targets: tuple[float, ...], **peers: Function) -> Iterator[Row]:
    """With no peers, the targets are beside the floor."""
    shapes = layer.shape, (layer.shape[-1], *layer.taps, layer.width), layer.shape
    operands = [normal(shape, layer.dtype, seed) for seed, shape in enumerate(shapes)]
    for name, target in zip(PASSES, targets, strict=True):
        yield Row(
            f"{layer}, {name}",
            _pass(name, layer.by_us),
            operands,
            functools.partial(_error, layer, name, operands),
            bytes_moved=sum(array.nbytes for array in operands),
            target=target,
            peers={key: _pass(name, functools.partial(f, layer)) for key, f in peers.items()},
            products=layer.products,
        )


def conv_rows() -> Iterator[Row]:
    cudnn: dict[str, Any] = {"cuDNN": Layer.by_lax}
    for layer, targets, peers in [
        (Layer((128, 56, 56, 128), (3, 3), width=4), (1.2, 1.2, 1), cudnn),
        (Layer((128, 56, 56, 144), (3, 3)), (1.2, 1.2, 1.2), cudnn),
        (Layer((128, 56, 56, 96), (7, 7)), (2.2, 2.2, 1.5), cudnn),
        (Layer((128, 56, 56, 96), (7, 7), "float32"), (4, 4, 25), cudnn),
        (Layer((64, 32, 32, 384), (31, 31)), (25, 25, 25), cudnn),
        # cuDNN is far too slow on these two to be a measure.
        (Layer((64, 64, 64, 256), (3, 3), dilation=4), (1 / 1.7,) * 3, {}),
        (Layer((16, 4096, 2048), (4,), causal=True), (1.4, 4, 1.7), {"slices": Layer.by_slices}),
    ]:
        yield from rows_for_layer(layer, targets, **peers)
