"""The FFT kernel that transforms both operands: for a filter's gradient, or a filter used once.

For each of its pieces, a team transforms the filter and the data, and adds their product to a
total. One inverse ends the tile. When tiles are few, several teams split each tile's pieces, and
their partial sums are added in a fixed order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.filtering.fft import jobs, passes, staging
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.partial_sums import add_up
from pallas_kernels.team import Buffer, Complex, Member, Value


def _product(
    member: Member,
    tiling: Tiling,
    roots: Buffer,
    load_filter: Callable[[], Complex],
    load_data: Callable[[], Complex],
) -> Complex:
    """Of the two spectra."""
    transform, count = tiling.transform, tiling.parked
    forward = functools.partial(passes.forward, member, transform, roots, waits=True)
    if not count:
        first, second = map(forward, (load_filter(), load_data()))  # Both loads wait together.
        return second * team.conjugate(first)
    parked, own = member.scratch["parked"], staging.in_spectrum(member, transform, count=count)
    first = forward(load_filter())
    member.store(parked, value=member.slice(first, 0, count), **own)
    kept = member.slice(first, count, tiling.points - count)
    # Loads that the compiler moved up past either fence would spill registers.
    member.schedule_fence(member.team_rank)
    second = forward(load_data())
    member.schedule_fence(second)
    return second * team.conjugate(member.concatenate(member.load(parked, **own), kept))


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, filter: jax.Array, fill: Any
) -> jax.Array:
    problem, transform = tiling.problem, tiling.transform

    def job(
        member: Member, number: Value, data: Buffer, filter: Buffer, roots: Buffer, out: Buffer
    ) -> None:
        split, tile = team.unravel(number, (tiling.splits, math.prod(tiling.tiles)))
        origin, own = staging.tile_origin(tiling, tile), staging.in_spectrum(member, transform)

        def product(piece: Value) -> Complex:
            place = team.unravel(piece, tiling.pieces)
            first_tap = [index * size for index, size in zip(place, tiling.piece, strict=True)]
            return _product(
                member,
                tiling,
                roots,
                lambda: staging.load_filter(member, tiling, filter, origin, first_tap),
                lambda: staging.load_data(member, tiling, data, fill, origin, first_tap),
            )

        def add_piece(piece: Value, _: None) -> None:
            total = product(piece) + member.load(member.scratch["total"], mask=piece > split, **own)
            member.store(member.scratch["total"], value=total, **own)

        if tiling.turns == 1:
            spectrum = product(split)
        else:
            first_piece = jnp.asarray(split, tiling.index_type)
            member.loop(first_piece, math.prod(tiling.pieces), tiling.splits, add_piece, None)
            spectrum = member.load(member.scratch["total"], **own)
        points = passes.inverse(member, transform, roots, spectrum * transform.scale)
        staging.store_tile(
            member, tiling, points, out, split * math.prod(problem.result_shape), origin
        )

    inputs = {"data": data, "filter": filter}
    shape = tiling.splits, math.prod(problem.result_shape)
    out = jax.ShapeDtypeStruct(shape, tiling.epilogue.stored_type)
    parts = jobs.launch(job, tiling.policy, tiling, target, "correlate_cross_fft", inputs, out)
    return add_up(parts, tiling.epilogue, target).reshape(problem.result_shape)
