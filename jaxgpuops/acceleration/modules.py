"""Lets a traced function update the Flax NNX modules among its arguments.

NNX refuses to change a module, or even to split one, inside a trace that began after it was made.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax

Thunk = Callable[[], Any]


def call(trace: Callable[[Thunk], Any], f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """trace(lambda: f(*args, **kwargs)). There f gets copies, whose changes are copied back."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return trace(lambda: f(*args, **kwargs))
    kinds = nnx.Pytree, nnx.Variable
    leaves, structure = jax.tree.flatten((f, args, kwargs), lambda x: isinstance(x, kinds))
    if not (modules := {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}):
        return trace(lambda: f(*args, **kwargs))
    definition, state = nnx.split(modules)
    before = {id(x) for x in jax.tree.leaves(state)}

    def is_changed(_: Any, variable: Any) -> bool:
        return not before.issuperset(map(id, jax.tree.leaves(variable)))

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(definition, state, copy=True)
        f, args, kwargs = jax.tree.unflatten(structure, map(copies.get, range(len(leaves)), leaves))
        return f(*args, **kwargs), nnx.state(copies, is_changed)

    results, changes = trace(on_copies)
    nnx.update(modules, changes)
    return results
