"""Turns a body's jaxpr into a block of steps, or says which function a lane can't run.

Shapes, calls and complex numbers end here. A value becomes its parts: one flat variable, or two.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from pallas_kernels import team
from pallas_kernels.team.arithmetic import FUNCTIONS
from pallas_kernels.team.compiler import pruning, quick, stored
from pallas_kernels.team.compiler.builder import Builder
from pallas_kernels.team.compiler.calls import member_call
from pallas_kernels.team.compiler.moves import MOVES
from pallas_kernels.team.compiler.program import Block, Variables
from pallas_kernels.team.compiler.rewrites import COMPLEX_REWRITES, REWRITES, Rewrite
from pallas_kernels.team.compiler.stored import Stored

Parts = Variables

LONGEST_VALUE = 4096  # A lane has 255 registers. Far past that, a kernel takes minutes to compile.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


class Unsupported(TypeError):
    """A thread can't run the function."""


def _flat(values: Sequence[Parts]) -> Variables:
    return tuple(itertools.chain(*values))


class Translator:
    """`subject` names the function in errors. `routines` are more rewrites, by primitive."""

    def __init__(self, subject: str, routines: Mapping[str, Rewrite]) -> None:
        self._subject, self._routines = subject, routines
        self._builder = Builder()
        self._traced: dict[Any, Any] = {}
        self._in_registers: dict[Stored, Parts] = {}
        self._source: Any = None  # The equation that the user wrote, not one inside it.

    def body(self, jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Stored] = ()) -> Block:
        """Each constant is an array or a `Stored`. The first arguments may be `inputs` too."""

        def run(*parameters: Parts) -> list[Parts]:
            known = [x if isinstance(x, Stored) else self._constant(x, x.dtype) for x in constants]
            return self._run(jaxpr, known, [*inputs, *parameters])

        return pruning.pruned(self._block([v.aval for v in jaxpr.invars[len(inputs) :]], run))

    def _refuse(self, problem: str, mend: str) -> Unsupported:
        if self._source is None:
            return Unsupported(f"{self._subject} uses {problem}; {mend}.")
        name = self._source.params.get("name", self._source.primitive.name)
        where = source_info_util.summarize(self._source.source_info)
        return Unsupported(
            f"{self._subject} can't run `{name}` at {where}: it uses {problem}; {mend}."
        )

    def _loaded(self, value: Parts | Stored) -> Parts:
        """An input is read once, outside every loop, just before its first use."""
        if not isinstance(value, Stored):
            return value
        if value not in self._in_registers:
            parts = self._new(jax.ShapeDtypeStruct((value.size,), value.dtype))
            self._builder.read(value.name, parts)
            self._in_registers[value] = parts
        return self._in_registers[value]

    def _check_type(self, dtype: Any) -> None:
        # By its scalar type, since a dtype whose byte order was swapped is never built in.
        is_number = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
        is_plain = is_number and np.dtype(dtype.type).isbuiltin == 1
        if not is_plain and dtype != jnp.bfloat16:
            raise self._refuse(
                f"values of dtype {dtype}",
                "use bool, integers of 8 bits or more, floats of 16 or more, or complex numbers",
            )

    def _check(self, aval: Any) -> None:
        self._check_type(aval.dtype)
        if aval.size > LONGEST_VALUE:
            raise self._refuse(
                f"an array of shape {aval.shape}, and a thread may hold {LONGEST_VALUE} elements",
                "pass it as an input or keep it in scratch, and load a part at a time",
            )

    def _new(self, aval: Any) -> Parts:
        self._check(aval)
        count, dtype = 1 + team.is_complex(aval.dtype), team.part_type(aval.dtype)
        return tuple(self._builder.variable(aval.size, dtype) for _ in range(count))

    def _block(self, avals: Sequence[Any], function: Callable[..., Sequence[Parts]]) -> Block:
        with self._builder.block() as steps:
            parameters = list(map(self._new, avals))
            results = list(map(self._loaded, function(*parameters)))
        return Block(_flat(parameters), tuple(steps), _flat(results))

    def _constant(self, value: Any, dtype: np.dtype) -> Parts:
        self._check(jax.core.ShapedArray(np.shape(value), dtype))
        value = np.asarray(value).astype(dtype)
        parts = (value.real, value.imag) if team.is_complex(dtype) else (value,)
        return tuple(map(self._builder.constant, parts))

    def _take(self, sources: Sequence[Parts], places: np.ndarray) -> Parts:
        """The elements at these places, counted through all the sources."""
        self._check(jax.core.ShapedArray(places.shape, sources[0][0].dtype))
        return tuple(self._builder.take(part, places) for part in zip(*sources, strict=True))

    def _broadcast(self, value: Parts, aval: Any, shape: Sequence[int]) -> Parts:
        if aval.shape == shape:
            return value
        return self._take([value], np.broadcast_to(np.arange(aval.size).reshape(aval.shape), shape))

    def _run(self, jaxpr: Any, constants: Any, arguments: Sequence[Any]) -> list[Parts]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(v: Any) -> Parts:
            aval = v.aval
            return self._constant(v.val, aval.dtype) if isinstance(v, Literal) else known[v]

        for equation in jaxpr.eqns:
            with self._blaming(equation):
                results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    @contextlib.contextmanager
    def _blaming(self, equation: Any) -> Iterator[None]:
        outer = self._source
        if outer is None or outer.primitive.name in ("while", "cond", "scan", "member"):
            self._source = equation
            self._builder.source = equation.source_info
        yield
        self._source, self._builder.source = outer, outer and outer.source_info

    def _call(self, closed: Any, arguments: Sequence[Parts]) -> list[Parts]:
        jaxpr = getattr(closed, "jaxpr", closed)  # Before JAX 0.11, some are closed and some not.
        pairs = zip(getattr(closed, "consts", ()), jaxpr.constvars, strict=True)
        return self._run(jaxpr, [self._constant(x, v.aval.dtype) for x, v in pairs], arguments)

    def _equation(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        avals, results = ([v.aval for v in vs] for vs in (equation.invars, equation.outvars))
        for result in results:
            self._check_type(result.dtype)
        if not equation.effects and not any(aval.size for aval in results):
            return list(map(self._new, results))
        if name in _CALLS:
            return self._call(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name == "call_hi_primitive":  # A function, such as searchsorted, that JAX expands late.
            expand = equation.primitive.to_lojax
            return self._rewritten(expand, inputs, avals, params)
        if name == "while":
            return self._while(inputs, results, **params)
        if name == "cond":
            return self._cond(inputs, results, params["branches"])
        if name in self._routines:
            return self._routine(name, inputs, avals, params)
        if name == "scan":  # Its rewrite may index an input that is still in memory.
            return self._rewritten(REWRITES[name], inputs, avals, params)
        if inputs and isinstance(x := inputs[0], Stored):
            if MOVES.get(name) is MOVES["copy"] or stored.keeps_order(
                name, params, avals[0], results[0]
            ):
                return inputs
            if name in stored.READS and (name != "slice" or x.size > stored.LONGEST_READ_WHOLE):
                read = functools.partial(stored.READS[name], x, avals[0].shape)
                return self._rewritten(read, inputs[1:], avals[1:], params)
        inputs = list(map(self._loaded, inputs))
        if equation.primitive is member_call:
            return self._member_call(inputs, **params)
        if equation.primitive in quick.PRIMITIVES:
            method, (x,) = quick.PRIMITIVES[equation.primitive], inputs[0]
            return [(self._builder.pure("quick", (x,), method, x.size, x.dtype),)]
        if name in MOVES:
            return self._move(name, inputs, avals, params)
        if name == "iota":
            places = np.indices(results[0].shape)[params["dimension"]]
            return [self._constant(places, results[0].dtype)]
        if name in ("real", "imag"):
            return [(inputs[0][name == "imag"],)]
        if name == "complex":
            shapes = [results[0].shape] * 2
            return [_flat(list(map(self._broadcast, inputs, avals, shapes)))]
        if name == "select_n" and avals[0].dtype == np.bool_ and len(inputs) == 3:
            return [self._elementwise("select", inputs, avals, results[0])]
        is_complex = any(team.is_complex(aval.dtype) for aval in (*avals, *results))
        if rewrite := (is_complex and COMPLEX_REWRITES.get(name)) or REWRITES.get(name):
            with contextlib.suppress(NotImplementedError):
                return self._rewritten(rewrite, inputs, avals, params)
        keeps_bits = name != "bitcast_convert_type" or avals[0].shape == results[0].shape
        if name in FUNCTIONS and not is_complex and keeps_bits:
            if params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN:
                name = "round_to_even"
            return [self._elementwise(name, inputs, avals, results[0])]
        raise self._refuse(
            f"`{name}`{' of complex numbers' * is_complex}, which has no GPU code for one thread",
            "call it outside the kernel, or write it with elementwise functions",
        )

    def _routine(self, name: str, inputs: Any, avals: Any, params: Any) -> list[Parts]:
        try:
            return self._rewritten(self._routines[name], inputs, avals, params)
        except NotImplementedError as error:
            raise self._refuse(str(error), "call it outside the kernel") from None

    def _rewritten(self, rewrite: Rewrite, inputs: Any, avals: Any, params: Any) -> list[Parts]:
        types = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
        key = rewrite, types, tuple(params.items())
        if key not in self._traced:
            with team.kernel_settings():
                self._traced[key] = jax.make_jaxpr(lambda *xs: rewrite(*xs, **params))(*types)
        return self._call(self._traced[key], inputs)

    def _move(self, name: str, inputs: list[Parts], avals: Any, params: Any) -> Sequence[Parts]:
        if MOVES[name] is MOVES["copy"]:
            return inputs
        ends = np.cumsum([aval.size for aval in avals])
        places = [
            np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(avals, ends, strict=True)
        ]
        return [self._take(inputs, np.asarray(p)) for p in MOVES[name](*places, **params)]

    def _elementwise(
        self, function: str, inputs: Sequence[Parts], avals: Any, result: Any
    ) -> Parts:
        operands = [
            x if aval.size == 1 else self._broadcast(x, aval, result.shape)
            for x, aval in zip(inputs, avals, strict=True)
        ]
        compute, dtype = self._builder.compute, team.part_type(result.dtype)
        if function in ("mul", "pow"):  # Their operands may have other types than their result.
            operands = [(compute("convert_element_type", dtype, *x),) for x in operands]
        return tuple(
            compute(function, dtype, *(x[i % len(x)] for x in operands))
            for i in range(max(map(len, operands)))
        )

    def _while(
        self,
        inputs: list[Parts],
        avals: Any,
        *,
        cond_nconsts: int,
        body_nconsts: int,
        **jaxprs: Any,
    ) -> list[Parts]:
        first = cond_nconsts + body_nconsts
        tested, used = inputs[:cond_nconsts], inputs[cond_nconsts:first]
        if any(aval.shape for aval in jaxprs["cond_jaxpr"].out_avals):
            raise self._refuse("a loop under vmap", "write a loop with one condition")
        blocks = (
            self._block(avals, lambda *state: self._call(jaxprs["cond_jaxpr"], [*tested, *state])),
            self._block(avals, lambda *state: self._call(jaxprs["body_jaxpr"], [*used, *state])),
        )
        outputs = list(map(self._new, avals))
        state = _flat(list(map(self._loaded, inputs[first:])))
        self._builder.add("loop", state, _flat(outputs), None, *blocks)
        return outputs

    def _cond(self, inputs: list[Parts], avals: Any, branches: Sequence[Any]) -> list[Parts]:
        blocks = tuple(self._block([], lambda b=b: self._call(b, inputs[1:])) for b in branches)
        outputs = list(map(self._new, avals))
        self._builder.add("switch", self._loaded(inputs[0]), _flat(outputs), None, *blocks)
        return outputs

    def _member_call(
        self, inputs: list[Parts], *, kind: str, results: Any, detail: Any, join: Any
    ) -> list[Parts]:
        blocks = []
        if join:
            own = len(inputs) - len(join.jaxpr.constvars)
            inputs, constants = inputs[:own], inputs[own:]
            blocks.append(
                self._block(results * 2, lambda *ab: self._run(join.jaxpr, constants, ab))
            )
        outputs = list(map(self._new, results))
        self._builder.add(kind, _flat(inputs), _flat(outputs), detail, *blocks)
        return outputs
