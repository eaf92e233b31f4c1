"""The settings of JAX that kernels are written for."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def kernel_settings(x64: bool = True) -> Iterator[None]:
    """JAX's settings while a kernel is traced and lowered, whatever the caller's are.

    64-bit types are on so that indices can pass 2^31. The check for leaked tracers is off, since
    the closures that emit a kernel's code hold those of the kernel, and never use them again.
    """
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
    ):
        yield
