"""Every difference between JAX versions that the kernels meet."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import effects
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend

_BEFORE_0_11 = jax.__version_info__ < (0, 11)

# Before 0.11, compiling for an older GPU aborts the process.
OLDEST_CAPABILITY = (9, 0) if _BEFORE_0_11 else (8, 0)

# 0.12 refuses an input that inline code may write; earlier versions have no way to say so.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY_REF = plgpu.RefType(**_READ_ONLY)


def allow_everywhere(effect: type) -> None:
    """Lets an effect pass through loops, branches, remat and custom derivatives."""
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many it carries."""
    if _BEFORE_0_11:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def default_device() -> Any:
    return backend.get_default_device()


def tensor_map(context: Any, ref: Any, transform: Any, box: tuple[int, ...], swizzle: int) -> Any:
    """A pointer to TMA's description of `transform.apply(ref)`, made at each launch."""
    return context._get_tma_desc(ref, (transform,), None, box, swizzle, None)


def call_kernel(
    kernel: Callable[..., None],
    inputs: Sequence[jax.Array],
    updated: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any],
    compiler_params: Any,
    **mesh: Any,
) -> list[jax.Array]:
    """Runs kernel(*inputs, *updated, *outputs, *scratch), and returns the middle two."""
    # XLA would have the kernel read a slice of a larger array, or write into one, as in a `scan`.
    # It then forgets that the two are one buffer, and the kernel finds nothing there to update.
    refs = [jax.new_ref(lax.optimization_barrier(x)) for x in updated]
    call = plgpu.kernel(
        kernel,
        out_type=tuple(outputs),
        scratch_types=scratch,
        compiler_params=compiler_params,
        **mesh,
    )
    if jax.__version_info__ < (0, 11, 1):
        call = call.fun  # Its custom_vmap wrapper can't take a ref there, and is never needed.
    results = call(*inputs, *refs)
    return [*(lax.optimization_barrier(jax.freeze(ref)) for ref in refs), *results]
