"""Collects steps, and leaves out those whose result is known or was computed already."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_kernels.team.compiler import folding
from pallas_kernels.team.compiler.program import Block, Step, Variable, Variables

_PLACE_BITS = 32  # An element's name is its variable's number, followed by its place there.
_PLACE_MASK = (1 << _PLACE_BITS) - 1


def _names(variable: Variable) -> np.ndarray:
    return np.arange(variable.size, dtype=np.int64) + (variable.number << _PLACE_BITS)


def _owners(names: np.ndarray) -> list[int]:
    return list(dict.fromkeys((names >> _PLACE_BITS).tolist()))


class Builder:
    def __init__(self, source: Callable[[], Any]) -> None:
        self._source = source  # Of the step in hand.
        self._variables: list[Variable] = []
        self._blocks: list[list[Step]] = []  # Those still open, from the outermost.
        self._visible = collections.ChainMap[Any, Any]()
        self._constants: dict[Variable, np.ndarray] = {}
        self._origins: dict[Variable, np.ndarray] = {}  # The names of what a take has moved.

    def variable(self, size: int, dtype: np.dtype) -> Variable:
        self._variables.append(Variable(len(self._variables), size, dtype))
        return self._variables[-1]

    def known(self, variable: Variable) -> np.ndarray | None:
        """Its numbers, if it is a constant."""
        return self._constants.get(variable) if variable.size else np.zeros(0, variable.dtype)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Step]]:
        self._blocks.append([])
        self._visible = self._visible.new_child()
        yield self._blocks[-1]
        self._blocks.pop()
        self._visible = self._visible.parents

    def add(
        self, kind: str, inputs: Variables, outputs: Variables, detail: Any, *blocks: Block
    ) -> None:
        self._blocks[-1].append(Step(kind, inputs, outputs, detail, blocks, self._source()))

    def read(self, name: str, outputs: Variables) -> None:
        """Outside every loop and branch."""
        self._blocks[0].append(Step("read", (), outputs, name, (), self._source()))

    def load(self, name: str, index: Variable, outputs: Variables) -> Variables:
        """From an input, which never changes, so an earlier load's outputs may do instead."""
        if (name, index) not in self._visible:
            self._visible[name, index] = outputs
            self.add("load", (index,), outputs, name)
        return self._visible[name, index]

    def pure(
        self, kind: str, inputs: Variables, detail: Any, size: int, dtype: np.dtype
    ) -> Variable:
        key = kind, inputs, detail, size, dtype
        output = self._visible.get(key)
        if output is None:
            output = self._visible[key] = self.variable(size, dtype)
            if size:
                self.add(kind, inputs, (output,), detail)
        return output

    def constant(self, numbers: np.ndarray) -> Variable:
        output = self.pure("constant", (), numbers.tobytes(), numbers.size, numbers.dtype)
        self._constants[output] = numbers.ravel()
        return output

    def take(self, sources: Sequence[Variable], places: np.ndarray) -> Variable:
        """The elements at these places, counted through all the sources."""
        places = places.ravel()
        if not places.size:
            return self.variable(0, sources[0].dtype)
        direct = np.concatenate(list(map(_names, sources)))[places]
        origins = np.concatenate([self._origin(v) for v in sources])[places]
        # Going back to the origins saves steps, unless it takes many more of them.
        near, far = _owners(direct), _owners(origins)
        names, owners = (origins, far) if len(far) <= len(near) else (direct, near)
        inputs = tuple(self._variables[number] for number in owners)
        sizes = np.array([v.size for v in inputs])
        order = np.argsort(owners)
        which = order[np.searchsorted(owners, names >> _PLACE_BITS, sorter=order)]
        places = (np.cumsum(sizes) - sizes)[which] + (names & _PLACE_MASK)
        if all(v in self._constants for v in inputs):
            return self.constant(np.concatenate([self._constants[v] for v in inputs])[places])
        detail = tuple(places.tolist())
        if len(inputs) == 1 and detail == tuple(range(inputs[0].size)):
            return inputs[0]
        output = self.pure("take", inputs, detail, len(detail), inputs[0].dtype)
        self._origins[output] = origins
        return output

    def _origin(self, variable: Variable) -> np.ndarray:
        return self._origins[variable] if variable in self._origins else _names(variable)

    def _spread(self, variable: Variable, size: int) -> Variable:
        return variable if variable.size == size else self.take([variable], np.zeros(size, int))

    def _narrowed(self, variable: Variable) -> Variable:
        """A scalar for a vector that only repeats one."""
        elements = self._constants.get(variable, self._origins.get(variable))
        if variable.size == 1 or elements is None:
            return variable
        repeats = elements.tobytes() == elements[:1].tobytes() * variable.size
        return self.take([variable], np.zeros(1, int)) if repeats else variable

    def compute(self, function: str, dtype: np.dtype, *operands: Variable) -> Variable:
        """A scalar operand stands for every element."""
        size = max(v.size for v in operands)
        operands = tuple(map(self._narrowed, operands))
        result = self._simplified(function, dtype, operands) or self.pure(
            "compute", operands, function, max(v.size for v in operands), dtype
        )
        return self._spread(result, size)

    def _simplified(self, function: str, dtype: np.dtype, operands: Variables) -> Variable | None:
        if function == "select":
            return self._selected(*operands)
        if function.endswith("_type") and operands[0].dtype == dtype:
            return operands[0]
        known = {i: self._constants[v] for i, v in enumerate(operands) if v in self._constants}
        if len(known) == len(operands):
            numbers = folding.evaluate(function, dtype, *known.values())
            return None if numbers is None else self.constant(numbers)
        for i, numbers in known.items():
            if folding.is_neutral(function, numbers, on_right=i == 1):
                return operands[1 - i]
            if folding.is_absorbing(function, numbers):
                return operands[i]
        return None

    def _selected(self, flag: Variable, if_false: Variable, if_true: Variable) -> Variable | None:
        if if_false == if_true:
            return if_true
        if flag not in self._constants:
            return None
        places = np.arange(if_false.size), if_false.size + np.arange(if_true.size)
        return self.take([if_false, if_true], np.where(self._constants[flag], *places[::-1]))
