"""Small edits of jaxprs. All of them are closed, and have no effects."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxgpuops._core import compat
from jaxgpuops._core.operation import without_rule_params
from jaxgpuops._core.sharding.avals import NO_MESH


@contextlib.contextmanager
def sample_settings() -> Iterator[None]:
    """For tracing a function of one sample, which knows no mesh, and multiplies in full."""
    with (
        jax.sharding.use_abstract_mesh(NO_MESH),
        compat.check_varying_axes(False),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
    ):
        yield


def name_of(f: Any) -> str:
    return name_of(f.func) if isinstance(f, functools.partial) else getattr(f, "__name__", "f")


def plain(aval: Any) -> Any:
    """The same type, with no mesh."""
    return jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def assemble(
    like: Any,
    constants: dict[Var, Any],
    inputs: Sequence[Var],
    equations: Sequence[Any],
    outputs: Sequence[Any],
) -> Any:
    info = like.jaxpr.debug_info.with_unknown_names()
    jaxpr = Jaxpr(list(constants), list(inputs), list(outputs), list(equations), debug_info=info)
    return ClosedJaxpr(jaxpr, list(constants.values()))


def constants_of(closed: Any) -> dict[Var, Any]:
    return dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))


def has_constants(call: Any) -> bool:
    """Of a call of `jit`, at any depth."""
    inner = walk(call.params["jaxpr"].jaxpr)
    return any(e.params["jaxpr"].consts for e in (call, *inner) if e.primitive.name == "jit")


def without_tracers(closed: Any) -> tuple[Any, list[Any]]:
    """Constants that are tracers become the last inputs. A rule's closure leaves such ones."""
    calls = (e.params["jaxpr"] for e in walk(closed.jaxpr) if e.primitive.name == "jit")
    if not any(isinstance(x, jax.core.Tracer) for j in (closed, *calls) for x in j.consts):
        return closed, []
    closed = without_mesh(inlined(closed, has_constants))
    constants, jaxpr = constants_of(closed), closed.jaxpr
    passed = {v: x for v, x in constants.items() if isinstance(x, jax.core.Tracer)}
    kept = {v: x for v, x in constants.items() if v not in passed}
    lifted = assemble(closed, kept, [*jaxpr.invars, *passed], jaxpr.eqns, jaxpr.outvars)
    return lifted, list(passed.values())


