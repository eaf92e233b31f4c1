"""What `fused_vmap` does under `jax.vmap`, where the arguments are those of one sample.

It traces the function, and then calls the primitive on it, or leaves it to that `jax.vmap`.
"""

import contextvars
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.api_util import flatten_axes
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

import jaxgpuops
from jaxgpuops._core import compat, sharding
from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion import custom_rules, fit, jaxprs, keys, sample, sharing
from jaxgpuops.fusion.primitive import fused_call
from jaxgpuops.fusion.sample import Layout, SampleFunction, refused
from jaxgpuops.fusion.some_results import call_only
from pallas_kernels.team.compiler.moves import MOVES

# So that a reason names the user's line, also where that calls one of our functions.
source_info_util.register_exclusion(os.path.dirname(jaxgpuops.__file__) + os.sep)

LARGEST_CONSTANT = 64  # Elements of a NumPy array that become part of the kernel's text.

# The choice of an outer call that only adds a batch axis to the calls inside it.
outer_choice = contextvars.ContextVar[Implementation]("outer_choice", default="auto")


def _layout(aval: Any, axis: int | None) -> Layout:
    return Layout(batch_last=aval.ndim > 0 and axis in (-1, aval.ndim))


def _only_nests(jaxpr: Any) -> bool:
    """Whether it does nothing but move axes around other fused calls."""
    others = [e.primitive.name for e in jaxpr.eqns if e.primitive is not fused_call]
    return len(others) < len(jaxpr.eqns) and all(name in MOVES for name in others)


def _replaced(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, values, strict=True))
    return [changes.get(i, leaf) for i, leaf in enumerate(leaves)]


def _why_no_kernel(function: SampleFunction) -> str | None:
    function = keys.on_data(function)
    if isinstance(compiled := fit.compile_for_thread(function), str):
        return compiled
    for aval in (*function.jaxpr.in_avals, *function.jaxpr.out_avals):
        if not isinstance(aval.dtype, np.dtype):
            return f"{function.name} takes or returns dtype {aval.dtype}; pass its key_data instead"
    return None


def _can_be_marked(x: Any) -> bool:
    """The primitive would gather a sample that is itself sharded."""
    is_traced = isinstance(x, jax.core.Tracer) and isinstance(x.dtype, np.dtype)
    return is_traced and not any(jax.typeof(x).sharding.spec)


def _bind(function: SampleFunction, operands: Sequence[Any], how: Implementation) -> list[Any]:
    """Gives the results the types that they have under `jax.vmap`.

    Under shard_map, those of one call all vary over the same axes, so each set of axes takes one.
    """
    avals = function.jaxpr.out_avals
    function, operands = keys.on_data(function), keys.unwrapped(operands)
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    if len(set(varying)) == 1:
        results = fused_call(*operands, function=function, implementation=how)
    else:
        groups = [frozenset().union(*itertools.compress(varying, x)) for x in function.needs]
        found = {
            group: call_only(
                fused_call, function, [x == group for x in groups], operands, implementation=how
            )
            for group in dict.fromkeys(groups)
        }
        results = [found[group][i] for i, group in enumerate(groups)]
    pairs = zip(keys.wrapped(results, avals), avals, strict=True)
    return [compat.weakly_typed(x) if aval.weak_type else x for x, aval in pairs]


