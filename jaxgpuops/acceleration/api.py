"""`accelerate`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.acceleration import convolution, linalg, modules, rewriting

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

rewriting.REPLACEMENTS.update(convolution.REPLACEMENTS | linalg.REPLACEMENTS)


def accelerate(
    f: Callable[Arguments, Result], *, implementation: Implementation = "auto"
) -> Callable[Arguments, Result]:
    """`f`, with JAX's own convolutions and linear algebra in it run on this library's kernels.

    Each replacement keeps its primitive's conventions and derivative rule, and what no kernel
    takes is left alone. Eigenvectors and singular vectors may differ from JAX's by a phase, or by
    a basis where values repeat. `explain` shows what was replaced.

    Args:
        f: Any function that JAX can trace. It is traced at each call, and gets its arguments as
            they are, but for Flax NNX modules: it gets copies, whose changes are written back.
        implementation: "auto", "pallas", "interpret" or "reference", for every replacement.

    Returns:
        A function with the arguments and the results of `f`.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}; call accelerate(f)(*args).")
    check_implementation(implementation)

    @functools.wraps(f, updated=())  # A module's attributes, or jit's, would bypass the rewriting.
    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trace = functools.partial(rewriting.call, implementation=implementation)
        return modules.call(trace, f, *args, **kwargs)

    return accelerated
