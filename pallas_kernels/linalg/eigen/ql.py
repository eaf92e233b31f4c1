"""QL iteration on all of a team's tridiagonal matrices at once.

A sweep's rotations form a serial chain, so one thread finds each matrix's. After a barrier the
team applies them to the basis, a chunk of rows to a thread, while the next sweep is being found.
"""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.eigen import blocks, sweep, tridiagonal
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.linalg.eigen.scratch import row_factor_place
from pallas_kernels.team import Value

# Under two are needed. After a few, shifts are Wilkinson's alone, which are proved to converge;
# so the bound is only a guard against a hang.
REFINED_SWEEPS_PER_VALUE = 3
MOST_SWEEPS_PER_VALUE = 30


def _normalise(crew: SquareCrew) -> None:
    """Divides each block by a power of two that brings it near 1, and keeps that for each row."""
    member, scales = crew.member, crew.member.scratch["row_factors"]
    real = team.part_type(scales.dtype)
    least = team.constant(float(np.finfo(real).tiny), real)

    def include(row: Value, power: Value) -> Value:
        pair = tridiagonal.load_pairs(crew, crew.slot, row, 1)
        return jnp.maximum(power, scaling.power_below(pair))

    def keep_power(first: Value, last: Value, row: Value) -> Value:
        power = member.loop(first, last + 1, 1, include, least)
        # So that a whole matrix gets the same bits beside one that splits.
        power = jnp.where(last - first + 1 < crew.size, power, 1)

        def keep(row: Value) -> Value:
            member.store_converted(scales, row_factor_place(crew, row), power)
            return row + crew.layout.crew_size

        return member.while_loop(lambda row: row <= last, keep, row)

    def divide(row: Value, _: None) -> None:
        power = team.real_part(member.load(scales, row_factor_place(crew, row)))
        reciprocal = scaling.ratio(1, power)
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, crew.slot, row, 1)
        pair = diagonal * reciprocal, coupling * reciprocal
        tridiagonal.store_pairs(crew, crew.slot, row, [pair])

    blocks.for_each(crew, jnp.bool_(True), keep_power, crew.rank)
    crew.barrier()
    crew.each_row(divide, None)
    member.barrier()  # A chain is not in its matrix's crew.


def _restore_scale(crew: SquareCrew) -> None:
    member = crew.member
    matrix, scales = member.scratch["tridiagonal"], member.scratch["row_factors"]

    def multiply(row: Value, _: None) -> None:
        power = team.real_part(member.load(scales, row_factor_place(crew, row)))
        place = tridiagonal.place(crew.layout, crew.slot, row)
        member.store(matrix, place, member.load(matrix, place) * power)

    crew.each_row(multiply, None)
    crew.barrier()


def _first_unconverged(crew: SquareCrew, slot: Value, top: Value, last: Value) -> Value:
    """The first row from `top` that is still coupled to the next, or else `last`."""
    real = team.part_type(crew.layout.dtype)
    eps, negligible = float(np.finfo(real).eps), 2 * sweep.smallest_coupling(real)

    def converged(row: Value) -> Value:
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, slot, row, 1)
        # NaN compares false, so a bad matrix stops at once.
        return (row < last) & ~(jnp.abs(coupling) > eps * jnp.abs(diagonal) + negligible)

    return crew.member.while_loop(converged, lambda row: row + 1, top)


def _row_of_ends(crew: SquareCrew, side: Value) -> Value:
    """The last row has no rotation, so its pair tells the sweep's top and bottom."""
    return side * crew.order + crew.order - 1


def _apply(crew: SquareCrew, slot: Value, row: Value, side: Value) -> None:
    """One sweep's rotations, to the chunk of the basis that starts at `row`."""
    member, layout, matrices, width = crew.member, crew.layout, crew.matrices, crew.layout.width
    (ends,) = tridiagonal.load_pairs(crew, slot, _row_of_ends(crew, side), 1, name="rotations")
    top, bottom = (end.astype(np.int32) for end in ends)

    def place(column: Value) -> Value:
        return layout.matrix_start(slot) + column * layout.pitch + row

    def group(first: Value, count: int, carried: Value) -> Value:
        at = side * crew.order + first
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


def _iterate(crew: SquareCrew, has_splits: Value) -> None:
    member, layout = crew.member, crew.layout
    matrix, vectors = member.scratch["tridiagonal"], "rotations" in member.scratch
    # The chains are on the last threads, which are the likeliest to have no chunk to rotate.
    chain_slot = member.team_size - 1 - member.team_rank
    has_chain = chain_slot < layout.slots
    last = jnp.maximum(crew.size_of(chain_slot) - 1, 0)
    slot, chunk = team.divide(member.team_rank, layout.chunks)

    def find(sweeps: Value, top: Value, bottom: Value) -> tuple[Value, Value]:
        top, side = _first_unconverged(crew, chain_slot, top, last), sweeps & 1
        bottom = member.when(
            top > bottom, lambda _: blocks.last_row(crew, chain_slot, top, last), bottom
        )
        refine = sweeps < REFINED_SWEEPS_PER_VALUE * crew.order
        member.when(
            top < bottom,
            lambda _: sweep.sweep(crew, chain_slot, top, bottom, refine, side * crew.order),
            None,
        )
        if vectors:
            ends = top.astype(matrix.dtype), bottom.astype(matrix.dtype)
            row = _row_of_ends(crew, side)
            tridiagonal.store_pairs(crew, chain_slot, row, [ends], "rotations")
        return top, bottom

    def one_round(state: tuple[Value, ...]) -> tuple[Value, ...]:
        _, sweeps, top, bottom = state
        top, bottom = member.when(has_chain, lambda ends: find(sweeps, *ends), (top, bottom))
        going = has_chain & (top < last)
        if vectors:
            going, row = member.team_any(going), chunk * layout.width
            member.when(slot < layout.slots, lambda _: _apply(crew, slot, row, sweeps & 1), None)
        return going & (sweeps < MOST_SWEEPS_PER_VALUE * crew.order), sweeps + 1, top, bottom

    start = jnp.bool_(True), jnp.int32(0), jnp.int32(0), jnp.where(has_splits, -1, last)
    _, _, top, _ = member.while_loop(lambda state: state[0], one_round, start)
    corner = tridiagonal.place(layout, chain_slot, 0)
    member.store(matrix, corner, team.constant(np.nan, matrix.dtype), has_chain & (top < last))


def diagonalise(crew: SquareCrew) -> None:
    """Leaves the values on the diagonal, unsorted, and rotates the basis if there is one.

    A matrix that doesn't converge gets a NaN there.
    """
    has_splits = blocks.split(crew)
    crew.member.when(has_splits, lambda _: _normalise(crew), None)
    _iterate(crew, has_splits)
    crew.member.barrier()
    crew.member.when(has_splits, lambda _: _restore_scale(crew), None)
