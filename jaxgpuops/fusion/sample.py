"""The function that the primitive carries, and the batch that its operands form."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops.fusion import jaxprs


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the batch of an operand or a result is stored."""

    batch_last: bool = False  # Whether the caller keeps the last batch axis after the sample's.
    summed: tuple[int, ...] = ()  # The batch axes that a result is summed over, from -1 down.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampleFunction:
    """Two that compute the same values are equal, so that an eager call compiles only once.

    Their derivatives may still differ, so nothing that is derived from one may be cached.
    """

    name: str
    jaxpr: Any
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]  # All that are sums are over the same axes.
    refusal: str | None = None  # Why no kernel may run it, if that is already known.
    # For XLA, if it has sums: the results of whole operands, with no copy of a sum for each sample.
    of_batch: Callable[..., Sequence[jax.Array]] | None = None

    @functools.cached_property
    def outline(self) -> Hashable:
        return self.name, jaxprs.outline(self.jaxpr), self.operands, self.results, self.refusal

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.outline)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, SampleFunction) and self.outline == other.outline
        )

    def __repr__(self) -> str:
        """A sharded program is told from another by this."""
        return f"<{self.name} {hashlib.sha256(repr(self.outline).encode()).hexdigest()[:32]}>"

    def batch_shape(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The operands lead with the same count of batch axes, where a size of one is shared."""
        depth = operands[0].ndim - self.jaxpr.in_avals[0].ndim
        return jnp.broadcast_shapes(*(x.shape[:depth] for x in operands))

    def result_types(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        batch = list(enumerate(self.batch_shape(operands)))
        return [
            jax.ShapeDtypeStruct(
                (*(1 if i - len(batch) in x.summed else n for i, n in batch), *aval.shape),
                aval.dtype,
            )
            for aval, x in zip(self.jaxpr.out_avals, self.results, strict=True)
        ]

    @functools.cached_property
    def needs(self) -> list[list[bool]]:
        """For each result, whether it needs each operand."""
        return jaxprs.needs(self.jaxpr)

    def only(
        self, results: Sequence[bool], operands: Sequence[Any]
    ) -> tuple["SampleFunction", list[bool]]:
        """The function of these results, and which operands it takes.

        It keeps an operand that it doesn't read if no other has the length of some batch axis.
        """
        jaxpr, used = jaxprs.pruned(self.jaxpr, results)
        kept = list(used)
        for axis, size in enumerate(self.batch_shape(operands)):
            spans = [x.shape[axis] == size for x in operands]
            if not any(itertools.compress(spans, kept)):
                kept[spans.index(True)] = True
        kept[0] |= not any(kept)
        if kept != used:
            jaxpr, _ = jaxprs.pruned(self.jaxpr, results, kept)
        function = dataclasses.replace(
            self,
            jaxpr=jaxpr,
            operands=tuple(itertools.compress(self.operands, kept)),
            results=tuple(itertools.compress(self.results, results)),
            of_batch=self.of_batch and functools.partial(self._of_some, results, kept),
        )
        return function, kept

    def _of_some(self, results: Any, kept: Sequence[bool], *operands: Any) -> list[jax.Array]:
        """`of_batch`, with zeros for the operands that these results don't need."""
        avals, given = self.jaxpr.in_avals, iter(operands)
        ones = (1,) * (operands[0].ndim - avals[kept.index(True)].ndim)
        filled = [
            next(given) if is_kept else jnp.zeros((*ones, *aval.shape), aval.dtype)
            for aval, is_kept in zip(avals, kept, strict=True)
        ]
        return list(itertools.compress(self.of_batch(*filled), results))  # type: ignore[misc]


def refused(why: str) -> ValueError:
    return ValueError(f'fused_vmap has no kernel for this: {why}. Or use implementation="auto".')


def passing_on(name: str, avals: Sequence[Any], refusal: str) -> SampleFunction:
    """Marks results for `explain`, which then says why no kernel computed them."""
    with jaxprs.sample_settings():
        identity = jax.make_jaxpr(lambda *xs: xs)(*map(jaxprs.plain, avals))
    return left_to_xla(name, identity, refusal)


def left_to_xla(name: str, jaxpr: Any, refusal: str) -> SampleFunction:
    operands, results = ((Layout(),) * len(xs) for xs in (jaxpr.in_avals, jaxpr.out_avals))
    return SampleFunction(name, jaxpr, operands, results, refusal)
