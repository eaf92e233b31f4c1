"""Random arguments for the linear filters of `ndimage`."""

import inspect

import jaxgpuops as jgo
from tests.support import filter_oracle
from tests.support.helpers import random, whole_numbers

MODES = [*filter_oracle.BOUNDARIES, "grid-mirror", "grid-constant", "grid-wrap"]
LINEAR = [n for n in jgo.ndimage.__all__ if getattr(jgo.ndimage, n).__module__.endswith(".filters")]


def random_call(rng, name, whole=False):
    """An image's shape, and a value for every other argument that the function takes."""
    takes = inspect.signature(getattr(jgo.ndimage, name)).parameters
    rank = int(rng.integers(1, 4))
    shape = tuple(int(n) for n in rng.integers(5, 12, rank))
    options, count = {"cval": float(rng.choice([0, 0, 3 if whole else 1.5]))}, rank
    if "axis" in takes:
        options["axis"] = int(rng.integers(-rank, rank))
    elif rng.random() < 0.6:
        options["axes"] = [int(a) - rank for a in rng.permutation(rank)[: rng.integers(rank) + 1]]
        count = len(options["axes"])

    def each(draw, count=count):
        shared = name.endswith("1d") or rng.random() < 0.3
        return draw() if shared else [draw() for _ in range(count)]

    options["mode"] = each(lambda: str(rng.choice(MODES)))
    if "weights" in takes:
        taps = rng.integers(3, 6, 1 if name.endswith("1d") else count)
        options["weights"] = whole_numbers(rng, taps) if whole else random(rng, taps, "float32")
        options["mode"] = str(rng.choice(MODES))
    if "origin" in takes:
        options["origin"] = each(lambda: int(rng.integers(-1, 2)))
    if "size" in takes:
        options["size"] = each(lambda: int(rng.integers(3, 8)))
    if "sigma" in takes:
        spread = rank if name == "gaussian_gradient_magnitude" else count
        options["sigma"] = each(lambda: rng.uniform(0.5, 2), spread)
        options["truncate"] = rng.uniform(2, 4)
        if rng.random() < 0.4:
            options["radius"] = each(
                lambda: int(rng.integers(6)), count if "order" in takes else rank
            )
    if "order" in takes:
        options["order"] = each(lambda: int(rng.integers(4)))
    return shape, options
