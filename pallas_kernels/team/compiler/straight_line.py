"""Emits a run of pure steps for the GPU in one piece, as a graph of scalars.

Pallas then sees one operation for the whole run. A move costs nothing, and nor does an element
that is repeated or that nothing reads.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir

from pallas_kernels.team import Value, arithmetic, mosaic, ptx
from pallas_kernels.team.compiler.program import Step, Variable

MOST_PLAIN_CHOICES = 256  # In a run. LLVM simplifies those that it can see.


class _Node(NamedTuple):
    kind: str  # A step's, or "input".
    detail: Any
    operands: tuple[int, ...]  # Places of earlier nodes.
    dtype: np.dtype


class _Graph:
    def __init__(self) -> None:
        self._places: dict[_Node, int] = {}
        self._elements: dict[Variable, list[int]] = {}

    def _define(self, variable: Variable, kind: str, details: Any, operands: Any) -> None:
        places, dtype = self._places, variable.dtype
        self._elements[variable] = [
            places.setdefault(_Node(kind, detail, own, dtype), len(places))
            for detail, own in zip(details, operands, strict=False)
        ]

    def add_input(self, variable: Variable, registers: mosaic.Registers) -> None:
        self._define(variable, "input", registers, itertools.repeat(()))

    def add_step(self, step: Step) -> None:
        (output,), inputs = step.outputs, [self._elements[v] for v in step.inputs]
        if step.kind == "take":
            joined = list(itertools.chain(*inputs))
            self._elements[output] = [joined[place] for place in step.detail]
        elif step.kind == "constant":
            bits = np.frombuffer(step.detail, f"i{output.dtype.itemsize}").tolist()
            self._define(output, step.kind, bits, itertools.repeat(()))
        else:
            operands = zip(*(x * (output.size // len(x)) for x in inputs), strict=True)
            self._define(output, step.kind, itertools.repeat(step.detail), operands)

    def emit(self, outputs: Sequence[Variable]) -> list[mosaic.Registers]:
        nodes = list(self._places)
        uses = collections.Counter(place for v in outputs for place in self._elements[v])
        for place in reversed(range(len(nodes))):
            if uses[place]:
                uses.update(nodes[place].operands)
        _fuse_products(nodes, uses)
        _hide_choices(nodes, uses)
        registers: dict[int, ir.Value] = {}
        for place, node in enumerate(nodes):
            if uses[place]:
                source = nodes[node.operands[-1]].dtype if node.operands else node.dtype
                registers[place] = _emit(node, source, *(registers[i] for i in node.operands))
        return [[registers[place] for place in self._elements[v]] for v in outputs]


def _fuse_products(nodes: list[_Node], uses: collections.Counter[int]) -> None:
    """LLVM would too, but this halves its input, and no product waits in a register for its sum."""
    for place, (kind, detail, operands, dtype) in enumerate(nodes):
        if kind == "compute" and detail == "add" and uses[place] and dtype.char in "fd":
            for total, product in (operands, operands[::-1]):
                if nodes[product][:2] == ("compute", "mul") and uses[product] == 1:
                    nodes[place] = _Node("fused", None, (*nodes[product].operands, total), dtype)
                    uses[product] = 0
                    break


def _hide_choices(nodes: list[_Node], uses: collections.Counter[int]) -> None:
    """LLVM would spend a minute on making vectors of a sort's comparisons, or of its selects."""
    places = [
        place
        for place, (kind, detail, operands, _) in enumerate(nodes)
        if uses[place] and kind == "compute" and detail in ("select", *ptx.RELATIONS)
        if nodes[operands[-1]].dtype.itemsize >= 4
    ]
    if len(places) > MOST_PLAIN_CHOICES:
        for place in places:
            nodes[place] = nodes[place]._replace(kind="hidden")


def _emit(node: _Node, source: np.dtype, *operands: ir.Value) -> ir.Value:
    if node.kind == "fused":
        return ptx.multiply_add(*operands)
    if node.kind == "hidden" and node.detail == "select":
        return ptx.select(*operands)
    if node.kind == "hidden":
        return ptx.compare(node.detail, source, *operands)
    if node.kind == "compute":
        return arithmetic.emit(node.detail, source, node.dtype, *operands)
    if node.kind == "quick":
        return mosaic.quick(node.detail, node.dtype, *operands)
    if node.kind == "input":
        return node.detail
    if node.dtype == np.bool_:
        return utils.c(node.detail, ptx.integer(1))
    bits = utils.c(node.detail, ptx.integer(8 * node.dtype.itemsize))
    return arithmetic.emit("bitcast_convert_type", source, node.dtype, bits)


def run(
    steps: Sequence[Step], inputs: dict[Variable, Value], outputs: Sequence[Variable]
) -> list[Value]:
    variables = list(inputs)

    def emit(*registers: mosaic.Registers) -> list[mosaic.Registers]:
        graph = _Graph()
        for variable, own in zip(variables, registers, strict=True):
            graph.add_input(variable, own)
        for step in steps:
            graph.add_step(step)
        return graph.emit(outputs)

    results = [(v.size if v.size > 1 else None, v.dtype) for v in outputs]
    return mosaic.in_each_thread(emit, *inputs.values(), results=results)
