"""QR iteration on a crew's bidiagonal matrix. Between sweeps the crew looks for where it splits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.singular.bidiagonal import SWEPT, TO_SWEEP
from pallas_kernels.linalg.singular.sweep import Sweeper, least_entry
from pallas_kernels.team import Value

# A coupling is judged beside its own diagonal entries, which keeps many small values accurate. A
# block that has not split after this many sweeps is judged beside the whole matrix too.
PATIENT_SWEEPS = 12
MOST_SWEEPS = 200  # Of one block, as a guard against a hang.


class _Block(NamedTuple):
    """The last rows that are still coupled."""

    top: Value
    bottom: Value
    is_singular: Value  # Whether a diagonal entry is negligible.


def _entries(crew: Crew, n: int, offset: int) -> Value:
    """At the thread's rows: 0 for those above the diagonal, 1 for it, and so on along the band."""
    places = 2 * crew.own_rows(n) + offset
    return crew["bidiagonal"].get(places, SWEPT, places < 2 * n)


def diagonal(crew: Crew, n: int) -> Value:
    return _entries(crew, n, 1)


def _last_block(crew: Crew, n: int, floor: Value) -> _Block:
    """Copies the matrix to where a sweep reads it, without its negligible couplings."""
    matrix, rows, eps = crew["bidiagonal"], crew.own_rows(n), float(np.finfo(crew.real_type).eps)
    above, own, beside, following = (_entries(crew, n, offset) for offset in range(4))
    is_coupled = jnp.abs(beside) > 2 * eps * (jnp.abs(own) + jnp.abs(following)) + floor
    beside = jnp.where(is_coupled, beside, 0)
    is_negligible = jnp.abs(own) <= eps * (jnp.abs(above) + jnp.abs(beside))
    crew.barrier()
    matrix.set(2 * rows, TO_SWEEP, own, rows < n)
    matrix.set(2 * rows + 1, TO_SWEEP, beside, rows < n)
    matrix.set(2 * rows + 2, SWEPT, beside, rows + 1 < n)

    def after_last(flags: Value) -> Value:
        return crew.member.fold(jnp.where(flags, rows + 1, 0), jnp.maximum)

    bottom = crew.join(after_last(is_coupled), jnp.maximum)
    found = [after_last(flags & (rows < bottom)) for flags in (~is_coupled, is_negligible)]
    top, past_negligible = crew.join(found, jnp.maximum)
    crew.barrier()
    return _Block(top, bottom, past_negligible > top)


def diagonalise(crew: Crew, n: int, vectors: Sequence[Matrix]) -> Value:
    """Leaves the values on the `diagonal`, signed and unsorted, and tells if it converged."""
    member, sweeper, eps = crew.member, Sweeper(crew, vectors), float(np.finfo(crew.real_type).eps)
    sizes = jnp.maximum(*(jnp.abs(_entries(crew, n, offset)) for offset in range(2)))
    error = eps * crew.join(member.fold(sizes, jnp.maximum), jnp.maximum)

    def one_sweep(state: tuple[Value, _Block, Value]) -> tuple[Value, _Block, Value]:
        _, last, sweeps = state
        floor = error * jnp.where(sweeps < PATIENT_SWEEPS, eps, 4).astype(error.dtype)
        block = _last_block(crew, n, floor + 8 * least_entry(error.dtype))
        sweeps = jnp.where((block.top == last.top) & (block.bottom == last.bottom), sweeps + 1, 0)
        goes_on = (block.bottom > 0) & (sweeps < MOST_SWEEPS)
        sweeper.sweep(block.top, jnp.where(goes_on, block.bottom, 0), block.is_singular)
        crew.barrier()
        return crew.any_in_step(goes_on), block, sweeps

    start = jnp.bool_(True), _Block(jnp.int32(0), jnp.int32(n), jnp.bool_(False)), jnp.int32(0)
    return member.while_loop(lambda state: state[0], one_sweep, start)[1].bottom == 0
