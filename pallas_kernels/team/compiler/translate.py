"""Turns a body's jaxpr into a block of steps, or says which function a lane can't run.

Shapes, calls and complex numbers end here.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from pallas_kernels import compat, team
from pallas_kernels.team.arithmetic import FUNCTIONS
from pallas_kernels.team.compiler import (
    complex_functions,
    known_subscripts,
    loops,
    pruning,
    quick,
    random_bits,
    stored,
)
from pallas_kernels.team.compiler.arrays import Arrays, Parts, flat
from pallas_kernels.team.compiler.blame import Blame, Unsupported
from pallas_kernels.team.compiler.builder import Builder
from pallas_kernels.team.compiler.calls import member_call
from pallas_kernels.team.compiler.moves import MOVES
from pallas_kernels.team.compiler.program import Block
from pallas_kernels.team.compiler.rewrites import REWRITES, Rewrite
from pallas_kernels.team.compiler.stored import Stored

__all__ = ["Translator", "Unsupported"]

_CALLS = (
    "jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call",
    "remat2", "checkpoint",
)  # fmt: skip
_ELEMENTS_FOR_A_SCATTER = 512  # Each index is traced by itself, which takes as long as so many.


def _live_equations(jaxpr: Any) -> list[Any]:
    needed, live = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def _least_elements(name: str, avals: Sequence[Any]) -> int:
    """That a primitive will compute, if it takes so long to trace that this must be known first."""
    if name != "gather" and not name.startswith("scatter"):
        return 0
    each = avals[0].size if name == "gather" else max(avals[0].size, _ELEMENTS_FOR_A_SCATTER)
    return math.prod(avals[1].shape[:-1]) * each


class Translator:
    """`subject` names the function in errors. `routines` are more rewrites, by primitive.

    It gives up once it has computed `most_elements`, for a caller that has another way to run it.
    """

    def __init__(
        self, subject: str, routines: Mapping[str, Rewrite], most_elements: float = math.inf
    ) -> None:
        self._elements_left = most_elements
        self._routines, self._blame = routines, Blame(subject)
        self._builder = Builder(lambda: self._blame.source)
        self._arrays = Arrays(self._builder, self._blame)
        self._traced: dict[Any, Any] = {}

    def body(self, jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Stored] = ()) -> Block:
        """Each constant is an array or a `Stored`. The first arguments may be `inputs` too."""
        avals = [v.aval for v in jaxpr.invars[len(inputs) :]]

        def run(*parameters: Parts) -> list[Parts]:
            return self._run(jaxpr, self._constants(jaxpr, constants), [*inputs, *parameters])

        return pruning.pruned(self._arrays.block(avals, run))

    def _constants(self, jaxpr: Any, values: Sequence[Any]) -> list[Any]:
        return [
            x if isinstance(x, Stored) else self._arrays.constant(x, v.aval)
            for x, v in zip(values, jaxpr.constvars, strict=True)
        ]

    def _run(self, jaxpr: Any, constants: Any, arguments: Sequence[Any]) -> list[Parts]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(v: Any) -> Parts:
            return self._arrays.constant(v.val, v.aval) if isinstance(v, Literal) else known[v]

        for equation in _live_equations(jaxpr):
            with self._blame.within(equation):
                results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _call(self, closed: Any, arguments: Sequence[Any]) -> list[Parts]:
        jaxpr = getattr(closed, "jaxpr", closed)  # Before JAX 0.11, some are closed and some not.
        return self._run(jaxpr, self._constants(jaxpr, getattr(closed, "consts", ())), arguments)

    def _rewritten(self, rewrite: Rewrite, inputs: Any, avals: Any, params: Any) -> list[Parts]:
        types = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
        key: Any = rewrite, types, tuple(params.items())
        try:
            closed = self._traced.get(key)
        except TypeError:  # A param has no hash.
            closed = key = None
        if closed is None:
            with team.kernel_settings():
                closed = jax.make_jaxpr(lambda *xs: rewrite(*xs, **params))(*types)
            self._traced[key] = closed
        return self._call(closed, inputs)

    def _equation(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params, arrays = equation.primitive.name, equation.params, self._arrays
        avals, results = ([v.aval for v in vs] for vs in (equation.invars, equation.outvars))
        for result in results:
            arrays.part_types(result)
        if not equation.effects and all(
            not aval.size or aval.dtype == jax.dtypes.float0 for aval in results
        ):
            return [self._zeros(aval) for aval in results]
        if name in _CALLS:
            inner = params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
            return self._call(inner, inputs)
        if name == "call_hi_primitive":  # A function, such as searchsorted, that JAX expands late.
            return self._rewritten(equation.primitive.to_lojax, inputs, avals, params)
        if name in ("while", "cond", "scan"):
            return getattr(self, f"_{name}")(inputs, avals, results, params)
        if name in self._routines:
            return self._routine(name, inputs, avals, params)
        if MOVES.get(name) is MOVES["copy"]:
            return inputs
        if (value := self._subscript(name, inputs, avals, results, params)) is not None:
            return [value]
        inputs = list(map(arrays.loaded, inputs))
        for result in results:
            arrays.check_fits(result.shape)
        if equation.primitive is member_call:
            return self._member_call(inputs, **params)
        if equation.primitive in quick.PRIMITIVES:
            method, (x,) = quick.PRIMITIVES[equation.primitive], inputs[0]
            return [(self._builder.pure("quick", (x,), method, x.size, x.dtype),)]
        if name in MOVES:
            return self._move(name, inputs, avals, params)
        if results and (value := self._assembled(name, inputs, avals, results[0], params)):
            return [value]
        return self._computed(name, inputs, avals, results, params)

    def _zeros(self, aval: Any) -> Parts:
        self._arrays.check_fits(aval.shape)
        dtypes = self._arrays.part_types(aval)
        return tuple(self._builder.constant(np.zeros(aval.size, dtype)) for dtype in dtypes)

    def _subscript(self, name: str, inputs: Any, avals: Any, results: Any, params: Any) -> Any:
        """The result of what needs no selects: its indices are known, or its array is in memory."""
        if name in known_subscripts.INDICES:
            self._arrays.check_fits(results[0].shape)
            if value := known_subscripts.subscript(
                self._arrays, self._rewritten, name, inputs, avals, params
            ):
                return value
        if not (inputs and results and isinstance(x := inputs[0], Stored)):
            return None
        if name in stored.READS and not random_bits.is_key(x.dtype):
            params = {**params, "x": x, "shape": avals[0].shape}
            return self._rewritten(stored.READS[name], inputs[1:], avals[1:], params)[0]
        return stored.viewed(x, name, params, avals[0], results[0])

    def _move(self, name: str, inputs: list[Parts], avals: Any, params: Any) -> Sequence[Parts]:
        ends = np.cumsum([aval.size for aval in avals])
        places = [
            np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(avals, ends, strict=True)
        ]
        return [self._arrays.take(inputs, np.asarray(p)) for p in MOVES[name](*places, **params)]

    def _assembled(self, name: str, inputs: Any, avals: Any, result: Any, params: Any) -> Any:
        """The result of what makes a constant, or joins or splits a value's parts."""
        arrays = self._arrays
        if name == "iota":
            return arrays.constant(np.indices(result.shape)[params["dimension"]], result)
        if name in ("empty", "empty2"):  # As a branch gives for the slopes of the others.
            return self._zeros(result)
        if name == "platform_index":
            return arrays.constant(self._platform(params["platforms"]), result)
        if name in ("real", "imag"):
            return (inputs[0][name == "imag"],)
        if name == "complex":
            return flat(list(map(arrays.broadcast, inputs, avals, [result.shape] * 2)))
        if name == "random_wrap":
            return flat([arrays.take(inputs, np.arange(i, avals[0].size, 2)) for i in range(2)])
        if name == "random_unwrap":
            places = np.arange(result.size).reshape(2, -1).T
            return arrays.take([(part,) for part in inputs[0]], places)
        return None

    def _computed(self, name: str, inputs: Any, avals: Any, results: Any, params: Any) -> Any:
        if _least_elements(name, avals) > self._elements_left:
            raise self._blame.refusal(
                "more arithmetic than one thread can take", "map over smaller samples"
            )
        if name in FUNCTIONS or name == "select_n":
            self._elements_left -= results[0].size
        if name == "select_n" and avals[0].dtype == np.bool_ and len(inputs) == 3:
            return [self._arrays.elementwise("select", inputs, avals, results[0])]
        is_complex = any(team.is_complex(self._number_type(a)) for a in (*avals, *results))
        if rewrite := (is_complex and complex_functions.REWRITES.get(name)) or REWRITES.get(name):
            with contextlib.suppress(NotImplementedError):
                return self._rewritten(rewrite, inputs, avals, params)
        if name in FUNCTIONS and all(len(x) == 1 for x in inputs) and not is_complex:
            if params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN:
                name = "round_to_even"
            return [self._arrays.elementwise(name, inputs, avals, results[0])]
        raise self._blame.refusal(
            f"`{name}`{' of complex numbers' * is_complex}, which has no GPU code for one thread",
            "call it outside the kernel, or write it with elementwise functions",
        )

    @staticmethod
    def _number_type(aval: Any) -> Any:
        return np.uint32 if random_bits.is_key(aval.dtype) else aval.dtype

    def _routine(self, name: str, inputs: Any, avals: Any, params: Any) -> list[Parts]:
        try:
            return self._rewritten(self._routines[name], inputs, avals, params)
        except NotImplementedError as error:
            raise self._blame.refusal(str(error), "call it outside the kernel") from None

    def _while(self, inputs: Any, avals: Any, results: Any, params: Any) -> list[Parts]:
        condition, body, arrays = params["cond_jaxpr"], params["body_jaxpr"], self._arrays
        if any(aval.shape for aval in condition.out_avals):
            return self._rewritten(loops.batched_while, inputs, avals, params)
        first = params["cond_nconsts"] + params["body_nconsts"]
        tested, used = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] : first]
        blocks = (
            arrays.block(results, lambda *state: self._call(condition, [*tested, *state])),
            arrays.block(results, lambda *state: self._call(body, [*used, *state])),
        )
        state, outputs = list(map(arrays.loaded, inputs[first:])), list(map(arrays.new, results))
        self._builder.add("loop", flat(state), flat(outputs), None, *blocks)
        return outputs

    def _platform(self, platforms: Sequence[Sequence[str] | None]) -> int:
        """The branch that an NVIDIA GPU takes. A default comes last."""
        for i, names in enumerate(platforms):
            if names is None or "cuda" in names:
                return i
        raise self._blame.refusal("code for other platforms only", "give it a default branch")

    def _cond(self, inputs: Any, avals: Any, results: Any, params: Any) -> list[Parts]:
        branches, arrays = params["branches"], self._arrays
        if platforms := params.get("branches_platforms"):
            return self._call(branches[self._platform(platforms)], inputs[1:])
        if (index := arrays.known(inputs[0], avals[0])) is not None:
            return self._call(branches[int(index)], inputs[1:])
        blocks = [arrays.block([], functools.partial(self._call, b, inputs[1:])) for b in branches]
        outputs = list(map(arrays.new, results))
        self._builder.add("switch", arrays.loaded(inputs[0]), flat(outputs), None, *blocks)
        return outputs

    def _scan(self, inputs: Any, avals: Any, results: Any, params: Any) -> list[Parts]:
        length = params["length"]
        rolled = functools.partial(self._rewritten, loops.scan, inputs, avals, params)
        asks = loops.asks_to_unroll(length, params["unroll"])
        if length and not asks and length <= loops.LONGEST_UNROLLED:
            trials = rolled, functools.partial(self._one_turn, inputs, avals, params)
            loop, turn = (pruning.pruned(self._arrays.block([], trial)) for trial in trials)
            asks = loops.unrolling_pays(loop, turn, length)
        return self._unrolled(inputs, avals, results, params) if length and asks else rolled()

    def _one_turn(self, inputs: Any, avals: Any, params: Any) -> list[Parts]:
        """As each would be if unrolled: its counters are constants, and its data are not."""
        (fixed, carried), jaxpr = compat.scan_counts(params), params["jaxpr"]
        arguments = list(inputs)
        for i, aval in list(enumerate(jaxpr.in_avals))[fixed:]:
            is_integer = not aval.shape and np.issubdtype(self._number_type(aval), np.integer)
            if i >= fixed + carried and isinstance(inputs[i], Stored):
                arguments[i] = self._arrays.row(inputs[i], avals[i], 0)
            elif i >= fixed + carried or not is_integer:
                arguments[i] = self._arrays.new(aval)
        return self._call(jaxpr, arguments)

    def _unrolled(self, inputs: Any, avals: Any, results: Any, params: Any) -> list[Parts]:
        (fixed, carried), length = compat.scan_counts(params), params["length"]
        first, arrays, turns = fixed + carried, self._arrays, {}
        carry = inputs[fixed:first]
        for i in range(length)[:: -1 if params["reverse"] else 1]:
            rows = map(functools.partial(arrays.row, i=i), inputs[first:], avals[first:])
            outputs = self._call(params["jaxpr"], [*inputs[:fixed], *carry, *rows])
            carry, turns[i] = outputs[:carried], outputs[carried:]
        columns = zip(results[carried:], *(turns[i] for i in range(length)), strict=True)
        return [*carry, *(arrays.take(rows, np.arange(aval.size)) for aval, *rows in columns)]

    def _member_call(
        self, inputs: list[Parts], *, kind: str, results: Any, detail: Any, join: Any
    ) -> list[Parts]:
        blocks = []
        if join:
            own = len(inputs) - len(join.jaxpr.constvars)
            inputs, constants = inputs[:own], inputs[own:]
            blocks.append(
                self._arrays.block(results * 2, lambda *ab: self._run(join.jaxpr, constants, ab))
            )
        outputs = list(map(self._arrays.new, results))
        self._builder.add(kind, flat(inputs), flat(outputs), detail, *blocks)
        return outputs
