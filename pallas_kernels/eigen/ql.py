"""QL iteration on all of a team's tridiagonal matrices at once.

A sweep's rotations form a serial chain, so one thread finds each matrix's. After a barrier the
team applies them to the basis, a chunk of rows to a thread, while the next sweep is being found.
"""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.eigen import sweep, tridiagonal
from pallas_kernels.eigen.crew import Crew
from pallas_kernels.eigen.layout import Layout
from pallas_kernels.team import Value

# Under two are needed. After a few, shifts are Wilkinson's alone, which are proved to converge;
# so the bound is only a guard against a hang.
REFINED_SWEEPS_PER_VALUE = 3
MOST_SWEEPS_PER_VALUE = 30


def _first_unconverged(crew: Crew, slot: Value, top: Value, bottom: Value) -> Value:
    """The first row from `top` that is still coupled to the next, or else `bottom`."""
    real = team.part_type(crew.layout.dtype)
    eps, negligible = float(np.finfo(real).eps), 2 * sweep.smallest_coupling(real)

    def converged(row: Value) -> Value:
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, slot, row, 1)
        # NaN compares false, so a bad matrix stops at once.
        return (row < bottom) & ~(jnp.abs(coupling) > eps * jnp.abs(diagonal) + negligible)

    return crew.member.while_loop(converged, lambda row: row + 1, top)


def _top_place(layout: Layout, slot: Value, side: Value) -> Value:
    """The last row has no rotation, so its place tells where the sweep ended."""
    return tridiagonal.place(layout, slot, side * layout.order + layout.order - 1)


def _apply(crew: Crew, slot: Value, row: Value, bottom: Value, side: Value) -> None:
    """One sweep's rotations, to the chunk of the basis that starts at `row`."""
    member, layout, matrices, width = crew.member, crew.layout, crew.matrices, crew.layout.width
    top = member.load(member.scratch["rotations"], _top_place(layout, slot, side)).astype(np.int32)

    def place(column: Value) -> Value:
        return layout.matrix_start(slot) + column * layout.pitch + row

    def group(first: Value, count: int, carried: Value) -> Value:
        at = side * layout.order + first
        rotations = tridiagonal.load_pairs(crew, slot, at, count, name="rotations")
        offsets = [column * layout.pitch + i for column in range(count) for i in range(width)]
        columns = member.load(matrices, place(first), offsets=offsets, width=width)
        for i, (cosine, sine) in reversed(list(enumerate(rotations))):
            column = member.slice(columns, i * width, width)
            done, carried = carried * cosine + column * sine, column * cosine - carried * sine
            member.store(matrices, place(first + i + 1), done, offsets=range(width), width=width)
        return carried

    rotates = top < bottom
    carried = member.load(matrices, place(bottom), rotates, offsets=range(width), width=width)
    carried = member.loop_back(top, bottom, sweep.ROTATIONS_AT_ONCE, group, carried)
    member.store(matrices, place(top), carried, rotates, offsets=range(width), width=width)


def diagonalise(crew: Crew) -> None:
    """Leaves the values on the diagonal, unsorted, and rotates the basis if there is one.

    A matrix that doesn't converge gets a NaN there.
    """
    member, layout = crew.member, crew.layout
    vectors = "rotations" in member.scratch
    # The chains are on the last threads, which are the likeliest to have no chunk to rotate.
    chain_slot = member.team_size - 1 - member.team_rank
    has_chain = chain_slot < layout.slots
    chain_bottom = jnp.maximum(crew.size_of(chain_slot) - 1, 0)
    slot, chunk = team.divide(member.team_rank, layout.chunks)
    bottom = jnp.maximum(crew.size_of(slot) - 1, 0)

    def find(sweeps: Value, top: Value) -> Value:
        top, side = _first_unconverged(crew, chain_slot, top, chain_bottom), sweeps & 1
        refine = sweeps < REFINED_SWEEPS_PER_VALUE * layout.order
        member.when(
            top < chain_bottom,
            lambda _: sweep.sweep(crew, chain_slot, top, chain_bottom, refine, side * layout.order),
            None,
        )
        if vectors:
            rotations = member.scratch["rotations"]
            member.store(
                rotations, _top_place(layout, chain_slot, side), top.astype(rotations.dtype)
            )
        return top

    def one_round(state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        _, sweeps, top = state
        top = member.when(has_chain, lambda top: find(sweeps, top), top)
        going = has_chain & (top < chain_bottom)
        if vectors:
            going, row = member.team_any(going), chunk * layout.width
            member.when(
                slot < layout.slots, lambda _: _apply(crew, slot, row, bottom, sweeps & 1), None
            )
        return going & (sweeps < MOST_SWEEPS_PER_VALUE * layout.order), sweeps + 1, top

    member.barrier()  # Until now each crew has kept to itself.
    start = jnp.bool_(True), jnp.int32(0), jnp.int32(0)
    _, _, top = member.while_loop(lambda state: state[0], one_round, start)
    matrix, failed = member.scratch["tridiagonal"], has_chain & (top < chain_bottom)
    corner = tridiagonal.place(layout, chain_slot, 0)
    member.store(matrix, corner, team.constant(np.nan, matrix.dtype), failed)
    member.barrier()
