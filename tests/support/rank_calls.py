"""Random arguments for the rank filters and morphology, and independent answers."""

import inspect

import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

import jaxgpuops as jgo
from tests.support.helpers import random
from tests.support.ndimage_calls import LINEAR, MODES

NAMES = [n for n in jgo.ndimage.__all__ if n not in (*LINEAR, "generate_binary_structure")]
TYPES = [
    "float32",
    "uint8",
    "int16",
    "bool",
    "float64",
    "uint16",
    "int8",
    "int32",
    "uint32",
    "float16",
    "bfloat16",
]
PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def disc(radius):
    return (np.square(np.indices([2 * radius + 1] * 2) - radius).sum(0)) <= radius**2


def image(rng, shape, dtype):
    """Often with many equal values, as users' images have."""
    x = random(rng, shape, dtype)
    return rng.choice(x.ravel()[:5], shape) if x.size and rng.random() < 0.3 else x


def random_call(rng, name, dtype, shape=None, longest=6):
    """An image's shape, and a value for every other argument that the function takes."""
    takes = inspect.signature(getattr(jgo.ndimage, name)).parameters
    shape = shape or tuple(int(n) for n in rng.integers(2, 12, rng.integers(1, 4)))
    options, rank = {}, len(shape)
    axes = list(range(rank))
    if "axis" in takes:
        axes = [options.setdefault("axis", int(rng.integers(-rank, rank)))]
    elif rng.random() < 0.6:
        axes = [int(a) - rank for a in rng.permutation(rank)[: rng.integers(rank) + 1]]
        options["axes"] = axes
    # SciPy lets origins and sizes meet unsorted axes differently, so any origin suits any size.
    taps = tuple(int(n) for n in rng.integers(1, longest + 1, len(axes)))
    reach = (min(taps) - 1) // 2 - (min(taps) > 2 and axes != sorted(axes))
    origins = [int(n) for n in rng.integers(-reach, reach + 1, len(axes))]
    if axes == sorted(axes) and min(axes) * max(axes) >= 0:
        origins = [int(rng.integers(n)) - n // 2 for n in taps]
    elif min(taps) < 3 and len({n % 2 for n in taps}) > 1:
        taps = (taps[0],) * len(axes)
        origins = [0] * len(axes)
    footprint = rng.random(taps) < rng.choice([0.3, 0.7, 2])
    footprint.flat[rng.integers(footprint.size)] = True

    if name.startswith("binary"):
        options |= {"border_value": int(rng.integers(2)), "iterations": int(rng.integers(1, 4))}
        if rng.random() < 0.4:
            options["mask"] = rng.random(shape) < 0.7
        if rng.random() < 0.8:
            options |= {"structure": footprint, "origin": origins}
        elif rng.random() < 0.7:
            options["iterations"] = int(rng.integers(-1, 1))
        return shape, options | {"brute_force": True}

    options["mode"] = str(rng.choice(MODES))
    options["cval"] = float(rng.choice([0, 1] if dtype == "bool" else [0, 3, 1.5]))
    if "axis" in takes:
        return shape, options | {"size": taps[0], "origin": origins[0]}
    options |= {"size": taps} if footprint.all() else {"footprint": footprint}
    if "structure" in takes and rng.random() < 0.4:
        options.pop("size", None)
        is_float = jnp.issubdtype(dtype, np.floating)
        options["structure"] = rng.integers(-8, 9, taps) / (4 if is_float else rng.choice([1, 4]))
    count = int(footprint.sum())
    if "rank" in takes:
        options["rank"] = int(rng.integers(-count, count))
    if "percentile" in takes:
        options["percentile"] = float(rng.choice([100, 0, *rng.uniform(-100, 100, 6)]))
    return shape, options | {"origin": origins}


def scipy_answer(name, x, **options):
    """SciPy has no 16-bit floats, and ignores the holes of a rank's footprint on a vector."""
    is_half = x.dtype.itemsize == 2 and jnp.issubdtype(x.dtype, np.floating)
    if is_half:
        answer = scipy_answer(name, x.astype(np.float32), **options)
        return answer if answer.dtype == bool else answer.astype(x.dtype)
    if x.ndim == 1 and "axis" not in options and not name.startswith("binary"):
        return scipy_answer(name, x[None], **options | {"axes": [1]}).ravel()
    return getattr(scipy.ndimage, name)(x, **options)


def windows_of(x, footprint, mode="reflect", cval=0, origin=0):
    """Each element's window along a last axis, in row-major order."""
    lows = np.array(footprint.shape) // 2 + origin
    margins = [(low, n - 1 - low) for low, n in zip(lows, footprint.shape, strict=True)]
    how = {"mode": PADDING[mode]} if mode in PADDING else {"constant_values": cval}
    return sliding_window_view(np.pad(x, margins, **how), footprint.shape)[..., footprint]


def ranked(x, footprint, rank, **how):
    """Exact in every type, and NaN where the window holds one."""
    is_half = x.dtype.itemsize == 2 and jnp.issubdtype(x.dtype, np.floating)
    near = np.sort(windows_of(x.astype(np.float32) if is_half else x, footprint, **how))
    return np.where(near[..., -1] != near[..., -1], near[..., -1], near[..., rank]).astype(x.dtype)


def sources(x, footprint, rank, mode="reflect", cval=0, origin=0, heights=0):
    """The flat index of each output's chosen element, or -1 for `cval`, and that element's tap."""
    near = windows_of(x, footprint, mode, cval, origin) + heights
    is_nan = np.isnan(near)
    is_chosen = np.where(is_nan.any(-1)[..., None], is_nan, near == np.sort(near)[..., rank, None])
    taps = is_chosen.argmax(-1)
    indices = windows_of(np.arange(x.size).reshape(x.shape), footprint, mode, -1, origin)
    return np.take_along_axis(indices, taps[..., None], -1)[..., 0], taps
