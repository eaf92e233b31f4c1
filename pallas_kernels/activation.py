"""A user's elementwise function, which a kernel applies to a vector of sums."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pallas_kernels import team
from pallas_kernels.team import Member, Value
from pallas_kernels.team.compiler import quick
from pallas_kernels.team.compiler.execute import Lane
from pallas_kernels.team.compiler.program import Block
from pallas_kernels.team.compiler.translate import Translator


def _logistic(x: jax.Array, **_: Any) -> jax.Array:
    """In four instructions, where lax's takes twenty. It errs as if `x` were rounded once more."""
    if x.dtype != np.float32:
        return 1 / (1 + jnp.exp(-x))
    return quick.reciprocal(1 + quick.power_of_two(x * -math.log2(math.e)))


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """A function from one real scalar to one or more of its type, such as a value and its slope.

    Two that compute the same values are equal, so that an eager call compiles only once. Their
    derivatives may still differ, so none may be cached.
    """

    name: str
    jaxpr: Any = dataclasses.field(compare=False)
    outline: Hashable

    def __repr__(self) -> str:
        """A sharded program is told from another by this."""
        return f"<{self.name} {hashlib.sha256(repr(self.outline).encode()).hexdigest()[:32]}>"

    @property
    def dtype(self) -> np.dtype:
        return self.jaxpr.in_avals[0].dtype

    def __len__(self) -> int:
        return len(self.jaxpr.out_avals)

    def of_array(self, sums: jax.Array) -> Sequence[jax.Array]:
        """In plain JAX."""
        function = jaxpr_as_fun(self.jaxpr)
        for _ in sums.shape:
            function = jax.vmap(function)
        return function(sums.astype(self.dtype))

    def of_registers(self, member: Member, sums: Value) -> list[Value]:
        """Of a thread's vector, or of its scalar."""
        is_vector = jnp.ndim(sums) == 2
        if is_vector and len(sums) == 1:  # To a compiled block, one element is a scalar.
            return [member.stack([x]) for x in self.of_registers(member, *member.unstack(sums))]
        return Lane(member, {}).run(compiled(self, len(sums) if is_vector else 1), [sums])


@functools.lru_cache(maxsize=256)
def compiled(activation: Activation, size: int) -> Block:
    """For a vector of this size. It raises `Unsupported` for what a thread can't run."""
    with team.kernel_settings():
        closed = jax.make_jaxpr(activation.of_array)(
            jax.ShapeDtypeStruct((size,), activation.dtype)
        )
        return Translator(activation.name, {"logistic": _logistic}).body(
            closed.jaxpr, closed.consts
        )


def times_slopes(cotangent: Value, slopes: Value) -> Value:
    """As in ReLU's own rule, nothing passes a slope of zero, not even NaN."""
    return jnp.where(slopes == 0, 0, cotangent) * slopes
