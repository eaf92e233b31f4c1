"""Times kernels with CUPTI, because a call can cost the host more than they take."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler

ITERATIONS = 7
EAGER_TURNS = 51
EAGER_CALLS = 100  # In a row. So few never fill the GPU's queue, which would make the host wait.


@dataclasses.dataclass(frozen=True)
class Timing:
    result: Any
    ms: float  # The median of several calls.
    first_call_s: float  # Wall time, with tracing and compilation.
    temporary_bytes: int


class _Recycler:
    """Feeds each result back as the donated operand."""

    def __init__(self, f: Callable[..., jax.Array], latest: jax.Array):
        self.f, self.latest = f, latest
        self.lower = self.trace = f  # Without these two, the profiler would wrap this in jit.

    def __call__(self, _: Any, *others: Any) -> None:
        self.latest = self.f(self.latest, *others).block_until_ready()


def measure(f: Callable[..., Any], *operands: Any, in_place: bool = False) -> Timing:
    """The summed time of a call's kernels.

    With `in_place`, a copy of the first operand is donated, and `f` must be idempotent.
    """
    if in_place:
        operands = operands[0].copy(), *operands[1:]
    jax.block_until_ready(operands)
    start = time.perf_counter()
    compiled = jax.jit(f, donate_argnums=(0,) if in_place else ()).lower(*operands).compile()
    result = jax.block_until_ready(compiled(*operands))
    first_call = time.perf_counter() - start

    recycler = _Recycler(compiled, result)
    timed = profiler.Cupti(finalize=False).measure(
        recycler if in_place else compiled, iterations=ITERATIONS
    )
    _, times = timed(*operands)
    memory: Any = compiled.memory_analysis()
    return Timing(recycler.latest, statistics.median(times), first_call, memory.temp_size_in_bytes)


def measure_eager(functions: Sequence[Callable[..., Any]], *operands: Any) -> list[Timing]:
    """The time that each one's repeated eager call takes to return, before its kernels finish.

    They take turns, because a host's speed can drift by half from one second to the next.
    """

    def repeat(f: Callable[..., Any]) -> float:
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            result = f(*operands)
        seconds = time.perf_counter() - start
        jax.block_until_ready(result)
        return 1000 * seconds / EAGER_CALLS

    first_calls = [_first_call(f, operands) for f in functions]
    turns = [[repeat(f) for f in functions] for _ in range(EAGER_TURNS)]
    return [
        Timing(result, statistics.median(times), seconds, 0)
        for (result, seconds), *times in zip(first_calls, *turns, strict=True)
    ]


def _first_call(f: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(f(*operands)), time.perf_counter() - start
