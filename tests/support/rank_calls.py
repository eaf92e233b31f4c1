"""Random arguments for the rank filters and morphology, and independent answers."""

import inspect

import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

import jaxgpuops as jgo
from tests.support.filter_oracle import BOUNDARIES
from tests.support.helpers import random
from tests.support.ndimage_calls import LINEAR, MODES

NAMES = [n for n in jgo.ndimage.__all__ if n not in (*LINEAR, "generate_binary_structure")]
TYPES = (
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
)


def types_of(name):
    """Those in which SciPy has an answer."""
    return [dtype for dtype in TYPES if dtype != "bool" or not name.startswith("morphological")]


def _is_half(dtype):
    return np.dtype(dtype).itemsize == 2 and jnp.issubdtype(dtype, np.floating)


def disc(radius):
    return (np.square(np.indices([2 * radius + 1] * 2) - radius).sum(0)) <= radius**2


def image(rng, shape, dtype):
    """Often with many equal values, as users have. Sums of a few 16-bit floats are exact."""
    x = (
        (rng.integers(-16, 17, shape) / 4).astype(dtype)
        if _is_half(dtype)
        else random(rng, shape, dtype)
    )
    if x.dtype.itemsize == 4 and x.dtype.kind in "iu":  # Past its range, C's cast is undefined.
        x = x // 2 + x.dtype.type(100)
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
    taps = tuple(int(n) for n in rng.integers(1, longest + 1, len(axes)))
    origins = [int(rng.integers(n)) - n // 2 for n in taps]
    if np.any(np.diff(np.mod(axes, rank)) < 0):  # An origin may then meet another axis's size.
        taps = tuple(max(n, 3) for n in taps)
        origins = [int(n) for n in rng.integers(-1, 1, len(axes)) * (min(taps) > 4)]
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
    # SciPy's bools hold a sum's whole byte, which a second step then reads.
    has_answer = dtype != "bool" or name in ("grey_erosion", "grey_dilation")
    if "structure" in takes and has_answer and rng.random() < 0.4:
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
    if _is_half(x.dtype):
        answer = scipy_answer(name, x.astype(np.float32), **options)
        return answer if answer.dtype == bool else answer.astype(x.dtype)
    if x.ndim == 1 and "axis" not in options and not name.startswith("binary"):
        return scipy_answer(name, x[None], **options | {"axes": [1]}).ravel()
    return getattr(scipy.ndimage, name)(x, **options)


def windows_of(x, footprint, mode="reflect", cval=0, origin=0):
    """Each element's window along a last axis, in row-major order."""
    lows = np.array(footprint.shape) // 2 + origin
    margins = [(low, n - 1 - low) for low, n in zip(lows, footprint.shape, strict=True)]
    how = {"constant_values": cval} if mode == "constant" else {"mode": BOUNDARIES[mode]}
    return sliding_window_view(np.pad(x, margins, **how), footprint.shape)[..., footprint]


def ranked(x, footprint, rank, **how):
    """Exact in every type, and NaN where the window holds one."""
    near = np.sort(windows_of(x.astype(np.float32) if _is_half(x.dtype) else x, footprint, **how))
    return np.where(near[..., -1] != near[..., -1], near[..., -1], near[..., rank]).astype(x.dtype)


def sources(x, footprint, rank, mode="reflect", cval=0, origin=0, heights=0):
    """The flat index of each output's chosen element, or -1 for `cval`, and that element's tap."""
    near = windows_of(x, footprint, mode, cval, origin) + heights
    is_nan = np.isnan(near)
    is_chosen = np.where(is_nan.any(-1)[..., None], is_nan, near == np.sort(near)[..., rank, None])
    taps = is_chosen.argmax(-1)
    indices = windows_of(np.arange(x.size).reshape(x.shape), footprint, mode, -1, origin)
    return np.take_along_axis(indices, taps[..., None], -1)[..., 0], taps
