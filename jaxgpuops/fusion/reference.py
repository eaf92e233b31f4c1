"""A sample function under `jax.vmap`, once for each batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxgpuops.fusion.sample import SampleFunction
from pallas_kernels.team import sum_type


def _mapped(f: Callable[..., Any], batch: Sequence[Any], operands: Sequence[jax.Array]) -> Any:
    if not batch:
        return f(*operands)
    axes = [0 if x.shape[0] == batch[0] else None for x in operands]
    shared = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
    return jax.vmap(lambda *xs: _mapped(f, batch[1:], xs), axes)(*shared)


def by_vmap(*operands: jax.Array, function: SampleFunction, **_: Any) -> list[jax.Array]:
    if function.of_batch:
        return list(function.of_batch(*operands))
    batch = function.batch_shape(operands)
    results = list(_mapped(jaxpr_as_fun(function.jaxpr), batch, operands))
    for i, layout in enumerate(function.results):
        if axes := [len(batch) + axis for axis in layout.summed]:
            dtype = results[i].dtype
            results[i] = results[i].sum(axes, sum_type(dtype), keepdims=True).astype(dtype)
    return results
