"""The forward kernel. Each thread sums one tile, or else copies one position of the next state.

A product whose input lies in another segment is skipped, and not multiplied by zero.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.activation import Activation
from pallas_kernels.convolution.causal.problem import Shape, Tiling, policy_for
from pallas_kernels.convolution.causal.sequence import Channels
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.team import Buffer, Member, Value


def _add_taps(
    own: Channels, first: Value, first_tap: Value, taps: int, sums: Value
) -> tuple[Value, Value]:
    """Returns the sums, and whether earlier taps may add to them."""
    problem, tiling, masks = own.problem, own.tiling, None
    first_input = first - (problem.taps - 1 - first_tap) * problem.dilation
    data = own.data(first_input, tiling.rows + taps - 1, problem.sum_type)
    newest = first_input + (tiling.rows + taps - 2) * problem.dilation
    goes_on = newest >= (-problem.reach if "state" in own.buffers else 0)
    if "segment_ids" in own.buffers:
        of_tile, of_inputs = own.segments(first, first_input, taps)
        masks = own.in_same_segment(of_tile, of_inputs)
        ends = own.member.unstack(of_tile)[0], own.member.unstack(of_inputs)[-1]
        goes_on &= (newest >= first) | (ends[0] == ends[1])
    weights = own.weights(first_tap, taps)
    return own.member.add_products(sums, data, weights, tiling.terms(taps), masks), goes_on


def _sums(own: Channels, first: Value) -> Value:
    """A long filter goes back a chunk at a time, until it has left the tile's segments."""
    member, taps, chunk = own.member, own.problem.taps, own.tiling.chunk
    if taps == chunk:
        return _add_taps(own, first, 0, taps, own.first_sums())[0]
    _, sums, goes_on = member.while_loop(
        lambda at: (at[0] >= 0) & at[2],
        lambda at: (at[0] - chunk, *_add_taps(own, first, at[0], chunk, at[1])),
        (member.opaque(taps - chunk).astype(own.index_type), own.first_sums(), first < own.length),
    )
    if left := taps % chunk:
        return member.when(goes_on, lambda sums: _add_taps(own, first, 0, left, sums)[0], sums)
    return sums


def _next_state(own: Channels, place: Value) -> Value:
    """At this place among the last `reach` positions before the sequence's length."""
    member, problem = own.member, own.problem
    position = own.length - problem.reach + place
    values = own.data(position, 1, problem.state_type)
    if "segment_ids" not in own.buffers:
        return values
    count = 1 if problem.compares_ids else problem.reach
    (last,) = member.unstack(own.ids(jnp.asarray(own.length - 1, own.index_type), 1))
    fine = (own.ids(position, count) == last) | (own.positions(position, count) >= own.length)
    return team.select(
        member.fold(fine, jnp.logical_and),
        values,
        member.zeros(own.tiling.width, problem.state_type),
    )


def _threads(tiling: Tiling, returns_state: bool) -> tuple[Shape, Shape]:
    problem = tiling.problem
    tiles = *problem.batch, problem.tiles(tiling.rows), tiling.phases, tiling.groups
    return tiles, (*problem.batch, problem.reach * returns_state, tiling.groups)


def policy(tiling: Tiling, returns_state: bool) -> team.TeamPolicy:
    return policy_for(sum(map(math.prod, _threads(tiling, returns_state))))


def convolve(
    tiling: Tiling,
    target: team.Target,
    operands: Mapping[str, jax.Array],
    activation: Activation | None = None,
    returns_state: bool = False,
) -> list[jax.Array]:
    problem, (tiles, state_rows) = tiling.problem, _threads(tiling, returns_state)
    epilogue = Epilogue(problem.sum_type, problem.result_type, activation=activation)

    def body(member: Member, **buffers: Buffer) -> None:
        thread = member.league_rank.astype(problem.index_type) * member.team_size + member.team_rank
        spare = thread - math.prod(tiles)

        def sum_tile(_: None) -> None:
            *place, tile, phase, group = team.unravel(thread, tiles)
            own = Channels(member, tiling, buffers, place, group * tiling.width)
            first = jnp.asarray(tile * tiling.rows * problem.dilation + phase, own.index_type)
            (values,) = epilogue.results(member, _sums(own, first))
            if "lengths" in buffers:
                is_live = own.each_channel(own.positions(first, tiling.rows) < own.length)
                values = team.select(is_live, values, 0)
            own.write("y", first, values)

        def copy_state(_: None) -> None:
            *place, row, group = team.unravel(spare, state_rows)
            own = Channels(member, tiling, buffers, place, group * tiling.width)
            row = jnp.asarray(row, own.index_type)
            own.write_state("next_state", row, _next_state(own, row), 1)

        member.when(spare < 0, sum_tile, None)
        if returns_state:
            member.when(team.in_range(spare, math.prod(state_rows)), copy_state, None)

    def result(length: int, dtype: Value) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*problem.batch, length, problem.channels), dtype)

    outputs = {"y": result(problem.length, problem.result_type)}
    if returns_state:
        outputs["next_state"] = result(problem.reach, problem.state_type)
    return team.launch(
        body,
        policy(tiling, returns_state),
        target,
        name="causal_conv",
        inputs=operands,
        outputs=outputs,
    )
