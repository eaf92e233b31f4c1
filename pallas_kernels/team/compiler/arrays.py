"""A function's arrays, as flat and real variables.

An array is its parts: one variable, or two for complex numbers and for random keys.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.team.compiler import random_bits, stored
from pallas_kernels.team.compiler.blame import Blame
from pallas_kernels.team.compiler.builder import Builder
from pallas_kernels.team.compiler.program import Block, Variables
from pallas_kernels.team.compiler.stored import Stored

Parts = Variables

LONGEST_VALUE = 4096  # A lane has 255 registers. Far past that, a kernel takes minutes to compile.
LONGEST_READ_WHOLE = 256  # Of a longer input, a lane loads only the elements that it names.


def flat(values: Sequence[Parts]) -> Variables:
    return tuple(itertools.chain(*values))


class Arrays:
    def __init__(self, builder: Builder, blame: Blame) -> None:
        self._builder, self._blame = builder, blame
        self._in_registers: dict[str, Parts] = {}

    def part_types(self, aval: Any) -> list[np.dtype]:
        dtype: Any = getattr(aval, "dtype", aval)
        if random_bits.is_key(dtype):
            return [np.dtype(np.uint32)] * 2
        if dtype == jax.dtypes.float0:  # An integer's tangent, which nothing computes with.
            return [np.dtype(np.bool_)]
        # By its scalar type, since a dtype whose byte order was swapped is never built in.
        is_number = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
        is_plain = is_number and np.dtype(dtype.type).isbuiltin == 1
        if not is_plain and dtype != jnp.bfloat16:
            raise self._blame.refusal(
                f"values of dtype {dtype}",
                "use bool, integers of 8 bits or more, floats of 16 or more, or complex numbers",
            )
        return [team.part_type(dtype)] * (1 + team.is_complex(dtype))

    def check_fits(self, shape: tuple[int, ...]) -> None:
        if math.prod(shape) > LONGEST_VALUE:
            raise self._blame.refusal(
                f"an array of shape {shape}, and a thread may hold {LONGEST_VALUE} elements",
                "keep it in memory, as an input or a team's scratch, and loop over its parts",
            )

    def new(self, aval: Any) -> Parts:
        dtypes = self.part_types(aval)
        self.check_fits(aval.shape)
        return tuple(self._builder.variable(aval.size, dtype) for dtype in dtypes)

    def block(self, avals: Sequence[Any], function: Callable[..., Sequence[Any]]) -> Block:
        with self._builder.block() as steps:
            parameters = list(map(self.new, avals))
            results = list(map(self.loaded, function(*parameters)))
        return Block(flat(parameters), tuple(steps), flat(results))

    def constant(self, value: Any, aval: Any) -> Parts:
        dtypes = self.part_types(aval)
        self.check_fits(aval.shape)
        if aval.dtype == jax.dtypes.float0:
            parts = [np.zeros(aval.shape)]
        elif random_bits.is_key(aval.dtype):
            with jax.ensure_compile_time_eval():
                parts = list(np.moveaxis(np.asarray(jax.random.key_data(value)), -1, 0))
        else:
            value = np.asarray(value)
            parts = [value.real, value.imag] if len(dtypes) == 2 else [value]
        return tuple(self._builder.constant(part.astype(dtypes[0])) for part in parts)

    def known(self, value: Parts | Stored, aval: Any) -> np.ndarray | None:
        """The numbers of a real constant."""
        numbers = None if isinstance(value, Stored) else self._builder.known(value[0])
        return None if numbers is None else numbers.reshape(aval.shape)

    def loaded(self, value: Parts | Stored) -> Parts:
        """A whole input is read once, outside every loop, just before its first use."""
        if not isinstance(value, Stored):
            return value
        if value.views:
            self.check_fits(value.views[-1].shape)
            return self.take([value], np.arange(math.prod(value.views[-1].shape)))
        if value.name not in self._in_registers:
            self._in_registers[value.name] = self._new_elements(value, value.size)
            self._builder.read(value.name, self._in_registers[value.name])
        return self._in_registers[value.name]

    def _new_elements(self, x: Stored, count: int) -> Parts:
        if random_bits.is_key(x.dtype):
            raise self._blame.refusal(
                f"an input of dtype {x.dtype}", "pass its key_data, and call wrap_key_data inside"
            )
        return self.new(jax.ShapeDtypeStruct((count,), x.dtype))

    def take(self, sources: Sequence[Parts | Stored], places: np.ndarray) -> Parts:
        """The elements at these places, counted through all the sources."""
        self.check_fits(places.shape)
        if len(sources) == 1 and isinstance(x := sources[0], Stored):
            places, sources = stored.in_memory(x.views, places), [x._replace(views=())]
            if x.size > LONGEST_READ_WHOLE and x.name not in self._in_registers:
                return self._load(x, places)
        parts = zip(*map(self.loaded, sources), strict=True)
        return tuple(self._builder.take(part, places) for part in parts)

    def _load(self, x: Stored, places: np.ndarray) -> Parts:
        index = self._builder.constant(places.astype(team.index_type(x.size)))
        return self._builder.load(x.name, index, self._new_elements(x, places.size))

    def row(self, x: Parts | Stored, aval: Any, i: int) -> Parts | Stored:
        size = aval.size // aval.shape[0]
        if isinstance(x, Stored) and size:
            return stored.row(x, aval.shape, i)
        return self.take([x], np.arange(i * size, (i + 1) * size))

    def broadcast(self, value: Parts, aval: Any, shape: Sequence[int]) -> Parts:
        if aval.shape == shape:
            return value
        return self.take([value], np.broadcast_to(np.arange(aval.size).reshape(aval.shape), shape))

    def elementwise(self, function: str, inputs: Sequence[Parts], avals: Any, result: Any) -> Parts:
        operands = [
            x if aval.size == 1 else self.broadcast(x, aval, result.shape)
            for x, aval in zip(inputs, avals, strict=True)
        ]
        compute, dtypes = self._builder.compute, self.part_types(result)
        if function in ("mul", "pow"):  # Their operands may have other types than their result.
            operands = [(compute("convert_element_type", dtypes[0], *x),) for x in operands]
        return tuple(
            compute(function, dtype, *(x[i % len(x)] for x in operands))
            for i, dtype in enumerate(dtypes)
        )
