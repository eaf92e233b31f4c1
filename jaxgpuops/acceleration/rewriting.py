"""Traces a function, and puts replacements in the place of JAX's primitives, at any depth."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from jaxgpuops._core import compat, sharding, wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops.acceleration import running

Result = TypeVar("Result")
# (*operands, implementation, **the primitive's params) -> its results, or None to leave it alone.
Replacement = Callable[..., Sequence[jax.Array] | None]

REPLACEMENTS: dict[Primitive, Replacement] = {}

# The primitives whose jaxprs are ordinary programs. Any other's may be a kernel's body.
_ENTERED = frozenset(
    (
        "closed_call",
        "cond",
        "custom_jvp_call",
        "custom_lin",
        "custom_linear_solve",
        "custom_vjp_call",
        "custom_vmap_call",
        "eval_jaxpr",
        "jit",
        "remat2",
        "scan",
        "shard_map",
        "while",
    )
)
# The params that trace a custom rule when it is first needed, and return its jaxpr and more.
_TRACED_RULES = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"


def call(thunk: Callable[[], Result], implementation: Implementation) -> Result:
    """`thunk()`, rewritten. The arrays that it closes over are its jaxpr's constants."""
    leaves: list[Any] = []
    structures = []

    def computed() -> dict[int, Any]:
        results, structure = jax.tree.flatten(thunk())
        traced = {i: x for i, x in enumerate(results) if _is_traced_array(x)}
        leaves.extend(None if i in traced else x for i, x in enumerate(results))
        structures.append((structure, list(traced)))
        return traced

    closed = jax.make_jaxpr(computed)()
    ((structure, places),) = structures
    for i, result in zip(places, running.run(closed, _rewritten, implementation), strict=True):
        leaves[i] = result
    return jax.tree.unflatten(structure, leaves)


def _is_traced_array(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and isinstance(x, jax.Array)


def _rewritten(value: Any, implementation: Implementation) -> Any:
    """A jaxpr, or a param that may hold some. It is the same object if nothing changes."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _changed_jaxpr(value, implementation) or value
    if not isinstance(value, tuple):
        return value
    items = [_rewritten(x, implementation) for x in value]
    if _are_the_same(items, value):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _are_the_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


@compat.weakref_lru_cache
def _changed_jaxpr(jaxpr: Any, implementation: Implementation) -> Any:
    """JAX's caches know a jaxpr by identity. None if it stays, or it would keep itself alive."""
    if not isinstance(jaxpr, Jaxpr):
        inner = _changed_jaxpr(jaxpr.jaxpr, implementation)
        return inner and jaxpr.replace(jaxpr=inner)
    equations = [_rewritten_equation(equation, implementation) for equation in jaxpr.eqns]
    return None if _are_the_same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _rewritten_equation(equation: Any, implementation: Implementation) -> Any:
    if equation.primitive in REPLACEMENTS:
        return _replaced(equation, implementation)
    if equation.primitive.name not in _ENTERED:
        return equation
    old = equation.params
    new = {name: _rewritten_param(name, value, implementation) for name, value in old.items()}
    return equation if _are_the_same(new.values(), old.values()) else equation.replace(params=new)


def _rewritten_param(name: str, value: Any, implementation: Implementation) -> Any:
    def traced_rule(*zeros: bool) -> tuple[Any, ...]:
        jaxpr, *rest = value.call_wrapped(*zeros)
        return _rewritten(jaxpr, implementation), *rest

    def backward_rule(*args: Any) -> Any:
        return call(lambda: value.call_wrapped(*args), implementation)

    if name != "bwd" and name not in _TRACED_RULES:
        return _rewritten(value, implementation)
    rule = backward_rule if name == "bwd" else traced_rule
    return linear_util.wrap_init(rule, debug_info=value.debug_info)


def _replaced(equation: Any, implementation: Implementation) -> Any:
    """By one call of `jit`, which keeps the equation's variables and its place in the source."""
    operands, results = ([v.aval for v in vs] for vs in (equation.invars, equation.outvars))
    how = equation.primitive, implementation, tuple(equation.params.items()), tuple(results)
    with _as_when_traced(equation):
        (new,) = jax.make_jaxpr(functools.partial(_accelerated, *how))(*operands).eqns
    return equation.replace(primitive=new.primitive, params=new.params) if new.outvars else equation


@contextlib.contextmanager
def _as_when_traced(equation: Any) -> Iterator[None]:
    """Restores what surrounded it, such as a shard_map."""
    avals = [v.aval for v in (*equation.invars, *equation.outvars)]
    with equation.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        with (
            compat.extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes]),
            compat.check_varying_axes(any(aval.manual_axis_type.varying for aval in avals)),
            wide.enabled_for(*(aval.dtype for aval in avals)),
            jax.disable_jit(False),
        ):
            yield


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _accelerated(
    primitive: Primitive,
    implementation: Implementation,
    params: tuple[tuple[str, Any], ...],
    avals: tuple[Any, ...],
    *operands: jax.Array,
) -> list[jax.Array]:
    if any(map(_awaits_a_sum, (*map(jax.typeof, operands), *avals))):
        return []
    results = REPLACEMENTS[primitive](*operands, implementation=implementation, **dict(params))
    return list(map(_typed_as, results or (), avals))


def _awaits_a_sum(aval: Any) -> bool:
    """Over devices, in its value or in its cotangent. No operation takes such an array."""
    return any(x.reduced or x.unreduced for x in (aval.sharding.spec, aval.manual_axis_type))


def _typed_as(x: jax.Array, aval: Any) -> jax.Array:
    x = sharding.shard_like(lax.convert_element_type(x, aval.dtype), aval)
    return compat.weakly_typed(x) if aval.weak_type else x
