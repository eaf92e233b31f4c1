"""`mask_padding`."""

import math

import numpy as np

import jaxgpuops as jgo
from tests.fuzz import selection
from tests.fuzz.problem import Operand, Problem


def _shape(context):
    while True:
        longest = context.pick(9, 70, 5000)
        shape = [context.size(1, longest) for _ in range(context.pick(1, 2, 2, 3, 3, 4))]
        if context.chance(0.03):
            shape[context.rng.integers(len(shape))] = 0
        if math.prod(filter(None, shape)) * context.copies <= 300_000:
            return tuple(shape)


def _lengths(context, shape, axis):
    own = shape[: context.pick(axis, context.rng.integers(axis + 1))]
    dtype = context.pick("int32", "int32", "int16", "uint32", "int64" if context.x64 else "int32")
    least = 0 if dtype == "uint32" else -1
    return Operand(
        f"lengths{axis}", lambda: context.rng.integers(least, shape[axis] + 3, own, dtype)
    )


def draw(context):
    shape, dtype = _shape(context), selection.draw_dtype(context)
    axes = context.rng.permutation(len(shape))[: context.pick(1, 1, 1, 2)].tolist()
    operands = [selection.data(context, "x", shape, dtype)]
    operands += [_lengths(context, shape, axis) for axis in axes]
    named = [axis - len(shape) * context.chance(0.3) for axis in axes]
    options = {"axis": tuple(named) if len(axes) > 1 else named[0]}
    traces_fill = context.chance(0.3)
    sums = selection.exact_sums(context, dtype, math.prod(shape) if traces_fill else 1)
    if traces_fill:
        operands.append(selection.data(context, "fill_value", (), dtype))
    else:
        options["fill_value"] = sums.fill()

    def call(x, *rest, **how):
        traced = {"fill_value": rest[-1]} if traces_fill else {}
        lengths = rest[: len(axes)] if len(axes) > 1 else rest[0]
        return jgo.mask_padding(x, lengths, **options, **traced, **how)

    def answer(x, *rest):
        fill = rest[-1] if traces_fill else options["fill_value"]
        for axis, lengths in zip(axes, rest, strict=False):
            ends = np.expand_dims(lengths, tuple(range(lengths.ndim, x.ndim)))
            x = np.where(np.indices(shape, sparse=True)[axis] < ends, x, fill)
        return x

    return Problem("mask_padding", options, operands, call, answer, [dtype], **sums.accuracy())