@dataclasses.dataclass(frozen=True)
class UserCall:
    f: Callable[..., Any]
    in_axes: Any
    out_axes: Any
    implementation: Implementation
    is_eager: bool

    @property
    def name(self) -> str:
        return jaxprs.name_of(self.f)

    @property
    def demands_kernel(self) -> bool:
        return self.implementation in ("pallas", "interpret")

    def run(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        axes = flatten_axes("fused_vmap in_axes", structure, (self.in_axes, 0))
        mapped = [i for i, axis in enumerate(axes) if axis is not None]
        samples = [leaves[i] for i in mapped]

        # Unmapped arguments reach f as they are, and any tracer among them becomes a constant.
        @functools.wraps(self.f, updated=())
        def of_samples(*values: Any) -> Any:
            args, kwargs = jax.tree.unflatten(structure, _replaced(leaves, mapped, values))
            return self.f(*args, **kwargs)

        outcome = self._traced(of_samples, samples)
        if isinstance(outcome, str):
            return self._by_vmap(of_samples, samples, outcome)
        closed, out_structure = outcome
        if _only_nests(closed.jaxpr):
            return self._by_inner_calls(of_samples, samples)
        if self.implementation == "reference":
            return self._by_vmap(of_samples, samples, 'implementation="reference"')

        closed, shared = self._with_operands(closed)
        parts = sharing.split(closed, len(samples))
        out_axes = flatten_axes("fused_vmap out_axes", out_structure, self.out_axes)
        if None in itertools.compress(out_axes, parts.varies):
            problem = "computes a result with out_axes=None in a step that reads a sample"
            return self._by_vmap(of_samples, samples, f"{self.name} {problem}; map that result too")
        function = self._function(parts, [axes[i] for i in mapped], out_axes)
        if why := _why_no_kernel(function):
            return self._by_vmap(of_samples, samples, why)
        ahead, count = self._ahead(parts.shared, shared), len(function.operands) - len(samples)
        operands = [*samples, *ahead[:count]]
        if why := custom_rules.why_summed_over_devices(function, operands):
            return self._by_vmap(of_samples, samples, why)
        own = _bind(function, operands, self.implementation) if function.results else []
        sources = iter(ahead[count:]), iter(own)
        return jax.tree.unflatten(out_structure, [next(sources[x]) for x in parts.varies])

    def _traced(self, f: Callable[..., Any], samples: Sequence[Any]) -> tuple[Any, Any] | str:
        """Its jaxpr and the tree of its results, or why the primitive can't carry it."""
        try:
            with jaxprs.sample_settings():
                avals = [jaxprs.plain(jax.typeof(x)) for x in samples]
                closed, results = jax.make_jaxpr(f, return_shape=True)(*avals)
        except (TypeError, IndexError):  # If the fault is real, `jax.vmap` raises it again.
            if self.demands_kernel:
                raise
            return f"{self.name} reads the value of an array in Python"
        if effectful := [equation for equation in closed.jaxpr.eqns if equation.effects]:
            where = source_info_util.summarize(effectful[0].source_info)
            return f"{self.name} has a side effect or a collective at {where}; move it out"
        why = custom_rules.why_only_vmap(self.name, closed.jaxpr)
        return why or (closed, jax.tree.structure(results))

    def _with_operands(self, closed: Any) -> tuple[Any, list[Any]]:
        """Most constants become the last inputs, so that a new value compiles nothing."""

        def stays(x: Any) -> bool:
            is_small = not isinstance(x, jax.Array) and np.size(x) <= LARGEST_CONSTANT
            return is_small and (x.dtype.kind in "biu" or not self.is_eager)

        closed = jaxprs.inlined(closed, jaxprs.has_constants)
        if not sharding.mesh_of([v.aval for v in closed.jaxpr.constvars]).empty:
            closed = jaxprs.without_mesh(closed)
        constants, jaxpr = jaxprs.constants_of(closed), closed.jaxpr
        # Copies: while JAX's 32-bit form of a NumPy array lives, JAX sees no change to that array.
        kept = {v: np.array(x) for v, x in constants.items() if stays(x)}
        passed = {v: x for v, x in constants.items() if v not in kept}
        opened = jaxprs.assemble(closed, kept, [*jaxpr.invars, *passed], jaxpr.eqns, jaxpr.outvars)
        return opened, list(passed.values())

    def _function(
        self, parts: sharing.Split, in_axes: Sequence[int], out_axes: Sequence[int | None]
    ) -> SampleFunction:
        own = parts.own
        operands = itertools.starmap(_layout, itertools.zip_longest(own.in_avals, in_axes))
        results = map(_layout, own.out_avals, itertools.compress(out_axes, parts.varies))
        return SampleFunction(self.name, own, tuple(operands), tuple(results))

    def _ahead(self, jaxpr: Any, shared: Sequence[Any]) -> list[Any]:
        """On a mesh it goes through the primitive, which gives the results their types there."""
        if not jaxpr.jaxpr.eqns or sharding.mesh_of(list(map(jax.typeof, shared))).empty:
            return list(jaxpr_as_fun(jaxpr)(*shared))
        function = sample.left_to_xla(self.name, jaxpr, "all samples share this part")
        return _bind(function, shared, "auto")

    def _by_inner_calls(self, f: Callable[..., Any], samples: Sequence[Any]) -> Any:
        token = outer_choice.set(self.implementation)
        try:
            return f(*samples)
        finally:
            outer_choice.reset(token)

    def _by_vmap(self, f: Callable[..., Any], samples: Sequence[Any], why: str) -> Any:
        if self.demands_kernel:
            raise refused(why)
        with jax.default_matmul_precision("highest"):
            leaves, structure = jax.tree.flatten(f(*samples))
        marked = {i: x for i, x in enumerate(leaves) if _can_be_marked(x)}
        if marked and not self.is_eager:
            mark = sample.passing_on(self.name, list(map(jax.typeof, marked.values())), why)
            leaves = _replaced(leaves, list(marked), _bind(mark, list(marked.values()), "auto"))
        return jax.tree.unflatten(structure, leaves)
