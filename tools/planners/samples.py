"""Random calls that span the planners' ranges. Each depends only on its family and its number."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgpuops as jgo

MOST_PRODUCTS = 2e10  # About a millisecond without tensor cores.


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    operands: Sequence[Any]


Draw = tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]


def _between(rng: random.Random, low: float, high: float) -> int:
    """Evenly in the logarithm."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _batch_and_sizes(rng: random.Random, rank: int, elements: float, least: int) -> list[int]:
    side = _between(rng, least, max(elements ** (1 / rank), least))
    sizes = [max(round(side * rng.uniform(0.7, 1.4)), least) for _ in range(rank)]
    if rng.random() < 0.5:
        sizes = [-(-size // 8) * 8 for size in sizes]
    return [max(round(elements / math.prod(sizes)), 1), *sizes]


def _arrays(dtype: str, *shapes: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype)) for shape in shapes]


def _some_pass(rng: random.Random, f: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The function itself, or its gradient in one of its two operands."""
    operand = rng.choice([None, None, 0, 1, 1])
    if operand is None:
        return f
    return jax.grad(lambda *operands: f(*operands).real.sum(), operand)


def _correlation(rng: random.Random) -> Draw:
    rank = rng.choice([1, 2, 2, 3])
    dtype = rng.choice(["float32"] * 5 + ["bfloat16", "float64", "complex64", "int32"])
    side = _between(rng, 3, {1: 60_000, 2: 250, 3: 17}[rank])
    taps = [side if rng.random() < 0.7 else _between(rng, 1, side) for _ in range(rank)]
    elements = min(_between(rng, 2**17, 2**26), MOST_PRODUCTS / math.prod(taps))
    shape = _batch_and_sizes(rng, rank, elements, max(2 * side, 24))
    options: Any = rng.choice([{"mode": "valid"}, {"mode": "full"}, {"mode": "same"}])
    if options["mode"] == "same":
        options["boundary"] = rng.choice(["constant", "reflect"])
    f = functools.partial(jgo.correlate, **options, implementation="pallas")
    return f if dtype == "int32" else _some_pass(rng, f), _arrays(dtype, shape, taps)


def _long_filter(rng: random.Random) -> Draw:
    """From where direct sums still win to where the filter fits no tile."""
    rank = rng.choice([1, 1, 2, 2, 2, 3])
    dtype = rng.choice(["float32"] * 6 + ["bfloat16", "float64", "float64", "complex64"])
    side = _between(rng, *{1: (24, 40_000), 2: (6, 160), 3: (4, 24)}[rank])
    taps = [side if rng.random() < 0.75 else _between(rng, 2, side) for _ in range(rank)]
    channels = rng.choice([[]] * 6 + [[3], [32]])
    elements = _between(rng, 2**16, 2**25) / math.prod(channels)
    shape = _batch_and_sizes(rng, rank, elements, max(side + 8, 24)) + channels
    options: Any = {"mode": rng.choice(["valid", "full", "same", "same"]), "method": "auto"}
    if options["mode"] == "same":
        options["boundary"] = rng.choice(["constant", "reflect", "wrap"])
    f = functools.partial(jgo.correlate, **options, implementation="pallas")
    if rng.random() < 0.2:
        each = jax.vmap(functools.partial(f, axes=range(rank)))
        return _some_pass(rng, each), _arrays(dtype, shape, [shape[0], *taps])
    return _some_pass(rng, functools.partial(f, axes=range(1, rank + 1))), _arrays(
        dtype, shape, taps
    )


def _gaussian(rng: random.Random) -> Draw:
    rank = rng.choice([2, 2, 3])
    shape = _batch_and_sizes(rng, rank, _between(rng, 2**17, 2**26), 48)
    channels = rng.choice([[], [], [], [3]])
    f = functools.partial(
        jgo.ndimage.gaussian_filter,
        sigma=_between(rng, 1, {2: 24, 3: 8}[rank]) / 4,
        axes=tuple(range(1, rank + 1)),
        mode=rng.choice(["reflect", "constant"]),
        implementation="pallas",
    )
    return f, _arrays(rng.choice(["float32"] * 3 + ["bfloat16", "float64"]), shape + channels)


def _layer(
    rng: random.Random, dtype: str, inputs: int, outputs: int, width: int, taps: list[int]
) -> Draw:
    most_products = MOST_PRODUCTS * (5 if width == inputs else 1)
    positions = _between(rng, 2**19, 2**26) / max(inputs, outputs)
    positions = min(positions, most_products / (outputs * width * math.prod(taps)))
    shape = _batch_and_sizes(rng, len(taps), positions, 7)
    geometry: Any = rng.choice([{}, {}, {}, {"stride": 2}, {"dilation": 2}])
    f = functools.partial(jgo.conv, padding="SAME", **geometry, implementation="pallas")
    return _some_pass(rng, f), _arrays(dtype, [*shape, inputs], [outputs, *taps, width])


def _grouped_layer(rng: random.Random) -> Draw:
    sides = {1: [3, 4, 9, 31, 127], 2: [3, 3, 5, 7, 9, 13, 21], 3: [3, 3, 5]}
    rank, width = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 1, 2, 4, 8, 16])
    channels = width * rng.choice([3, 8, 20, 32, 64, 96] + [256, 1024] * (width == 1))
    dtype = rng.choice(["bfloat16"] * 4 + ["float32"] * 4 + ["float64", "complex64"])
    return _layer(rng, dtype, channels, channels, width, [rng.choice(sides[rank])] * rank)


def _dense_layer(rng: random.Random) -> Draw:
    sides = {1: [3, 5, 9], 2: [1, 3, 3, 3, 5, 7], 3: [3]}
    rank, counts = rng.choice([1, 2, 2, 2, 3]), [32, 48, 64, 96, 128, 192, 256, 512]
    inputs, outputs = rng.choice([3, 16, *counts]), rng.choice(counts)
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    return _layer(rng, dtype, inputs, outputs, inputs, [rng.choice(sides[rank])] * rank)


FAMILIES = {
    "correlation": (_correlation, 50),
    "long filter": (_long_filter, 120),
    "gaussian": (_gaussian, 32),
    "grouped layer": (_grouped_layer, 56),
    "dense layer": (_dense_layer, 50),
}


def calls() -> Iterator[Call]:
    for family, (draw, count) in FAMILIES.items():
        for number in range(count):
            name = f"{family} {number}"
            yield Call(name, *draw(random.Random(name)))
