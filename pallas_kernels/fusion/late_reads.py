"""Moves the read of an operand into the one branch that uses it, so that others skip it."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.team.compiler.program import Block, Step


def _is_used(read: Step, steps: Sequence[Step], results: Sequence[object] = ()) -> bool:
    return any(v in results for v in read.outputs) or any(
        any(v in step.inputs for v in read.outputs)
        or any(_is_used(read, block.steps, block.results) for block in step.blocks)
        for step in steps
    )


def _moved(read: Step, body: Block) -> Block:
    users = [step for step in body.steps if _is_used(read, [step])]
    if len(users) != 1 or (switch := users[0]).kind != "switch":
        return body
    uses = [_is_used(read, block.steps, block.results) for block in switch.blocks]
    if sum(uses) != 1 or not {*switch.inputs, *body.results}.isdisjoint(read.outputs):
        return body
    blocks = tuple(
        dataclasses.replace(block, steps=(read, *block.steps)) if is_user else block
        for block, is_user in zip(switch.blocks, uses, strict=True)
    )
    changed = dataclasses.replace(switch, blocks=blocks)
    steps = (changed if step is switch else step for step in body.steps if step is not read)
    return dataclasses.replace(body, steps=tuple(steps))


def in_branches(body: Block) -> Block:
    if any(step.kind == "switch" for step in body.steps):
        for read in [step for step in body.steps if step.kind == "read"]:
            body = _moved(read, body)
    return body
