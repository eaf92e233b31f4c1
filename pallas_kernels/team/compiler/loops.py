"""Scans, and loops under vmap, in terms of a loop with one condition, or of none."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pallas_kernels import compat
from pallas_kernels.team.compiler.program import Block

LONGEST_UNROLLED = 64  # Turns of a scan that doesn't ask for it.
_LONGEST_ON_REQUEST = 1024
_MOST_UNROLLED_OPERATIONS = 8192
_MOST_UNROLLED_STEPS = 2048


def scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> Sequence[Any]:
    fixed, carried = compat.scan_counts(params)
    constants, start = operands[:fixed], operands[fixed:]

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        turn, carry, rows = state
        i = length - 1 - turn if reverse else turn
        inputs = (lax.dynamic_index_in_dim(x, i, keepdims=False) for x in start[carried:])
        results = jaxpr_as_fun(jaxpr)(*constants, *carry, *inputs)
        pairs = zip(rows, results[carried:], strict=True)
        return (
            turn + 1,
            results[:carried],
            [lax.dynamic_update_index_in_dim(*p, i, 0) for p in pairs],
        )

    rows = [jnp.zeros((length, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
    state = jnp.asarray(0, np.int32 if length < 2**31 else np.int64), list(start[:carried]), rows
    _, carry, rows = lax.while_loop(lambda s: s[0] < length, step, state) if length else state
    return [*carry, *rows]


def asks_to_unroll(length: int, unroll: int) -> bool:
    """Wholly, as zero asks too. The assembler may unroll any loop in part."""
    return not 0 < unroll < length and length <= _LONGEST_ON_REQUEST


def _operations(block: Block) -> tuple[int, int]:
    """How many scalar operations it has, and how many of them are selects."""
    steps = [step for step in block.walk() if step.kind not in ("constant", "take")]
    sizes = [(sum(v.size for v in step.outputs), step.detail == "select") for step in steps]
    return sum(size for size, _ in sizes), sum(size for size, selects in sizes if selects)


def unrolling_pays(rolled: Block, turn: Block, length: int) -> bool:
    """Whether indexing by the counter is much of a loop's work, and the copies are affordable."""
    work, own_selects = _operations(turn)
    indexing = _operations(rolled)[1] - own_selects
    return (
        indexing >= max(length - 1, work / 4)
        and length * work <= _MOST_UNROLLED_OPERATIONS
        and length * sum(1 for _ in turn.walk()) <= _MOST_UNROLLED_STEPS
    )


def batched_while(
    *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Sequence[Any]:
    """The state leads with the condition's axes, and each part stops when its own fails."""
    first = cond_nconsts + body_nconsts

    def with_condition(state: Sequence[Any]) -> tuple[Any, list[Any]]:
        return jaxpr_as_fun(cond_jaxpr)(*operands[:cond_nconsts], *state)[0], list(state)

    def step(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        going, state = carry
        after = jaxpr_as_fun(body_jaxpr)(*operands[cond_nconsts:first], *state)
        flags = (lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in state)
        return with_condition(list(map(lax.select, flags, after, state)))

    return lax.while_loop(lambda carry: carry[0].any(), step, with_condition(operands[first:]))[1]
