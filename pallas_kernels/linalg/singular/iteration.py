"""QR iteration on a crew's bidiagonal matrix. Between sweeps the crew looks for where it splits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.linalg.singular.bidiagonal import DIAGONAL, SWEPT, TO_SWEEP, band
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


def _last_block(crew: Crew, n: int, floor: Value) -> _Block:
    """Copies the matrix to where a sweep reads it, without its negligible couplings."""
    matrix, rows, eps = crew["bidiagonal"], crew.own_rows(n), float(np.finfo(crew.real_type).eps)
    above, own, beside, following = (band(crew, n, offset) for offset in range(4))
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


def _normalise(crew: Crew, n: int, vectors: Matrix) -> None:
    """A GPU's roots make every rotation shrink a little. A value has shrunk as its vectors have."""

    def normalise(column: Column) -> None:
        own, place = vectors.from_column(column.index, 1), 2 * column.index + DIAGONAL
        square = team.real_part(passes.products(crew, own, vectors, column, 0, vectors.rows))
        growth = 0.5 - 0.5 * square
        passes.update(crew, own, team.convert(growth, crew.dtype), vectors, column, 0, vectors.rows)
        leads = (column.index < n) & (column.lane == 0)
        value = crew["bidiagonal"].get(place, SWEPT, leads)
        crew["bidiagonal"].set(place, SWEPT, value + value * crew.member.fold(growth), leads)

    passes.each_column(crew, 0, n, passes.lanes_for(crew, vectors.rows, n), normalise)
    crew.barrier()


def diagonalise(crew: Crew, n: int, vectors: Sequence[Matrix]) -> Value:
    """Leaves the values on the diagonal, signed and unsorted, and tells if it converged."""
    member, sweeper, eps = crew.member, Sweeper(crew, vectors), float(np.finfo(crew.real_type).eps)
    sizes = jnp.maximum(*(jnp.abs(band(crew, n, offset)) for offset in range(2)))
    error = eps * crew.join(member.fold(sizes, jnp.maximum), jnp.maximum)

    def one_sweep(state: tuple[Value, _Block, Value]) -> tuple[Value, _Block, Value]:
        _, last, sweeps = state
        floor = jnp.where(sweeps < PATIENT_SWEEPS, eps * error, 4 * error)
        block = _last_block(crew, n, floor + 8 * least_entry(error.dtype))
        sweeps = jnp.where((block.top == last.top) & (block.bottom == last.bottom), sweeps + 1, 0)
        goes_on = (block.bottom > 0) & (sweeps < MOST_SWEEPS)
        sweeper.sweep(block.top, jnp.where(goes_on, block.bottom, 0), block.is_singular)
        crew.barrier()
        return crew.any_in_step(goes_on), block, sweeps

    start = jnp.bool_(True), _Block(jnp.int32(0), jnp.int32(n), jnp.bool_(False)), jnp.int32(0)
    _, block, _ = member.while_loop(lambda state: state[0], one_sweep, start)
    for side in vectors:
        _normalise(crew, n, side)
    return block.bottom == 0
