"""`fused_vmap`. It is `jax.vmap` of a call of the primitive, whose batching rule adds the axis."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.api_util import flatten_axes
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

from jaxgpuops._core import compat, sharding
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.fusion import fit, jaxprs, sample, sharing
from jaxgpuops.fusion.primitive import fused_call, refused
from jaxgpuops.fusion.sample import Layout, SampleFunction
from pallas_kernels.team.compiler.moves import MOVES

LARGEST_CONSTANT = 64  # Elements of a NumPy array that become part of the kernel's text.

# The choice of an outer call that only adds a batch axis to the calls inside it.
_outer_choice = contextvars.ContextVar[Implementation]("outer_choice", default="auto")


def fused_vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    implementation: Implementation = "auto",
) -> Callable[..., Any]:
    """`jax.vmap(f, in_axes, out_axes)` as one kernel, in which each thread takes one sample.

    Its derivatives are such kernels too. They compute `f` again, and so save only its operands.
    Products are at full precision. Under "auto", an `f` that is too large for a thread, or that
    uses something a thread can't run, is left to `jax.vmap`, and `explain` says why.

    Args:
        f: A function of one sample, in ordinary JAX. It may call small linear algebra.
        in_axes: The mapped axis of each argument, or None for a shared one, as for `jax.vmap`.
        out_axes: Where each result has its mapped axis, as for `jax.vmap`.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}; call fused_vmap(f)(*args).")
    check_implementation(implementation)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    jax.vmap(f, in_axes, out_axes)  # For its checks of the axes.

    @functools.wraps(f, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        choice = implementation if _outer_choice.get() == "auto" else _outer_choice.get()
        call = _Call(f, in_axes, out_axes, choice, compat.runs_eagerly())
        on_sample = functools.wraps(f, updated=())(lambda *args, **kwargs: call.run(args, kwargs))
        return jax.vmap(on_sample, in_axes, out_axes)(*args, **kwargs)

    return fused


def _name_of(f: Any) -> str:
    return _name_of(f.func) if isinstance(f, functools.partial) else getattr(f, "__name__", "f")


def _layout(aval: Any, axis: int | None) -> Layout:
    return Layout(batch_last=aval.ndim > 0 and axis in (-1, aval.ndim))


def _only_nests(jaxpr: Any) -> bool:
    """Whether it does nothing but move axes around other fused calls."""
    others = [e.primitive.name for e in jaxpr.eqns if e.primitive is not fused_call]
    return len(others) < len(jaxpr.eqns) and all(name in MOVES for name in others)


class _Call:
    """One call's work under `jax.vmap`, where the arguments are those of one sample."""

    def __init__(
        self, f: Any, in_axes: Any, out_axes: Any, implementation: Implementation, is_eager: bool
    ):
        self.f, self.name, self.in_axes, self.out_axes = f, _name_of(f), in_axes, out_axes
        self.implementation, self.is_eager = implementation, is_eager

    def run(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        axes = flatten_axes("fused_vmap in_axes", structure, (self.in_axes, 0))
        # Unmapped arguments reach f as they are, and any tracer among them becomes a constant.
        mapped = [i for i, axis in enumerate(axes) if axis is not None]
        samples = [leaves[i] for i in mapped]

        def of_samples(*traced: Any) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(mapped, traced, strict=True))
            args, kwargs = jax.tree.unflatten(structure, given.values())
            return self.f(*args, **kwargs)

        try:
            with jaxprs.sample_settings():
                trace = jax.make_jaxpr(
                    functools.wraps(self.f, updated=())(of_samples), return_shape=True
                )
                closed, shapes = trace(*(jaxprs.plain(jax.typeof(x)) for x in samples))
        except jax.errors.JAXTypeError:
            if self.implementation in ("pallas", "interpret"):
                raise
            why = f"{self.name} reads the value of an array in Python"
            return self._by_vmap(lambda: of_samples(*samples), why)
        if effectful := [e for e in closed.jaxpr.eqns if e.effects]:
            where = source_info_util.summarize(effectful[0].source_info)
            why = f"{self.name} has a side effect or a collective at {where}; move it out"
            return self._by_vmap(lambda: of_samples(*samples), why)
        if _only_nests(closed.jaxpr):
            token = _outer_choice.set(self.implementation)
            try:
                return of_samples(*samples)
            finally:
                _outer_choice.reset(token)

        closed, shared = self._with_operands(closed)
        parts, out_structure = sharing.split(closed, len(samples)), jax.tree.structure(shapes)
        out_axes = flatten_axes("fused_vmap out_axes", out_structure, self.out_axes)
        in_axes = [axes[i] for i in mapped] + [None] * (len(parts.own.in_avals) - len(mapped))
        function = SampleFunction(
            self.name,
            parts.own,
            tuple(map(_layout, parts.own.in_avals, in_axes)),
            tuple(map(_layout, parts.own.out_avals, itertools.compress(out_axes, parts.varies))),
        )
        if self.implementation != "reference":
            why = fit.compile_for_thread(function)
        if self.implementation == "reference" or isinstance(why, str):
            reason = 'implementation="reference"' if self.implementation == "reference" else why
            return self._by_vmap(lambda: of_samples(*samples), str(reason))
        return jax.tree.unflatten(out_structure, self._fused(function, parts, samples, shared))

    def _with_operands(self, closed: Any) -> tuple[Any, list[Any]]:
        """Most constants become the last inputs, so that a new value compiles nothing."""

        def stays(x: Any) -> bool:
            is_small = not isinstance(x, jax.Array) and np.size(x) <= LARGEST_CONSTANT
            return is_small and (x.dtype.kind in "biu" or not self.is_eager)

        constants, jaxpr = jaxprs.constants_of(closed), closed.jaxpr
        kept = {v: x for v, x in constants.items() if stays(x)}
        passed = {v: x for v, x in constants.items() if v not in kept}
        opened = jaxprs.assemble(closed, kept, [*jaxpr.invars, *passed], jaxpr.eqns, jaxpr.outvars)
        return opened, list(passed.values())

    def _fused(
        self, function: SampleFunction, parts: sharing.Split, samples: Any, shared: Any
    ) -> list[Any]:
        ahead = self._ahead(parts.shared, shared)
        count = len(function.operands) - len(samples)
        operands, own = [*samples, *ahead[:count]], []
        if function.results:
            own = fused_call(*operands, function=function, implementation=self.implementation)
        weak = [aval.weak_type for aval in function.jaxpr.out_avals]
        own = [compat.weakly_typed(x) if w else x for x, w in zip(own, weak, strict=True)]
        sources = iter(ahead[count:]), iter(own)
        return [next(sources[varies]) for varies in parts.varies]

    def _ahead(self, jaxpr: Any, shared: Sequence[Any]) -> list[Any]:
        """On a mesh it goes through the primitive, which gives the results their types there."""
        if not jaxpr.jaxpr.eqns or sharding.mesh_of(list(map(jax.typeof, shared))).empty:
            return list(jaxpr_as_fun(jaxpr)(*shared))
        layouts = [(Layout(),) * len(avals) for avals in (jaxpr.in_avals, jaxpr.out_avals)]
        function = SampleFunction(self.name, jaxpr, *layouts, "all samples share this part")
        return fused_call(*shared, function=function, implementation="auto")

    def _by_vmap(self, call: Callable[[], Any], why: str) -> Any:
        if self.implementation in ("pallas", "interpret"):
            raise refused(why)
        with jax.default_matmul_precision("highest"):
            leaves, structure = jax.tree.flatten(call())
        marked = {
            i: x
            for i, x in enumerate(leaves)
            if isinstance(x, jax.core.Tracer) and isinstance(x.dtype, np.dtype) and not x.weak_type
        }
        if marked and not self.is_eager:
            mark = sample.passing_on(self.name, list(map(jax.typeof, marked.values())), why)
            results = fused_call(*marked.values(), function=mark, implementation="auto")
            leaves = list(
                (dict(enumerate(leaves)) | dict(zip(marked, results, strict=True))).values()
            )
        return jax.tree.unflatten(structure, leaves)
