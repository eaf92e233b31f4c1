"""Subscripts whose indices are constants, which only rename registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.team.compiler import windows
from pallas_kernels.team.compiler.arrays import Arrays, Parts
from pallas_kernels.team.compiler.subscripts import COMBINERS, overwrites
from pallas_kernels.team.compiler.windows import Layout

# Which of a primitive's operands are indices.
INDICES = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(("gather", "scatter", *COMBINERS), slice(1, 2)),
}

Apply = Callable[[Any, Sequence[Parts], Sequence[Any], Any], list[Parts]]


def _replaced(arrays: Arrays, x: Any, size: int, targets: np.ndarray, new: Parts) -> Parts:
    places = np.arange(size)
    places[targets] = size + np.arange(len(targets))
    return arrays.take([x, new], places)


def _gather(arrays: Arrays, x: Any, aval: Any, indices: np.ndarray, params: Any) -> Parts:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    places, fits = windows.of_gather(Layout.dense(aval.shape), np.int64, indices, numbers, sizes)
    values = arrays.take([x], places)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or fits.all():
        return values
    fill = arrays.constant(params["fill_value"], jax.ShapeDtypeStruct((), aval.dtype))
    return arrays.take([values, fill], np.where(fits.ravel(), np.arange(fits.size), fits.size))


def _scatter(
    arrays: Arrays, apply: Apply, name: str, inputs: Any, avals: Any, indices: Any, params: Any
) -> Parts:
    (x, _, updates), (aval, _, like) = inputs, avals
    if not like.size:
        return x
    places, fits = windows.of_scatter(aval.shape, indices, params["dimension_numbers"], like.shape)
    waiting = np.flatnonzero(fits | (params["mode"] == lax.GatherScatterMode.CLIP))
    while waiting.size:  # A place that is named several times takes one update in each round.
        targets, firsts = np.unique(places.ravel()[waiting], return_index=True)
        new = arrays.take([updates], waiting[firsts])
        if name in COMBINERS:
            types = [jax.ShapeDtypeStruct(targets.shape, aval.dtype)] * 2
            (new,) = apply(COMBINERS[name], [arrays.take([x], targets), new], types, {})
        x, waiting = _replaced(arrays, x, aval.size, targets, new), np.delete(waiting, firsts)
    return x


def subscript(
    arrays: Arrays, apply: Apply, name: str, inputs: Any, avals: Any, params: Any
) -> Parts | None:
    """None unless every index is known. `apply` translates a function of arrays."""
    indices: Any = list(map(arrays.known, inputs[INDICES[name]], avals[INDICES[name]]))
    if any(index is None for index in indices):
        return None
    x, layout = inputs[0], Layout.dense(avals[0].shape)
    if name == "gather":
        return _gather(arrays, x, avals[0], indices[0], params)
    if name == "dynamic_slice":
        places, _ = windows.of_slice(layout, np.int64, indices, params["slice_sizes"])
        return arrays.take([x], np.asarray(places))
    if name == "dynamic_update_slice":
        places, _ = windows.of_slice(layout, np.int64, indices, avals[1].shape)
        return _replaced(arrays, x, avals[0].size, places.ravel(), inputs[1])
    if name == "scatter" and not overwrites(params["update_jaxpr"]):
        return None
    return _scatter(arrays, apply, name, inputs, avals, indices[0], params)
