"""Starts a kernel, on the GPU or in the interpreter."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax

from pallas_kernels.team import interpreter, mosaic
from pallas_kernels.team.device import Device
from pallas_kernels.team.hopper import member as hopper
from pallas_kernels.team.policy import TeamPolicy

_NONE: Mapping[str, Any] = MappingProxyType({})


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a kernel is planned for, and whether the interpreter stands in for it."""

    device: Device
    interpret: bool = False
    portable: bool = False  # Whether the program must also run on later GPUs.
    calls_back: bool = True  # Whether the interpreter may call Python, to raise an error.

    @property
    def has_tensor_cores(self) -> bool:
        """Hopper's, whose instructions no other GPU has, and which the interpreter lacks too."""
        return self.device.capability == (9, 0) and not (self.interpret or self.portable)


@contextlib.contextmanager
def kernel_settings(x64: bool = True) -> Iterator[None]:
    """JAX's settings while a kernel is traced and lowered, whatever the caller's are.

    64-bit types are on so that indices can pass 2^31.
    """
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def launch(
    body: Callable[..., None],
    policy: TeamPolicy,
    target: Target,
    *,
    name: str,
    inputs: Mapping[str, jax.Array],
    updated: Mapping[str, jax.Array] = _NONE,
    outputs: Mapping[str, jax.ShapeDtypeStruct] = _NONE,
    tensor_cores: bool = False,
    raise_on_fault: bool = False,
) -> list[jax.Array]:
    """Calls body(member, **buffers) in every thread. Trace and lower it under `kernel_settings`.

    Returns the `updated` arrays, which change in place where XLA can spare the original, and then
    the `outputs`. No array may be empty. With `tensor_cores`, which the target must have, the
    member is a `HopperMember`. With `raise_on_fault`, the interpreter names a bad access.
    """
    policy = policy.resolved(target.device)
    run: Callable[..., list[jax.Array]] = hopper.run if tensor_cores else mosaic.run
    if target.interpret:
        raises = target.calls_back and (raise_on_fault or interpreter.raise_on_fault)
        run = functools.partial(interpreter.run, raises=raises)
    results = run(
        body,
        policy,
        {key: x.ravel() for key, x in inputs.items()},
        {key: x.ravel() for key, x in updated.items()},
        {key: jax.ShapeDtypeStruct((x.size,), x.dtype) for key, x in outputs.items()},
        name,
    )
    shapes = [x.shape for x in updated.values()] + [x.shape for x in outputs.values()]
    return [result.reshape(shape) for result, shape in zip(results, shapes, strict=True)]