def opened(closed: Any) -> Any:
    """With its constants as the first inputs."""
    jaxpr = closed.jaxpr
    return assemble(closed, {}, [*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)


def with_constants(closed: Any, values: Sequence[Any]) -> Any:
    """The reverse of `opened`."""
    jaxpr = closed.jaxpr
    constants = constants_of(closed) | dict(zip(jaxpr.invars, values, strict=False))
    return assemble(closed, constants, jaxpr.invars[len(values) :], jaxpr.eqns, jaxpr.outvars)


def pruned(
    closed: Any, outputs: Sequence[bool], kept: Sequence[bool] | bool = False
) -> tuple[Any, list[bool]]:
    """With only these outputs, and the inputs that they need or that are `kept`; and which."""
    jaxpr, count = closed.jaxpr, len(closed.consts)
    kept = [kept] * len(jaxpr.invars) if isinstance(kept, bool) else kept
    jaxpr, used = partial_eval.dce_jaxpr(opened(closed).jaxpr, outputs, [*[False] * count, *kept])
    values = [x for x, is_used in zip(closed.consts, used, strict=False) if is_used]
    constants = dict(zip(jaxpr.invars, values, strict=False))
    inputs = jaxpr.invars[len(values) :]
    return assemble(closed, constants, inputs, jaxpr.eqns, jaxpr.outvars), list(used[count:])


def inlined(closed: Any, opens: Callable[[Any], bool]) -> Any:
    """With the equations of some calls of `jit` in their place, and on the caller's line."""
    inliner, inputs = _Inliner(opens, constants_of(closed)), closed.jaxpr.invars
    outputs = inliner.copy(closed.jaxpr, {v: v for v in (*inliner.constants, *inputs)}, None)
    return assemble(closed, inliner.constants, inputs, inliner.equations, outputs)


@dataclasses.dataclass
class _Inliner:
    opens: Callable[[Any], bool]
    constants: dict[Var, Any]
    equations: list[Any] = dataclasses.field(default_factory=list)

    def copy(self, jaxpr: Any, renamed: dict[Var, Any], source: Any) -> list[Any]:
        def read(atom: Any) -> Any:
            return atom if isinstance(atom, Literal) else renamed[atom]

        for old in jaxpr.eqns:
            new = old.replace(invars=list(map(read, old.invars)), source_info=source)
            if old.primitive.name == "jit" and self.opens(new):
                inner = old.params["jaxpr"]
                own = {v: Var(v.aval) for v in inner.jaxpr.constvars}
                self.constants.update(zip(own.values(), inner.consts, strict=True))
                own |= dict(zip(inner.jaxpr.invars, new.invars, strict=True))
                results = self.copy(inner.jaxpr, own, new.source_info)
            else:
                results = [Var(v.aval) for v in old.outvars]
                self.equations.append(new.replace(outvars=results))
            renamed.update(zip(old.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def without_mesh(value: Any) -> Any:
    """A jaxpr, or a param that may hold some, with a `plain` type for every array in it."""
    if type(value) is tuple:
        return tuple(map(without_mesh, value))
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value
    closed = value if isinstance(value, ClosedJaxpr) else ClosedJaxpr(value, ())
    renamed: dict[Var, Var] = {}

    def copy(atoms: Sequence[Any]) -> list[Any]:
        arrays = (v for v in atoms if isinstance(v, Var) and type(v.aval) is jax.core.ShapedArray)
        renamed.update({v: Var(plain(v.aval)) for v in arrays if v not in renamed})
        return [renamed.get(v, v) if isinstance(v, Var) else v for v in atoms]

    jaxpr = closed.jaxpr
    equations = [
        old.replace(
            invars=copy(old.invars),
            outvars=copy(old.outvars),
            params={name: without_mesh(param) for name, param in old.params.items()},
        )
        for old in jaxpr.eqns
    ]
    constants = dict(zip(copy(jaxpr.constvars), closed.consts, strict=True))
    new = assemble(closed, constants, copy(jaxpr.invars), equations, copy(jaxpr.outvars))
    return new if closed is value else new.jaxpr


def needs(closed: Any) -> list[list[bool]]:
    """For each output, whether it needs each input."""
    count = range(len(closed.out_avals))
    return [pruned(closed, [i == j for j in count])[1] for i in count]


def with_inner(equation: Any) -> Iterator[Any]:
    """The equation, and then all those inside it."""
    yield equation
    for inner in jaxprs_in_params(equation.params):
        yield from walk(inner)


def walk(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield from with_inner(equation)


def contents(array: Any) -> Hashable:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            return array.dtype, contents(jax.random.key_data(array))
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def outline(value: Any, of_constant: Callable[[Any], Hashable] = contents) -> Hashable:
    """Equal for two jaxprs that compute the same values, though their derivatives may differ."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        constants = tuple(map(of_constant, getattr(value, "consts", ())))
        return constants, _outline_of_jaxpr(getattr(value, "jaxpr", value), of_constant)
    if isinstance(value, tuple | list):
        return tuple(outline(x, of_constant) for x in value)
    if isinstance(value, float | complex | np.ndarray | np.generic | jax.Array):
        return contents(value)
    return value


def _outline_of_jaxpr(jaxpr: Any, of_constant: Callable[[Any], Hashable]) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    numbers = {variable: i for i, variable in enumerate(variables)}

    def atom(x: Any) -> Hashable:
        return (x.aval, contents(x.val)) if isinstance(x, Literal) else numbers[x]

    def step(equation: Any) -> Hashable:
        params = without_rule_params(equation.params)
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            params = {"call_jaxpr": params["call_jaxpr"]}
        if equation.primitive.name == "custom_lin":  # It holds a rule, which may have no hash.
            params = {"identity": id(equation)}
        if equation.primitive.name in ("remat2", "custom_vmap_call"):  # These are often new.
            params = {**params, "policy": None, "rule": None}
        operands = tuple(map(atom, equation.invars))
        return equation.primitive, outline(list(params.items()), of_constant), operands

    return (
        tuple(variable.aval for variable in variables),
        tuple(map(step, jaxpr.eqns)),
        tuple(map(atom, jaxpr.outvars)),
    )
