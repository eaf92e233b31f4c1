"""Computes V f(w) Vᴴ: in one kernel for tiny matrices, and otherwise by `eigh` and then XLA."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import rule_primitive, wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.sharding import shard_batch_like
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg.eigen import frechet, largest, scalar
from jaxgpuops.linalg.eigen.primitive import solve_at
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import leading_square, leading_values
from jaxgpuops.linalg.in_threads import InThreads

# In ε. A covariance that is summed over m samples in turn errs by up to 0.2 √m of them.
SUMMING_ERROR = 64

_in_threads = InThreads("matrix_function")


@dataclasses.dataclass(frozen=True)
class MatrixFunction:
    name: str
    parts: tuple[frechet.Function, ...]  # The real part of f, and then any imaginary part.
    implementation: Implementation
    rounds_up: bool = False  # Whether a negative value of rounding size counts as zero.
    # Whether the last parameter is a share of the largest value, which raises the floor before it.
    has_relative_floor: bool = False

    @property
    def _is_rounded_power(self) -> bool:
        return self.rounds_up and self.parts[0] is scalar.power

    def spectrum(
        self, a: jax.Array, parameters: Sequence[jax.Array], sizes: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """(w, v), with no derivatives. The padding repeats the first value."""
        w, v = solve_at(a, sizes, implementation=self.implementation)
        if sizes is not None:
            w = leading_values(w, sizes, jnp.where(sizes[..., None] > 0, w[..., :1], 1))
        if not self.rounds_up:
            return w, v
        counts_as_zero = (w < 0) & (w >= -_rounding_allowance(w, sizes)[..., None])
        if self._is_rounded_power:  # A whole power takes a negative value as it is.
            p = shard_batch_like(parameters[0], jax.typeof(w), w.ndim - 1)
            counts_as_zero &= (p != jnp.round(p))[..., None]
        return jnp.where(counts_as_zero, 0, w), v

    def from_spectrum(
        self,
        spectrum: Sequence[jax.Array],
        sizes: jax.Array | None,
        a: jax.Array,
        *parameters: jax.Array,
    ) -> jax.Array:
        """Derivatives go through `a` and the parameters."""
        w, v = spectrum
        if self._is_rounded_power:
            parameters += (_rounding_allowance(w, sizes),)
        a = leading_square(a, sizes)
        if self.has_relative_floor:
            parameters = *parameters[:-2], *largest.floors(a, w, v, *parameters[-2:])
        results = [frechet.derivative(f, (a, w, v), parameters, []) for f in self.parts]
        if len(results) == 1:
            return leading_square(results[0], sizes)
        real, imaginary = (x.astype(np.promote_types(a.dtype, np.complex64)) for x in results)
        return leading_square(real + imaginary * 1j, sizes)

    def with_spectrum(
        self, a: jax.Array, parameters: Sequence[jax.Array], sizes: jax.Array | None
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        spectrum = self.spectrum(a, parameters, sizes)
        return self.from_spectrum(spectrum, sizes, a, *parameters), spectrum

    def __call__(
        self, a: jax.Array, parameters: Sequence[jax.Array], sizes: jax.Array | None
    ) -> jax.Array:
        """A parameter leads with the batch's axes, or axes of one for them."""
        if 0 in a.shape:
            is_real = len(self.parts) == 1
            return a if is_real else a.astype(np.promote_types(a.dtype, np.complex64))
        return self.with_spectrum(a, parameters, sizes)[0]


def _rounding_allowance(w: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """How far below zero rounding may put a value of a positive semidefinite matrix."""
    n = w.shape[-1] if sizes is None else sizes.astype(w.dtype)
    return (n + SUMMING_ERROR) * float(jnp.finfo(w.dtype).eps) * spectral_radius(w)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def in_one_kernel(
    f: MatrixFunction, a: jax.Array, parameters: Sequence[jax.Array], sizes: jax.Array | None
) -> jax.Array:
    """The same as calling `f`.

    A derivative stores the spectrum. Solving again costs about as much at n = 3, and grows faster.
    """
    return _in_threads(f.name, f, (a, parameters, sizes), a.ndim - 2, f.implementation)


def _in_one_kernel_jvp(f: MatrixFunction, primals: Any, tangents: Any) -> Any:
    a, parameters, sizes = primals
    how = a.ndim - 2, f.implementation
    moved = rule_primitive.nonzero([tangents[0], *tangents[1]])

    def tangent(inputs: Any, moved: Any, spectrum: Any, sizes: Any) -> jax.Array:
        value = functools.partial(f.from_spectrum, spectrum, sizes)
        return rule_primitive.partial_jvp(value, inputs, moved)[1]

    with wide.enabled_for(a.dtype):
        result, spectrum = _in_threads(f.name, f.with_spectrum, primals, *how)
        arguments = (a, *parameters), moved, spectrum, sizes
        return result, _in_threads(DERIVATIVE + f.name, tangent, arguments, *how)


in_one_kernel.defjvp(_in_one_kernel_jvp, symbolic_zeros=True)
