"""Runs a rewritten jaxpr. Eager calls whose jaxprs differ only in their constants share a program.

The function is traced at every call, so nothing that it reads can change unseen.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import alignment, compat
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.eager import replay
from jaxgpuops._core.eager.cache import Cache
from jaxgpuops._core.eager.fingerprint import MOST_BYTES
from jaxgpuops.fusion import jaxprs

# Each has the jaxpr that it came from, which keeps alive the arrays that its key names by `id`.
_programs = Cache[tuple[Callable[..., list[jax.Array]], Any]](256)


def run(
    closed: Any, rewrite: Callable[[Any, Implementation], Any], implementation: Implementation
) -> list[jax.Array]:
    """The results of `rewrite(closed, implementation)`, which has no inputs."""
    if not compat.runs_eagerly() or _calls_back(closed.jaxpr):
        results = jax.core.eval_jaxpr(rewrite(closed.jaxpr, implementation), closed.consts)
        return list(map(_as_jit_returns, results))

    jaxpr, constants = replay.without_literals(closed)
    key = implementation, compat.trace_context(), jaxprs.outline(jaxpr, _of_inner_constant)
    if (known := _programs.get(key)) is None:
        rewritten = rewrite(jaxpr, implementation)

        def accelerated(*constants: Any) -> list[jax.Array]:
            return jax.core.eval_jaxpr(rewritten, [], *constants)

        known = _programs.add(key, (jax.jit(accelerated), jaxpr))
    return known[0](*map(alignment.aligned, constants))


def _as_jit_returns(x: Any) -> Any:
    """A jaxpr's result may be one of its constants, and still on the host."""
    stays = isinstance(x, jax.Array) or jax.typeof(x).dtype == jax.float0
    return x if stays else jnp.asarray(x)


def _calls_back(jaxpr: Any) -> bool:
    """Each trace makes its callbacks anew, so a program that held one would never be used again."""
    return any("callback" in equation.params for equation in jaxprs.walk(jaxpr))


def _of_inner_constant(x: Any) -> Hashable:
    """A jitted function may close over all of a network's weights, which are slow to fetch."""
    if isinstance(x, jax.Ref) or (isinstance(x, jax.Array) and x.nbytes > MOST_BYTES):
        return id(x)
    return jaxprs.contents(x)
