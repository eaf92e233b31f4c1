"""The rank filters and morphology, against `scipy.ndimage`."""

import math

import numpy as np

import jaxgpuops as jgo
from tests.fuzz.problem import Operand, Problem
from tests.support import rank_calls
from tests.support.helpers import random

SPACING = 16  # Of values that no structure and no step of a difference can bring level.


def _shape(context, rank):
    longest = context.pick(12, {1: 15_000, 2: 200, 3: 40}[rank])
    while True:
        sizes = [context.size(3, longest) for _ in range(rank)]
        if math.prod(sizes) * context.copies <= 20_000:
            return tuple(sizes)


def draw(context):
    rng, rank = context.rng, context.pick(1, 2, 2, 3)
    name = context.pick(*(n for n in rank_calls.NAMES if not (context.order and "binary" in n)))
    dtype = context.dtype(*(["float32", "float64"] if context.order else rank_calls.types_of(name)))
    shape = _shape(context, rank)
    # SciPy reflects wrongly under a window that is several times as long as the data.
    longest = min(context.pick(5, {1: 400, 2: 24, 3: 8}[rank]), 3 * min(shape))
    _, options = rank_calls.random_call(rng, name, dtype, shape, longest)

    def spaced():
        return (SPACING * (1 + rng.permutation(math.prod(shape)))).reshape(shape).astype(dtype)

    if context.order:
        operands = [Operand("input", spaced, lambda: random(rng, shape, dtype))]
    else:
        operands = [Operand("input", lambda: rank_calls.image(rng, shape, dtype))]
    if "binary" not in name and dtype.kind == "f" and "structure" in options:
        heights = options.pop("structure").astype(dtype)
        operands.append(Operand("structure", lambda: rng.permuted(heights)))
    names = [operand.name for operand in operands]

    def call(*arrays, **how):
        return getattr(jgo.ndimage, name)(**dict(zip(names, arrays, strict=True)), **options, **how)

    def answer(x, *structure):
        x = x if context.order else x.astype(dtype)
        traced = dict(zip(names[1:], structure, strict=True))
        return rank_calls.scipy_answer(name, x, **options, **traced)

    return Problem(
        f"ndimage.{name}",
        options,
        operands,
        call,
        answer,
        [np.dtype(bool) if "binary" in name else dtype],
        tolerance=1e-5 * 30 ** (context.order - 1) if context.order else 0.0,
        step=0.01,
        launches=bool(jgo.explain(call, *(operand.draw() for operand in operands))),
    )
